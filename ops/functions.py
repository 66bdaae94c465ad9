"""The free functions of the `mg` namespace that are not methods too: constructors, joins, and defaults."""

import abc
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from minigrad.autograd.nodes import scoped
from minigrad.base import DType, Meta, accepts_axis, dtypes, integers, not_a_tensor, type_name
from minigrad.base.meta import MemoryFormat, check_format
from minigrad.core import Device, Tensor, apply, modes
from minigrad.core.op import parameters_of
from minigrad.memory.copying import from_data
from minigrad.memory.layouts import laid_out_like, row_major
from minigrad.memory.sharing import tensor_over
from minigrad.methods.publish import public
from minigrad.ops import distributions, views
from minigrad.ops.arrange import one_hot as one_hot
from minigrad.ops.arrange import pad as pad
from minigrad.ops.common import flat_in, positions, require_all
from minigrad.ops.random import Generator
from minigrad.plugins import get_device

Where = str | int | Device | None


def _constructor(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Add the keywords that every constructor takes: `requires_grad`, and the hint `pin_memory`."""

    @functools.wraps(make)
    def constructor(*args: Any, requires_grad: bool = False, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        made = make(*args, **kwargs)
        return made.requires_grad_() if requires_grad else made

    return _published(constructor, parameters_of(make).values())


def _published(wrapper: Callable[..., Tensor], inner: Iterable[inspect.Parameter]) -> Callable[..., Tensor]:
    """Put a wrapper in `mg`. Its signature shows `inner`, the parameters that its *args and **kwargs stand for."""
    own = inspect.signature(wrapper, follow_wrapped=False)
    parameters = [*own.parameters.values()]
    before = [x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    after = [x for x in parameters if x.kind is x.KEYWORD_ONLY]
    vars(wrapper)["__signature__"] = own.replace(parameters=[*before, *inner, *after])
    return public(wrapper)


def _meta(op: str, size: Sequence[Any], dtype: DType | None, device: Where, default: DType = dtypes.float32) -> Meta:
    return Meta(integers(op, size), dtypes.checked(op, dtype or default), get_device(device))


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, (np.generic, Tensor)) else x


# From data


@public
def tensor(
    data: Any, dtype: DType | None = None, device: Where = None, requires_grad: bool = False, pin_memory: bool = False
) -> Tensor:
    """A copy of numbers, nested lists, a NumPy array or a tensor. Python floats become float32."""
    if isinstance(data, Tensor):
        made = data.detach().to(dtype, device).clone()
    elif _holds_tensors(data):  # which may be on a GPU, or traced
        made = stack([tensor(item, dtype, get_device(device)) for item in data]).clone()
    else:
        made = from_data(data, dtype, get_device(device))
    return made.requires_grad_(requires_grad)


def _holds_tensors(data: Any) -> bool:
    if not isinstance(data, (list, tuple)) or set(map(type, data)) <= {int, float, bool}:
        return False
    return any(isinstance(item, Tensor) or _holds_tensors(item) for item in data)


@public
def as_tensor(data: Any, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor stays itself if it can, and a NumPy array is shared if it can. Anything else is copied."""
    is_array = isinstance(data, np.ndarray) and get_device(device).type == "cpu"
    if is_array and (dtype is None or data.dtype == dtypes.checked("as_tensor", dtype).numpy):
        return from_numpy(data)
    return data.to(dtype, device) if isinstance(data, Tensor) else tensor(data, dtype, device)


@public
def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the CPU that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    return tensor_over(array, get_device("cpu"))


class _TypedTensor(type):
    """`mg.LongTensor` and its like. Such a class makes and recognises the CPU's tensors of one dtype."""

    element_type: DType

    def __call__(cls, *data_or_sizes: Any) -> Tensor:
        return zeros(dtype=cls.element_type, device="cpu").new(*data_or_sizes)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.element_type and x.device.type == "cpu"


def typed_tensor(dtype: DType) -> Any:
    doc = f"Makes a {dtype} tensor on the CPU, from data or sizes. `isinstance` recognises such tensors by it."
    return _TypedTensor(f"{dtypes.CLASS_NAMES[dtype]}Tensor", (), {"element_type": dtype, "__doc__": doc})


# Constants and ranges


@_constructor
def full(size: Sequence[int], fill_value: Any, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor with `fill_value` everywhere. Its dtype follows that value, unless one is given."""
    if isinstance(fill_value, Tensor):
        dtype = dtype or dtypes.DEFAULTS[fill_value.dtype.category]
        return fill_value.new_full(size, fill_value, dtype=dtype, device=get_device(device))
    value = _number(fill_value)
    default = dtypes.of_number(value) if isinstance(value, dtypes.Number) else dtypes.float32
    return apply("full", value=value, meta=_meta("full", [size], dtype, device, default))


@_constructor
def zeros(*sizes: Any, size: Sequence[int] = (), dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor of zeros. The sizes come one by one, or as a sequence."""
    return apply("full", value=0.0, meta=_meta("zeros", sizes or [size], dtype, device))


@_constructor
def ones(*sizes: Any, size: Sequence[int] = (), dtype: DType | None = None, device: Where = None) -> Tensor:
    """A tensor of ones. The sizes come one by one, or as a sequence."""
    return apply("full", value=1.0, meta=_meta("ones", sizes or [size], dtype, device))


@_constructor
def eye(n: int, m: int | None = None, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """A matrix of `n` rows and `m` columns, with ones on its diagonal and zeros elsewhere."""
    shape, dtype, device = _meta("eye", (n, n if m is None else m), dtype, device)
    return (positions(shape, 0, device) == positions(shape, 1, device)).to(dtype)


@_constructor
@scoped
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: DType | None = None, device: Where = None
) -> Tensor:
    """From `start` up to `end`, which is left out. With an integer dtype, the arguments first lose their fractions."""
    start, end, step = map(_number, (0, start, step) if end is None else (start, end, step))
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise ValueError(f"arange: cannot go from {start} to {end} in steps of {step}")
    whole = all(isinstance(number, int) for number in (start, end, step))
    dtype = dtypes.checked("arange", dtype or (dtypes.int64 if whole else dtypes.float32))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    if dtype.category == dtypes.INTEGER and not whole:
        if not int(step):
            raise ValueError(f"arange: a step of {step} is 0 in {dtype}")
        start, step, whole = int(start), int(step), True
        if dtype is dtypes.int64:  # the only type for which PyTorch also counts in integers
            count = -((start - int(end)) // step)
    steps = apply("iota", meta=_meta("arange", [count], dtypes.int64, device))
    return ((steps if whole else steps.double()) * step + start).to(dtype)


@_constructor
def linspace(start: Any, end: Any, steps: int, *, dtype: DType | None = None, device: Where = None) -> Tensor:
    """Computed on the host in float64, and rounded once. With an integer dtype, the ends first lose their fractions."""
    (count,), dtype, device = _meta("linspace", [steps], dtype, device)
    if count < 0:
        raise ValueError(f"linspace: steps must not be negative, got {steps}")
    start, end = (int(x) if dtype.category == dtypes.INTEGER else x for x in map(_number, (start, end)))
    # Each half counts from its own end, as in PyTorch. That decides whether an integer is 3 or 2.999... cut to 2.
    at, step = np.arange(count), (end - start) / max(count - 1, 1)
    values = np.where(at < max(count // 2, 1), start + step * at, end - step * (count - 1 - at))
    return from_data(values, dtype, device)


# Random numbers


def _floating_meta(op: str, size: Sequence[Any], dtype: DType | None, device: Where) -> Meta:
    meta = _meta(op, size, dtype, device)
    if not meta.dtype.is_floating_point:
        raise TypeError(f"{op}: dtype must be floating-point, got {meta.dtype}")
    return meta


@_constructor
@scoped
def rand(
    *sizes: Any, size: Any = (), generator: Generator | None = None, dtype: DType | None = None, device: Where = None
) -> Tensor:
    """Uniform in [0, 1)."""
    meta = _floating_meta("rand", sizes or [size], dtype, device)
    values = distributions.unit(meta, generator)
    if meta.dtype in dtypes.FLOATS16:  # rounding to nearest could reach 1
        steps = 2**11 if meta.dtype is dtypes.float16 else 2**8
        values = (values * steps).floor() / steps
    return values.to(meta.dtype)


@_constructor
@scoped
def randn(
    *sizes: Any, size: Any = (), generator: Generator | None = None, dtype: DType | None = None, device: Where = None
) -> Tensor:
    """Standard normal."""
    meta = _floating_meta("randn", sizes or [size], dtype, device)
    return distributions.gaussian(meta, generator).to(meta.dtype)


@_constructor
@scoped
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Where = None,
) -> Tensor:
    """Two numbers and a size, or tensors that broadcast. As in PyTorch, their gradients are zero."""
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    if bool(given) == (size is not None) or (given and (dtype, device) != (None, None)):
        raise TypeError("normal: expected numbers with a size, or a tensor mean or std with no size, dtype or device")
    if not given:
        return zeros(size, dtype=dtype, device=device).normal_(mean, std, generator=generator)
    mean, std = (x.detach() if isinstance(x, Tensor) else given[0].new_full((), x) for x in (mean, std))
    std = require_all(std >= 0, std, "normal: std must not be negative")
    return row_major(flat_in(randn_like(mean + std, generator=generator) * std + mean, *given))


@_constructor
@scoped
def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: Where = None,
) -> Tensor:
    """Integers in [low, high). `randint(high, size)` starts from 0."""
    low, high, size = (0, low, high) if size is None else (0, low, size) if high is None else (low, high, size)
    (low, high), meta = integers("randint", (low, high)), _meta("randint", [size], dtype, device, dtypes.int64)
    if not 0 < high - low <= 2**48:
        raise ValueError(f"randint: high must exceed low by 1 to 2^48, got {low} and {high}")
    for end in (low, high - 1):
        dtypes.check_fits("randint", end, meta.dtype)
    return (distributions.bits(meta, generator) % (high - low) + low).to(meta.dtype)


@_constructor
@scoped
def randperm(n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: Where = None) -> Tensor:
    """0 to n - 1, in the order that sorts n random numbers."""
    meta = _meta("randperm", [n], dtype, device, dtypes.int64)
    dtypes.check_fits("randperm", max(meta.numel - 1, 0), meta.dtype)
    return distributions.bits(meta, generator).argsort().to(meta.dtype)


# Like another tensor


def _like(name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(input: Tensor, *args: Any, memory_format: Any = None, **kwargs: Any) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"{name}_like: expected a tensor, got {type_name(input)}")
        check_format(f"{name}_like", memory_format)
        kwargs["dtype"] = kwargs.get("dtype") or input.dtype
        if kwargs.get("device") is None:
            kwargs["device"] = input.device
        made = make(*args, size=input.shape, **kwargs) if make is randint else make(input.shape, *args, **kwargs)
        return laid_out_like(made, () if memory_format is MemoryFormat.contiguous_format else (input,))

    like.__name__ = like.__qualname__ = f"{name}_like"
    like.__doc__ = f"`{name}` with the shape of `input`, and by default with its dtype and device."
    return _published(like, [x for x in parameters_of(make).values() if x.name not in ("size", "sizes")])


zeros_like, ones_like, empty_like = _like("zeros", zeros), _like("ones", ones), _like("empty", zeros)
full_like, rand_like, randn_like = _like("full", full), _like("rand", rand), _like("randn", randn)
randint_like = _like("randint", randint)

# Of several tensors

cat = public(accepts_axis(views.cat))


@public
@accepts_axis
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = views.tensor_list("stack", tensors)
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(f"stack: shapes must match, got {sorted({part.shape for part in parts})}")
    return views.cat([part.unsqueeze(dim) for part in parts], dim)


@public
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second axis, or vectors and numbers end to end."""
    parts = [x if x.ndim else x.unsqueeze(0) for x in views.tensor_list("hstack", tensors)]
    return views.cat(parts, min(parts[0].ndim - 1, 1))


@public
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first axis. A vector is a row."""
    return views.cat([x if x.ndim > 1 else x.reshape(1, x.numel()) for x in views.tensor_list("vstack", tensors)], 0)


@public
@scoped
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Compares every pair, so `assume_unique` changes nothing. Either argument may be a number."""
    if not (isinstance(elements, Tensor) or isinstance(test_elements, Tensor)):
        raise TypeError("isin: expected at least one tensor; mg.tensor() makes one")
    left = elements.unsqueeze(-1) if isinstance(elements, Tensor) else elements
    right = test_elements.flatten() if isinstance(test_elements, Tensor) else test_elements
    found = apply("eq", left, right).any(-1)
    return ~found if invert else found


@public
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds, and else `other`. Without them, the positions where it holds."""
    if input is None and other is None and isinstance(condition, Tensor):
        return condition.nonzero(as_tuple=True)
    return apply("where", condition, input, other)


@public
@accepts_axis
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Cut along `dim` into views of the given sizes, or of one size with a shorter last piece."""
    if not isinstance(tensor, Tensor):
        raise not_a_tensor("split", tensor)
    return tensor.split(split_size_or_sections, dim)


@public
def real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return input.real


@public
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts of a complex tensor."""
    return input.imag


@public
def is_tensor(obj: object) -> bool:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Tensor)


# Dtypes, devices and their defaults


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float


class IntegerLimits(NamedTuple):
    bits: int
    max: int
    min: int


@public
def finfo(type: DType = dtypes.float32) -> FloatLimits:
    """The limits of a floating-point dtype."""
    if not dtypes.checked("finfo", type).is_floating_point:
        raise TypeError(f"finfo: expected a floating-point dtype, got {type}; integers have iinfo")
    info = ml_dtypes.finfo(type.numpy)
    eps, largest, tiny = float(info.eps), float(info.max), float(info.tiny)
    return FloatLimits(info.bits, eps, largest, -largest, tiny, tiny, 10.0**-info.precision)


@public
def iinfo(type: DType) -> IntegerLimits:
    """The limits of an integer dtype."""
    if dtypes.checked("iinfo", type).category != dtypes.INTEGER:
        raise TypeError(f"iinfo: expected an integer dtype, got {type}; floats have finfo")
    info = np.iinfo(type.numpy)
    return IntegerLimits(info.bits, info.max, info.min)


@public
def get_default_dtype() -> DType:
    """The dtype of new floating-point tensors, which is always float32."""
    return dtypes.float32


@public
def set_default_dtype(d: DType) -> None:
    """It accepts only float32."""
    if d is not dtypes.float32:
        raise ValueError(f"set_default_dtype: only float32 is supported, got {d}; pass dtype=, or use model.to({d})")


class device(abc.ABC):  # noqa: B024
    """`mg.device("cuda")` gives that `Device`. It is a class, so that it serves in annotations and `isinstance`."""

    def __new__(cls, type: Where = None, index: int | None = None) -> Any:
        return get_device(type if index is None else f"{type}:{index}")


device.register(Device)


@public
def get_default_device() -> Device:
    """Where new tensors go, in this thread."""
    return get_device()


@public
def set_default_device(device: Where) -> None:
    """Choose where this thread's new tensors go. Inside `with mg.device(...)`, it holds to the end of the block."""
    modes.default_devices = (*modes.default_devices[:-1], get_device("cpu" if device is None else device))
