"""Checks and small Tensor idioms that several op families use."""

from collections.abc import Callable
from typing import Any

from minigrad.base import Meta, Shape, dtypes
from minigrad.core import Device, Tensor, apply, modes
from minigrad.core.aliasing import snapshot
from minigrad.methods.bounds import are_below
from minigrad.plugins import is_tracing


def require_tensors(op: str, **operands: Any) -> None:
    """This check and the next two take Metas, as in `infer_meta`, or tensors, as in a derived function."""
    for name, x in operands.items():
        if not isinstance(x, (Meta, Tensor)):
            raise TypeError(f"{op}: {name} must be a tensor, got {x!r}")


def require_floating(op: str, **operands: Any) -> None:
    require_tensors(op, **operands)
    for name, x in operands.items():
        if not x.dtype.is_floating_point:
            raise TypeError(f"{op}: {name} must be floating-point, got {getattr(x, 'meta', x)}")


def require_ids(op: str, **operands: Any) -> None:
    require_tensors(op, **operands)
    for name, x in operands.items():
        if x.dtype.category != dtypes.INTEGER:
            raise TypeError(f"{op}: {name} must hold integers, got {getattr(x, 'meta', x)}")


def require_real(op: str, x: Meta) -> Meta:
    require_tensors(op, x=x)
    if x.dtype.category not in (dtypes.FLOATING, dtypes.INTEGER):
        raise TypeError(f"{op}: expected a floating-point or integer tensor, got {x}")
    return x


def like_its_input(op: str) -> Callable[..., Meta]:
    """The `infer_meta` of an op on one floating-point tensor, whose result has the same shape and dtype."""

    def infer_meta(x: Meta, **attrs: Any) -> Meta:
        require_floating(op, x=x)
        return x

    return infer_meta


def require_same_dtype(op: str, *operands: Meta | None) -> None:
    given = [x for x in operands if x is not None]
    if any(x.dtype is not given[0].dtype for x in given):
        raise TypeError(f"{op}: dtypes must match, got {' and '.join(map(str, given))}")


def factor_for(op: str, dtype: dtypes.DType, factor: Any) -> Any:
    """An `alpha` or its like. For integers it must be whole: PyTorch would drop its fraction, so that 0.5 meant 0."""
    if dtype.category >= dtypes.FLOATING or not isinstance(factor, float):
        return factor
    if not factor.is_integer():
        raise TypeError(f"{op}: a factor must be a whole number for {dtype} tensors, got {factor}")
    return int(factor)


def other_factor(needs: tuple[bool, ...]) -> list[int]:
    """What a product saves: each factor's gradient needs only the other one."""
    return [1 - i for i in (0, 1) if needs[i]]


def wide(x: Tensor) -> Tensor:
    """16-bit floats as float32. A composite widens its inputs and rounds once, at the end."""
    return apply("cast", x, dtype=dtypes.float32) if x.dtype in dtypes.FLOATS16 else x


def floating(x: Tensor) -> Tensor:
    """Integers and bools as float32."""
    return x.float() if x.dtype.category < dtypes.FLOATING else x


def accumulator(x: Tensor) -> Tensor:
    """In the type to add up in: integers and bools as int64, and 16-bit floats as float32."""
    return x.long() if x.dtype.category < dtypes.FLOATING else wide(x)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x.reshape(shape)` for a rule or a composite, whose values nobody writes: it keeps no track of aliasing."""
    return x if x.meta.shape == shape else apply("reshape", x, shape=shape)


def transposed(x: Tensor) -> Tensor:
    """`x.mT`, likewise."""
    ndim = x.ndim
    return apply("permute", x, dims=(*range(ndim - 2), ndim - 1, ndim - 2))


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    return apply("where", condition, a, b)


def zeros(meta: Meta) -> Tensor:
    """Zeros that take no memory."""
    return apply("expand", apply("full", value=0, meta=meta.with_shape(())), shape=meta.shape)


def flat_in(result: Tensor, *inputs: Any) -> Tensor:
    """`result`, whose gradient in each of the inputs is exactly 0, even where one of them is infinite."""
    result = result.detach()
    for x in inputs:
        if isinstance(x, Tensor) and x.requires_grad and modes.grad:
            result = where(result.new_zeros(dtype=dtypes.bool_), x.to(result), result)
    return result


def positions(shape: Shape, dim: int, device: Device, dtype: dtypes.DType = dtypes.int64) -> Tensor:
    """0, 1, 2, ... along axis `dim` of `shape`, ready to broadcast against it."""
    line = tuple(size if d == dim else 1 for d, size in enumerate(shape))
    return apply("iota", meta=Meta(line, dtype, device))


def checked_ids(ids: Tensor, count: int) -> Tensor:
    """`ids` as int64. Any outside [0, count) is an IndexError."""
    ids = ids if ids.dtype is dtypes.int64 else ids.long()
    return snapshot(ids, taped=False) if are_below(ids, count) else apply("check_index", ids, low=0, high=count)


class BadValue(ValueError, IndexError):
    """A compiled step reports such a value as an IndexError. This is one too, so that one `except` catches both."""


def require_all(holds: Tensor, result: Tensor, message: str) -> Tensor:
    """`result`, if `holds` is true everywhere.

    A compiled step has just one way to fail, which is a bad index. So there a failed check becomes the index -1.
    """
    if is_tracing():
        flag = holds.all().long() - 1
        try:
            return result + checked_ids(flag, 1).to(result.dtype)
        except IndexError:  # the trace could tell at once
            raise BadValue(message) from None
    if holds.device.holds_data and not holds.all():
        raise BadValue(message)
    return result
