"""Elementwise primitives: arithmetic, comparisons, `where` and `cast`. unary.py has `exp` and its like.

Each has array code for eager mode, a line of C for fused kernels, and its derivative. Before an op runs, `promote`
brings its operands to one dtype. The `mg_` functions in the C are defined in each device's kernel prelude.

>>> (mg.arange(3) * 0.5).dtype, (mg.ones(2).half() + mg.tensor(1.0)).dtype  # a 0-d tensor acts like a number
(float32, float16)
"""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from minigrad.base import DType, broadcast_shapes, dtypes
from minigrad.base.dtypes import BOOL, COMPLEX, FLOATING, INTEGER
from minigrad.methods.publish import binary_method, publish, unary_method
from minigrad.ops.common import BadValue, like_its_input, other_factor, require_all, where, wide, zeros
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite, inputs_at, primitive, register_op

EVERY, ORDERED, NUMERIC = (BOOL, INTEGER, FLOATING, COMPLEX), (BOOL, INTEGER, FLOATING), (INTEGER, FLOATING)


def promote(*operands: Any, to_float: bool = False, round_numbers: bool = False) -> list[Any]:
    """The casts that bring tensors to their common dtype, and numbers to NumPy scalars of the type it computes in."""
    if _are_alike(*operands) and not to_float:
        return [None] * len(operands)
    if any(x is None for x in operands):
        raise TypeError("expected a tensor or a number, got None")
    dtype = _common_dtype(operands, to_float)
    computed = dtypes.widened(dtype)

    def number(x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        return dtypes.scalar(dtypes.scalar(x, dtype) if round_numbers and computed is not dtype else x, computed)

    def cast(x: Meta) -> DType | None:
        """As in PyTorch, a 0-d tensor acts like a number, and so is not rounded to a half."""
        target = dtype if x.ndim or round_numbers or x.dtype is dtype else computed
        return None if x.dtype is target else target

    return _with_moves(operands, [cast(x) if type(x) is Meta else number for x in operands])


def _are_alike(first: Any, second: Any = None, *others: Any) -> bool:
    """Are they two tensors of one dtype, on one device? That is the usual case."""
    return type(first) is type(second) is Meta and first[1:] == second[1:] and not others


def _with_moves(operands: Sequence[Any], casts: list[Any]) -> list[Any]:
    """A 0-d tensor on the CPU also follows the other operands to their device."""
    device = next((x.device for x in operands if type(x) is Meta and x.device.type != "cpu"), None)
    for i, x in enumerate(operands if device is not None else ()):
        if type(x) is Meta and not x.ndim and x.device.type == "cpu" and not callable(casts[i]):
            casts[i] = operator.methodcaller("to", casts[i], device)
    return casts


def _common_dtype(operands: Any, to_float: bool = False) -> DType:
    dtype = dtypes.result_type(*(x.item() if isinstance(x, np.generic) else x for x in operands))
    return dtypes.float32 if to_float and dtype.category < FLOATING else dtype


def broadcast_meta(op: str, *operands: Any) -> Meta:
    metas = [x for x in operands if isinstance(x, Meta)]
    if not metas:
        raise TypeError(f"{op}: at least one operand must be a tensor")
    ruling = next((meta for meta in metas if meta.dtype in dtypes.FLOATS16), metas[0])
    return ruling.with_shape(broadcast_shapes(op, *(meta.shape for meta in metas)))


def elementwise(
    name: str,
    forward: Callable[..., Any],
    expression: str | tuple[str, str],
    backward: Callable[..., Any] | None = None,
    *,
    takes: Container[int] = (FLOATING,),
    compares: bool = False,
    positive: bool = False,
    samples: Sequence[Sample] = (),
    **traits: Any,
) -> None:
    """Register an op on operands of one dtype. One that takes only floats turns integers into float32.

    `forward` is array code, or a function of NumPy's that CuPy has too. `expression` is its C, or a pair of the C for
    floats and for integers. It gets the usual samples, of positive numbers if it needs those.
    """

    def infer_meta(*operands: Any, **attrs: Any) -> Meta:
        meta = broadcast_meta(name, *operands)
        if meta.dtype.category not in takes:
            raise TypeError(f"{name}: {meta.dtype} tensors are not supported")
        return meta.with_dtype(dtypes.bool_) if compares else meta

    if isinstance(forward, np.ufunc):
        traits["ufunc"] = function = forward.__name__
        forward = lambda xp, *arrays: getattr(xp, function)(*arrays)
    if isinstance(expression, tuple):
        expression, traits["integer_expression"] = expression
    usual: Any = [[(2, 1, 3), (2, 3)], [(), True if BOOL in takes else 4]] if "{1}" in expression else [[(2, 3)]]
    traits["samples"] = [*(Sample(*inputs, positive=positive) for inputs in usual), *samples]
    traits["dtypes"] = [dtype for dtype in dtypes.ALL if dtype.category in takes]
    traits.setdefault("casts", functools.partial(promote, to_float=takes == (FLOATING,), round_numbers=compares))
    traits.update(kind="elementwise", expression=expression)
    register_op(name, infer_meta=infer_meta, forward=forward, backward=backward, **traits)


# Arithmetic. The ops that Python has operators for get their methods in methods/arithmetic.py.


def _wrapping(expression: str) -> tuple[str, str]:
    """Integers go through uint64_t, because signed overflow is undefined in C and must wrap here."""
    return expression, expression.replace("{0}", "(uint64_t){0}")


def _sub_casts(a: Any, b: Any) -> list[Any]:
    """As an index, `1 - mask` would pick rows 0 and 1, and not the rows that the mask leaves out."""
    casts = promote(a, b)
    if _common_dtype((a, b)).category == INTEGER and any(type(x) is Meta and x.dtype.category == BOOL for x in (a, b)):
        raise TypeError("sub: a bool tensor and an integer do not subtract; invert a mask with ~, or use long()")
    return casts


_linear = functools.partial(elementwise, takes=(*NUMERIC, COMPLEX), saves="nothing")
_EMPTY = [Sample((0, 3), (3,))]
_linear("add", np.add, _wrapping("{0} + {1}"), lambda ctx, g: (g, g), takes=EVERY, is_add=True, samples=_EMPTY)
_linear("sub", np.subtract, _wrapping("{0} - {1}"), lambda ctx, g: (g, -g if ctx.needs[1] else None), casts=_sub_casts)
_linear("neg", np.negative, _wrapping("-{0}"), lambda ctx, g: -g)


def _conj(x: Any) -> Any:
    return x.conj() if isinstance(x, Tensor) else x.item().conjugate()


def _mul_backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
    a, b = ctx.inputs
    return (g * _conj(b) if ctx.needs[0] else None), (g * _conj(a) if ctx.needs[1] else None)


elementwise("mul", np.multiply, _wrapping("{0} * {1}"), _mul_backward, takes=EVERY, saves=other_factor)


def _div_backward(ctx: Context, g: Tensor) -> tuple[Any, Any]:
    a, b = ctx.inputs
    return (g / b if ctx.needs[0] else None), (-g * (a / b / b) if ctx.needs[1] else None)


_div_saves = lambda needs: (0, 1) if needs[1] else (1,)
elementwise("div", np.divide, "{0} / {1}", _div_backward, saves=_div_saves, positive=True)


def _division(name: str, forward: Callable[..., Any], backward: Callable[..., Any], **traits: Any) -> None:
    """Its C calls `mg_<name>`, or `mg_<name>_int`. No integer can stand for the result of a division by zero."""

    def casts(a: Any, b: Any) -> list[Any]:
        (for_a, for_b), message = promote(a, b), f"{name}: integer division by zero"

        def checked(b: Any) -> Any:
            b = b if for_b is None else for_b(b) if callable(for_b) else b.to(for_b)
            if isinstance(b, np.integer) and not b:
                raise BadValue(message)
            return require_all(b != 0, b, message) if isinstance(b, Tensor) else b

        return [for_a, checked if _common_dtype((a, b)).category == INTEGER else for_b]

    expressions = "mg_" + name + "{f}({0}, {1})", "mg_" + name + "_int({0}, {1})"
    elementwise(name, forward, expressions, backward, casts=casts, takes=NUMERIC, **traits)


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    """For floats CuPy starts from floor(a / b), which rounds. This and `_remainder` follow devices/scalar.h."""
    if xp is np or a.dtype.kind != "f":
        return xp.floor_divide(a, b)
    rest, quotient = xp.fmod(a, b), xp.divide(a, b)
    whole = xp.rint(xp.subtract(a, rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    return xp.where(xp.equal(b, 0), quotient, xp.where(whole == 0, xp.copysign(whole, quotient), whole))


def _remainder(xp: Any, a: Any, b: Any) -> Any:
    if xp is np or a.dtype.kind != "f":
        return xp.remainder(a, b)
    rest = xp.fmod(a, b)
    return xp.where(rest == 0, xp.copysign(rest, b), xp.where((rest < 0) != (b < 0), rest + b, rest))


_division("floor_divide", _floor_divide, lambda ctx, g: (zeros(g.meta), zeros(g.meta)), saves="nothing")
_remainder_backward = lambda ctx, g: (g, -g * apply("floor_divide", *ctx.inputs) if ctx.needs[1] else None)
_division("remainder", _remainder, _remainder_backward)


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


_POW = "pow{f}({0}, {1})", "mg_pow_int({0}, {1})"
elementwise("pow", _pow, _POW, _pow_backward, takes=NUMERIC, saves="both", autocast="float32", positive=True)

_abs_backward = lambda ctx, g: where(ctx.inputs[0] > 0, g, where(ctx.inputs[0] < 0, -g, 0))
elementwise("abs", np.abs, ("fabs{f}({0})", "{0} < 0 ? -(uint64_t){0} : {0}"), _abs_backward, takes=NUMERIC)

_floor = lambda xp, x: xp.floor(x) if x.dtype.kind == "f" else x
elementwise("floor", _floor, ("floor{f}({0})", "{0}"), lambda ctx, g: zeros(g.meta), takes=NUMERIC, saves="nothing")
floor = publish(unary_method("floor", "Each element, rounded down."), in_place=True)

MAXIMUM, MINIMUM = "(({0} > {1}) | ({0} != {0})) ? {0} : {1}", "(({0} < {1}) | ({0} != {0})) ? {0} : {1}"  # NaN wins
_WITH_NAN = [Sample([np.nan, 1, -np.inf], [0, np.nan, 2])]


def _extremum(name: str, expression: str, doc: str) -> Callable[..., Any]:
    def backward(ctx: Context, g: Tensor) -> tuple[Tensor, Tensor]:
        """Ties share the gradient."""
        a, b = ctx.inputs if name == "maximum" else ctx.inputs[::-1]
        shared = where(apply("eq", a, b), g / 2, g)
        return where(apply("lt", a, b), 0, shared), where(apply("lt", b, a), 0, shared)

    elementwise(name, getattr(np, name), expression, backward, takes=ORDERED, samples=_WITH_NAN)
    return publish(binary_method(name, doc))


maximum = _extremum("maximum", MAXIMUM, "The larger of each pair of elements. A NaN wins.")
minimum = _extremum("minimum", MINIMUM, "The smaller of each pair of elements. A NaN wins.")


# Small powers are products, which vectorise where a call to pow() does not.
@composite("integer_power", pointwise=True, autocast="float32")
class IntegerPower:
    infer_meta = like_its_input("pow")
    forward = lambda x, *, exponent: functools.reduce(Tensor.mul, [wide(x)] * exponent).to(x.dtype)
    samples = [Sample((2, 3), exponent=2), Sample((4,), exponent=3)]

    def backward(ctx: Context, g: Tensor) -> Tensor:
        (x,), exponent = ctx.inputs, ctx.attrs["exponent"]
        return g * exponent * (x if exponent == 2 else x**2)


# Comparisons and bits
elementwise("eq", np.equal, "{0} == {1}", takes=EVERY, compares=True)
elementwise("ne", np.not_equal, "{0} != {1}", takes=EVERY, compares=True, samples=_WITH_NAN)
elementwise("lt", np.less, "{0} < {1}", takes=ORDERED, compares=True)
elementwise("le", np.less_equal, "{0} <= {1}", takes=ORDERED, compares=True, samples=_WITH_NAN)
elementwise("bitwise_and", np.bitwise_and, "{0} & {1}", takes=(BOOL, INTEGER))
elementwise("bitwise_or", np.bitwise_or, "{0} | {1}", takes=(BOOL, INTEGER))
elementwise("bitwise_xor", np.bitwise_xor, "{0} ^ {1}", takes=(BOOL, INTEGER))


@composite("bitwise_not", pointwise=True, dtypes=(dtypes.bool_, *dtypes.INTEGERS))
class BitwiseNot:
    def infer_meta(x: Meta) -> Meta:
        if x.dtype.category > INTEGER:
            raise TypeError(f"bitwise_not: {x.dtype} tensors are not supported")
        return x

    forward = lambda x: x ^ (True if x.dtype is dtypes.bool_ else -1)
    samples = [Sample((2, 3))]


@primitive("where", kind="elementwise", expression="{0} ? {1} : {2}", is_select=True, saves=inputs_at(0))
class Select:
    casts = lambda condition, a, b: _with_moves((condition, a, b), [None, *promote(a, b, round_numbers=True)])

    def infer_meta(condition: Any, a: Any, b: Any) -> Meta:
        if not isinstance(condition, Meta) or condition.dtype is not dtypes.bool_:
            raise TypeError(f"where: the condition must be a bool tensor, got {condition}")
        given = [x.dtype for x in (a, b) if isinstance(x, Meta)] or [dtypes.from_numpy(a.dtype)]
        dtype = next((x for x in given if x in dtypes.FLOATS16), given[0])  # a 0-d tensor beside a half is wider
        return broadcast_meta("where", condition, a, b).with_dtype(dtype)

    forward = lambda xp, condition, a, b: xp.where(condition, a, b)

    def backward(ctx: Context, g: Tensor) -> tuple[Any, ...]:
        """It selects and does not multiply, so an infinite gradient on the side not taken gives 0, not NaN."""
        condition, (_, needs_a, needs_b) = ctx.inputs[0], ctx.needs
        return None, (where(condition, g, 0) if needs_a else None), (where(condition, 0, g) if needs_b else None)

    samples = [Sample(np.array([[True, False, True], [False, False, True]]), (2, 3), (3,))]


# `old.copy_(new)`. What was overwritten gets a gradient of zero.
@composite("overwrite", dtypes=dtypes.ALL, saves="nothing")
class Overwrite:
    infer_meta = lambda old, new: old
    forward = lambda old, new: new
    backward = lambda ctx, g: (zeros(g.meta) if ctx.needs[0] else None, g)
    samples = [Sample((2, 3), (2, 3))]


@primitive("cast", kind="elementwise", expression="{0}", is_cast=True, saves="nothing")
class Cast:
    infer_meta = lambda x, *, dtype: x.with_dtype(dtype)

    def forward(xp: Any, x: Any, *, dtype: DType) -> Any:
        if x.dtype.kind == "c" and dtype.category in NUMERIC:
            x = x.real
        return x.astype(dtypes.widened(dtype).numpy, order="C")

    backward = lambda ctx, g: g  # the tape casts every gradient to its input's dtype
    samples = [Sample((2, 3), call=lambda x: [x.clone(), x.float(), x.abs().long() if x.dtype in dtypes.REALS else x])]
