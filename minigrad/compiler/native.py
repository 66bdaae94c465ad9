"""Calls of the ops that are not fused. A *native* kernel runs such a call without returning to Python.

It fills results that are allocated for it. The compiler knows no such kernel by name. It asks each one which layouts it
reads and writes, and what it changes in place. This one reads no strides, and can write over its first input:

>>> kernel = NativeKernel("put_rows", device=None, name="example", run=None, reads=is_contiguous, updates=True)
>>> from minigrad.base.dtypes import float32
>>> table = Window("a buffer", (4, 8), float32)
>>> kernel.can_read(table, []), kernel.can_read(table[:, :2], [])
(True, False)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.base import Meta, Shape, Window
from minigrad.base.fingerprint import fingerprint
from minigrad.base.meta import contiguous_strides
from minigrad.compiler.expr import GraphBuffer, Loop, origins_of
from minigrad.compiler.graph import Node, Origin
from minigrad.compiler.tiles import Tiling
from minigrad.plugins.kernel import Kernel

if TYPE_CHECKING:
    from minigrad.compiler.program import FusedKernel


@dataclass(frozen=True, eq=False, repr=False)
class NativeKernel(Kernel):
    """Each device has a subclass, which says what `run` is and how it is started. `metas` are those of all inputs."""

    #: `reads(window, metas)` says if an input can be read as it lies. If not, it is copied first. None reads any.
    reads: Callable[[Window, Sequence[Any]], bool] | None = None
    #: For each result, the input whose order in memory it takes, so that a transposed input costs nothing.
    #: The kernel must be able to write such a result in any layout that it `reads`.
    follows: tuple[int, ...] = ()
    indices: int | None = None  # the input that holds indices, which the kernel checks
    #: Is the result the first input with a few changes, which the kernel can also make in place?
    updates: bool = False
    #: `adds(*metas)` says if it can add one more input, of the result's shape, as it stores the result.
    adds: Callable[..., bool] | None = None
    #: `carries(call, tiling)` is True if it can run an epilogue on such tiles, and gains by it. Or it says why not.
    carries: Callable[[ExternCall, Tiling], bool | str] | None = None
    #: `fills(call)` is the share of the device that this matmul would take in one launch with others, or else 0.
    fills: Callable[[ExternCall], float] | None = None
    #: `pitch(length, *metas)` says how many elements apart it likes rows of that length to start.
    pitch: Callable[..., int] | None = None

    def can_read(self, x: Window, metas: Sequence[Any]) -> bool:
        """Can the kernel read this input as it lies? Every kernel reads a whole buffer."""
        return self.reads is None or self.reads(x, metas) or (x.is_contiguous and not x.offset)

    def padded_strides(self, shape: Shape, metas: Sequence[Any]) -> Shape:
        """The strides of a value that is stored for this kernel's sake: row-major, with the pitch that it likes."""
        if self.pitch is None or len(shape) < 2:
            return contiguous_strides(shape)
        return contiguous_strides((*shape[:-1], self.pitch(shape[-1], *metas)))

    def result_strides(self, inputs: Sequence[Any], results: Sequence[Meta]) -> list[Shape]:
        """How the kernel lays out each result. `inputs` are Windows, numbers and Nones."""
        metas = [x.meta if isinstance(x, Window) else x for x in inputs]
        strides = [self.padded_strides(result.shape, metas) for result in results]
        for i, leader in enumerate(self.follows):
            if order := _memory_order(inputs[leader], results[i].shape):
                stored = contiguous_strides(tuple(results[i].shape[d] for d in order))
                strides[i] = tuple(stored[order.index(d)] for d in range(len(order)))
        return strides

    def checks(self, node: Node) -> Hashable:
        """None, unless this call can fail. Then a key: calls with equal keys pass or fail alike."""
        if self.indices is None or node.inputs[self.indices] is None:
            return None
        return self.run, node.inputs[self.indices], *node.metas, fingerprint(node.attrs)


class Epilogue(NamedTuple):
    """Fused kernels that a call runs on each tile of one of its results. They do not depend on each other."""

    product: Window  # that result, as a matrix
    kernels: list[FusedKernel]
    tiling: Tiling
    kept: range  # the product's columns that others read later. The rest need not reach memory.


@dataclass(eq=False)
class ExternCall:
    """An op that is not fused. Like a Loop, it says which buffers it reads and writes."""

    node: Node
    inputs: list[Any]  # Windows, numbers and Nones
    results: list[Window]
    kernel: NativeKernel | None  # without one, the op runs from Python, as in eager mode
    absorbed: frozenset[Origin] = frozenset()  # the ops of a matmul's addend, which is a third input
    epilogues: tuple[Epilogue, ...] = ()  # at most one for each result
    parts: tuple[ExternCall, ...] = ()  # if it stands for several calls, whose inputs and results it has in turn

    def __post_init__(self) -> None:
        self.epilogue = next(iter(self.epilogues), None)  # a matmul has only one
        self.kernels = [kernel for epilogue in self.epilogues for kernel in epilogue.kernels]
        self.reads = {x.buffer for x in self.inputs if isinstance(x, Window)}
        self.reads.update(buffer for kernel in self.kernels for buffer in kernel.buffers)
        self.writes = [x.buffer for x in self.results] + [buffer for kernel in self.kernels for buffer in kernel.writes]
        self.origins = self.absorbed | {self.node.origin, *self.node.origin.merged} | origins_of(self.kernels)
        self.native = self.kernel is not None
        self.updates = self.kernel is not None and self.kernel.updates
        self.can_fault = not self.native or self.node.origin.checks  # any Python can raise an error

    @property
    def is_in_place(self) -> bool:
        """Does it make its changes to its first input in place?"""
        return self.updates and self.writes[0].replaces is not None

    def text(self, name: Callable[[GraphBuffer], str]) -> str:
        """The call for people."""
        targets = ", ".join(f"{name(buffer)}: {buffer.meta}" for buffer in self.writes)
        inputs = ", ".join(name(x.buffer) if isinstance(x, Window) else str(x) for x in self.inputs)
        return f"{targets} = call {self.node.op.name}({inputs})"

    __repr__ = Loop.__repr__


def is_contiguous(x: Window, metas: Sequence[Any]) -> bool:
    """The `reads` of a kernel that takes no strides."""
    return x.is_contiguous


def _memory_order(x: Window, shape: Shape) -> list[int] | None:
    """The axes of `x` from the outermost in memory to the innermost, unless that is the usual order."""
    strides = [abs(stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    if x.shape != shape or 0 in strides or strides == sorted(strides, reverse=True):
        return None
    return sorted(range(len(shape)), key=lambda d: -abs(x.strides[d]))
