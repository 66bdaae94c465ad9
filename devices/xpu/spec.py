"""What the emulated machine is: its sizes, its cost model, and each generation's op list."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass, fields
from typing import Any

from minigrad.base import DType, dtypes
from minigrad.base.dtypes import bfloat16, float16, float32, int32, int64
from minigrad.core import OPS

CLUSTERS, CORES_IN_A_CLUSTER = {"kl2": 8, "kl3": 12}, 64

# Modelled time is launches and bytes; arithmetic is free. The bandwidth of global memory is the figure reported
# for kl2. The other three, and using the same four for kl3, are ASSUMPTIONS.
BYTES_A_SECOND = {"global": 512e9, "l3": 2048e9, "host": 32e9}
LAUNCH_SECONDS = 5e-6


@dataclass(frozen=True)
class Spec:
    generation: str = "kl3"
    global_bytes: int = 2 << 30  # taken from the host only as it is used
    l3_bytes: int = 64 << 20  # reported for kl2
    local_bytes: int = 8 << 10  # of each core; an ASSUMPTION

    def __post_init__(self) -> None:
        if not isinstance(self.generation, str) or self.generation not in CLUSTERS:
            raise ValueError(f"xpu: generation must be 'kl2' or 'kl3', got {self.generation!r}")
        for name, least in (("global_bytes", 1), ("l3_bytes", 0), ("local_bytes", 1)):
            given = getattr(self, name)
            if isinstance(given, bool) or not hasattr(given, "__index__"):
                raise TypeError(f"xpu: {name} must be a whole number of bytes, got {given!r}")
            if given < least:
                raise ValueError(f"xpu: {name} must be at least {least}, got {given}")
            object.__setattr__(self, name, operator.index(given))

    @property
    def cores(self) -> int:
        return CLUSTERS[self.generation] * CORES_IN_A_CLUSTER

    @staticmethod
    def from_environment() -> Spec:
        settings: dict[str, Any] = {}
        for field in fields(Spec):
            if text := os.environ.get(variable := f"MINIGRAD_XPU_{field.name.upper()}", "").strip():
                settings[field.name] = int(text) if text.isdecimal() else text
                try:
                    Spec(**settings)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{variable}: {str(error).removeprefix('xpu: ')}") from None
        return Spec(**settings)


# The op list. Cores move elements of any dtype, but have no float64 or complex arithmetic.

ARITHMETIC = (dtypes.bool_, *dtypes.INTEGERS, float16, bfloat16, float32)
ELEMENTWISE = tuple(name for name, op in OPS.items() if op.built_in and op.kind == "elementwise")
REDUCTIONS = ("sum", "amax", "amin")
VIEWS = ("reshape", "permute", "expand", "flip", "slice")

_KL2: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys((*ELEMENTWISE, *REDUCTIONS, "iota", "matmul", "add_rows", "topk"), ARITHMETIC),
    **dict.fromkeys((*VIEWS, "full", "cat", "take_rows", "put_rows"), dtypes.ALL),
    **dict.fromkeys(("partial_concat", "partial_concat_grad", "topk_grad"), dtypes.ALL),
    **dict.fromkeys(("rope", "rope_grad", "fused_layer_norm"), (float32, float16, bfloat16)),
    "weight_only_linear": (float32,),
    "clip": (float32, float16, int32, int64),
    "clip_grad": (float32, int32, int64),
}
_KL3 = _KL2 | {"clip": (*_KL2["clip"], bfloat16), "clip_grad": (*_KL2["clip_grad"], float16, bfloat16)}
OP_LIST = {"kl2": _KL2, "kl3": _KL3}
