"""`explain`: how a call of a compiled function would go, and why.

The call is made as a dry run, under a watch, and then undone. What a dry run cannot tell, such as whether these shapes
have earned a plan yet, comes from the function's earlier calls.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from minigrad.base.pytree import fields_of
from minigrad.core import Tensor, user_line
from minigrad.explain.dry_run import Outline
from minigrad.explain.naming import NamingTrace
from minigrad.explain.report import Report
from minigrad.jit.arguments import Arguments
from minigrad.jit.calls import Calls
from minigrad.jit.history import new_shapes
from minigrad.jit.proof.guards import MISSING, Field, Guard, Items, Path, Table
from minigrad.jit.proof.watch import Watch
from minigrad.memory import readers


def explain(calls: Calls, args: Any, kwargs: Any) -> Report:
    """The report for a call with these arguments."""
    outline = _outline(calls, Arguments(args, kwargs))
    outline.plans, outline.history = [*calls.history.reasons], calls.history.lines()
    with readers.plan_lock:
        outline.mode, outline.why = _verdict(calls, Arguments(args, kwargs), outline)
    return Report(outline)


def _outline(calls: Calls, arguments: Arguments) -> Outline:
    """Its `mode` is that of a call that comes again and again, in the same state."""
    with readers.plan_lock:
        will_rerun = bool(calls.check or calls.unwatched) and not calls.replay_for(arguments)
    guards, traces = list[Guard](), list[NamingTrace]()
    try:
        for _ in range(2):  # the first call may set something up, as an optimizer does its state
            guards += _guards_on(arguments)
            watch = Watch(calls.function, arguments.objects, thorough=True)
            traces.append(trace := NamingTrace(arguments, calls.cache.varying, watch))
            trace.fullgraph, trace.will_rerun = calls.fullgraph, will_rerun
            try:
                trace.call(lambda: calls.function(*arguments.args, **arguments.kwargs))
            finally:
                guards += watch.guards
            changes = watch.changes() if trace.has_seen_all and watch.refusal else []
            if not changes or any(change.old is not None and change.old is not MISSING for change in changes):
                break
    finally:
        undo(guards, "user", "library")
    for each in reversed(traces):
        each.let_go()
    outline = trace.outline
    outline.mode, outline.why = ("re-run", [watch.refusal]) if watch.refusal else ("replay", [])
    if trace.pauses:
        counts = Counter(filter(None, trace.pauses))
        outline.mode, outline.why = "pause", [f"{why} ({n} times)" if n > 1 else why for why, n in counts.items()]
    return outline


def _verdict(calls: Calls, arguments: Arguments, outline: Outline) -> tuple[str, list[str]]:
    """The mode and its causes. The earlier calls may tell more than the dry run."""
    shapes, history = arguments.shapes(), calls.history
    if calls.replay_for(arguments):
        return "replay", []
    if calls.has_new_sizes(shapes) and not calls.cache.would_earn(shapes):
        return "eager", [new_shapes(arguments)]
    if calls.unplanned > 1:
        return "eager", [history.causes["ran op by op"]]
    if any(map(calls.cache.lacks_plan_for, outline.captures)) and shapes in calls.traced:
        return "eager", ["its ops get other numbers or sizes than its plan has", *filter(None, [history.obstacle])]
    if outline.mode != "replay":
        return outline.mode, outline.why
    if calls.check:
        return "re-run", ["check=True"]
    if not (cause := history.obstacle or history.changing):
        return "replay", ["first it re-runs once or twice, to be watched"]
    waits = f"after so many re-runs, it is next watched at call {calls.unwatched + 1} from now"
    return "re-run", [cause, waits] if calls.unwatched else [cause]


def _guards_on(arguments: Arguments) -> Iterator[Guard]:
    """A watch does not guard the containers and tensors among the arguments, since they may be others at each call."""
    path = Path("an argument", user_line())
    for x in (*arguments.containers, *arguments.tensors):
        if isinstance(x, list):
            yield Items(x, path)
        elif (table := x if isinstance(x, dict) else getattr(x, "__dict__", None)) is not None:
            yield Table(table, path, "items")
        elif not isinstance(x, tuple):
            slots = [getattr(type(x), name) for name in fields_of(x) or ()]
            yield from (Field(x, slot.__get__, path, slot.__set__) for slot in slots)


def undo(guards: list[Guard], *owners: str) -> None:
    """Put back the state of these owners. An optimizer keeps its new zeros: the first real call would make them too."""
    for guard in reversed(guards):
        changes = [*guard.changes(everywhere=True)] if guard.path.owner in owners else []
        is_set_up = guard.path.owner == "library" and all(x.old is MISSING and _is_state(x.new) for x in changes)
        if changes and not is_set_up:
            guard.undo()


def _is_state(x: Any) -> bool:
    """Does `x` consist of real tensors, which were made with the trace switched off?"""
    if type(x) in (dict, list):
        return bool(x) and all(map(_is_state, x.values() if type(x) is dict else x))
    return type(x) is Tensor and x._maker is None
