"""Compiling CUDA source to a binary with NVRTC, which needs no GPU."""

import contextlib
import ctypes
import functools
import signal
from pathlib import Path
from typing import Any

from minigrad.devices.building import call_library
from minigrad.devices.cache import cached_file, load_or_rebuild, read_source
from minigrad.devices.cuda import driver

# Without fused multiply-adds, a fused kernel rounds where eager mode does.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-int128", "--disable-warnings")
_OTHER_CUDA = "a newer GPU needs a newer CUDA, such as the cuda13 extra's, and a Volta GPU needs the cuda12 extra"


@functools.cache
def _library() -> ctypes.CDLL:
    library = driver.library("nvrtc")
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: object) -> None:
    if status := _library()[name](*args):
        raise RuntimeError(f"{name}: {_library().nvrtcGetErrorString(status).decode()}")


@functools.cache
def version() -> str:
    """Every kernel's name in the cache has this, so it is asked before any kernel runs."""
    # For some 25 ms of its first compile, NVRTC makes these signals end the process, with status 4. Get that over with
    # while there is nothing to save. It then puts the handlers back, but so that they no longer interrupt a wait.
    with contextlib.suppress(RuntimeError):  # a real compile will say what is wrong
        _compile("", ())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.siginterrupt(number, True)
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_kernels(source: str, architecture: str) -> Path:
    """The cubin for `source`, with the preludes put before it."""
    whole = "\n".join([read_source("cuda/prelude.cuh"), read_source("scalar.h"), source])
    options = (f"--gpu-architecture={architecture}", *_OPTIONS)
    build = functools.partial(call_library, lambda: _compile(whole, options))
    return cached_file((whole, version(), *options), ".cubin", build)


def load(source: str, cubin: Path | None = None) -> Any:
    """The CuPy module for `source`, on this process's GPU. Pass the `cubin` if it has just been compiled."""
    build = functools.partial(compile_kernels, source, driver.architecture())
    return load_or_rebuild(_module, cubin or build(), build)


def _module(path: str) -> Any:
    module = driver.cupy().RawModule(path=path)
    module.compile()  # this reads the file now; CuPy would wait for the first `get_function`
    return module


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        _call(f"nvrtcGet{what}", program, content)
        return content.raw

    try:
        _call("nvrtcCompileProgram", program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))
        return fetch("CUBIN")
    except RuntimeError as error:
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")[:2000]
        if "NVRTC_ERROR_INVALID_OPTION" in str(error):  # only the architecture varies
            log += f"NVRTC {version()} cannot compile for this GPU ({options[0]}); {_OTHER_CUDA}"
        raise RuntimeError(f"{error}\n{log}") from None
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
