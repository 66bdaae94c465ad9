"""minigrad: tensors, a tape, and a fusing compiler, small enough to read. Use it as `import minigrad as mg`."""

# ruff: noqa: F401, F403
# mypy: implicit-reexport, disable-error-code="assignment"

from minigrad.base import interrupts as _interrupts  # first, so that it covers the other imports

# isort: split
import importlib as _importlib
import sys as _sys
import typing as _typing
from math import e, inf, nan, pi

from minigrad import core as core  # isort: skip
from minigrad import methods as _methods  # isort: skip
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
from minigrad.core.device import Device
from minigrad.core.tensor import Tensor
from minigrad.cuda import accelerator
from minigrad.devices.cpu.runtime import thread_count as get_num_threads
from minigrad.devices.cpu.source import CSource
from minigrad.devices.cuda.source import CudaSource
from minigrad.devices.determinism import are_deterministic_algorithms_enabled, use_deterministic_algorithms
from minigrad.explain.which_kernel import which_kernel
from minigrad.memory.dlpack import from_dlpack
from minigrad.methods.publish import FUNCTIONS as _FUNCTIONS
from minigrad.methods.publish import as_function as _function
from minigrad.nn.compiled import compile
from minigrad.ops.functions import cat, device, where, zeros
from minigrad.ops.functions import typed_tensor as _typed_tensor
from minigrad.ops.random import Generator, default_generator
from minigrad.plugins.devices import register_device
from minigrad.plugins.fallback import FallbackError, strict
from minigrad.plugins.kernels import disable_kernels, register_kernel
from minigrad.plugins.ops import register_op
from minigrad.plugins.profile import Profile as profile
from minigrad.plugins.tracing import CompileError
from minigrad.utils.serialization import load, save

from minigrad.jit import originals as _originals  # isort: skip  (last, when Tensor has all its methods)

# The functions that ops/ defines, such as `exp`, `cumsum` and `ones`. Editors run no code, so they get the modules.
globals().update(_FUNCTIONS)
if _typing.TYPE_CHECKING:
    # isort: off
    from minigrad import models, viz
    from minigrad.checks import OpcheckError, check_device, opcheck
    from minigrad.ops.activations import relu
    from minigrad.ops.complex import view_as_complex, view_as_real
    from minigrad.ops.partial_concat import partial_concat
    from minigrad.ops.random import manual_seed
    from minigrad.ops.rope import rope
    from minigrad.ops.arrange import *
    from minigrad.ops.distributions import *
    from minigrad.ops.elementwise import *
    from minigrad.ops.pointwise import *
    from minigrad.ops.products import *
    from minigrad.ops.selection import *
    from minigrad.ops.statistics import *
    from minigrad.ops.unary import *
    from minigrad.ops.functions import *

__version__ = "0.1.0"

_sys.meta_path.append(_missing.MissingImports())
_missing.refuse_in_public_modules()

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any:
        """What most programs never use is imported at its first use."""
        if name in ("models", "viz"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in ("OpcheckError", "check_device", "opcheck"):
            return getattr(_importlib.import_module(f"{__name__}.checks"), name)
        _missing.refuse(__name__, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


half, float, double, int, long, cfloat, cdouble = float16, float32, float64, int32, int64, complex64, complex128
HalfTensor, FloatTensor, DoubleTensor = _typed_tensor(half), _typed_tensor(float), _typed_tensor(double)
BoolTensor, ByteTensor = _typed_tensor(bool), _typed_tensor(uint8)
IntTensor, LongTensor = _typed_tensor(int), _typed_tensor(long)
contiguous_format, preserve_format = _MemoryFormat.contiguous_format, _MemoryFormat.preserve_format
seed, initial_seed = default_generator.seed, default_generator.initial_seed
get_rng_state, set_rng_state = default_generator.get_state, default_generator.set_state

# Methods as functions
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
eq = _function(Tensor.eq)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor_divide = _function(Tensor.floor_divide, number_first=True)
gather = _function(Tensor.gather)
ge = _function(Tensor.ge)
gt = _function(Tensor.gt)
is_complex = _function(Tensor.is_complex)
is_floating_point = _function(Tensor.is_floating_point)
isfinite = _function(Tensor.isfinite)
isnan = _function(Tensor.isnan)
le = _function(Tensor.le)
log_softmax = _function(Tensor.log_softmax)
lt = _function(Tensor.lt)
masked_fill = _function(Tensor.masked_fill)
matmul = _function(Tensor.matmul)
max = _function(Tensor.max)
mean = _function(Tensor.mean)
min = _function(Tensor.min)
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
remainder = _function(Tensor.remainder, number_first=True)
reshape = _function(Tensor.reshape)
select = _function(Tensor.select)
softmax = _function(Tensor.softmax)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
sub = _function(Tensor.sub, number_first=True)
sum = _function(Tensor.sum)
swapaxes = _function(Tensor.swapaxes)
t = _function(Tensor.t)
topk = _function(Tensor.topk)
transpose = _function(Tensor.transpose)
unbind = _function(Tensor.unbind)
unflatten = _function(Tensor.unflatten)
unsqueeze = _function(Tensor.unsqueeze)
concat, concatenate, empty, greater, less = cat, cat, zeros, gt, lt

# The imported names that are public, and then all that are defined here. Mypy would believe only the first list.
MYPY = False
if not MYPY:
    __all__ = [
        "CSource", "CompileError", "CudaSource", "Device", "FallbackError", "Generator", "GradScaler", "Meta",
        "OpcheckError", "Size", "Tensor", "accelerator", "amp", "are_deterministic_algorithms_enabled", "autocast",
        "autograd", "backends", "bfloat16", "bool", "check_device", "compile", "complex128", "complex64", "cuda",
        "default_generator", "device", "disable_kernels", "distributed", "dtype", "e", "enable_grad", "float16",
        "float32", "float64", "from_dlpack", "get_autocast_dtype", "get_float32_matmul_precision", "get_num_threads",
        "gradcheck", "inf", "inference_mode", "int32", "int64", "int8", "is_autocast_enabled", "is_grad_enabled",
        "is_inference_mode_enabled", "linalg", "load", "models", "nan", "nn", "no_grad", "opcheck", "ops", "optim",
        "pi", "profile", "promote_types", "register_device", "register_kernel", "register_op", "save",
        "set_float32_matmul_precision", "set_grad_enabled", "strict", "uint8", "use_deterministic_algorithms", "utils",
        "viz", "which_kernel", "xpu",
    ]  # fmt: skip
    _defined = [name for name, x in globals().items() if name[0] != "_" and not isinstance(x, type(_sys))]
    __all__ = sorted({*__all__, *_defined} - {"MYPY"})
del MYPY
