"""`explain`: how a call would go and why, from a dry run of it and from the function's earlier calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from minigrad.explain.naming import NamingTrace
from minigrad.explain.report import Report
from minigrad.jit import threads
from minigrad.jit.arguments import Arguments
from minigrad.jit.calls import Calls
from minigrad.jit.dry_run import Outline
from minigrad.jit.numbers import Site
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recipe import is_first_use, recipe_for


def explain(calls: Calls, args: Any, kwargs: Any) -> Report:
    """The report for a call of the compiled function with these arguments."""
    with threads.plan_lock:
        will_rerun = calls.will_rerun(Arguments(args, kwargs))
    outline = outline_of(calls.function, args, kwargs, calls.cache.varying, calls.fullgraph, will_rerun)
    outline.plans, outline.history = [*calls.cache.reasons], calls.history.lines()
    with threads.plan_lock:
        outline.mode, outline.why = calls.verdict(Arguments(args, kwargs), outline) or (outline.mode, outline.why)
    return Report(outline)


def outline_of(
    function: Callable[..., Any], args: Any, kwargs: Any, varying: frozenset[Site], fullgraph: bool, will_rerun: bool
) -> Outline:
    """Its `mode` is that of a call that comes again and again, in the same state."""
    call, watches, traces = Arguments(args, kwargs), list[Watch](), list[NamingTrace]()
    try:
        for _ in range(2):  # the first call may set something up, as an optimizer does its state
            watches.append(watch := Watch.of_call(function, call.objects, thorough=True))
            for given in (*call.containers, *call.tensors):
                watch.also_undo(given)
            traces.append(trace := NamingTrace(varying, watch))
            trace.fullgraph, trace.will_rerun = fullgraph, will_rerun
            can_undo = _dry_run(trace, call, function, args, kwargs)
            if not (can_undo and watch.refusal and {*map(is_first_use, watch.changes())} == {True}):
                break
    finally:
        for watch in reversed(watches):
            watch.undo("user", "library")
    for each in reversed(traces):
        each.let_go()
    outline, refusal = trace.outline, watches[-1].refusal
    outline.mode, outline.why = ("re-run", [refusal]) if refusal else ("replay", [])
    if trace.pauses:
        outline.mode = "pause"
        counts = Counter(filter(None, trace.pauses))
        outline.why = [f"{why} ({count} times)" if count > 1 else why for why, count in counts.items()]
    return outline


def _dry_run(trace: NamingTrace, call: Arguments, function: Any, args: Any, kwargs: Any) -> bool:
    """Has the watch seen all that the function did?"""
    trace.arguments, is_watched = call.tensors, []

    def ended(*end: Any) -> None:
        is_watched.append(trace.watch is not None and not trace.watch.refusal)
        recipe_for(trace, call, (args, kwargs), *end)

    trace.call(lambda: function(*args, **kwargs), ended)
    return any(is_watched)
