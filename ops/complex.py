"""Complex tensors: making one, and its views, which are its parts, its conjugate, and its numbers as pairs of floats.

The views alias as in PyTorch, though their data is a copy. A layout counts elements, and a complex one is two floats.
"""

import functools
from typing import Any

import numpy as np

from minigrad.base import Layout, NotStridedError, dtypes
from minigrad.core import aliasing
from minigrad.memory import layouts
from minigrad.methods.publish import public
from minigrad.ops.common import require_floating, require_tensors
from minigrad.ops.define import Meta, Sample, Shape, Tensor, apply, primitive
from minigrad.ops.elementwise import broadcast_meta
from minigrad.ops.pointwise import complex
from minigrad.ops.views import cat

_PARTS = (dtypes.float32, dtypes.float64)
_view = functools.partial(primitive, dtypes=dtypes.COMPLEXES, saves="nothing", samples=[Sample((3, 2))])


@primitive("complex", saves="nothing", dtypes=_PARTS)
class Complex:
    def infer_meta(real: Meta, imag: Meta) -> Meta:
        require_floating("complex", real=real, imag=imag)
        if real.dtype in dtypes.FLOATS16 or imag.dtype is not real.dtype:
            got = f"{real.dtype} and {imag.dtype}"
            raise TypeError(f"complex: the parts must both be float32 or both float64, got {got}")
        return broadcast_meta("complex", real, imag).with_dtype(dtypes.promote_types(real.dtype, dtypes.complex64))

    def forward(xp: Any, real: Any, imag: Any) -> Any:
        """No arithmetic: `real + imag * 1j` has a NaN real part where `imag` is infinite."""
        pairs = xp.ascontiguousarray(xp.stack(xp.broadcast_arrays(real, imag), -1))
        return pairs.view(np.promote_types(pairs.dtype, np.complex64))[..., 0]

    backward = lambda ctx, g: (g.real, g.imag)
    samples = [Sample((2, 1), (3,))]


def _part_meta(op: str, x: Meta) -> Meta:
    require_tensors(op, x=x)
    if not x.dtype.is_complex:
        raise TypeError(f"{op}: expected a complex tensor, got {x}")
    return x.with_dtype(dtypes.float32 if x.dtype is dtypes.complex64 else dtypes.float64)


def _in_floats(layout: Layout, offset: int = 0, pairs: int = 1) -> Layout:
    return Layout.of([*((size, 2 * stride) for size, stride in layout.runs), (pairs, 1)], 2 * layout.offset + offset)


@_view("real", infer_meta=functools.partial(_part_meta, "real"))
class Real:
    forward = lambda xp, x: x.real.copy()
    backward = lambda ctx, g: g
    relayout = lambda layout, shape: _in_floats(layout)
    write_back = lambda base, new: complex(new, base.imag)


@_view("imag", infer_meta=functools.partial(_part_meta, "imag"))
class Imag:
    forward = lambda xp, x: x.imag.copy()
    backward = lambda ctx, g: g * 1j
    relayout = lambda layout, shape: _in_floats(layout, offset=1)
    write_back = lambda base, new: complex(base.real, new)


@_view("conj", infer_meta=lambda x: _part_meta("conj", x).with_dtype(x.dtype))
class Conj:
    forward = lambda xp, x: xp.conj(x)
    backward = lambda ctx, g: g.conj()
    relayout = lambda layout, shape: layout
    write_back = lambda base, new: new.conj()


@_view("view_as_real", composite=True)
class ViewAsReal:
    infer_meta = lambda x: _part_meta("view_as_real", x).with_shape((*x.shape, 2))
    forward = lambda x: cat([x.real.unsqueeze(-1), x.imag.unsqueeze(-1)], -1)
    relayout = lambda layout, shape: _in_floats(layout, pairs=2)
    write_back = lambda base, new: apply("view_as_complex", new)


@_view("view_as_complex", composite=True, dtypes=_PARTS)
class ViewAsComplex:
    def infer_meta(x: Meta) -> Meta:
        require_tensors("view_as_complex", x=x)
        if x.shape[-1:] != (2,):
            raise ValueError(f"view_as_complex: the last axis must have size 2, got shape {x.shape}")
        if x.dtype not in _PARTS:
            raise TypeError(f"view_as_complex: the parts must both be float32 or both float64, got {x.dtype}")
        return Meta(x.shape[:-1], dtypes.complex64 if x.dtype is dtypes.float32 else dtypes.complex128, x.device)

    forward = lambda x: complex(*x.unbind(-1))
    write_back = lambda base, new: apply("view_as_real", new)

    def relayout(layout: Layout, shape: Shape) -> Layout:
        if 0 in shape:
            return layout
        *outer, pair = layout.split(shape)
        runs = [run for axis in outer for run in axis]
        if pair != [(2, 1)] or layout.offset % 2 or any(stride % 2 for _, stride in runs):
            raise NotStridedError
        return Layout.of([(size, stride // 2) for size, stride in runs], layout.offset // 2)


@public
def view_as_real(input: Tensor) -> Tensor:
    """A view with one more axis, which holds the real and the imaginary part."""
    return aliasing.as_view(apply("view_as_real", input), input, "view_as_real", {})


@public
def view_as_complex(input: Tensor) -> Tensor:
    """A view whose numbers are the pairs along the last axis. It is a copy if those do not lie side by side."""
    result = apply("view_as_complex", input)
    try:
        ViewAsComplex.relayout(layouts.layout(input), input.shape)
    except NotStridedError:  # which PyTorch refuses
        return result
    return aliasing.as_view(result, input, "view_as_complex", {})
