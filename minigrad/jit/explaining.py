"""`explain`: how a call would go and why, from a dry run of it and from the function's earlier calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from minigrad.base.text import printable
from minigrad.compiler.explain import Outline
from minigrad.jit.naming import NamingTrace
from minigrad.jit.numbers import Site
from minigrad.jit.proof import is_first_use, recipe_for
from minigrad.jit.signature import Signature
from minigrad.jit.watch import Watch


class History:
    """How a function's calls have gone."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.causes: dict[str, str] = {}  # the latest for each way that a call can go
        self.refusal = ""  # of the last watch
        self.changing = ""  # the argument that was another in each of the last calls that were traced
        self._last: tuple[Any, ...] = ()

    def note(self, way: str, cause: str) -> None:
        self.counts[way] += 1
        self.causes[way] = cause or self.causes.get(way, "")

    def news_in(self, call: Signature) -> str:
        """Which argument sets this call apart from the one that was last traced?"""
        last, self._last, self.changing = self._last, call.tree, ""
        for i, (old, new) in enumerate(zip(last[1:], call.tree[1:], strict=False)):
            if old != new and last[0] == call.tree[0]:
                name, old, new = (i + 1, old, new) if i < call.tree[0] else (f"`{new[0]}`", old[1], new[1])
                shown = [_plain_value(x) for x in (old, new)]
                how = f" from {shown[0]} to {shown[1]}" if all(shown) else ""
                self.changing = printable(f"its argument {name} has changed{how}")
                return self.changing
        return "it was the first call with such arguments"

    def lines(self) -> list[str]:
        causes = {way: f". For example: {cause}" for way, cause in self.causes.items()}
        return [f"{count:,} {way}{causes.get(way, '')}" for way, count in self.counts.most_common()]


def _plain_value(part: Any) -> str:
    """Of a number or a string in a Signature's tree."""
    is_plain = type(part) is tuple and len(part) == 2 and part[1] in (bool, int, float, str)
    return f"{part[0][1]!s:.40}" if is_plain else ""


def new_shapes(call: Signature) -> str:
    shapes = ", ".join(str(x.meta) for x in call.tensors[:4])
    return f"the shapes of its arguments ({shapes}) have not come often enough to earn a plan"


def outline_of(
    function: Callable[..., Any], args: Any, kwargs: Any, varying: frozenset[Site], fullgraph: bool, will_rerun: bool
) -> Outline:
    """Its `mode` is that of a call that comes again and again, in the same state."""
    call, watches, traces = Signature(args, kwargs), list[Watch](), list[NamingTrace]()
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


def _dry_run(trace: NamingTrace, call: Signature, function: Any, args: Any, kwargs: Any) -> bool:
    """Has the watch seen all that the function did?"""
    trace.arguments, is_watched = call.tensors, []

    def ended(*end: Any) -> None:
        is_watched.append(trace.watch is not None and not trace.watch.refusal)
        recipe_for(trace, call, (args, kwargs), *end)

    trace.call(lambda: function(*args, **kwargs), ended)
    return any(is_watched)
