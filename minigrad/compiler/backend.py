"""What the compiler asks of a device, and the launches that it hands over.

A launch is a Batch of fused kernels, or the call of one op's kernel. A device's Backend says what it can fuse, and
builds the launches into a Segment that runs without Python. Each kernel says itself how it is called: see native.py.

>>> import minigrad as mg
>>> backend = mg.device("xpu").backend()
>>> backend.computes_in(mg.float32), backend.computes_in(mg.float64)
(True, False)
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from minigrad.base import DType, MetaError, Window
from minigrad.compiler.expr import GraphBuffer, origins_of
from minigrad.compiler.graph import Node
from minigrad.compiler.native import ExternCall, NativeKernel
from minigrad.compiler.program import FusedKernel, Program
from minigrad.core.device import DEVICES, Device
from minigrad.core.op import Op


class Batch:
    """Fused kernels that do not depend on each other, in one launch."""

    def __init__(self, kernels: list[FusedKernel]) -> None:
        self.kernels, self.origins = kernels, origins_of(kernels)
        self.reads = {buffer for kernel in kernels for buffer in kernel.buffers}
        self.writes = [buffer for kernel in kernels for buffer in kernel.writes]
        self.can_fault = any(kernel.program.can_fault for kernel in kernels)


Launch = Batch | ExternCall
Address = Callable[[GraphBuffer | Window], int]
Arrays = Mapping[GraphBuffer, Any]  # by `buffer.memory`


def bad_index(launches: Sequence[Launch]) -> IndexError:
    origins = sorted(origin for launch in launches for origin in launch.origins if origin.checks)
    places = " or ".join(dict.fromkeys(f"{origin.name} at {origin.source}" for origin in origins))
    return IndexError(f"an index is out of range in a compiled step ({places}); the step changed no state.")


class Limits(NamedTuple):
    """Round figures for a machine, by which a report says what bounds a launch."""

    machine: str
    bytes_a_second: float
    flops_a_second: float
    launch_seconds: float
    half_matmul_flops_a_second: float | None = None  # if it has units for that


class Segment(Protocol):
    """Consecutive launches that run without returning to Python."""

    def run(self) -> None: ...


class TimedSegment(Segment, Protocol):
    """That of a device which does not count itself."""

    def run_timed(self) -> Sequence[float]:
        """Run, and give each launch's seconds."""


class Backend:
    """This base class fuses nothing, so every op of the step runs as it does in eager mode."""

    device: str  # its name
    #: Are addresses built into a segment? Then arguments are copied in and results out. If not, a segment finds its
    #: arrays at each run, so arguments are read where they lie and results are written to new arrays.
    fixes_addresses = True
    overwrites = False  # may a fused kernel store a value over one that it is the last to read?
    overlap = 0  # for how many later launches one may still be running, if they do not need its results
    #: What its kernels and host calls raise for a bad value, besides IndexError. They do so before any state changes.
    refusals: tuple[type[Exception], ...] = (ValueError, ArithmeticError, MetaError, Warning)
    reports_late = False  # may an IndexError be that of an earlier run?
    limits: Limits
    about_epilogues = ""  # what reports and pictures add, if a matmul's epilogue may still run apart

    def usable(self) -> bool:
        """Are the tools that `build` needs here?"""
        return True

    def settings(self) -> Hashable:
        """A plan holds only while these stay as they were."""
        return None

    def computes_in(self, dtype: DType) -> bool:
        """Can a segment work on this dtype?"""
        return False

    def fuses(self, op: Op) -> bool:
        """Can a fused kernel hold this op, whose kind allows it?"""
        return True

    def contiguous(self, array: Any) -> Any:
        """The array or a copy of it, in row-major order. Only a backend that fixes no addresses is asked."""
        raise NotImplementedError

    def address(self, array: Any) -> int:
        """Where one of the device's arrays starts."""
        raise NotImplementedError

    def kernel_for(self, node: Node) -> NativeKernel | None:
        """The kernel that runs this unfused op inside a segment. Without one, the step returns to Python for it."""
        metas = [var.meta for var in (*node.operands, *node.outputs)]
        if not all(meta.numel and self.computes_in(meta.dtype) for meta in metas):
            return None
        device, kernel = DEVICES[self.device], node.kernel
        if device is not node.outputs[0].meta.device:  # a report may ask about another device
            kernel = device.find_kernel(node.op.name, node.metas, node.attrs)
        if kernel is None or kernel.in_compiled == "never":  # a kernel that is made for steps may stand in
            others = (x for x in device.kernels.get(node.op.name, ()) if not x.in_eager)
            kernel = next((x for x in others if x.objection(node.metas, node.attrs) is None), kernel)
        return kernel if isinstance(kernel, NativeKernel) else None

    def widest_merge(self, dtype: DType) -> int:
        """Layers that widen their input to more columns, as gate and up may, are not merged into one matmul.

        Beside so much arithmetic, reading the input again costs nothing.
        """
        return 1024

    def rows_to_combine(self, rows: int, columns: int) -> int:
        """In a sum over the rows: about how many a kernel that walks them anyway should combine. 1 is none."""
        return 1

    def source(self, program: Program, name: str) -> str:
        """A fused kernel, in the device's language."""
        raise NotImplementedError

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> Sequence[Segment]:
        """Compile each run of launches into a Segment."""
        raise NotImplementedError


Backends = Callable[[Device], Backend]
own_backend: Backends = operator.methodcaller("backend")  # a report may put another device's in its place
