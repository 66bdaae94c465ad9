"""What a launch is called and what it costs, for profiles and reports. The figures are counted, not measured."""

import math
from collections import Counter
from collections.abc import Iterable

from minigrad.base import Layout, Window
from minigrad.compiler import Batch, ExternCall, FusedKernel, GraphBuffer, Launch, Origin
from minigrad.compiler.expr import origins_of
from minigrad.core import OPS
from minigrad.plugins.profile import bytes_of, flops_of


def describe(launch: Launch, with_epilogue: bool = True) -> str:
    """A launch's name in profiles and reports."""
    if isinstance(launch, ExternCall):
        within = launch.node.origin.name
        call = launch.node.op.name + ("" if within == launch.node.op.name else f" in {within}")
        call += f" ({len(launch.parts)} products)" if launch.parts else ""
        return f"{call} + {_listed(origins_of(launch.kernels))}" if launch.kernels and with_epilogue else call
    return f"fused {_listed(launch.origins)}"


def op_names(origins: Iterable[Origin]) -> list[str]:
    """Each op's name once, in the order of the trace."""
    return list(dict.fromkeys(origin.name for origin in sorted(origins)))


def _listed(origins: Iterable[Origin]) -> str:
    names = op_names(origins) or ["copy"]
    return ", ".join(names if len(names) <= 6 else [*names[:5], f"and {len(names) - 5} more"])


def bytes_moved(launch: Launch) -> int:
    """The bytes that a launch reads and writes, if it touches each of them once."""
    if isinstance(launch, Batch):
        return sum(map(_fused_bytes, launch.kernels))
    operands = [x for x in launch.inputs if isinstance(x, Window)]
    if launch.is_in_place:  # it reads the changes, and writes the last of them
        return sum(x.meta.nbytes for x in (*operands[1:], operands[-1]))
    read = [min(x.meta.nbytes, x.buffer.meta.nbytes) for x in operands]
    moved = bytes_of(launch.node.op, read, sum(x.meta.nbytes for x in launch.results))
    for product, kernels, _, kept in launch.epilogues:
        moved += sum(_fused_bytes(kernel, product.buffer) for kernel in kernels)
        moved -= product.shape[0] * (product.shape[1] - len(kept)) * product.dtype.itemsize
    return moved


def flops(launch: Launch) -> int:
    """The floating-point operations of a launch."""
    fused = sum(map(_fused_flops, launch.kernels))
    if isinstance(launch, Batch):
        return fused
    if launch.parts:
        return sum(map(flops, launch.parts))
    inputs = [x.meta if isinstance(x, Window) else x for x in launch.inputs[: len(launch.node.inputs) or None]]
    return fused + flops_of(OPS[launch.node.op.name], inputs, launch.node.attrs, [x.meta for x in launch.results])


def _fused_bytes(kernel: FusedKernel, at_hand: GraphBuffer | None = None) -> int:
    """Each element loaded or stored counts once, unless its buffer is `at_hand` in fast memory."""
    windows = set()  # a load and its mirror image, as in rope, cover the same one
    for each in kernel.program.instructions:
        if each.slot >= 0 and kernel.buffers[each.slot] is not at_hand:
            runs = list(zip(kernel.program.axes, each.strides, strict=True))
            first = each.offset + sum((size - 1) * min(stride, 0) for size, stride in runs)
            layout = Layout.of(((size, abs(stride)) for size, stride in runs), first)
            windows.add((each.kind, each.slot, each.dtype.itemsize, layout))
    visited: Counter[tuple[str, int]] = Counter()
    for kind, slot, itemsize, layout in windows:
        visited[kind, slot] += layout.distinct * itemsize
    return sum(min(total, kernel.buffers[slot].meta.nbytes) for (_, slot), total in visited.items())


def _fused_flops(kernel: FusedKernel) -> int:
    """Each floating-point instruction counts once for each element or row that it varies with."""
    axes, total = kernel.program.axes, 0
    varies: list[set[int]] = []  # along which axes
    for each in kernel.program.instructions:
        along = {axis for axis, stride in enumerate(each.strides) if stride}.union(*(varies[i] for i in each.args))
        if each.kind == "reduce":
            along.update(range(kernel.program.row_rank or 0, len(axes)))
        if each.op is not None and not each.op.is_cast and each.dtype.is_floating_point:
            total += math.prod(axes[axis] for axis in along)
        varies.append({axis for axis in along if each.kind != "reduce" or axis < (kernel.program.row_rank or 0)})
    return total
