"""minigrad: tensors, a tape, and a fusing compiler, small enough to read. Use it as `import minigrad as mg`."""

import typing as _typing

from minigrad import core as core  # isort: skip
from minigrad import ops as ops  # isort: skip  (registers the ops, which the devices then claim)
from minigrad import autograd, cuda, nn, optim, xpu
from minigrad import devices as devices
from minigrad.checks import OpcheckError, check_device, opcheck
from minigrad.core.device import Device, register_device
from minigrad.core.device import get_device as device
from minigrad.core.dtypes import DType as dtype
from minigrad.core.dtypes import (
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
from minigrad.core.dtypes import bool_ as bool
from minigrad.core.fallback import FallbackError, strict
from minigrad.core.gradcheck import gradcheck
from minigrad.core.kernels import disable_kernels, register_kernel
from minigrad.core.meta import Meta
from minigrad.core.modes import CompileError, autocast, enable_grad, is_grad_enabled, no_grad
from minigrad.core.profile import Profile as profile
from minigrad.core.registry import register_op
from minigrad.core.tensor import Tensor
from minigrad.devices.cpu.source import CSource
from minigrad.devices.cuda.source import CudaSource
from minigrad.devices.determinism import are_deterministic_algorithms_enabled, use_deterministic_algorithms
from minigrad.functions import (
    arange,
    cat,
    empty,
    empty_like,
    full,
    full_like,
    imag,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    real,
    stack,
    tensor,
    where,
    zeros,
    zeros_like,
)
from minigrad.functions import as_function as _function
from minigrad.nn.compiled import compile
from minigrad.ops.partial_concat import partial_concat
from minigrad.ops.random import Generator, manual_seed
from minigrad.ops.rope import rope
from minigrad.routes import which_kernel

if _typing.TYPE_CHECKING:
    from minigrad import viz

__version__ = "0.1.0"


def __getattr__(name: str) -> _typing.Any:
    """`mg.viz` is imported at its first use."""
    if name != "viz":
        raise AttributeError(f"module 'minigrad' has no attribute {name!r}")
    import minigrad.viz

    return minigrad.viz


half, float, double, int, long = float16, float32, float64, int32, int64

abs = _function(Tensor.abs)
add = _function(Tensor.add)
all = _function(Tensor.all)
amax = _function(Tensor.amax)
amin = _function(Tensor.amin)
any = _function(Tensor.any)
argmax = _function(Tensor.argmax)
argmin = _function(Tensor.argmin)
chunk = _function(Tensor.chunk)
clamp = _function(Tensor.clamp)
clip = _function(Tensor.clip)
clone = _function(Tensor.clone)
conj = _function(Tensor.conj)
cos = _function(Tensor.cos)
div = _function(Tensor.div)
eq = _function(Tensor.eq)
erf = _function(Tensor.erf)
exp = _function(Tensor.exp)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor = _function(Tensor.floor)
floor_divide = _function(Tensor.floor_divide)
gather = _function(Tensor.gather)
ge = _function(Tensor.ge)
gt = _function(Tensor.gt)
isfinite = _function(Tensor.isfinite)
isnan = _function(Tensor.isnan)
le = _function(Tensor.le)
log = _function(Tensor.log)
log1p = _function(Tensor.log1p)
log_softmax = _function(Tensor.log_softmax)
lt = _function(Tensor.lt)
matmul = _function(Tensor.matmul)
max = _function(Tensor.max)
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
min = _function(Tensor.min)
minimum = _function(Tensor.minimum)
mul = _function(Tensor.mul)
narrow = _function(Tensor.narrow)
ne = _function(Tensor.ne)
neg = _function(Tensor.neg)
nonzero = _function(Tensor.nonzero)
permute = _function(Tensor.permute)
pow = _function(Tensor.pow)
relu = _function(Tensor.relu)
remainder = _function(Tensor.remainder)
reshape = _function(Tensor.reshape)
rsqrt = _function(Tensor.rsqrt)
sigmoid = _function(Tensor.sigmoid)
sin = _function(Tensor.sin)
softmax = _function(Tensor.softmax)
split = _function(Tensor.split)
sqrt = _function(Tensor.sqrt)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
sub = _function(Tensor.sub)
sum = _function(Tensor.sum)
tanh = _function(Tensor.tanh)
topk = _function(Tensor.topk)
transpose = _function(Tensor.transpose)
unbind = _function(Tensor.unbind)
unsqueeze = _function(Tensor.unsqueeze)

# fmt: off
__all__ = [
    "Generator", "randperm",
    "CSource", "CompileError", "CudaSource", "Device", "FallbackError", "Meta", "OpcheckError", "Tensor", "abs", "add",
    "all", "amax", "amin", "any", "arange", "are_deterministic_algorithms_enabled", "argmax", "argmin", "autocast",
    "autograd", "bfloat16", "bool", "cat", "check_device", "chunk", "clamp", "clip", "clone", "compile", "complex128",
    "complex64", "conj", "cos", "cuda", "device", "disable_kernels", "div", "double", "dtype", "empty", "empty_like",
    "enable_grad", "eq", "erf", "exp", "expm1", "flatten", "flip", "float", "float16", "float32", "float64", "floor",
    "floor_divide", "full", "full_like", "gather", "ge", "gradcheck", "gt", "half", "imag", "int", "int32", "int64",
    "int8", "is_grad_enabled", "isfinite", "isnan", "le", "log", "log1p", "log_softmax", "long", "lt", "manual_seed",
    "matmul", "max", "maximum", "mean", "min", "minimum", "mul", "narrow", "ne", "neg", "nn", "no_grad", "nonzero",
    "ones", "ones_like", "opcheck", "ops", "optim", "partial_concat", "permute", "pow", "profile", "promote_types",
    "rand", "rand_like", "randint", "randn", "randn_like", "real", "register_device", "register_kernel", "register_op",
    "relu", "remainder", "reshape", "rope", "rsqrt", "sigmoid", "sin", "softmax", "split", "sqrt", "square", "squeeze",
    "stack", "strict", "sub", "sum", "tanh", "tensor", "topk", "transpose", "uint8", "unbind", "unsqueeze",
    "use_deterministic_algorithms", "viz", "where", "which_kernel", "xpu", "zeros", "zeros_like",
]
# fmt: on
