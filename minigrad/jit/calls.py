"""Choosing how each call of a compiled function goes.

1. If an earlier call with such arguments has left a replay, and its guards hold, the call is *replayed*.
2. If its shapes, or those after its pauses, are new and have not earned a plan, it runs op by op, untraced.
3. Otherwise it *re-runs* under a trace. Usually it is watched too, in the hope of a replay for the next call.
"""

from collections.abc import Callable, Hashable
from typing import Any

from minigrad.autograd.nodes import CustomNode
from minigrad.core import Node, intercepting, modes, user_line
from minigrad.jit import threads
from minigrad.jit.arguments import Arguments
from minigrad.jit.history import History, new_shapes
from minigrad.jit.plans.cache import OFTEN, REMEMBERED, Cache
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recent import remember, without
from minigrad.jit.replay import Replay
from minigrad.jit.run import RealRun, is_followed
from minigrad.memory import readers
from minigrad.plugins import Checkpoint, pause, untraced

MAX_REPLAYS, MAX_VARIANTS = 32, 4  # keys of arguments; and for each, states of the Python, as after `model.eval()`
LONGEST_UNWATCHED, LONGEST_UNTRACED = 64, 256  # calls in a row


class Calls:
    """All that a compiled function has learned from its calls."""

    def __init__(self, function: Callable[..., Any], check: bool, fullgraph: bool, dynamic: bool | None) -> None:
        self.function, self.options = function, (check, fullgraph, dynamic)
        self.check, self.fullgraph = check, fullgraph
        self.history = History()
        self.cache = Cache(dynamic is False, self.history)
        self.traced: dict[Hashable, None] = {}  # the `shapes` of the calls that were traced, and their kinds
        self.unwatched = 0  # how many of the next re-runs are not watched
        self.unplanned = 0  # how many calls in a row have run mostly op by op
        self.untraced = 0  # how many of the next calls are not traced, because the sizes inside keep changing
        self._sizes: dict[int, None] = {}  # those of the recent calls that paused and ran mostly op by op
        self._new_sizes = 0  # how many such calls in a row have had sizes that none before had
        self._in_vain = 0  # how many calls have been watched since that last led to a replay
        self._replays: dict[Hashable, list[Replay]] = {}  # by the key of the arguments
        self._turns = threads.Turns()

    def call(self, args: Any, kwargs: Any) -> Any:
        if modes.interceptors and (checkpoint := Checkpoint.current()):
            return self._call_in_checkpoint(checkpoint, args, kwargs)
        if not (modes.interceptors and is_followed()) and (arguments := self._begin(args, kwargs)):
            try:
                with readers.plan_lock:
                    if found := self.replay_for(arguments):
                        try:
                            return self._replay(*found)
                        except Exception as error:  # the plain call will fail too, and at the right line
                            if not found[0].cached.failed_cleanly(error):
                                raise
                if not found and (run := self._new_run(arguments)):
                    return self._rerun(run)
            finally:
                self._turns.give_back()
        return self.function(*args, **kwargs)

    def _begin(self, args: Any, kwargs: Any) -> Arguments | None:
        """Take the arguments apart, and wait for this thread's turn. None if either fails."""
        try:
            arguments = Arguments(args, kwargs)
        except (TypeError, RecursionError):  # a class that has no hash, or lists nested without end
            self.history.note("ran op by op", "its arguments cannot be taken apart")
            return None
        if not self._turns.take():
            self.history.note("ran op by op", "another thread's call was waiting, perhaps for this one")
            return None
        self.cache.calls += 1
        return arguments

    # Replaying

    def replay_for(self, arguments: Arguments) -> tuple[Replay, list[Any]] | None:
        """A replay whose guards hold, and the tensors for it."""
        obstacles = []
        for replay in (replays := self._replays.get(arguments.key, [])):
            if (obstacle := replay.obstacle(arguments, tensors := replay.tensors(arguments))) is None:
                return replay, tensors
            obstacles.append(obstacle)
        self.history.obstacle = str(obstacles[0]) if obstacles else ""
        if any(replay.is_obsolete for replay in replays):  # as when a model is made anew. Others may hold the old one.
            self._replays = without(self._replays, Replay.has_gone_stale)
        return None

    def _replay(self, replay: Replay, tensors: list[Any]) -> Any:
        if not replay.runs:
            self._in_vain = self.unwatched = 0
        replay.cached.used = self.cache.calls
        self.history.counts["replayed"] += 1
        return replay.run(tensors)

    # Re-running

    def has_new_sizes(self, shapes: tuple[Hashable, Hashable]) -> bool:
        """Have calls of this kind been traced, but only with other sizes?"""
        return shapes[0] in self.traced and shapes not in self.traced

    def _new_run(self, arguments: Arguments) -> RealRun | None:
        """None if the call is not worth tracing, because it would get no plan."""
        is_new = self.has_new_sizes(shapes := arguments.shapes())
        if is_new and not self.cache.earns(shapes):
            self.history.note("ran op by op", new_shapes(arguments))
            return None
        if self.untraced and shapes in self.traced:
            self.untraced -= 1
            self.history.note("ran op by op", "the shapes after its pauses are new at each call")
            return None
        if not is_new and self.unplanned >= 2 * OFTEN and self.unplanned % OFTEN:  # try only now and then
            self.unplanned += 1
            self.history.note("ran op by op", "")
            return None
        for key in (shapes[0], shapes):
            remember(self.traced, key, None, REMEMBERED)
        watch = None
        if self.unwatched and not is_new:
            self.unwatched -= 1
        elif not self.check:  # watching slows a call down, so the longer it has been in vain, the rarer it gets
            watch = Watch(self.function, arguments.objects)
            self._in_vain += 1
            self.unwatched = min(2 ** min(self._in_vain, 16) // 16, LONGEST_UNWATCHED)
            if any(map(vars, arguments.tensors)):
                watch.refuse("it is given a tensor that has attributes of its own", user_line())
        run = RealRun(self.cache, arguments, watch)
        run.fullgraph, run.has_earned = self.fullgraph, is_new
        return run

    def _rerun(self, run: RealRun) -> Any:
        arguments, history = run.arguments, self.history
        news, obstacle = history.news_in(arguments), history.obstacle
        result = run.call(lambda: self.function(*arguments.args, **arguments.kwargs))
        if run.replay is not None:
            self._replays = without(self._replays, lambda each: each.is_obsolete or each.cached.used < 0)
            variants = [run.replay, *self._replays.get(arguments.key, ())]
            remember(self._replays, arguments.key, variants[:MAX_VARIANTS], MAX_REPLAYS)
        history.refusal = run.watch.refusal if run.watch else history.refusal
        self.unplanned = self.unplanned + 1 if run.unplanned > run.planned else 0
        self._back_off(run)
        if self.unplanned:
            history.note("ran op by op", run.why_unplanned)
        elif run.paused:
            history.note("paused", run.paused)
        else:
            history.note("re-ran", "check=True" if self.check else history.refusal or obstacle or news)
        return result

    def _back_off(self, run: RealRun) -> None:
        """Tracing slows a call down, and gains nothing if its sizes never come back, as with a router's experts."""
        is_in_vain = bool(self.unplanned and run.paused) and run.sizes not in self._sizes
        self._new_sizes = min(self._new_sizes + 1, 16) if is_in_vain else 0
        self.untraced = min(4**self._new_sizes // 16, LONGEST_UNTRACED)
        if is_in_vain:
            remember(self._sizes, run.sizes, None, REMEMBERED)

    def _call_in_checkpoint(self, checkpoint: Checkpoint, args: Any, kwargs: Any) -> Any:
        """A checkpoint runs the call twice, and both runs must put the same nodes on the tape.

        So both are the same replay, which makes one node, or else both leave a node for each op.
        """
        memo = checkpoint.memo()  # the second run gets the same dict
        is_first, memo["replay"] = "replay" not in memo, memo.get("replay")
        if is_first and not is_followed() and (arguments := self._begin(args, kwargs)):
            try:
                with readers.plan_lock:
                    memo["replay"], _ = self.replay_for(arguments) or (None, None)
                if memo["replay"] is None and (run := self._new_run(arguments)):
                    run.keeps_tape, held = True, list[Node]()
                    with intercepting({Checkpoint: _Inside(checkpoint, held.append)}):
                        result, memo["replay"] = self._rerun(run), run.replay
                    for node in held:  # only now is it known which nodes stay on the tape
                        if run.replay is None or isinstance(node, CustomNode):
                            checkpoint.takes(node)
                    return result
            finally:
                self._turns.give_back()
        if (replay := memo["replay"]) is None:
            with intercepting({Checkpoint: _Inside(checkpoint, checkpoint.takes)}):
                return self.function(*args, **kwargs)
        pause("a compiled function whose checkpoint was made earlier")
        with readers.plan_lock, untraced():
            replay.find_cells()
            return self._replay(replay, replay.tensors(Arguments(args, kwargs)))


class _Inside(Checkpoint):
    """A checkpoint, as the inside of a compiled call sees it. Its nodes go to `takes`."""

    def __init__(self, checkpoint: Checkpoint, takes: Callable[[Node], None]) -> None:
        vars(self).update(uses=checkpoint.uses, takes=takes)

    def memo(self) -> dict[str, Any]:
        return {"replay": None}  # a trace takes in the compiled functions that it calls, so the second run must too
