"""Meta: everything about a tensor except its data. Also the shape arithmetic that ops share."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from minigrad.base.dtypes import FLOATS16, DType, float32

if TYPE_CHECKING:
    from minigrad.core.device import Device

Shape = tuple[int, ...]
Dims = int | Sequence[int] | None
Result = TypeVar("Result")


class _Fields(NamedTuple):
    shape: Shape
    dtype: DType
    device: Device


class Meta(_Fields):
    """A tensor's shape, dtype and device."""

    __slots__ = ()

    def __new__(cls, shape: Shape, dtype: DType, device: Device) -> Meta:
        """A Size becomes a plain tuple, which is quicker to index."""
        return tuple.__new__(cls, (tuple(shape) if type(shape) is Size else shape, dtype, device))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        return math.prod(self.shape) * self.dtype.numpy.itemsize

    def with_shape(self, shape: Sequence[int]) -> Meta:
        """The same in another shape."""
        return Meta(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: DType) -> Meta:
        """The same in another dtype."""
        return Meta(self.shape, dtype, self.device)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def autocasts(rule: str, lower: dict[str, DType], inputs: list[Any]) -> list[tuple[int, Any]]:
    """The inputs that an op with this `autocast` trait casts, and to what. `lower` has each device's 16-bit type."""
    floats = (float32, *FLOATS16)  # float64 is left alone
    chosen = {i: x for i, x in enumerate(inputs) if type(x) is Meta and x.device.type in lower and x.dtype in floats}
    if rule == "promote" and len({x.dtype for x in chosen.values()}) == 1:
        return []
    targets = {i: lower[x.device.type] if rule == "lower" else float32 for i, x in chosen.items()}
    return [(i, dtype) for i, dtype in targets.items() if dtype is not chosen[i].dtype]


class Size(Shape):
    """What `Tensor.shape` gives: a tuple that `mg.Tensor(x.shape)` can tell from data. It prints as a tuple."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return Size(found) if type(key) is slice else found

    def __add__(self, other: Any) -> Size:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented


class MemoryFormat(enum.Enum):
    """Every new tensor is row-major, which serves for both."""

    contiguous_format, preserve_format = range(2)


def check_format(op: str, memory_format: object) -> None:
    if memory_format is not None and not isinstance(memory_format, MemoryFormat):
        raise ValueError(f"{op}: memory_format must be mg.contiguous_format or mg.preserve_format, got {memory_format}")


def integers(op: str, values: Sequence[Any]) -> Shape:
    """Sizes or axes, given either one by one or as a single sequence."""
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected integers, got {tuple(values)!r}") from None


def wrap_dim(op: str, dim: int, ndim: int) -> int:
    """A possibly negative axis, counted from the front. A 0-d tensor accepts 0 and -1."""
    if type(dim) is int and -ndim <= dim < ndim:
        return dim % ndim
    count = max(ndim, 1)
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"{op}: dim must be in [{-count}, {count - 1}] for a {ndim}-d tensor, got {dim}")
    return operator.index(dim) % count


def wrap_dims(op: str, dims: Dims, ndim: int) -> Shape:
    """Sorted, distinct axes. None and an empty sequence mean all of them."""
    given = () if dims is None else integers(op, [dims])
    wrapped = sorted(wrap_dim(op, dim, ndim) for dim in given)
    if len(set(wrapped)) != len(wrapped):
        raise ValueError(f"{op}: an axis appears twice in {dims}")
    return tuple(wrapped) if wrapped and ndim else tuple(range(ndim))


def is_no_axis(dims: Dims) -> bool:
    """As in PyTorch, `dim=()` means no axis to `any`, `all` and `squeeze`, and every axis to the other reductions."""
    return isinstance(dims, (tuple, list)) and not dims


def replaced(shape: Shape, dim: int, *sizes: int) -> Shape:
    """`shape` with axis `dim` replaced by any number of axes."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


@functools.lru_cache(1024)
def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise ValueError(f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def accepts_axis(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let a function take NumPy's `axis` and `keepdims` for `dim` and `keepdim`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Result:
        for alias, name in (("axis", "dim"), ("keepdims", "keepdim")) if kwargs else ():
            if alias in kwargs:
                if name in kwargs:
                    raise TypeError(f"{function.__name__}: got both {name} and {alias}")
                kwargs[name] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return wrapper


def merged(op: str, dim: Any, axis: Any, keepdim: bool = False, keepdims: bool | None = None) -> tuple[Any, bool]:
    """`dim` and `keepdim`, for a function that has NumPy's names among its own parameters."""
    if dim is not None and axis is not None:
        raise TypeError(f"{op}: got both dim and axis")
    if keepdim and keepdims is not None:
        raise TypeError(f"{op}: got both keepdim and keepdims")
    return (dim if axis is None else axis), bool(keepdim or keepdims)
