"""minigrad: tensors, a tape, and a fusing compiler, small enough to read. Use it as `import minigrad as mg`."""

from minigrad.base import interrupts as _interrupts  # noqa: F401  # first, so that it covers the other imports

# isort: split
import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

from minigrad import core as core  # isort: skip
from minigrad import methods as _methods  # isort: skip  # noqa: F401
from minigrad import ops as ops  # isort: skip  (registers the ops, which the devices then claim)
from minigrad import amp, autograd, backends, cuda, distributed, linalg, nn, optim, utils, xpu
from minigrad import devices as devices
from minigrad.amp import GradScaler
from minigrad.autograd.autocast import autocast, get_autocast_dtype, is_autocast_enabled
from minigrad.autograd.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from minigrad.autograd.gradcheck import gradcheck
from minigrad.backends import get_float32_matmul_precision, set_float32_matmul_precision
from minigrad.base import missing as _missing
from minigrad.base.dtypes import DType as dtype
from minigrad.base.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int32,
    int64,
    promote_types,
    uint8,
)
from minigrad.base.dtypes import bool_ as bool
from minigrad.base.meta import MemoryFormat as _MemoryFormat
from minigrad.base.meta import Meta, Size
from minigrad.checks import OpcheckError, check_device, opcheck
from minigrad.core.device import Device
from minigrad.core.tensor import Tensor
from minigrad.cuda import accelerator
from minigrad.devices.cpu.runtime import thread_count as get_num_threads
from minigrad.devices.cpu.source import CSource
from minigrad.devices.cuda.source import CudaSource
from minigrad.devices.determinism import are_deterministic_algorithms_enabled, use_deterministic_algorithms
from minigrad.explain.which_kernel import which_kernel
from minigrad.nn.compiled import compile
from minigrad.ops.arrange import diag, meshgrid, repeat_interleave, roll, tile, tril, triu
from minigrad.ops.complex import view_as_complex, view_as_real
from minigrad.ops.distributions import bernoulli, multinomial
from minigrad.ops.functions import (
    arange,
    as_tensor,
    cat,
    device,
    empty,
    empty_like,
    eye,
    finfo,
    from_numpy,
    full,
    full_like,
    get_default_device,
    get_default_dtype,
    hstack,
    iinfo,
    imag,
    is_tensor,
    isin,
    linspace,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    real,
    set_default_device,
    set_default_dtype,
    split,
    stack,
    tensor,
    vstack,
    where,
    zeros,
    zeros_like,
)
from minigrad.ops.functions import as_function as _function
from minigrad.ops.functions import typed_tensor as _typed_tensor
from minigrad.ops.partial_concat import partial_concat
from minigrad.ops.pointwise import (
    addcdiv,
    addcmul,
    allclose,
    ceil,
    complex,
    equal,
    isclose,
    isinf,
    lerp,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    nan_to_num,
    polar,
    reciprocal,
    round,
    sign,
    trunc,
)
from minigrad.ops.products import addmm, baddbmm, bmm, dot, einsum, mm, outer
from minigrad.ops.random import Generator, default_generator, manual_seed
from minigrad.ops.rope import rope
from minigrad.ops.selection import (
    argsort,
    bincount,
    index_add,
    index_copy,
    index_fill,
    index_put,
    index_select,
    masked_select,
    scatter,
    scatter_add,
    sort,
    take_along_dim,
    unique,
)
from minigrad.ops.statistics import count_nonzero, cumprod, cumsum, logsumexp, norm, prod, std, var, var_mean
from minigrad.plugins.devices import register_device
from minigrad.plugins.fallback import FallbackError, strict
from minigrad.plugins.kernels import disable_kernels, register_kernel
from minigrad.plugins.ops import register_op
from minigrad.plugins.profile import Profile as profile
from minigrad.plugins.tracing import CompileError
from minigrad.utils.dlpack import from_dlpack
from minigrad.utils.serialization import load, save

if _typing.TYPE_CHECKING:
    from minigrad import models, viz

__version__ = "0.1.0"

_sys.meta_path.append(_missing.MissingImports())
_missing.refuse_in_public_modules()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        """`mg.models` and `mg.viz` are imported at their first use."""
        if name not in ("models", "viz"):
            _missing.refuse(__name__, name)
        return _importlib.import_module(f"{__name__}.{name}")


half, float, double, int, long, cfloat, cdouble = float16, float32, float64, int32, int64, complex64, complex128
HalfTensor, FloatTensor, DoubleTensor = _typed_tensor(half), _typed_tensor(float), _typed_tensor(double)
BoolTensor, ByteTensor = _typed_tensor(bool), _typed_tensor(uint8)
IntTensor, LongTensor = _typed_tensor(int), _typed_tensor(long)
contiguous_format, preserve_format = _MemoryFormat.contiguous_format, _MemoryFormat.preserve_format
seed, initial_seed = default_generator.seed, default_generator.initial_seed
get_rng_state, set_rng_state = default_generator.get_state, default_generator.set_state

abs = _function(Tensor.abs)
add = _function(Tensor.add, number_first=True)
all = _function(Tensor.all)
amax = _function(Tensor.amax)
amin = _function(Tensor.amin)
any = _function(Tensor.any)
argmax = _function(Tensor.argmax)
argmin = _function(Tensor.argmin)
bitwise_and = _function(Tensor.bitwise_and)
bitwise_not = _function(Tensor.bitwise_not)
bitwise_or = _function(Tensor.bitwise_or)
bitwise_xor = _function(Tensor.bitwise_xor)
broadcast_to = _function(Tensor.broadcast_to)
chunk = _function(Tensor.chunk)
clamp = _function(Tensor.clamp)
clamp_max = _function(Tensor.clamp_max)
clamp_min = _function(Tensor.clamp_min)
clip = _function(Tensor.clip)
clone = _function(Tensor.clone)
conj = _function(Tensor.conj)
cos = _function(Tensor.cos)
div = _function(Tensor.div, number_first=True)
eq = _function(Tensor.eq)
erf = _function(Tensor.erf)
exp = _function(Tensor.exp)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor = _function(Tensor.floor)
floor_divide = _function(Tensor.floor_divide, number_first=True)
gather = _function(Tensor.gather)
ge = _function(Tensor.ge)
gt = _function(Tensor.gt)
is_complex = _function(Tensor.is_complex)
is_floating_point = _function(Tensor.is_floating_point)
isfinite = _function(Tensor.isfinite)
isnan = _function(Tensor.isnan)
le = _function(Tensor.le)
log = _function(Tensor.log)
log1p = _function(Tensor.log1p)
log_softmax = _function(Tensor.log_softmax)
lt = _function(Tensor.lt)
masked_fill = _function(Tensor.masked_fill)
matmul = _function(Tensor.matmul)
max = _function(Tensor.max)
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
min = _function(Tensor.min)
minimum = _function(Tensor.minimum)
movedim = _function(Tensor.movedim)
mul = _function(Tensor.mul, number_first=True)
narrow = _function(Tensor.narrow)
ne = _function(Tensor.ne)
neg = _function(Tensor.neg)
nonzero = _function(Tensor.nonzero)
numel = _function(Tensor.numel)
permute = _function(Tensor.permute)
pow = _function(Tensor.pow, number_first=True)
ravel = _function(Tensor.ravel)
relu = _function(Tensor.relu)
remainder = _function(Tensor.remainder, number_first=True)
reshape = _function(Tensor.reshape)
rsqrt = _function(Tensor.rsqrt)
select = _function(Tensor.select)
sigmoid = _function(Tensor.sigmoid)
sin = _function(Tensor.sin)
softmax = _function(Tensor.softmax)
sqrt = _function(Tensor.sqrt)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
sub = _function(Tensor.sub, number_first=True)
sum = _function(Tensor.sum)
swapaxes = _function(Tensor.swapaxes)
t = _function(Tensor.t)
tanh = _function(Tensor.tanh)
topk = _function(Tensor.topk)
transpose = _function(Tensor.transpose)
unbind = _function(Tensor.unbind)
unflatten = _function(Tensor.unflatten)
unsqueeze = _function(Tensor.unsqueeze)
concat, concatenate, greater, less = cat, cat, gt, lt

# fmt: off
__all__ = [
    "BoolTensor", "ByteTensor", "CSource", "CompileError", "CudaSource", "Device", "DoubleTensor", "FallbackError",
    "FloatTensor", "Generator", "GradScaler", "HalfTensor", "IntTensor", "LongTensor", "Meta", "OpcheckError", "Size",
    "Tensor", "abs", "accelerator", "add", "addcdiv", "addcmul", "addmm", "all", "allclose", "amax", "amin", "amp",
    "any", "arange", "are_deterministic_algorithms_enabled", "argmax", "argmin", "argsort", "as_tensor", "autocast",
    "autograd", "backends", "baddbmm", "bernoulli", "bfloat16", "bincount", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "bmm", "bool", "broadcast_to", "cat", "cdouble", "ceil", "cfloat", "check_device", "chunk", "clamp",
    "clamp_max", "clamp_min", "clip", "clone", "compile", "complex", "complex128", "complex64", "concat", "concatenate",
    "conj", "contiguous_format", "cos", "count_nonzero", "cuda", "cumprod", "cumsum", "default_generator", "device",
    "diag", "disable_kernels", "distributed", "div", "dot", "double", "dtype", "e", "einsum", "empty", "empty_like",
    "enable_grad", "eq", "equal", "erf", "exp", "expm1", "eye", "finfo", "flatten", "flip", "float", "float16",
    "float32", "float64", "floor", "floor_divide", "from_dlpack", "from_numpy", "full", "full_like", "gather", "ge",
    "get_autocast_dtype", "get_default_device", "get_default_dtype", "get_float32_matmul_precision", "get_num_threads",
    "get_rng_state", "gradcheck", "greater", "gt", "half", "hstack", "iinfo", "imag", "index_add", "index_copy",
    "index_fill", "index_put", "index_select", "inf", "inference_mode", "initial_seed", "int", "int32", "int64", "int8",
    "is_autocast_enabled", "is_complex", "is_floating_point", "is_grad_enabled", "is_inference_mode_enabled",
    "is_tensor", "isclose", "isfinite", "isin", "isinf", "isnan", "le", "lerp", "less", "linalg", "linspace", "load",
    "log", "log10", "log1p", "log2", "log_softmax", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logsumexp", "long", "lt", "manual_seed", "masked_fill", "masked_select", "matmul", "max", "maximum", "mean",
    "meshgrid", "min", "minimum", "mm", "models", "movedim", "mul", "multinomial", "nan", "nan_to_num", "narrow", "ne",
    "neg", "nn", "no_grad", "nonzero", "norm", "normal", "numel", "ones", "ones_like", "opcheck", "ops", "optim",
    "outer", "partial_concat", "permute", "pi", "polar", "pow", "preserve_format", "prod", "profile", "promote_types",
    "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm", "ravel", "real", "reciprocal",
    "register_device", "register_kernel", "register_op", "relu", "remainder", "repeat_interleave", "reshape", "roll",
    "rope", "round", "rsqrt", "save", "scatter", "scatter_add", "seed", "select", "set_default_device",
    "set_default_dtype", "set_float32_matmul_precision", "set_grad_enabled", "set_rng_state", "sigmoid", "sign", "sin",
    "softmax", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "strict", "sub", "sum", "swapaxes", "t",
    "take_along_dim", "tanh", "tensor", "tile", "topk", "transpose", "tril", "triu", "trunc", "uint8", "unbind",
    "unflatten", "unique", "unsqueeze", "use_deterministic_algorithms", "utils", "var", "var_mean", "view_as_complex",
    "view_as_real", "viz", "vstack", "where", "which_kernel", "xpu", "zeros", "zeros_like",
]
# fmt: on
