"""Which unfused ops a C or CUDA step runs by itself, without returning to Python."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Shape
from minigrad.compiler.backend import Backend
from minigrad.compiler.graph import Node, fingerprint
from minigrad.compiler.loops import Operand
from minigrad.core.kernel import Kernel
from minigrad.core.op import OPS
from minigrad.devices.common.routine import Routine, Window
from minigrad.plugins.devices import known_device

_LIBRARY = {
    OPS[name] for name in ("matmul", "take_rows", "put_rows", "add_rows")
}  # what a backend has code of its own for
_SUMMED = (dtypes.int64, dtypes.float32, dtypes.float64)  # by add_rows


class NativeBackend(Backend):
    """A backend that fuses, and runs its device's routines inside the step."""

    device: str
    overwrites = True

    def computes_in(self, dtype: dtypes.DType) -> bool:
        return not dtype.is_complex

    def _kernel(self, node: Node) -> Kernel | None:
        """The kernel that the step must call."""
        kernel = node.kernel_on(known_device(self.device))
        return None if kernel is not None and kernel.in_compiled == "never" and self._in_library(node) else kernel

    def routine(self, node: Node) -> Routine | None:
        kernel = self._kernel(node)
        return kernel.run if kernel is not None and isinstance(kernel.run, Routine) else None

    def multiplies(self, node: Node) -> bool:
        """Can the backend's matmul compute this one?"""
        raise NotImplementedError

    def _in_library(self, node: Node) -> bool:
        if node.op not in _LIBRARY:
            return False
        if node.op.name == "matmul":
            return self.multiplies(node)
        rows, ids = node.metas[:2]
        return ids.dtype is dtypes.int64 and (node.op.name != "add_rows" or rows.dtype in _SUMMED)

    def has_routine(self, node: Node) -> bool:
        return self._in_library(node) if self._kernel(node) is None else self.routine(node) is not None

    def checks(self, node: Node) -> Hashable:
        routine = self.routine(node)
        if routine is None or routine.ids < 0 or node.inputs[routine.ids] is None:
            return None
        return routine, node.inputs[routine.ids], *node.metas, fingerprint(node.attrs)

    def updates(self, node: Node) -> bool:
        return node.op.name == "put_rows" and self.routine(node) is None

    def can_read(self, node: Node, operand: Operand) -> bool:
        if (routine := self.routine(node)) is not None:
            start = operand.offset * operand.meta.dtype.itemsize
            return routine.can_read(Window.of(0, operand.meta, operand.strides, start), node.metas)
        return self.can_multiply(node, operand) if node.op.name == "matmul" else operand.is_contiguous

    def result_strides(self, node: Node, inputs: list[Any]) -> list[Shape]:
        if (routine := self.routine(node)) is None:
            return super().result_strides(node, inputs)
        return routine.result_strides(inputs, [var.meta for var in node.outputs])

    def rows_to_combine(self, rows: int, columns: int) -> int:
        return 16 if rows >= 128 and columns >= 16 else 1

    def can_multiply(self, node: Node, operand: Operand) -> bool:
        """Can the backend's matmul read this window as it lies?"""
        return True
