"""From a core program to a kernel of the XPU, for the built-in programs and for a user's.

The programs that only copy and fill are here too, since the device and most kernels need them.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from minigrad.base import Meta
from minigrad.compiler import Node
from minigrad.compiler.native import NativeKernel
from minigrad.core import DEVICES, OPS, Device, Op
from minigrad.devices.xpu import spec
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores
from minigrad.devices.xpu.machine import machine
from minigrad.devices.xpu.status import Outcome, Status
from minigrad.plugins import Kernel
from minigrad.plugins.kernel import InCompiled
from minigrad.plugins.kernels import Template
from minigrad.plugins.signature import regrouped


class XpuCall(NamedTuple):
    """A library call: one launch of a core program, which returns a status."""

    name: str
    program: Callable[..., Any]

    def __call__(self, *args: Any, **attrs: Any) -> Outcome:
        return machine().launch(self.name, self.program, *args, **attrs)

    def checked(self, *args: Any, **attrs: Any) -> None:
        """Make the call, and raise an error for a bad status."""
        if (outcome := self(*args, **attrs)).status is not Status.SUCCESS:
            raise outcome.error(self.name) from None


def call(program: Callable[..., Any]) -> XpuCall:
    """A decorator that turns a core program into a library call."""
    return XpuCall(program.__name__, program)


def move(cores: Cores, source: XpuArray, target: XpuArray) -> None:
    for tile in cores.tiles(target.shape, cores.room(target)):
        tile.copy(source, target)


def fill(cores: Cores, out: XpuArray, value: Any = 0) -> None:
    for tile in cores.tiles(out.shape, cores.room(out)):
        tile.store(out, value)


copy = XpuCall("copy", lambda cores, x, out, **attrs: move(cores, x, out))


def contiguous_copy(x: XpuArray) -> XpuArray:
    """A new array with the same elements, in row-major order."""
    out = machine().empty(x.shape, x.dtype, "copy")
    if out.size:
        copy.checked(x, out)
    return out


class XpuKernel(NativeKernel):
    """Its `run(*inputs, *outputs, **attrs)` makes the library calls that fill the outputs. It reads any strides."""

    def prepare(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> Callable[..., Any]:
        def run(*given: Any) -> list[XpuArray]:
            metas = [meta if type(meta) is Meta else x for meta, x in zip(inputs, given, strict=True)]
            inferred = OPS[self.op].infer_meta(*metas, **attrs)
            results = [inferred] if type(inferred) is Meta else inferred
            outputs = [machine().empty(meta.shape, meta.dtype, self.op) for meta in results]
            if self.run is not None and any(out.size for out in outputs):
                self.run(*given, *outputs, **attrs)
            return outputs

        return run

    def checks(self, node: Node) -> Hashable:
        """Any call can run out of workspace. So all come before the step changes its state."""
        return node.origin.position


class CoreProgram(Template):
    """A kernel for the XPU: `program(cores, *inputs, *outputs, **attrs)` fills the outputs, tile by tile."""

    is_python = True

    def __init__(self, program: Callable[..., Any]) -> None:
        if not callable(program):
            raise TypeError(f"CoreProgram: expected a function, got {program!r:.60}")
        self._program, self.name = program, getattr(program, "__name__", "core program")

    def kernel(self, op: Op, device: Device) -> XpuKernel:
        if device.array_type is not XpuArray:
            raise ValueError(f"register_kernel: a CoreProgram runs on the xpu device, not on {device}")
        launch = XpuCall(self.name, regrouped(op, self._program, skip=1))

        @functools.wraps(self._program, updated=())  # so that a compiled step can see if the program has state
        def run(*args: Any, **attrs: Any) -> None:
            launch.checked(*args, **attrs)

        return XpuKernel(op.name, device, self.name, run)


class Listed:
    """An op's dtypes in the op list of the machine's present generation. By default, those that a core computes in."""

    def __init__(self, op: str) -> None:
        self._op = op

    def __contains__(self, dtype: object) -> bool:
        return dtype in spec.OP_LIST[machine().spec.generation].get(self._op, spec.ARITHMETIC)


def register(op: str, run: XpuCall | Callable[..., Any], in_compiled: InCompiled = "never", **facts: Any) -> None:
    """Add a built-in kernel. `run` is a library call, or a function that makes several."""
    if OPS[op].composite:  # in another dtype, a listed op falls back whole
        Kernel(op, DEVICES["xpu"], "fallback", None).add()
    run = run.checked if isinstance(run, XpuCall) else run
    facts = {"name": "built-in core program", "dtypes": Listed(op), "in_compiled": in_compiled, **facts}
    XpuKernel(op, DEVICES["xpu"], run=run, **facts).add()


def kernel(in_compiled: InCompiled) -> Callable[[Callable[..., Any]], None]:
    """A decorator that registers a core program for the op of the same name."""
    return lambda program: register(program.__name__, call(program), in_compiled)
