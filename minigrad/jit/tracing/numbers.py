"""A Python number that changes from call to call becomes a tensor, so that one plan serves all its values.

At first every number is written into the kernels, where it is cheapest. When two calls make the same ops on the same
shapes but with other numbers, the places where they differ are noted: a line of the user's, and an op. From then on
the numbers at those *sites* are *lifted*: `x * 0.3` is traced as `x * t`, where the tensor `t` is an input of the plan.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from minigrad.autograd.nodes import is_in_rule
from minigrad.base import Meta, Source, dtypes
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler import Node
from minigrad.core import OPS, Call, Op, Tensor, Value, aliasing, dispatch, modes, user_line
from minigrad.core.prepare import prepare
from minigrad.jit.proof.floats import FloatUses
from minigrad.jit.tracing.pending import Subgraph, temporarily
from minigrad.memory import layouts
from minigrad.plugins import Checkpoint

Site = tuple[Source, str]


def numbers_in(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Any]:
    """The numbers in a call that could be lifted."""
    if op.kind in ("fill", "constant"):
        return [attrs["value" if op.kind == "fill" else "array"]]
    if op.built_in and (op.kind == "elementwise" or (op.pointwise and op.casts)):
        return [x for x in inputs if isinstance(x, (np.generic, int, float))]
    return [x for x in attrs.values() if isinstance(x, float)] if op.composite and op.built_in else []


def changed_sites(old: list[Node], new: list[Node]) -> set[Site]:
    """Where two lists of the same ops have different numbers."""
    sites = set()
    for a, b in zip(old, new, strict=True):
        if [x.meta for x in a.outputs] != [x.meta for x in b.outputs]:
            return set()  # a number such as 1 / length changes with the shapes, which need another plan anyway
        if type(b) is not Subgraph and len({fingerprint(numbers_in(x.op, x.inputs, x.attrs)) for x in (a, b)}) > 1:
            sites.add((b.origin.source, b.op.name))
    return sites


class Lifter:
    """Lifts the numbers of one call."""

    def __init__(self, varying: frozenset[Site], floats: FloatUses | None) -> None:
        self._varying, self._floats = varying, floats
        self.ops: Container[str] = {name for _, name in varying}  # inside a lifted composite, all of OPS
        self.values: dict[Any, Value] = {}  # those that stand for numbers

    def lift(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any], is_inside: bool) -> Any:
        """Make the call with tensors in place of its numbers, and return its result. None if they do not vary."""
        op, attrs = call.op, call.attrs
        if not numbers_in(op, inputs, attrs):
            return None
        site = user_line(), op.name
        if self.ops is not OPS and (is_inside or (modes.source and is_in_rule()) or site not in self._varying):
            return None
        if op.composite and not op.casts:  # a checkpoint's second run must make the same tape, traced or not
            return None if Checkpoint.current() else self._lift_inside(call, given, inputs)
        shape, dtype, device = call.metas[0]

        def holding(array: np.ndarray) -> Tensor:
            # The layers of a model share a tensor. A schedule's rates are few, and equal only now and then.
            key = (site, array.dtype, array.tobytes(), device) if inputs else len(self.values)
            if key not in self.values:
                data = device.from_numpy(array) if device.holds_data else None
                self.values[key] = Value(data, Meta(array.shape, dtypes.from_numpy(array.dtype), device))
            if self._floats is not None:
                self._floats.lifted(op.name, given, self.values[key])
            return Tensor._of(self.values[key], None)

        def as_tensor(x: Any) -> Any:
            if not isinstance(x, (np.generic, int, float)):
                return x
            return holding(np.array(x if isinstance(x, np.generic) else dtypes.scalar(x, dtype)))

        if op.kind == "constant":
            return holding(attrs["array"]).clone()
        if op.kind == "fill":
            number = holding(np.array(dtypes.scalar(attrs["value"], dtypes.widened(dtype))))
            return dispatch.apply("expand", number.to(dtype), shape=shape).clone()
        prepared = prepare(op, lifted := tuple(map(as_tensor, inputs)), attrs)
        return dispatch.finish(prepared, lifted) if prepared.call.metas == call.metas else None

    def _lift_inside(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> Any:
        """A composite's setting, such as dropout's `p`, turns into the numbers of the ops inside it."""
        with temporarily(self, "ops", OPS):
            results = tuple(aliasing.snapshot(x, modes.grad) for x in dispatch.decompose(call, inputs, modes.grad))
        metas = call.op.infer_meta(*[x.meta if isinstance(x, Tensor) else x for x in inputs], **call.attrs)
        return layouts.laid_out_like(results[0], given if call.op.pointwise else ()) if type(metas) is Meta else results
