"""The text that is compiled for a kernel, and the launch of a function in it.

A kernel's file is a template. The types and flags that it expects are defined before it, so it is compiled once for
each dtype and a few flags, and never for a shape. It lies in `devices/kernels/`, as do the files that it includes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.base import DType, Shape, dtypes
from minigrad.compiler.printer import memory_type, value_type
from minigrad.devices.cache import read_source
from minigrad.devices.common.arguments import Given, Word, pack


class KernelSource(NamedTuple):
    text: str
    about: str = ""  # what to put before the compiler's errors

    @staticmethod
    @functools.cache
    def of(file: str, *types: str, **flags: int) -> KernelSource:
        """A kernel's file, after these declarations, and after a macro in capitals for each flag."""
        macros = (f"#define {name.upper()} {int(value)}" for name, value in flags.items())
        return KernelSource("\n".join([*types, *macros, _with_includes(file)]))

    def built(self, build: Callable[[str], Any]) -> Any:
        """What `build` makes of the text."""
        try:
            return build(self.text)
        except RuntimeError as error:
            raise RuntimeError(f"{self.about}{error}") from None

    def launch(
        self, function: str, arguments: Any, blocks: int | Shape | Given = 1, threads: int = 1, shared_bytes: int = 0
    ) -> KernelLaunch:
        """A launch of `function`. `arguments` fill its struct by name, as arguments.py says."""
        return KernelLaunch(self, function, pack(self.text, function, arguments), blocks, threads, shared_bytes)


class KernelLaunch(NamedTuple):
    """One call of a C or CUDA function. The CPU ignores the sizes."""

    source: KernelSource
    function: str
    words: Sequence[Word]
    blocks: int | Shape | Given = 1
    threads: int | Shape = 1
    shared_bytes: int = 0

    @property
    def awaits(self) -> bool:
        """Does the function begin by waiting for the kernels before it? Then a step may start it early."""
        return bool(re.search(rf"\b{self.function}\(.*\) {{\s*mg_await_earlier_kernels\(\);", self.source.text))


def _with_includes(file: str) -> str:
    return re.sub(r'#include "(.+)"', lambda line: _with_includes(line[1]), read_source(f"kernels/{file}"))


def number_type(name: str, dtype: DType) -> str:
    """Declares `name` for a dtype in memory, `name_wide` for its arithmetic, and `name_read` and `name_write`."""
    read, write = "(x)", "(x)"
    if dtype in dtypes.FLOATS16:
        read = f"mg_unpack_{dtype}(x)"
        write = "mg_pack_float16(x)" if dtype is dtypes.float16 else "mg_pack_bfloat16(mg_round_bfloat16(x))"
    types = f"typedef {memory_type(dtype)} {name};\ntypedef {value_type(dtype)} {name}_wide;"
    return f"{types}\n#define {name}_read(x) {read}\n#define {name}_write(x) {write}"


def bits_type(name: str, nbytes: int) -> str:
    """Declares `name` for a kernel that only moves that many bytes at a time."""
    return f"typedef uint{8 * nbytes}_t {name};" if nbytes <= 8 else f"typedef Bytes16 {name};"


def bits_of(number: Any, dtype: DType) -> int:
    """The word whose first bytes hold the number in this dtype."""
    return int.from_bytes(dtypes.scalar(number, dtype).tobytes().ljust(8, b"\0"), "little", signed=True)
