"""`mg.CSource` and `mg.CudaSource`: a user's C or CUDA function as a kernel.

The function has whatever parameters its author likes, and `arguments` says what to pass. A generated entry point
unpacks the launch's words and calls it. So the compiler checks the call and converts the numbers, and the kernel is
planned like the built-in ones: compiled for dtypes and never for sizes, and run inside compiled steps.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import DType, Meta, Shape, Window, integers
from minigrad.base.dtypes import FLOATS16
from minigrad.compiler.native import is_contiguous
from minigrad.compiler.printer import block, memory_type
from minigrad.core import Device, Op
from minigrad.devices.common.arguments import Word
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job, PlannedKernel
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda.launch import CudaKernel
from minigrad.plugins.kernels import Template
from minigrad.plugins.signature import regrouped

ENTRY = "mg_entry"

# Each 16-bit float is a type of its own, so that mixing them up, or computing on their bits, does not compile.
_HALF = """typedef struct { uint16_t bits; } mg_HALF;
MG_INLINE float mg_read_HALF(mg_HALF x) { return mg_unpack_HALF(x.bits); }
MG_INLINE mg_HALF mg_write_HALF(float x) { mg_HALF y = {mg_pack_HALF(mg_round_HALF(x))}; return y; }"""

# C would only warn about these, and then pass the wrong bytes or write to an input.
_ERRORS = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion", "discarded-qualifiers")

# The user's kernel becomes a device function, which the entry point calls. A launch cannot tell an int from a float,
# but a call can.
_AS_FUNCTION = """#undef __global__
#undef __launch_bounds__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__"""


class UserCall(NamedTuple):
    """One call of the user's function."""

    about: str  # for the compiler's errors
    text: str  # the types, and the user's code
    lines: list[str]  # define its arguments from the words `w`
    call: str  # the function and its arguments, without the closing bracket
    words: list[Word]


class UserSource(Template):
    """What CSource and CudaSource share."""

    kind: type[PlannedKernel]
    as_double: str  # C that reads a word's bits as a double

    def __init__(self, code: str, function: str, arguments: Callable[..., Any], strided: bool) -> None:
        kind = type(self).__name__
        if not isinstance(code, str):
            raise TypeError(f"{kind}: the code must be a string, got a {type(code).__name__}")
        is_name = isinstance(function, str) and function.isascii() and function.isidentifier()
        if not (is_name and re.search(rf"\b{function}\s*\(", code)):
            raise ValueError(f"{kind}: function must be the name of a function in the code, got {function!r}")
        if not callable(arguments):
            raise TypeError(f"{kind}: arguments must be a function of the inputs, outputs and attributes")
        self._code, self._function, self._arguments, self._strided = code, function, arguments, bool(strided)
        self.name = f"{function} in {self.kind.language}"

    def _launch(self, entry: UserCall, evaluate: Callable[[Any], Any], job: Job) -> KernelLaunch:
        """`evaluate(function)` calls a function as `arguments` is called."""
        raise NotImplementedError

    def kernel(self, op: Op, device: Device) -> PlannedKernel:
        if device.type != (wanted := self.kind.device_type):
            raise ValueError(f"register_kernel: a {type(self).__name__} runs on {wanted}, not on {device}")

        def accepts(*inputs: Any, **attrs: Any) -> bool | str:
            shapes = [x.shape if type(x) is Meta else None for x in inputs]
            if any(shape and 0 in shape for shape in shapes):
                return "an input is empty"
            if op.kind == "elementwise" and len(set(shapes)) > 1 and not self._strided:  # a loop would overrun one
                return "the inputs are not tensors of one shape"
            return self.kind.can_compile()

        plan, reads = functools.partial(self._plan, op), None if self._strided else is_contiguous
        return self.kind(op.name, device, self.name, plan, conditions=(accepts,), reads=reads)

    def _plan(self, op: Op, job: Job, /, **attrs: Any) -> list[KernelLaunch]:
        def evaluate(function: Callable[..., Any]) -> Any:
            return regrouped(op, function)(*job.inputs, *job.outputs, **attrs)

        given = evaluate(self._arguments)
        if type(given) not in (list, tuple):
            raise TypeError(f"{self.name}: arguments must give a list, got a {type(given).__name__}")
        words: list[Word] = []
        lines, passed = [], []
        for number, argument in enumerate(given):
            if type(argument) not in (list, tuple):
                passed.append(self._unpack(argument, job, words)[1])
            elif items := [self._unpack(item, job, words) for item in argument]:
                kinds = {kind for kind, _ in items if kind != "void*"} or {"void*"}
                if len(kinds := {"double"} if kinds == {"double", "int64_t"} else kinds) > 1:
                    raise TypeError(f"{self.name}: argument {number} is a list that mixes {sorted(kinds)}")
                kind = kinds.pop()
                lines.append(f"{kind} list{number}[] = {{{', '.join(f'({kind}){text}' for _, text in items)}}};")
                passed.append(f"list{number}")
            else:
                passed.append("0")
        dtype = next(x for x in (*job.outputs, *job.inputs) if isinstance(x, Window)).dtype
        renamed = f"#define {self._function} user_{self._function}"  # or it could clash with the C library's
        seen = (x.dtype.name if isinstance(x, Window) else "None" if x is None else "a number" for x in job.inputs)
        about = f"{self.name} does not compile for {op.name}({', '.join(seen)}). If it is not meant for these, "
        about += "say so with register_kernel's dtypes or accepts.\n"
        text = f'{renamed}\n#line 1 "{self._function}"\n{self._code}\n\n#line 1 "the call of {self._function}"'
        entry = UserCall(about, f"{_types(dtype)}\n{text}", lines, f"{self._function}({', '.join(passed)}", words)
        return [self._launch(entry, evaluate, job)]

    def _unpack(self, argument: Any, job: Job, words: list[Word]) -> tuple[str, str]:
        """Add the argument's word, and give its C type and the C that reads it back."""
        word, argument = f"w[{len(words)}]", argument.item() if isinstance(argument, np.generic) else argument
        if argument is None:
            return "void*", "0"
        if isinstance(argument, Window):
            kind = f"{'' if argument in job.outputs else 'const '}{_c_type(argument.dtype)}*"
            words.append(argument)
            return kind, f"({kind}){word}"
        if isinstance(argument, float):
            words.append(argument)
            return "double", f"{self.as_double}({word})"
        if isinstance(argument, int) and -(2**63) <= argument < 2**63:
            words.append(int(argument))
            return "int64_t", word
        kinds = "an input, an output, None, a 64-bit integer, a float or a list of them"
        raise TypeError(f"{self.name}: an argument must be {kinds}, got {argument!r:.60}")


def _c_type(dtype: DType) -> str:
    return "void" if dtype.is_complex else f"mg_{dtype}" if dtype in FLOATS16 else memory_type(dtype)


def _types(dtype: DType) -> str:
    read, write = (f"mg_read_{dtype}", f"mg_write_{dtype}") if dtype in FLOATS16 else ("", "")
    generic = f"typedef {_c_type(dtype)} T;\n#define T_read(x) {read}(x)\n#define T_write(x) {write}(x)"
    return "\n".join([*(_HALF.replace("HALF", half.name) for half in FLOATS16), generic])


class CSource(UserSource):
    """`arguments(*inputs, *outputs, **attrs)` gives the list of what to pass to `function`.

    Inputs are contiguous, unless `strided`. With `parallel`, the function is called for each thread's share, with the
    share's number and the number of shares as two more arguments.
    """

    kind, as_double = CpuKernel, "mg_as_double"

    def __init__(
        self, code: str, function: str, arguments: Callable[..., Any], *, strided: bool = False, parallel: bool = False
    ) -> None:
        super().__init__(code, function, arguments, strided)
        self._parallel = parallel

    def _launch(self, entry: UserCall, evaluate: Callable[[Any], Any], job: Job) -> KernelLaunch:
        job.threaded = bool(self._parallel)  # even in a small call, so that a small test meets the threads' bugs
        call = f"{entry.call}, mg_thread, mg_threads);" if self._parallel else f"if (!mg_thread) {entry.call});"
        lines = [
            entry.text,
            *(f'#pragma GCC diagnostic error "-W{name}"' for name in _ERRORS),
            "static double mg_as_double(int64_t word) { double x; memcpy(&x, &word, 8); return x; }",
            *block(f"int {ENTRY}(const int64_t* w, int mg_thread, int mg_threads)", [*entry.lines, call, "return 0;"]),
        ]
        return KernelLaunch(KernelSource("\n".join(lines), entry.about), ENTRY, entry.words)


class CudaSource(UserSource):
    """`arguments(*inputs, *outputs, **attrs)` gives the list of what to pass to `function`.

    `grid`, `block` and `shared_bytes` are numbers, or functions that are called like `arguments`. The first two may be
    tuples. The default grid has a thread for each element of the first output. Inputs are contiguous, unless `strided`.
    """

    kind, as_double = CudaKernel, "__longlong_as_double"

    def __init__(
        self,
        code: str,
        function: str,
        arguments: Callable[..., Any],
        *,
        grid: Any = None,
        block: Any = 256,
        shared_bytes: Any = 0,
        strided: bool = False,
    ) -> None:
        super().__init__(code, function, arguments, strided)
        self._grid, self._block, self._shared_bytes = grid, block, shared_bytes

    def _launch(self, entry: UserCall, evaluate: Callable[[Any], Any], job: Job) -> KernelLaunch:
        def sizes(role: str, given: Any, limits: Shape, least: int = 1) -> Shape:
            found = integers(f"{self.name}: {role}", [evaluate(given) if callable(given) else given])
            if not 1 <= len(found) <= len(limits) or not all(map(lambda n, most: least <= n <= most, found, limits)):
                raise ValueError(f"{self.name}: {role} must be from {least} to {limits}, got {found}")
            return found

        threads = sizes("block", self._block, (1024, 1024, 64))
        if (count := math.prod(threads)) > 1024:
            raise ValueError(f"{self.name}: a block has at most 1,024 threads, got {threads}")
        grid = max(1, -(-job.outputs[0].numel // count)) if self._grid is None else self._grid
        blocks = sizes("grid", grid, (2**31 - 1, 65535, 65535))
        (shared_bytes,) = sizes("shared_bytes", self._shared_bytes, (48 << 10,), least=0)
        words = entry.words or [0]
        lines = [
            f"struct mg_words {{ int64_t at[{len(words)}]; }};",
            "MG_INLINE void mg_call(const int64_t* w);",
            f'extern "C" __global__ void {ENTRY}(const mg_words given) {{ mg_call(given.at); }}',
            _AS_FUNCTION,
            entry.text,
            *block("MG_INLINE void mg_call(const int64_t* w)", [*entry.lines, f"{entry.call});"]),
        ]
        return KernelLaunch(KernelSource("\n".join(lines), entry.about), ENTRY, words, blocks, threads, shared_bytes)
