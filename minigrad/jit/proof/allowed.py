"""Which code is trusted, and what a call may use and still be replayed.

Python code needs no list, because it can be watched as it runs. Code in C cannot, so it is allowed only if it is known
to depend on nothing but its arguments: `math.sqrt` is, and `time.time` is not. What is not listed makes a call re-run.
"""

import collections
import dataclasses
import functools
import itertools
import os
import re
import sys
import time
import types
import typing
from typing import Any, Literal, TypeGuard

import numpy as np

from minigrad.base import DType, Meta, Size, Source
from minigrad.base.pytree import is_written_in_python
from minigrad.core import Device, Op
from minigrad.jit.proof.bytecode import codes_in
from minigrad.plugins import Kernel

#: The types that are compared by value.
PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), Size])
FLOATS = (float, np.float64)
CONTAINERS = (dict, list, set, frozenset, tuple, collections.deque)
#: Objects that never change.
_FIXED = (
    *(np.dtype, re.Pattern, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(Meta.shape)),
    *(DType, Device, Kernel, Meta, Op, Source),
    *([type(dataclasses.MISSING)] if sys.version_info >= (3, 15) else []),  # the built-in `sentinel`
)
#: The C classes that an object, or a class that is called, may be built on.
_CLASSES = frozenset([
    *PLAIN, *CONTAINERS, collections.OrderedDict, collections.defaultdict, object, type, slice,
    types.ModuleType, types.SimpleNamespace, typing.Generic,
])  # fmt: skip
#: These may be called too. But an instance that is older than the call has a state that cannot be seen.
_CALLABLE_CLASSES = frozenset([
    super, enumerate, filter, map, reversed, zip, functools.partial, property, staticmethod, classmethod, np.ndarray,
    types.FunctionType, types.MethodType, *(x for x in vars(itertools).values() if isinstance(x, type)),
])  # fmt: skip
_PURE_MODULES = frozenset(["math", "cmath", "_operator", "_bisect", "_heapq", "_abc"])
_PURE_BUILTINS = frozenset(
    "abs all any ascii bin callable chr delattr divmod format getattr hasattr hex isinstance issubclass iter len max "  # noqa: SIM905
    "min next oct ord pow reduce repr round setattr sorted sum vars __new__".split()
)
_ARRAY_FUNCTIONS = "arange array asarray clip concatenate cumsum eye full linspace ones stack tril triu where zeros"
_PURE_NUMPY = [getattr(np, name) for name in (*_ARRAY_FUNCTIONS.split(), "max", "mean", "min", "prod", "sum")]

#: With one of these names, code can read attributes that it does not name.
READS_ANY_ATTRIBUTE = frozenset(
    "getattr hasattr setattr delattr vars format format_map __dict__ __getattribute__ __setattr__".split()  # noqa: SIM905
)
_SAFE_DUNDERS = frozenset(
    f"__{name}__"
    for name in "class name doc init post_init new call getattr getattribute setattr delattr dict getitem setitem "  # noqa: SIM905
    "delitem contains len iter next enter exit eq ne hash get set missing dataclass_fields".split()
)
#: Attributes that lead from an allowed object to something that is not watched.
_ESCAPES = frozenset([
    "grad_fn", "xp", "free_bytes", "allocated", "synchronize", "compilations", "tofile", "dump", "ctypes", "flags",
    "gi_frame", "tb_frame", "cr_frame", "mro",
])  # fmt: skip
#: What Python and `dataclass` put into classes and modules for their own use.
INTERPRETERS = (
    *("__dict__", "__weakref__", "__builtins__", "__loader__", "__spec__", "__orig_bases__", "__parameters__"),
    *("__slots__", "__dataclass_fields__", "__dataclass_params__", "__annotations__", "__annotate_func__"),
    *("__init_subclass__", "__class_getitem__", "__subclasshook__", "__reduce_ex__", "__replace__"),
    "__annotations_cache__",
)
#: In minigrad's own classes these have no part in a computation. Checking them would only slow every replay down.
NOT_COMPUTING = ("__init__", "__new__", "__dir__", "__reduce__", "__dlpack__", "__dlpack_device__")
_NAME = re.compile(r"_*[^\W_]\w*")
_LEADS_AWAY = ("globals", "builtins", "closure", "subclasses", "defaults", "kwdefaults", "annotations")
_IMPORTED = time.time()
_own_code: dict[int, types.CodeType] = {}  # what `trust_of` has found in the source; by id, since == on code is slow

Trust = Literal["engine", "surface", "foreign", "user"]
#: For minigrad's own packages and modules. The longest name that fits decides, and the rest counts as the user's.
TRUST: dict[str, Trust] = {
    **dict.fromkeys(("base", "core", "plugins", "memory", "methods", "autograd", "ops", "devices"), "engine"),
    **dict.fromkeys(("compiler", "rewrites", "jit", "explain", "nn.compiled_function"), "engine"),
    **dict.fromkeys(("nn", "optim", "amp", "linalg", "autograd.function", "utils.checkpoint"), "surface"),
    **dict.fromkeys(("ops.functions", "ops.random", "ops.collective"), "surface"),
    # These have state, or act on the world.
    **dict.fromkeys(("base.files", "base.interrupts", "base.launcher", "base.ranks", "autograd.anomaly"), "user"),
    **dict.fromkeys(("explain.which_kernel", "memory.dlpack", "optim.scheduler", "optim.lr_scheduler"), "user"),
}
#: These modules compute the names of attributes, but only names that their caller has used.
PASSES_NAMES_ON = [
    f"minigrad.{part}"
    for part in ("nn.tree", "nn.compiled", "nn.hooks", "nn.quantized", "amp", "utils.checkpoint", "autograd.function")
]
_FOREIGN = sys.stdlib_module_names | {"numpy", "ml_dtypes", "cupy", "cupy_backends", "cuda"}


@functools.cache
def trust_in(module: str) -> Trust:
    """How closely a module's code is watched.

    The *engine* depends only on tensors and modes, and is not watched. minigrad's *surface*, such as a layer, also
    reads attributes, and those are guarded. The *user's* code is followed line by line. So is *foreign* code, such as
    the standard library, unless it is minigrad that calls it.
    """
    package, _, rest = module.partition(".")
    if package != "minigrad":
        return "foreign" if package in _FOREIGN or package.startswith("namedtuple_") else "user"
    while rest and rest not in TRUST:
        rest = rest.rpartition(".")[0]
    return TRUST.get(rest, "user")


def trust_at(frame: types.FrameType) -> Trust:
    return trust_in(str(frame.f_globals.get("__name__")))


def owner_of(module: object) -> Literal["user", "foreign"]:
    """Whose state the globals and classes of the module with this name are."""
    return "foreign" if trust_in(str(module)) == "foreign" else "user"


def trust_of(code: types.CodeType, names: dict[str, Any]) -> Trust:
    """The trust in code with these globals. Code that is not in the module's source, as from `exec`, is the user's."""
    trust = trust_in(module := str(names.get("__name__")))
    if trust in ("engine", "surface") and id(code) not in _own_code:
        is_own = code.co_filename == names.get("__file__") and (_is_edited(code.co_filename) or code in code_of(module))
        if not (is_own or code.co_qualname.startswith("__create_fn__.<locals>.__")):  # or a dataclass's method
            return "user"
        _own_code[id(code)] = code
    return trust


@functools.cache
def code_of(module: str) -> frozenset[types.CodeType]:
    """All the code in the source of an imported module."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return frozenset(codes_in(loader.get_code(module)) if loader else ())


def _is_edited(file: str) -> bool:
    """Has the file changed since minigrad was imported? Then it cannot tell which code is the library's own."""
    return not os.path.exists(file) or os.path.getmtime(file) > _IMPORTED


def is_our_function(x: Any) -> TypeGuard[types.FunctionType]:
    return type(x) is types.FunctionType and trust_of(x.__code__, x.__globals__) in ("engine", "surface")


def is_our_class(cls: type) -> bool:
    return trust_in(str(cls.__module__)) in ("engine", "surface")


def is_numpy_number(x: Any) -> bool:
    return issubclass(type(x), (np.number, np.bool_)) and type(x).__module__ == "numpy"


def is_fixed(x: Any) -> bool:
    """Can the object never change? Then it needs no guard."""
    if issubclass(type(x), np.dtype):
        return x.names is None and x.metadata is None  # which can change
    if issubclass(type(x), _FIXED):
        return type(x) in _FIXED or trust_in(str(type(x).__module__)) == "engine"
    return type(x) in PLAIN or type(x) is object or is_numpy_number(x)


def is_safe_name(name: str) -> bool:
    return name in _SAFE_DUNDERS if name.startswith("__") and name.endswith("__") else name not in _ESCAPES


def names_in_text(text: str) -> list[str]:
    """The attributes that this string could name for `getattr` or `format`. "globals" counts as `__globals__`."""
    names = _NAME.findall(text) if "{" in text or text.replace(".", "").isidentifier() else []
    return [f"__{x.strip('_')}__" if x.strip("_") in _LEADS_AWAY else x for x in names if x != "__main__"]


def is_pure(function: Any) -> bool:
    """Is this a function in C whose result depends only on its arguments? Bound methods are not asked about."""
    if type(function) is np.ufunc:
        return "vectorized" not in function.__name__  # which np.frompyfunc adds
    if type(function) is types.BuiltinFunctionType:
        module = function.__module__ or "builtins"
        if module in _PURE_MODULES or (module in ("builtins", "_functools") and function.__name__ in _PURE_BUILTINS):
            return True
    if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType):
        return function.__objclass__ in _CLASSES and is_safe_name(function.__name__)
    return any(function is each for each in _PURE_NUMPY)


def is_transparent(cls: type) -> bool:
    """Do the instances of this class keep all their state in attributes and items, where guards can see it?"""
    return all(base in _CLASSES or is_written_in_python(base) for base in cls.__mro__)


def may_call(cls: type) -> bool:
    return cls in _CALLABLE_CLASSES or issubclass(cls, (BaseException, np.generic, *_FIXED)) or is_transparent(cls)
