"""`explain`: how a call of a compiled function would go, and why.

The call is made as a dry run, under a watch, and then undone. What a dry run cannot tell, such as whether these shapes
have earned a plan yet, comes from the function's earlier calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from minigrad.base.pytree import fields_of
from minigrad.core.modes import user_line
from minigrad.core.tensor import Tensor
from minigrad.explain.naming import NamingTrace
from minigrad.explain.report import Report
from minigrad.jit import threads
from minigrad.jit.arguments import Arguments
from minigrad.jit.calls import Calls
from minigrad.jit.dry_run import Outline
from minigrad.jit.proof.guards import MISSING, Field, Guard, Items, Path, Table
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recipe import recipe_for


def explain(calls: Calls, args: Any, kwargs: Any) -> Report:
    """The report for a call with these arguments."""
    outline = _outline(calls, Arguments(args, kwargs))
    outline.plans, outline.history = [*calls.history.reasons], calls.history.lines()
    with threads.plan_lock:
        outline.mode, outline.why = calls.verdict(Arguments(args, kwargs), outline) or (outline.mode, outline.why)
    return Report(outline)


def _outline(calls: Calls, arguments: Arguments) -> Outline:
    """Its `mode` is that of a call that comes again and again, in the same state."""
    with threads.plan_lock:
        will_rerun = calls.will_rerun(arguments)
    guards, traces = list[Guard](), list[NamingTrace]()
    try:
        for _ in range(2):  # the first call may set something up, as an optimizer does its state
            guards += _guards_on(arguments)
            watch = Watch(calls.function, arguments.objects, thorough=True)
            traces.append(trace := NamingTrace(calls.cache.varying, watch))
            trace.arguments, trace.fullgraph, trace.will_rerun = arguments.tensors, calls.fullgraph, will_rerun
            try:
                if not _only_sets_up(trace, watch, calls.function, arguments):
                    break
            finally:
                guards += watch.guards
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


def _only_sets_up(trace: NamingTrace, watch: Watch, function: Any, arguments: Arguments) -> bool:
    """Make the dry run. Was it refused only because it filled in what was missing, so that the next may pass?"""
    has_seen_all = False

    def ended(*end: Any) -> None:
        nonlocal has_seen_all
        has_seen_all = not watch.refusal
        recipe_for(trace, arguments, *end)

    trace.call(lambda: function(*arguments.args, **arguments.kwargs), ended)
    changes = watch.changes() if has_seen_all and watch.refusal else []
    return bool(changes) and all(change.old is None or change.old is MISSING for change in changes)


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
