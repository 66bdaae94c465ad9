"""all_reduce: combine an array, element by element, with those of the other ranks.

The compiler takes every op to be pure, so it could drop, share or reorder these, and differently on each rank. To
prevent that, a call takes a counter and gives the next one. The counter is state, so calls keep their number and order.
"""

from typing import Any

import numpy as np

from minigrad.base import dtypes, ranks
from minigrad.core import DEVICES, Device
from minigrad.memory.copying import from_data
from minigrad.ops.common import require_real
from minigrad.ops.define import Meta, Sample, Tensor, apply, primitive
from minigrad.plugins import untraced

_turns: dict[Device, Tensor] = {}


def reduced(x: Tensor, op: str = "sum") -> Tensor:
    """MPI works on the host's memory, so that is where a tensor goes, unless its device has a kernel. No gradient."""
    device = x.device if x.device.kernels.get("all_reduce") or not x.device.holds_data else DEVICES["cpu"]
    if device not in _turns:
        with untraced():  # state, which outlives a trace
            _turns[device] = from_data(0, dtypes.int64, device)
    result, turn = apply("all_reduce", x.detach().to(device), _turns[device], op=op)
    _turns[device].copy_(turn)
    return result.to(x.device)


@primitive("all_reduce", dtypes=dtypes.REALS, samples=[Sample((2, 3), call=reduced)])
class AllReduce:
    def infer_meta(x: Meta, turn: Meta, *, op: str) -> tuple[Meta, Meta]:
        require_real("all_reduce", x)
        if op not in ranks.OPERATIONS:
            raise ValueError(f"all_reduce: op must be one of {', '.join(ranks.OPERATIONS)}, got {op!r}")
        return x, turn

    def forward(x: np.ndarray, turn: np.ndarray, *, op: str) -> tuple[Any, Any]:
        result = ranks.world.all_reduce(x, op)
        if op in ("min", "max") and x.dtype.kind == "f":  # MPI would keep a NaN on some ranks and drop it on others
            result = np.where(ranks.world.all_reduce(np.isnan(x).astype(np.uint8), "max"), np.nan, result)
        return result, turn + 1
