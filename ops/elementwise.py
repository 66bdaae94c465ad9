"""Elementwise primitives: arithmetic, comparisons, `where` and `cast`. unary.py has `exp` and its like.

Each has array code for eager mode, a line of C for fused kernels, and its derivative. Before an op runs, `promote`
brings its operands to one dtype. The `mg_` functions in the C are defined in each device's kernel prelude.

>>> (mg.arange(3) * 0.5).dtype, (mg.ones(2).half() + mg.tensor(1.0)).dtype  # a 0-d tensor acts like a number
(float32, float16)
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import BOOL, COMPLEX, FLOATING, INTEGER, DType
from minigrad.base.meta import broadcast_shapes
from minigrad.methods.publish import binary_method, publish, unary_method
from minigrad.ops.common import (
    BadValue,
    like_its_input,
    other_factor,
    require_all,
    where,
    wide,
    zeros,
)
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite, register_op

EVERY, ORDERED, NUMERIC = (BOOL, INTEGER, FLOATING, COMPLEX), (BOOL, INTEGER, FLOATING), (INTEGER, FLOATING)


def promote(*operands: Any, to_float: bool = False, round_numbers: bool = False) -> list[Any]:
    """The casts that bring tensors to their common dtype, and numbers to NumPy scalars of the type it computes in."""
    if any(x is None for x in operands):
        raise TypeError("expected a tensor or a number, got None")
    dtype = _common_dtype(operands, to_float)
    computed = dtypes.widened(dtype)
    device = next((x.device for x in operands if type(x) is Meta and x.device.type != "cpu"), None)

    def number(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        return dtypes.scalar(dtypes.scalar(x, dtype) if round_numbers and computed is not dtype else x, computed)

    def cast(x: Any) -> Any:
        if type(x) is not Meta:
            return number
        # As in PyTorch, a 0-d tensor acts like a number: it is not rounded to a half, and it leaves the CPU if need be.
        target = dtype if x.ndim or round_numbers or x.dtype is dtype else computed
        if device is not None and not x.ndim and x.device.type == "cpu":
            return operator.methodcaller("to", target, device)
        return None if x.dtype is target else target

    return [*map(cast, operands)]


def _common_dtype(operands: Any, to_float: bool = False) -> DType:
    dtype = dtypes.result_type(*(x.item() if isinstance(x, np.generic) else x for x in operands))
    return dtypes.float32 if to_float and dtype.category < FLOATING else dtype


def broadcast_meta(op: str, *operands: Any) -> Meta:
    metas = [x for x in operands if isinstance(x, Meta)]
    if not metas:
        raise TypeError(f"{op}: at least one operand must be a tensor")
    ruling = next((meta for meta in metas if meta.dtype in dtypes.HALVES), metas[0])
    return ruling.with_shape(broadcast_shapes(op, *(meta.shape for meta in metas)))


def elementwise(
    name: str,
    forward: Callable[..., Any],
    expression: str | None,
    backward: Callable[..., Any] | None = None,
    *,
    takes: Container[int] = (FLOATING,),
    compares: bool = False,
    positive: bool = False,
    samples: Sequence[Sample] = (),
    doc: str | None = None,
    **traits: Any,
) -> Any:
    """Register an op on operands of one dtype. One that takes only floats turns integers into float32.

    It gets the usual samples, of positive numbers if it needs those. With a `doc` it gets a method and an `mg` function
    too, which is returned. The ops that Python has operators for get their methods in methods/arithmetic.py.
    """

    def infer_meta(*operands: Any, **attrs: Any) -> Meta:
        meta = broadcast_meta(name, *operands)
        if meta.dtype.category not in takes:
            raise TypeError(f"{name}: {meta.dtype} tensors are not supported")
        return meta.with_dtype(dtypes.bool_) if compares else meta

    traits.setdefault("casts", functools.partial(promote, to_float=takes == (FLOATING,), round_numbers=compares))
    is_unary = forward.__code__.co_argcount == 2  # xp and x
    usual: Any = [[(2, 3)]] if is_unary else [[(2, 1, 3), (2, 3)], [(), True if BOOL in takes else 4]]
    register_op(
        name,
        kind="elementwise",
        infer_meta=infer_meta,
        forward=forward,
        backward=backward,
        expression=expression,
        dtypes=[dtype for dtype in dtypes.ALL if dtype.category in takes],
        samples=[*(Sample(*inputs, positive=positive) for inputs in usual), *samples],
        **traits,
    )
    return doc and publish(unary_method(name, doc) if is_unary else binary_method(name, doc), in_place=is_unary)


# Arithmetic. Integers go through uint64_t, because signed overflow is undefined in C and must wrap here.


elementwise(
    "add",
    lambda xp, a, b: xp.add(a, b),
    "{0} + {1}",
    lambda ctx, g: (g, g),
    integer_expression="(uint64_t){0} + {1}",
    is_add=True,
    takes=EVERY,
    saves="nothing",
    samples=[Sample((0, 3), (3,))],
)


def _sub_casts(a: Any, b: Any) -> list[Any]:
    """As an index, `1 - mask` would pick rows 0 and 1, and not the rows that the mask leaves out."""
    casts = promote(a, b)
    if _common_dtype((a, b)).category == INTEGER and any(type(x) is Meta and x.dtype.category == BOOL for x in (a, b)):
        raise TypeError("sub: a bool tensor and an integer do not subtract; invert a mask with ~, or use long()")
    return casts


elementwise(
    "sub",
    lambda xp, a, b: xp.subtract(a, b),
    "{0} - {1}",
    lambda ctx, g: (g, -g if ctx.needs[1] else None),
    integer_expression="(uint64_t){0} - {1}",
    casts=_sub_casts,
    takes=(*NUMERIC, COMPLEX),
    saves="nothing",
)
elementwise(
    "neg",
    lambda xp, x: xp.negative(x),
    "-{0}",
    lambda ctx, g: -g,
    integer_expression="-(uint64_t){0}",
    takes=(*NUMERIC, COMPLEX),
    saves="nothing",
)


def _conj(x: Any) -> Any:
    return x.conj() if isinstance(x, Tensor) else x.item().conjugate()


def _mul_backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
    a, b = ctx.inputs
    return (g * _conj(b) if ctx.needs[0] else None), (g * _conj(a) if ctx.needs[1] else None)


elementwise(
    "mul",
    lambda xp, a, b: xp.multiply(a, b),
    "{0} * {1}",
    _mul_backward,
    integer_expression="(uint64_t){0} * {1}",
    takes=EVERY,
    saves=other_factor,
)


def _div_backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
    a, b = ctx.inputs
    return (g / b if ctx.needs[0] else None), (-g * (a / b / b) if ctx.needs[1] else None)


elementwise(
    "div",
    lambda xp, a, b: xp.divide(a, b),
    "{0} / {1}",
    _div_backward,
    saves=lambda needs: (0, 1) if needs[1] else (1,),
    positive=True,
)


def _division_casts(op: str, a: Any, b: Any) -> list[Any]:
    """No integer can stand for the result of a division by zero."""
    (for_a, for_b), message = promote(a, b), f"{op}: integer division by zero"

    def checked(b: Any) -> Any:
        b = b if for_b is None else for_b(b) if callable(for_b) else b.to(for_b)
        if isinstance(b, np.integer) and not b:
            raise BadValue(message)
        return require_all(b != 0, b, message) if isinstance(b, Tensor) else b

    return [for_a, checked if _common_dtype((a, b)).category == INTEGER else for_b]


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    """For floats CuPy starts from floor(a / b), which rounds. This and `_remainder` follow devices/scalar.h."""
    if xp is np or a.dtype.kind != "f":
        return xp.floor_divide(a, b)
    rest, quotient = xp.fmod(a, b), xp.divide(a, b)
    whole = xp.rint(xp.subtract(a, rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return xp.where(xp.equal(b, 0), quotient, xp.where(whole == 0, xp.copysign(whole, quotient), whole))


elementwise(
    "floor_divide",
    _floor_divide,
    "mg_floor_divide{f}({0}, {1})",
    lambda ctx, g: (zeros(g.meta), zeros(g.meta)),
    integer_expression="mg_floor_divide_int({0}, {1})",
    casts=functools.partial(_division_casts, "floor_divide"),
    takes=NUMERIC,
    saves="nothing",
)


def _remainder(xp: Any, a: Any, b: Any) -> Any:
    if xp is np or a.dtype.kind != "f":
        return xp.remainder(a, b)
    rest = xp.fmod(a, b)
    return xp.where(rest == 0, xp.copysign(rest, b), xp.where((rest < 0) != (b < 0), rest + b, rest))


elementwise(
    "remainder",
    _remainder,
    "mg_remainder{f}({0}, {1})",
    lambda ctx, g: (g, -g * apply("floor_divide", *ctx.inputs) if ctx.needs[1] else None),
    integer_expression="mg_remainder_int({0}, {1})",
    casts=functools.partial(_division_casts, "remainder"),
    takes=NUMERIC,
)


def _pow(xp: Any, a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return xp.power(a, b)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    return xp.where(b < 0, xp.power(a, b & 1) * (abs(a) == 1), xp.power(a, xp.maximum(b, 0))).astype(a.dtype)


def _pow_backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
    g = wide(g)
    a, b = (wide(x) if isinstance(x, Tensor) else zeros(g.meta.with_shape(())) + x for x in ctx.inputs)
    da = where(b == 0, 0, g * b * a ** (b - 1)) if ctx.needs[0] else None
    db = where((a == 0) & (b >= 0), 0, g * ctx.outputs[0] * a.log()) if ctx.needs[1] else None
    return da, db


elementwise(
    "pow",
    _pow,
    "pow{f}({0}, {1})",
    _pow_backward,
    integer_expression="mg_pow_int({0}, {1})",
    takes=NUMERIC,
    saves="both",
    autocast="float32",
    positive=True,
)
elementwise(
    "abs",
    lambda xp, x: xp.abs(x),
    "fabs{f}({0})",
    lambda ctx, g: where(ctx.inputs[0] > 0, g, where(ctx.inputs[0] < 0, -g, 0)),
    integer_expression="{0} < 0 ? -(uint64_t){0} : {0}",
    takes=NUMERIC,
)
floor = elementwise(
    "floor",
    lambda xp, x: xp.floor(x) if x.dtype.kind == "f" else x,
    "floor{f}({0})",
    lambda ctx, g: zeros(g.meta),
    integer_expression="{0}",
    takes=NUMERIC,
    saves="nothing",
    doc="Each element, rounded down.",
)


def _extremum_backward(ctx: Context, g: Tensor, *, largest: bool) -> tuple[Tensor, Tensor]:
    """Ties share the gradient."""
    a, b = ctx.inputs if largest else ctx.inputs[::-1]
    shared = where(apply("eq", a, b), g / 2, g)
    return where(apply("lt", a, b), 0, shared), where(apply("lt", b, a), 0, shared)


MAXIMUM, MINIMUM = "(({0} > {1}) | ({0} != {0})) ? {0} : {1}", "(({0} < {1}) | ({0} != {0})) ? {0} : {1}"  # NaN wins
_WITH_NAN = [Sample([np.nan, 1, -np.inf], [0, np.nan, 2])]
maximum = elementwise(
    "maximum",
    lambda xp, a, b: xp.maximum(a, b),
    MAXIMUM,
    functools.partial(_extremum_backward, largest=True),
    takes=ORDERED,
    samples=_WITH_NAN,
    doc="The larger of each pair of elements. A NaN wins.",
)
minimum = elementwise(
    "minimum",
    lambda xp, a, b: xp.minimum(a, b),
    MINIMUM,
    functools.partial(_extremum_backward, largest=False),
    takes=ORDERED,
    samples=_WITH_NAN,
    doc="The smaller of each pair of elements. A NaN wins.",
)


# Small powers are products, which vectorise where a call to pow() does not.
composite(
    "integer_power",
    like_its_input("pow"),
    forward=lambda x, *, exponent: functools.reduce(Tensor.mul, [wide(x)] * exponent).to(x.dtype),
    backward=lambda ctx, g: (
        g * ctx.attrs["exponent"] * (ctx.inputs[0] if ctx.attrs["exponent"] == 2 else ctx.inputs[0] ** 2)
    ),
    pointwise=True,
    autocast="float32",
    samples=[Sample((2, 3), exponent=2), Sample((4,), exponent=3)],
)

# Comparisons and bits

elementwise("eq", lambda xp, a, b: xp.equal(a, b), "{0} == {1}", takes=EVERY, compares=True)
elementwise("ne", lambda xp, a, b: xp.not_equal(a, b), "{0} != {1}", takes=EVERY, compares=True, samples=_WITH_NAN)
elementwise("lt", lambda xp, a, b: xp.less(a, b), "{0} < {1}", takes=ORDERED, compares=True)
elementwise("le", lambda xp, a, b: xp.less_equal(a, b), "{0} <= {1}", takes=ORDERED, compares=True, samples=_WITH_NAN)
elementwise("bitwise_and", lambda xp, a, b: xp.bitwise_and(a, b), "{0} & {1}", takes=(BOOL, INTEGER))
elementwise("bitwise_or", lambda xp, a, b: xp.bitwise_or(a, b), "{0} | {1}", takes=(BOOL, INTEGER))
elementwise("bitwise_xor", lambda xp, a, b: xp.bitwise_xor(a, b), "{0} ^ {1}", takes=(BOOL, INTEGER))


def _not_meta(x: Meta) -> Meta:
    if x.dtype.category > INTEGER:
        raise TypeError(f"bitwise_not: {x.dtype} tensors are not supported")
    return x


composite(
    "bitwise_not",
    _not_meta,
    forward=lambda x: x ^ (True if x.dtype is dtypes.bool_ else -1),
    pointwise=True,
    dtypes=(dtypes.bool_, *dtypes.INTEGERS),
    samples=[Sample((2, 3))],
)

# Selection


def _where_casts(condition: Any, a: Any, b: Any) -> list[Any]:
    """A 0-d tensor on the CPU follows the others to their device. So it does here if only the condition is there."""
    casts, operands = [None, *promote(a, b, round_numbers=True)], (condition, a, b)
    if (device := next((x.device for x in operands if type(x) is Meta and x.device.type != "cpu"), None)) is not None:
        for i, x in enumerate(operands):
            if type(x) is Meta and not x.ndim and x.device.type == "cpu" and not callable(casts[i]):
                casts[i] = operator.methodcaller("to", casts[i], device)
    return casts


def _where_meta(condition: Any, a: Any, b: Any) -> Meta:
    if not isinstance(condition, Meta) or condition.dtype is not dtypes.bool_:
        raise TypeError(f"where: the condition must be a bool tensor, got {condition}")
    given = [x.dtype for x in (a, b) if isinstance(x, Meta)] or [dtypes.from_numpy(a.dtype)]
    dtype = next((dtype for dtype in given if dtype in dtypes.HALVES), given[0])  # a 0-d tensor beside a half is wider
    return broadcast_meta("where", condition, a, b).with_dtype(dtype)


def _where_backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
    """It selects and does not multiply, so an infinite gradient on the side not taken gives 0, not NaN."""
    condition = ctx.inputs[0]
    return None, (where(condition, g, 0) if ctx.needs[1] else None), (where(condition, 0, g) if ctx.needs[2] else None)


register_op(
    "where",
    kind="elementwise",
    casts=_where_casts,
    infer_meta=_where_meta,
    forward=lambda xp, condition, a, b: xp.where(condition, a, b),
    backward=_where_backward,
    expression="{0} ? {1} : {2}",
    is_select=True,
    saves=lambda needs: (0,),
    samples=[Sample(np.array([[True, False, True], [False, False, True]]), (2, 3), (3,))],
)

# `old.copy_(new)`. What was overwritten gets a gradient of zero.
composite(
    "overwrite",
    infer_meta=lambda old, new: old,
    forward=lambda old, new: new,
    backward=lambda ctx, g: (zeros(g.meta) if ctx.needs[0] else None, g),
    dtypes=dtypes.ALL,
    saves="nothing",
    samples=[Sample((2, 3), (2, 3))],
)

# Casts


def _cast(xp: Any, x: Any, *, dtype: DType) -> Any:
    if x.dtype.kind == "c" and dtype.category in NUMERIC:
        x = x.real
    return x.astype(dtypes.widened(dtype).numpy, order="C")


register_op(
    "cast",
    kind="elementwise",
    infer_meta=lambda x, *, dtype: x.with_dtype(dtype),
    forward=_cast,
    backward=lambda ctx, g: g,  # the tape casts every gradient to its input's dtype
    expression="{0}",
    is_cast=True,
    saves="nothing",
    samples=[Sample((2, 3), call=lambda x: [x.clone(), x.float(), x.abs().long() if x.dtype in dtypes.REALS else x])],
)
