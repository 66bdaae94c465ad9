"""A few small calls of every built-in op, for `check_device`. Together with their gradients they reach all ops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import DType
from minigrad.core.dispatch import apply
from minigrad.core.op import OPS
from minigrad.core.tensor import Tensor
from minigrad.nn import functional as F
from minigrad.ops import functions
from minigrad.ops.collective import reduced
from minigrad.ops.partial_concat import partial_concat
from minigrad.ops.random import uniform
from minigrad.ops.rope import rope


class Sample(NamedTuple):
    op: str
    function: Callable[..., Any]
    #: A shape stands for random numbers in the dtype under test, a list for those floats in it, an array for itself.
    inputs: tuple[Any, ...]
    positive: bool = False


_IDS, _MASK, _KEY = np.array([[2, 0], [2, 1]]), np.array([True, False, True]), np.array(-(7**21))
_ROWS_AND_WEIGHTS = (2, 4), (4,), (4,), (2, 4)
_BINARY = "add sub mul div floor_divide remainder pow maximum minimum eq ne lt le bitwise_and bitwise_or bitwise_xor"
_UNARY = "neg abs floor exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid relu silu bitwise_not real imag conj"
_POSITIVE = ("div", "pow", "log", "log1p", "sqrt", "rsqrt")


def _assigned(table: Tensor, key: Any, rows: Tensor) -> Tensor:
    table = table.clone()
    table[key] = rows
    return table


def _adam(weight: Tensor, gradient: Tensor, lr: Tensor, mean: Tensor) -> tuple[Tensor, ...]:
    settings = {"betas": (0.8, 0.9), "eps": 0.01, "decay": 0.1, "decoupled": True, "maximize": False}
    return apply("adam", weight, gradient, lr, functions.ones_like(lr), mean, mean * mean + 1, **settings)


def _every_sample() -> Iterator[Sample]:
    for op in _BINARY.split():
        yield Sample(op, functools.partial(apply, op), ((2, 1, 3), (2, 3)), op in _POSITIVE)
        yield Sample(op, lambda x, op=op: apply(op, x, x.dtype is dtypes.bool_ or 3), ((),), op in _POSITIVE)
    for op in _UNARY.split():
        yield Sample(op, functools.partial(apply, op), ((2, 3),), op in _POSITIVE)
    for op in ("sum", "mean", "amax", "amin", "argmax", "argmin"):
        yield Sample(op, lambda x, op=op: [getattr(x, op)(dim) for dim in (None, 0, -1)], ((2, 3, 2),))
    others: list[tuple[Any, ...]] = [
        ("add", operator.add, (0, 3), (3,)),
        ("sum", lambda x: x.sum(0), (0, 3)),
        ("integer_power", lambda x: x**3, (2, 3)),
        ("gelu", F.gelu, (2, 3)),
        ("complex", functools.partial(apply, "complex"), (2, 1), (3,)),
        ("view_as_complex", functools.partial(apply, "view_as_complex"), (3, 2)),
        ("view_as_real", functools.partial(apply, "view_as_real"), (3,)),
        ("where", functions.where, _MASK, (2, 3), (3,)),
        ("cast", lambda x: [x.clone(), x.float(), x.abs().long() if x.dtype in dtypes.REALS else x], (2, 3)),
        ("full", lambda x: functions.full_like(x, 1), (2, 3)),
        ("iota", lambda x: functions.arange(5, dtype=x.dtype), ()),
        ("reshape", lambda x: [x.reshape(3, 4), x.T.reshape(-1)], (2, 3, 2)),
        ("permute", lambda x: x.permute(1, 2, 0), (2, 3, 2)),
        ("expand", lambda x: x.expand(2, 2, 3), (2, 1)),
        ("flip", lambda x: x.flip(0, 2), (2, 3, 2)),
        ("slice", lambda x: [x[:, 1:], x[1, ::2], x[:, 3:]], (2, 3)),
        ("split", lambda x: x.split([1, 2], 1), (2, 3)),
        ("cat", lambda *xs: functions.cat(xs, 1), (2, 1), (2, 0), (2, 3)),
        ("overwrite", lambda x, new: _assigned(x, 1, new), (2, 3), (3,)),
        ("take_rows", operator.getitem, (3, 2), _IDS),
        ("put_rows", _assigned, (3, 2), _IDS[0], (2, 2)),
        ("pick", operator.getitem, (3, 2), np.array(1)),
        ("gather", lambda x, at: x.gather(1, at), (2, 3), _IDS),
        ("embedding", F.embedding, _IDS, (3, 2)),
        ("matmul", operator.matmul, (2, 1, 2, 3), (2, 3, 2)),
        ("matmul", operator.matmul, (2, 0), (0, 3)),
        ("linear", F.linear, (2, 3), (2, 3), (2,)),
        ("softmax", lambda x: x.softmax(0), (3, 2)),
        ("log_softmax", lambda x: x.log_softmax(1), (2, 3)),
        ("rms_norm", lambda x, w: F.rms_norm(x, (4,), w, 1e-3), (2, 4), (4,)),
        ("layer_norm", lambda x, w, b: F.layer_norm(x, (4,), w, b, 1e-3), (2, 4), (4,), (4,)),
        ("fused_layer_norm", lambda x, w, b, r: F.fused_layer_norm(x, w, b, bias=b, residual=r), *_ROWS_AND_WEIGHTS),
        ("weight_quantize", lambda w: [*F.weight_quantize(w), *F.weight_quantize(w, 4, 2)], [[2.0, -0.3, 0.7, 1.9]]),
        ("weight_only_linear", F.weight_only_linear, (2, 3), np.array([[3, -7, 0], [1, 2, -1]], np.int8), (2,), (2,)),
        ("weight_only_linear", F.weight_only_linear, (4,), np.array([[0x7F, 0x92]], np.uint8), (1, 2)),
        ("cached_attention", functools.partial(apply, "cached_attention", scale=0.5), *[(2, 2, 1, 4)] * 3, _IDS),
        ("cross_entropy", F.cross_entropy, (2, 3), _IDS[0]),
        ("total_norm", functools.partial(apply, "total_norm", order=2.0), (2, 3), (2,)),
        ("adam", _adam, (3,), (3,), (), (3,)),
        ("all_reduce", reduced, (2, 3)),
        ("uniform", lambda key: uniform(apply("draw_key", key), (2, 3)), _KEY),
        ("dropout", functools.partial(apply, "dropout", p=0.4), (2, 4), _KEY),
        ("attention", functools.partial(F.scaled_dot_product_attention, is_causal=True), *[(1, 3, 2)] * 3),
        ("rope", functools.partial(rope, pairing="half"), (1, 3, 2, 4), (1, 3, 1, 4), (1, 3, 1, 4)),
        ("rope", lambda x, s, c, at: rope(x, sin=s, cos=c, position_ids=at), (2, 2, 1, 4), (3, 4), (3, 4), _IDS),
        ("clip", lambda x: x.clip(0, 1), (2, 4)),
        ("clip", Tensor.clip, (2, 3), (3,), (2, 1)),
        ("partial_concat", lambda *xs: partial_concat(xs, 1, 2), (2, 4), (2, 4)),
        ("topk", lambda x: [*x.topk(2), *x.topk(1, 0, largest=False)], (2, 5)),
        *((op, functools.partial(apply, op), [nan, 1, -inf], [0, nan, 2]) for op in ("maximum", "minimum", "ne", "le")),
        *((op, getattr(Tensor, op), [1, nan, inf]) for op in ("amax", "amin", "argmax", "relu")),
        *((op, functools.partial(apply, op), [-200, 200, -inf]) for op in ("tanh", "sigmoid", "erf")),
        *((op, functools.partial(apply, op, dim=0), [200, 199, -inf]) for op in ("softmax", "log_softmax")),
        ("clip", lambda x: x.clip(0, 1), [nan, inf, 0, 1]),
        ("topk", lambda x: x.topk(4), [2, nan, inf, 2, -nan]),
    ]
    for op, function, *inputs in others:
        yield Sample(op, function, tuple(inputs))


def _drawn(shape: tuple[int, ...], dtype: DType, positive: bool, random: np.random.Generator) -> np.ndarray:
    """Floats are distinct, and stay clear of whole numbers and of each other, where functions have corners."""
    count = int(np.prod(shape))
    if dtype.category < dtypes.FLOATING:
        signs = 1 if positive or dtype is dtypes.uint8 else random.choice([-1, 1], count)
        values = random.integers(0, 2, count) if dtype is dtypes.bool_ else random.integers(1, 5, count) * signs
    else:
        grid = (np.arange(0 if positive else -32, 32) + random.uniform(0.25, 0.75)) / 16 + 0.25 * positive
        values = random.choice(grid, count, replace=False) * (1 + 0.5j if dtype.is_complex else 1)
    return np.asarray(values).reshape(shape).astype(dtype.numpy)


def calls(dtype: DType) -> Iterator[tuple[str, Callable[..., Any], list[np.ndarray]]]:
    """Each op that computes in `dtype`, a function that calls it, and its arguments."""
    random = np.random.default_rng(0)
    for op, function, inputs, positive in _every_sample():
        if dtype in OPS[op].dtypes and (dtype.is_floating_point or list not in map(type, inputs)):
            arrays = [_drawn(x, dtype, positive, random) if type(x) is tuple else x for x in inputs]
            yield op, function, [np.array(x, dtype.numpy) if type(x) is list else x for x in arrays]
