"""Python's operators, and the methods that spell them out: `a * b` is `a.mul(b)`, and `a *= b` is `a.mul_(b)`.

Operands broadcast, and meet in a common dtype. Either may be a number. The other elementwise methods, such as `exp`,
are defined with their ops.
"""

from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.core import OPS, Tensor, apply, modes
from minigrad.memory import layouts
from minigrad.methods.publish import binary_method, extends_tensor, in_place_form, named, unary_method

_MIXED = {pair for half in dtypes.FLOATS16 for pair in ((half, dtypes.float32), (dtypes.float32, half))}


def _reflected(op: str) -> Any:
    """For `2 - x`, Python calls `x.__rsub__(2)`."""

    def method(self: Tensor, other: Any) -> Tensor:
        return apply(op, other, self)

    return named(method, op, f"`{op}`, with this tensor on the right.")


def _mirrored(name: str, op: str, doc: str) -> Any:
    """`a > b` needs no op of its own, because it is `b < a`."""

    def method(self: Tensor, other: Any) -> Tensor:
        return layouts.laid_out_like(apply(op, other, self), (self, other))

    return named(method, name, doc)


def _scaled(x: Tensor, other: Any, alpha: float) -> Any:
    """`other * alpha`. It promotes first, or a small `alpha` could make 0 of a half that is added to a float32."""
    if isinstance(other, Tensor) and other.dtype is not x.dtype:
        other = other.to(dtypes.promote_types(other.dtype, dtypes.result_type(x, other)))
    return other * alpha


def _op_for(op: str, a: Tensor, b: Any) -> str:
    """`op`, or its form in ops/mixed.py if one operand is a float32 tensor on the GPU and the other a 16-bit one."""
    if isinstance(b, Tensor) and (x := a._cell.value.meta).dtype is not (y := b._cell.value.meta).dtype:
        is_mixed = (x.dtype, y.dtype) in _MIXED and x.shape and y.shape and x.device.type == y.device.type == "cuda"
        if is_mixed and not modes.interceptors and OPS[op].built_in:
            return f"mixed_{op}"
    return op


@extends_tensor
class Arithmetic:
    __array_priority__ = 1000  # so that `np.float64(2) * x` comes to __rmul__
    __hash__ = object.__hash__  # which defining __eq__ would take away

    def add(self: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
        """The sum with `other` times `alpha`."""
        other = other if alpha == 1 else _scaled(self, other, alpha)
        return apply(_op_for("add", self, other), self, other)

    def mul(self: Tensor, other: Any) -> Tensor:
        """The product with `other`, element by element."""
        return apply(_op_for("mul", self, other), self, other)

    def sub(self: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
        """The difference from `other` times `alpha`."""
        return apply("sub", self, other if alpha == 1 else _scaled(self, other, alpha))

    def pow(self: Tensor, exponent: Any) -> Tensor:
        """Each element to the power `exponent`."""
        if type(exponent) in (int, float) and self.dtype.is_floating_point:  # these have cheaper ops
            if exponent in (2, 3):
                return apply("integer_power", self, exponent=int(exponent))
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        if isinstance(exponent, (int, np.integer)) and exponent < 0 and self.dtype.category < dtypes.FLOATING:
            raise ValueError(f"pow: integers have no negative powers, got {exponent}; float() converts them")
        return apply("pow", self, exponent)

    def square(self: Tensor) -> Tensor:
        """Each element times itself."""
        return self.long() if self.dtype is dtypes.bool_ else self * self

    def __rpow__(self: Tensor, base: Any) -> Tensor:
        return layouts.row_major(apply("pow", base, self))

    def __pos__(self: Tensor) -> Tensor:
        return self

    def matmul(self: Tensor, other: Tensor) -> Tensor:
        """The matrix product over the last two axes. The other axes broadcast, and a vector is a row or a column."""
        if not isinstance(other, Tensor) or not (self.ndim and other.ndim):
            raise TypeError("matmul: both operands must be tensors with at least one axis")
        left, right = self.meta.shape, other.meta.shape
        if len(right) == 1:
            return self.matmul(other.unsqueeze(1)).squeeze(-1)
        if len(left) == 1:
            return self.unsqueeze(0).matmul(other).squeeze(-2)
        if len(right) == 2 < len(left) and left[-1] == right[0]:  # one large product is faster than a batch
            return self.flatten(0, -2).matmul(other).reshape(*left[:-1], right[1])
        return apply("matmul", self, other)

    __add__, __sub__, __mul__, __pow__, __matmul__ = add, sub, mul, pow, matmul
    __truediv__ = binary_method("div", "The quotient by `other`, which is a float even for integers.")
    __floordiv__ = floor_divide = binary_method("floor_divide", "The quotient by `other`, rounded down.")
    __mod__ = remainder = binary_method("remainder", "What `floor_divide` leaves over. It has the sign of `other`.")
    __neg__ = neg = unary_method("neg", "Each element with the opposite sign.")
    __abs__ = abs = unary_method("abs", "The absolute value of each element.")
    __radd__, __rsub__, __rmul__ = _reflected("add"), _reflected("sub"), _reflected("mul")
    __rtruediv__, __rfloordiv__, __rmod__ = _reflected("div"), _reflected("floor_divide"), _reflected("remainder")

    __and__ = __rand__ = bitwise_and = binary_method("bitwise_and", "The bits that are set in both operands.")
    __or__ = __ror__ = bitwise_or = binary_method("bitwise_or", "The bits that are set in either operand.")
    __xor__ = __rxor__ = bitwise_xor = binary_method("bitwise_xor", "The bits that are set in just one operand.")
    __invert__ = bitwise_not = unary_method("bitwise_not", "Every bit flipped. For a mask, its opposite.")

    __iadd__ = add_ = in_place_form(add)
    __isub__ = sub_ = in_place_form(sub)
    __imul__ = mul_ = in_place_form(mul)
    __ipow__ = pow_ = in_place_form(pow)
    neg_, abs_, square_ = in_place_form(neg), in_place_form(abs), in_place_form(square)
    __itruediv__ = in_place_form(__truediv__)
    __ifloordiv__, __imod__ = in_place_form(floor_divide), in_place_form(remainder)
    __iand__, __ior__, __ixor__ = in_place_form(bitwise_and), in_place_form(bitwise_or), in_place_form(bitwise_xor)

    __lt__ = lt = binary_method("lt", "A mask of the elements that are less than `other`.")
    __le__ = le = binary_method("le", "A mask of the elements that are at most `other`.")
    __gt__ = gt = _mirrored("gt", "lt", "A mask of the elements that are greater than `other`.")
    __ge__ = ge = _mirrored("ge", "le", "A mask of the elements that are at least `other`.")
    eq = binary_method("eq", "A mask of the elements that equal `other`.")
    ne = binary_method("ne", "A mask of the elements that differ from `other`.")

    def __eq__(self: Tensor, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self: Tensor, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __contains__(self: Tensor, element: Any) -> bool:
        return bool(self.eq(element).any())
