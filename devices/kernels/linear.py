"""Eager mode's kernels for `linear` and its gradient. Each is one op, where the decomposition has five to eight.

They are array code around the products of products.py, which add the bias as they store their results.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import Meta, dtypes
from minigrad.base.dtypes import QUIET
from minigrad.core import DEVICES, modes
from minigrad.devices.cpu import runtime
from minigrad.devices.cuda.launch import packed
from minigrad.devices.kernels import casts, columns, matmul, parts, products
from minigrad.plugins.kernel import Kernel

Product = Callable[..., Any]  # (a, b, bias, the result's dtype)
_PARTS = frozenset(["matmul", "add", "cast", "sum"])


def _accepts(first: Meta, *others: Meta | None, **attrs: Any) -> bool | str:
    given = [x for x in (first, *others) if x is not None]
    if not all(x.numel < 2**31 and 0 not in x.shape[1:] and x.shape != (0,) for x in given):
        return "an input has no columns, or has 2^31 elements or more"
    if modes.disabled and not modes.disabled.isdisjoint(first.device.kernels["matmul"]):
        return "a kernel of matmul is switched off"
    return parts.can_replace(first.device, _PARTS)


def _product_on_cpu(a: Any, b: Any, bias: Any = None, out_dtype: Any = None) -> Any:
    """It chooses as `matmul` does. The operands are not 16-bit floats, so the result has their dtype."""
    if products.suits_c(len(a), len(b), b.shape[1], a.itemsize) and runtime.usable():
        return products.in_c(a, b, bias)
    out = QUIET.copy().run(np.matmul, a, b)
    return out if bias is None else QUIET.copy().run(np.add, out, bias, out)


def _product_on_gpu(a: Any, b: Any, bias: Any = None) -> Any:
    if bias is None:
        return products.in_cublas(a, b)
    if matmul.cublas_adds(len(b), b.shape[1], a.itemsize):
        return products.in_cublas(a, b, packed(bias))
    wide = dtypes.widened(dtypes.from_numpy(a.dtype)).numpy
    return (products.in_cublas(a, b, None, wide) + bias.astype(wide, copy=False)).astype(a.dtype, copy=False)


def _linear(product: Product, x: Any, weight: Any, bias: Any) -> Any:
    if x.ndim == 2:
        return product(x, weight.T, bias)
    return product(x.reshape(-1, x.shape[-1]), weight.T, bias).reshape(*x.shape[:-1], len(weight))


def _linear_grad(product: Product, summed: Any, g: Any, x: Any, weight: Any, *, wanted: Any) -> list[Any]:
    rows, found = g if g.ndim == 2 else g.reshape(-1, g.shape[-1]), []
    if wanted[0]:
        dx = product(rows, weight, None, wanted[0].numpy)
        found.append(dx if g.ndim == 2 else dx.reshape(*g.shape[:-1], weight.shape[1]))
    if wanted[1]:
        found.append(product(rows.T, x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), None, wanted[1].numpy))
    if wanted[2]:
        found.append(summed(rows, g.shape[-1:], wanted[2].numpy))
    return found


def _autocast_linear(x: Any, weight: Any, bias: Any) -> list[Any]:
    is_cast = x.itemsize == 2
    cast = casts.cast_all([x, weight, bias][is_cast : 2 if bias is None else 3], dtypes.bfloat16)
    x, weight, bias, *_ = [x, *cast, None] if is_cast else [*cast, None]
    return [x, weight, _linear(_product_on_gpu, x, weight, bias)]


def _add(op: str, device: str, run: Callable[..., Any]) -> None:
    takes = dtypes.FLOATS if device == "cuda" else (dtypes.float32, dtypes.float64)
    Kernel(op, DEVICES[device], "products", run, takes, (_accepts,), "never").add()


_add("linear", "cpu", functools.partial(_linear, _product_on_cpu))
_add("linear", "cuda", functools.partial(_linear, _product_on_gpu))
_add("linear_grad", "cpu", functools.partial(_linear_grad, _product_on_cpu, columns.summed_on_cpu))
_add("linear_grad", "cuda", functools.partial(_linear_grad, products.in_cublas, columns.summed))
_add("autocast_linear", "cuda", _autocast_linear)
