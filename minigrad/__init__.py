"""minigrad: tensors, a tape, and a fusing compiler. Use it as `import minigrad as mg`."""

# ruff: noqa: F401, F403
# mypy: implicit-reexport, disable-error-code="assignment"

from minigrad import base as _base  # first, so that Ctrl-C is handled during the other imports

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
from minigrad.autograd.grad_mode import (
    autocast,
    enable_grad,
    get_autocast_dtype,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from minigrad.autograd.gradcheck import gradcheck
from minigrad.backends import get_float32_matmul_precision, set_float32_matmul_precision
from minigrad.base import DType as dtype
from minigrad.base import Meta, Size, promote_types
from minigrad.base import missing as _missing
from minigrad.base.dtypes import bfloat16, complex64, complex128, float16, float32, float64, int8, int32, int64, uint8
from minigrad.base.dtypes import bool_ as bool
from minigrad.base.meta import MemoryFormat as _MemoryFormat
from minigrad.core import Device, Tensor
from minigrad.cuda import accelerator
from minigrad.devices.cpu.runtime import thread_count as get_num_threads
from minigrad.devices.determinism import are_deterministic_algorithms_enabled, use_deterministic_algorithms
from minigrad.devices.source import CSource, CudaSource
from minigrad.explain.which_kernel import which_kernel
from minigrad.memory.dlpack import from_dlpack
from minigrad.methods.publish import FUNCTIONS as _FUNCTIONS
from minigrad.methods.publish import as_functions as _functions
from minigrad.nn.compiled import compile
from minigrad.ops.functions import cat, device, where, zeros
from minigrad.ops.functions import typed_tensor as _typed_tensor
from minigrad.ops.random import Generator, default_generator
from minigrad.plugins import register_device, register_kernel
from minigrad.plugins.fallback import FallbackError, strict
from minigrad.plugins.kernels import disable_kernels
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

# The methods of methods/ that are functions too. Arithmetic may have a number first, as in `mg.pow(2, x)`.
add, sub, mul, pow = _functions(Tensor.add, Tensor.sub, Tensor.mul, Tensor.pow, number_first=True)
floor_divide, remainder = _functions(Tensor.floor_divide, Tensor.remainder, number_first=True)
neg, abs, square, conj, matmul = _functions(Tensor.neg, Tensor.abs, Tensor.square, Tensor.conj, Tensor.matmul)
eq, ne, lt, le, gt, ge = _functions(Tensor.eq, Tensor.ne, Tensor.lt, Tensor.le, Tensor.gt, Tensor.ge)
bitwise_and, bitwise_or = _functions(Tensor.bitwise_and, Tensor.bitwise_or)
bitwise_xor, bitwise_not = _functions(Tensor.bitwise_xor, Tensor.bitwise_not)
clip, clamp, clamp_min, clamp_max = _functions(Tensor.clip, Tensor.clamp, Tensor.clamp_min, Tensor.clamp_max)
masked_fill, gather, nonzero = _functions(Tensor.masked_fill, Tensor.gather, Tensor.nonzero)
isnan, isfinite, numel = _functions(Tensor.isnan, Tensor.isfinite, Tensor.numel)
is_complex, is_floating_point = _functions(Tensor.is_complex, Tensor.is_floating_point)
sum, mean, any, all, max, min = _functions(Tensor.sum, Tensor.mean, Tensor.any, Tensor.all, Tensor.max, Tensor.min)
amax, amin, argmax, argmin = _functions(Tensor.amax, Tensor.amin, Tensor.argmax, Tensor.argmin)
topk, softmax, log_softmax = _functions(Tensor.topk, Tensor.softmax, Tensor.log_softmax)
reshape, flatten, ravel, unflatten = _functions(Tensor.reshape, Tensor.flatten, Tensor.ravel, Tensor.unflatten)
squeeze, unsqueeze, broadcast_to = _functions(Tensor.squeeze, Tensor.unsqueeze, Tensor.broadcast_to)
permute, movedim, flip, clone = _functions(Tensor.permute, Tensor.movedim, Tensor.flip, Tensor.clone)
transpose, swapaxes, t = _functions(Tensor.transpose, Tensor.swapaxes, Tensor.t)
narrow, select, chunk, unbind = _functions(Tensor.narrow, Tensor.select, Tensor.chunk, Tensor.unbind)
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
