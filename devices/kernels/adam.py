"""Adam's update of a small weight, in NumPy. As thirty ops, it would cost more to dispatch than to compute.

It gives the bits of generated code, so it makes no difference at which step an optimizer changes to that. NumPy's own
`expm1` may round otherwise, so this calls the C library's.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from minigrad.base import Meta
from minigrad.devices.kernels.generated import LEAST_ELEMENTS, can_replace_parts
from minigrad.ops.update import adam
from minigrad.plugins import register_kernel

_EXPM1 = {
    size: ctypes.CFUNCTYPE(kind, kind)((name, ctypes.CDLL(None)))
    for size, name, kind in ((4, "expm1f", ctypes.c_float), (8, "expm1", ctypes.c_double))
}
_NUMPY = SimpleNamespace(sqrt=np.sqrt, maximum=np.maximum, expm1=lambda x: type(x)(_EXPM1[x.itemsize](x)))


def _accepts(*inputs: Any, **settings: Any) -> bool | str:
    if sum(x.numel for x in inputs if type(x) is Meta) >= LEAST_ELEMENTS:
        return "it takes small weights"
    return can_replace_parts(inputs[0].device)


@np.errstate(all="ignore")
def _adam(*inputs: Any, eps: float, decay: float, **settings: Any) -> tuple[Any, ...]:
    return adam(_NUMPY, *inputs, eps=float(eps), decay=float(decay), **settings)


register_kernel("adam", "cpu", _adam, accepts=_accepts, in_compiled="never", name="NumPy")
