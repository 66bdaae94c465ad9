"""A user's C or CUDA function as a kernel.

The function has whatever parameters its author likes, and `arguments` says what to pass. A generated entry point
unpacks the launch's words and calls it. So the compiler checks the call and converts the numbers, and the kernel is
planned like the built-in ones: compiled for dtypes and never for sizes, and run inside compiled steps.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.base.dtypes import HALVES, DType
from minigrad.base.meta import Meta
from minigrad.base.window import Window
from minigrad.compiler.native import is_contiguous
from minigrad.compiler.printer import memory_type
from minigrad.core.device import Device
from minigrad.core.op import Op
from minigrad.devices.common.arguments import Word
from minigrad.devices.common.kernel_source import KernelLaunch
from minigrad.devices.common.planned import Job, PlannedKernel
from minigrad.plugins.kernels import Template
from minigrad.plugins.signature import regrouped

ENTRY = "mg_entry"

# Each 16-bit float is a type of its own, so that mixing them up, or computing on their bits, does not compile.
_HALF = """typedef struct { uint16_t bits; } mg_HALF;
MG_INLINE float mg_read_HALF(mg_HALF x) { return mg_unpack_HALF(x.bits); }
MG_INLINE mg_HALF mg_write_HALF(float x) { mg_HALF y = {mg_pack_HALF(mg_round_HALF(x))}; return y; }"""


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
        about = f"{self.name} does not compile for {op.name}({', '.join(_kinds(job.inputs))}). If it is not meant "
        about += "for these, say so with register_kernel's dtypes or accepts.\n"
        types = _types(dtype)
        text = f'{types}\n{renamed}\n#line 1 "{self._function}"\n{self._code}\n\n#line 1 "the call of {self._function}"'
        call = UserCall(about, text, lines, f"{self._function}({', '.join(passed)}", words)
        return [self._launch(call, evaluate, job)]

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
        raise TypeError(
            f"{self.name}: an argument must be an input, an output, None, a 64-bit integer, a float or a list of "
            f"them, got {argument!r:.60}"
        )


def _c_type(dtype: DType) -> str:
    return "void" if dtype.is_complex else f"mg_{dtype}" if dtype in HALVES else memory_type(dtype)


def _types(dtype: DType) -> str:
    read, write = (f"mg_read_{dtype}", f"mg_write_{dtype}") if dtype in HALVES else ("", "")
    generic = f"typedef {_c_type(dtype)} T;\n#define T_read(x) {read}(x)\n#define T_write(x) {write}(x)"
    return "\n".join([*(_HALF.replace("HALF", half.name) for half in HALVES), generic])


def _kinds(inputs: list[Any]) -> list[str]:
    return [x.dtype.name if isinstance(x, Window) else "None" if x is None else "a number" for x in inputs]
