"""How the calls of a compiled function have gone, and why each plan was built. `explain` prints this."""

from collections import Counter, deque
from typing import Any

from minigrad.base import place, printable
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler import Node
from minigrad.jit.arguments import Arguments
from minigrad.jit.tracing.pending import Subgraph


class History:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by the way that a call can go, such as "replayed"
        self.causes: dict[str, str] = {}  # the latest for each way
        self.refusal = ""  # of the last watch
        self.obstacle = ""  # to the last replay that was tried
        self.changing = ""  # which argument differed between the last two calls that were traced
        self.builds, self.reasons = 0, deque[str](maxlen=64)  # how many plans were built, and why the last ones were
        self._last: tuple[Any, ...] = ()

    def built(self, why: str) -> None:
        self.builds += 1
        self.reasons.append(why)

    def note(self, way: str, cause: str) -> None:
        self.counts[way] += 1
        self.causes[way] = cause or self.causes.get(way, "")

    def news_in(self, arguments: Arguments) -> str:
        """Which argument sets this call apart from the one that was last traced?"""
        last, self._last, self.changing = self._last, arguments.tree, ""
        for i, (old, new) in enumerate(zip(last[1:], arguments.tree[1:], strict=False)):
            if old != new and last[0] == arguments.tree[0]:
                name, old, new = (i + 1, old, new) if i < arguments.tree[0] else (f"`{new[0]}`", old[1], new[1])
                shown = [_plain_value(x) for x in (old, new)]
                how = f" from {shown[0]} to {shown[1]}" if all(shown) else ""
                self.changing = printable(f"its argument {name} has changed{how}")
                return self.changing
        return "it was the first call with such arguments"

    def lines(self) -> list[str]:
        causes = {way: f". For example: {cause}" for way, cause in self.causes.items()}
        return [f"{count:,} {way}{causes.get(way, '')}" for way, count in self.counts.most_common()]


def _plain_value(part: Any) -> str:
    """The text of a number or a string in `Arguments.tree`."""
    is_plain = type(part) is tuple and len(part) == 2 and part[1] in (bool, int, float, str)
    return f"{part[0][1]!s:.40}" if is_plain else ""


def new_shapes(arguments: Arguments) -> str:
    shapes = ", ".join(str(x.meta) for x in arguments.tensors[:4])
    return f"the shapes of its arguments ({shapes}) have not come often enough to earn a plan"


def difference(old: list[Node], new: list[Node]) -> tuple[int, str]:
    """How many nodes two pieces begin with in common, and how the new one differs after those."""
    for i, (a, b) in enumerate(zip(old, new, strict=False)):
        at, name = place(b.origin.source), b.origin.name
        before, now = (", ".join(str(x) for x in node.metas if x is not None) for node in (a, b))
        if a.op is not b.op:
            how = "otherwise" if a.origin.name == name else f"in place of {a.origin.name}"
            return i, f"{at} calls {name} {how}"
        if type(b) is not Subgraph and before != now:
            return i, f"{name} at {at} gets {now} in place of {before}"
        if type(b) is not Subgraph and fingerprint(a.attrs) != fingerprint(b.attrs):
            key = next((key for key, x in b.attrs.items() if fingerprint(a.attrs.get(key)) != fingerprint(x)), "")
            return i, f"{name} at {at} has another {key or 'setting'}"
    if len(old) < len(new):
        return len(old), f"it goes on to call {new[len(old)].origin.name} at {place(new[len(old)].origin.source)}"
    if len(new) < len(old):
        return len(new), f"it ends before {old[len(new)].origin.name} at {place(old[len(new)].origin.source)}"
    return len(new), "the same ops, but other tensors are kept or want a gradient, or the thread or kernels differ"
