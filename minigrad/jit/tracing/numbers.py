"""A Python number that changes from call to call becomes a tensor, so that one plan serves all its values.

At first every number is written into the kernels, where it is cheapest. When two calls make the same ops on the same
shapes but with other numbers, the places where they differ are noted: a line of the user's, and an op. From then on
the numbers at those places are `lifted`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.fingerprint import fingerprint
from minigrad.base.meta import Meta
from minigrad.base.source import Source
from minigrad.compiler.graph import Node
from minigrad.core import dispatch
from minigrad.core.device import Device
from minigrad.core.op import Op
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value
from minigrad.jit.tracing.pending import Subgraph

Site = tuple[Source, str]


def numbers_in(op: Op, inputs: Any, attrs: dict[str, Any]) -> list[Any]:
    """Those of a call that can be lifted."""
    if op.kind in ("fill", "constant"):
        return [attrs["value" if op.kind == "fill" else "array"]]
    if op.built_in and (op.kind == "elementwise" or op.name == "clip"):
        return [x for x in inputs if isinstance(x, (np.generic, int, float))]
    return [x for x in attrs.values() if isinstance(x, float)] if op.composite and op.built_in else []


def changed_sites(old: list[Node], new: list[Node]) -> set[Site]:
    """Both lists have the same ops."""
    sites = set()
    for a, b in zip(old, new, strict=True):
        if [x.meta for x in a.outputs] != [x.meta for x in b.outputs]:
            return set()  # a number such as 1 / length changes with the shapes, which need another plan anyway
        if type(b) is not Subgraph and len({fingerprint(numbers_in(x.op, x.inputs, x.attrs)) for x in (a, b)}) > 1:
            sites.add((b.origin.source, b.op.name))
    return sites


class Lifter:
    """Makes the tensors for one call."""

    def __init__(self) -> None:
        self.values: dict[Any, Value] = {}

    def lifted(
        self, site: Site, op: Op, inputs: Any, attrs: dict[str, Any], told: Callable[[Value], None] | None
    ) -> tuple[tuple[Any, ...], Any]:
        """The inputs for the call, or else its result. `told` is called with each Value that stands for a number."""

        def holding(array: np.ndarray, device: Device) -> Tensor:
            # The layers of a model share a tensor. A schedule's rates are few, and equal only now and then.
            key = (site, array.dtype, array.tobytes(), device) if inputs else len(self.values)
            if key not in self.values:
                data = device.from_numpy(array) if device.holds_data else None
                self.values[key] = Value(data, Meta(array.shape, dtypes.from_numpy(array.dtype), device))
            if told is not None:
                told(self.values[key])
            return Tensor._of(self.values[key], None)

        if op.kind == "constant":
            return inputs, holding(attrs["array"], attrs["meta"].device).clone()
        if op.kind == "fill":
            shape, dtype, device = op.infer_meta(**attrs)
            number = holding(np.array(dtypes.scalar(attrs["value"], dtypes.widened(dtype))), device)
            return inputs, dispatch.apply("expand", number.to(dtype), shape=shape).clone()
        meta = op.infer_meta(*[x.meta if isinstance(x, Tensor) else x for x in inputs], **attrs)

        def tensor(x: Any) -> Any:
            if not isinstance(x, (np.generic, int, float)):
                return x
            array = np.array(x) if isinstance(x, np.generic) else np.array(dtypes.scalar(x, meta.dtype))
            return holding(array, meta.device)

        lifted = tuple(map(tensor, inputs))
        is_alike = op.infer_meta(*[x.meta if isinstance(x, Tensor) else x for x in lifted], **attrs) == meta
        return lifted if is_alike else inputs, None
