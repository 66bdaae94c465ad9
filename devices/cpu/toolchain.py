"""Finding a C compiler, and turning C into a loaded library."""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
from typing import NamedTuple

from minigrad.devices.building import run_program, scratch_folder
from minigrad.devices.cache import cached_file, load_or_rebuild

NO_COMPILER = "no working C compiler was found; install gcc or clang, or name one in CC"

# Never -ffast-math: masks need infinities, and NaN must survive. Contraction is off so that a fused kernel
# rounds where eager mode does; the kernels that want fused multiply-adds ask for them.
_FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off")
_PROBE = "#include <math.h>\nfloat probe(float x) { return sinf(x); }\n"
_OPENMP_PROBE = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str
    openmp: bool
    identity: str  # its predefined macros, which name its version and every instruction set it will use

    def load(self, source: str) -> ctypes.CDLL:
        recipe = (source, self.identity, *self.command)
        build = functools.partial(cached_file, recipe, ".so", lambda: _compile(self.command, source))
        return load_or_rebuild(ctypes.CDLL, build(), build)


def _compile(command: tuple[str, ...], source: str) -> bytes:
    with scratch_folder() as folder:
        run_program([*command, "-x", "c", "-", "-o", str(folder / "kernels.so"), "-lm"], source, folder)
        return (folder / "kernels.so").read_bytes()


@functools.cache
def find() -> Compiler | None:
    names = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["cc"], ["gcc"], ["clang"]]
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    native = ("-march=native", "-mprefer-vector-width=512") if on_x86 else ("-mcpu=native",)
    for command in ((*name, *_FLAGS, *tuning) for name in names for tuning in (native, ())):
        try:
            with scratch_folder() as folder:
                listed = run_program([*command, "-dM", "-E", "-x", "c", "-"], "", folder)
                version = run_program([*command, "--version"], "", folder).partition("\n")[0]
        except (OSError, RuntimeError):
            continue
        macros = "\n".join(sorted(listed.splitlines()))
        for flags, probe in ((("-fopenmp",), _OPENMP_PROBE), (("-fopenmp-simd",), _PROBE), ((), _PROBE)):
            compiler = Compiler((*command, *flags), version, "-fopenmp" in flags, macros)
            with contextlib.suppress(OSError, RuntimeError):
                compiler.load(probe)  # it goes into the cache like any kernel, so a later process need not compile it
                return compiler
    return None
