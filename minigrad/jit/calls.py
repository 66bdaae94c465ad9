"""The calls of a compiled function. Each is replayed, re-run, or left to the function as it is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from minigrad.autograd.nodes import CustomNode
from minigrad.core.intercept import Observer, intercepting
from minigrad.core.modes import modes, user_line
from minigrad.core.tape import Node
from minigrad.jit import threads
from minigrad.jit.arguments import Arguments
from minigrad.jit.dry_run import Outline
from minigrad.jit.history import History, in_words, new_shapes
from minigrad.jit.plans.cache import OFTEN, REMEMBERED, Cache, CachedPlan
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recent import remember
from minigrad.jit.recipe import recipe_for
from minigrad.jit.replay import Replay
from minigrad.jit.run import Run
from minigrad.jit.threads import Turns
from minigrad.jit.tracing.ending import Leftovers
from minigrad.jit.tracing.trace import Piece
from minigrad.plugins.checkpointing import Checkpoint
from minigrad.plugins.tracing import is_tracing, pause, untraced

MAX_REPLAYS, MAX_VARIANTS = 32, 4  # kinds of call, and states of the Python for each
LONGEST_UNWATCHED = 64  # calls in a row


class Calls:
    def __init__(self, function: Callable[..., Any], check: bool, fullgraph: bool, dynamic: bool | None) -> None:
        self.function, self.options = function, (check, fullgraph, dynamic)
        self._check, self.fullgraph = check, fullgraph
        self.history = History()
        self.cache = Cache(dynamic is False, self.history)
        self._replays: dict[Hashable, list[Replay]] = {}
        self._admitted: dict[Hashable, None] = {}  # the shapes of arguments that are traced, and their ranks
        self._in_vain = 0  # how many calls have been watched since that last led to a replay
        self._unwatched = 0  # how many more are not
        self._unplanned = 0  # how many calls in a row have run mostly op by op
        self._obstacle = ""  # to the last replay that was tried
        self._turns = Turns()

    def call(self, args: Any, kwargs: Any) -> Any:
        if modes.interceptors and (region := Checkpoint.current()):
            return self._call_in_checkpoint(region, args, kwargs)
        if modes.interceptors and (is_tracing() or Observer.current()):  # which must see each op
            return self.function(*args, **kwargs)
        if call := self._begin(args, kwargs):
            try:
                with threads.plan_lock:
                    if found := self._replay_for(call):
                        try:
                            return self._replay(*found)
                        except Exception as error:  # the plain call fails at the right line
                            if not found[0].cached.failed_cleanly(error):
                                raise
                if not found and (has_earned := self._admits(call)) is not None:
                    return self._rerun(call, args, kwargs, has_earned)[0]
            finally:
                self._turns.give_back()
        return self.function(*args, **kwargs)

    def _begin(self, args: Any, kwargs: Any) -> Arguments | None:
        """Take the turn, unless the call is to be left to the function as it is."""
        try:
            call = Arguments(args, kwargs)
        except (TypeError, RecursionError):  # a class that has no hash, or lists nested without end
            self.history.note("ran op by op", "its arguments cannot be taken apart")
            return None
        if not self._turns.take():
            self.history.note("ran op by op", "another thread's call was waiting, perhaps for this one")
            return None
        self.cache.calls += 1
        return call

    # Replaying

    def _replay_for(self, call: Arguments) -> tuple[Replay, list[Any]] | None:
        obstacles = []
        for replay in (replays := self._replays.get(call.key, [])):
            if (obstacle := replay.obstacle(call, tensors := replay.tensors(call))) is None:
                return replay, tensors
            obstacles.append(obstacle)
        self._obstacle = in_words(obstacles[0]) if obstacles else ""
        if any(replay.is_obsolete for replay in replays):  # as when a model is made anew. Others may hold the old one.
            self._drop(lambda replay: replay.has_gone_stale())
        return None

    def _drop(self, is_unwanted: Callable[[Replay], bool]) -> None:
        kept = {key: [x for x in replays if not is_unwanted(x)] for key, replays in self._replays.items()}
        self._replays = {key: replays for key, replays in kept.items() if replays}

    def _replay(self, replay: Replay, tensors: list[Any]) -> Any:
        if not replay.runs:
            self._in_vain = self._unwatched = 0
        replay.cached.used = self.cache.calls
        self.history.counts["replayed"] += 1
        return replay.run(tensors)

    # Re-running

    def _admits(self, call: Arguments) -> bool | None:
        """None if the call is not even worth tracing. Otherwise, whether its shapes have just earned a plan."""
        kind, sizes = call.without_sizes(), call.sizes()
        has_earned = self._has_new_sizes(kind, sizes)
        if has_earned and not self.cache.earns((kind, sizes)):
            self.history.note("ran op by op", new_shapes(call))
            return None
        if not has_earned and self._unplanned >= 2 * OFTEN and self._unplanned % OFTEN:  # try only now and then
            self._unplanned += 1
            self.history.note("ran op by op", "")
            return None
        for key in (kind, (kind, sizes)):
            remember(self._admitted, key, None, REMEMBERED)
        return has_earned

    def _has_new_sizes(self, kind: Hashable, sizes: Hashable) -> bool:
        """Have calls of this kind been traced, but only with other sizes?"""
        return kind in self._admitted and (kind, sizes) not in self._admitted

    def _rerun(self, call: Arguments, args: Any, kwargs: Any, has_earned: bool) -> tuple[Any, Replay | None]:
        """The result, and the replay that the call has led to.

        Watching slows a call down. So the longer it has been in vain, the more rarely it is tried.
        """
        watch, history, obstacle, news = None, self.history, self._obstacle, self.history.news_in(call)
        if self._unwatched and not has_earned:
            self._unwatched -= 1
        elif not self._check:
            watch, self._in_vain = Watch(self.function, call.objects), self._in_vain + 1
            self._unwatched = min(2 ** min(self._in_vain, 16) // 16, LONGEST_UNWATCHED)
        if watch and any(map(vars, call.tensors)):
            watch.refuse("it is given a tensor that has attributes of its own", user_line())
        run = Run(self.cache, watch, self.fullgraph, has_earned)
        run.arguments, run.keeps_tape, made = call.tensors, Checkpoint.current() is not None, list[Replay]()

        def ended(result: Any, piece: Piece, entry: CachedPlan, left: Leftovers) -> None:
            if watch and (recipe := recipe_for(run, call, result, piece, left)):
                made.append(Replay(recipe, entry, watch, call))
                self._keep(call, made[0])
                run.keeps_tape = False

        result = run.call(lambda: self.function(*args, **kwargs), ended)
        history.refusal = watch.refusal if watch else history.refusal
        self._unplanned = self._unplanned + 1 if run.unplanned > run.planned else 0
        if run.unplanned > run.planned:
            self.history.note("ran op by op", run.why_unplanned)
        elif run.paused:
            self.history.note("paused", run.paused)
        else:
            self.history.note("re-ran", "check=True" if self._check else history.refusal or obstacle or news)
        return result, next(iter(made), None)

    def _keep(self, call: Arguments, replay: Replay) -> None:
        self._drop(lambda each: each.is_obsolete or each.cached.used < 0)
        remember(self._replays, call.key, [replay, *self._replays.get(call.key, ())][:MAX_VARIANTS], MAX_REPLAYS)

    def _call_in_checkpoint(self, region: Checkpoint, args: Any, kwargs: Any) -> Any:
        """A checkpoint runs the call twice, and both runs must put the same nodes on the tape.

        So both are the same replay, which makes one node, or else both leave a node for each op.
        """
        memo = region.memo()
        is_first, memo["replay"] = "replay" not in memo, memo.get("replay")
        if is_first and not is_tracing() and Observer.current() is None and (call := self._begin(args, kwargs)):
            try:
                with threads.plan_lock:
                    memo["replay"], _ = self._replay_for(call) or (None, None)
                if memo["replay"] is None and (has_earned := self._admits(call)) is not None:
                    with intercepting({Checkpoint: (inside := _Inside(region, held=[]))}):
                        result, memo["replay"] = self._rerun(call, args, kwargs, has_earned)
                    for node in inside.held or ():
                        if memo["replay"] is None or isinstance(node, CustomNode):
                            region.takes(node)
                    return result
            finally:
                self._turns.give_back()
        if (replay := memo["replay"]) is None:
            with intercepting({Checkpoint: _Inside(region, held=None)}):
                return self.function(*args, **kwargs)
        pause("a compiled function whose checkpoint was made earlier")
        with threads.plan_lock, untraced():
            replay.find_cells()
            return self._replay(replay, replay.tensors(Arguments(args, kwargs)))

    # Reports

    def will_rerun(self, call: Arguments) -> bool:
        return bool(self._check or self._unwatched) and not self._replay_for(call)

    def verdict(self, call: Arguments, outline: Outline) -> tuple[str, list[str]] | None:
        """What the earlier calls tell, beyond what a dry run can."""
        kind, sizes = call.without_sizes(), call.sizes()
        if self._replay_for(call):
            return "replay", []
        if self._has_new_sizes(kind, sizes) and not self.cache.would_earn((kind, sizes)):
            return "eager", [new_shapes(call)]
        if self._unplanned > 1:
            return "eager", [self.history.causes["ran op by op"]]
        if any(map(self.cache.lacks_plan_for, outline.captures)) and (kind, sizes) in self._admitted:
            return "eager", ["its ops get other numbers or sizes than its plan has", *filter(None, [self._obstacle])]
        cause = "check=True" if self._check else self._obstacle or self.history.changing
        if outline.mode != "replay":
            return None
        if not cause:
            return "replay", ["first it re-runs once or twice, to be watched"]
        waits = [f"after so many re-runs, it is next watched at call {self._unwatched + 1} from now"]
        return "re-run", [cause, *waits] if self._unwatched and not self._check else [cause]


@dataclass
class _Inside(Checkpoint):
    """A checkpoint, as the inside of a compiled call sees it. With a list, the nodes are `held` back there."""

    region: Checkpoint
    held: list[Node] | None

    def memo(self) -> dict[str, Any]:
        return {"replay": None}  # a trace takes in the compiled functions that it calls, so the second run must too

    def uses(self, inputs: Sequence[Any]) -> None:
        self.region.uses(inputs)

    def takes(self, node: Node) -> None:
        (self.region.takes if self.held is None else self.held.append)(node)
