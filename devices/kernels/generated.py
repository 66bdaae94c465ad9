"""Generated kernels for eager mode: one op, fused by the compiler as if it were a whole step.

`silu` is three passes over memory as primitives, and Adam's update is thirty launches. Here the op's decomposition is
traced for the Metas of a call and scheduled, and the fused kernels become its launches. The number of
rows and the floating-point constants are passed at run time, so a new `eps` compiles nothing, and a new batch size
is not even traced. The width of a row is compiled in. That rules out softmax, whose rows are often as long as a
sequence.
"""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.base import Meta, Window, dtypes
from minigrad.compiler import Batch, FusedKernel, GraphBuffer, Instruction, Program
from minigrad.compiler.printer import block, can_take_any_size
from minigrad.core import DEVICES, OPS, Device, Observer, Tensor, Value, apply, as_tuple, intercepting
from minigrad.devices.common.any_rows import ALIGNMENT, AnyRows
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job, PlannedKernel
from minigrad.devices.cpu.dialect import CpuPrinter
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import CudaPrinter
from minigrad.devices.cuda.launch import CudaKernel
from minigrad.devices.kernels import parts
from minigrad.plugins import Watcher

LEAST_ELEMENTS = 1 << 15  # on the CPU, a smaller call does not wait for the C compiler
LEAST_ACTIVATED = 1 << 11  # the same for an activation, whose decomposition is many passes

# What the decompositions are made of.
PARTS = frozenset(name for name, op in OPS.items() if op.kind in ("elementwise", "reduction", "index"))
PARTS |= {"mean", "integer_power", "softmax", "log_softmax"}


@dataclass(frozen=True, eq=False, repr=False)
class Generated:
    """The plan of a generated kernel. `launch(program, pointers)` prints a fused kernel in the device's language."""

    op: str
    device: Device
    launch: Callable[[Program, list[Any]], KernelLaunch]
    least: int  # a call whose inputs hold fewer elements is left to the decomposition or the array code
    is_flat: bool = False  # is it a composite that works element by element?

    def accepts(self, *inputs: Any, **attrs: Any) -> bool | str:
        sizes = [x.numel for x in inputs if type(x) is Meta]
        has_no_rows = self.is_flat and not any(sizes)  # as for an expert that got no token. It launches nothing.
        if (sum(sizes) < self.least or 0 in sizes) and not has_no_rows:
            return "the call is too small to be worth compiling for"
        if len(sizes) + sum(x is None for x in inputs) < len(inputs):
            return "an input is a number"
        if any(isinstance(attr, Tensor) for attr in attrs.values()):
            return "an attribute is a tensor"
        return not OPS[self.op].composite or can_replace_parts(self.device)

    def __call__(self, job: Job, /, **attrs: Any) -> list[KernelLaunch]:
        from minigrad.compiler.schedule import schedule  # these two are imported at their first use
        from minigrad.jit.tracing.capture import graph_of

        inputs = [x and Tensor._of(Value(None, x.meta), None) for x in job.inputs]
        graph = graph_of(functools.partial(self._forward, *inputs, **attrs), [x for x in inputs if x is not None])
        scheduled = schedule(graph)
        assert all(isinstance(x, Batch) for x in (*scheduled.tables, *scheduled.launches)), f"{self.op} does not fuse"
        kernels = scheduled.kernels
        if any(kernel.program.can_fault for kernel in kernels):
            job.bad_index = f"{self.op}: an index is out of range"
        given = [*(scheduled.inputs[var] for var in graph.inputs), *scheduled.results.values()]
        memory = dict(zip(given, [*filter(None, job.inputs), *job.outputs], strict=True))
        _place_temporaries(job, kernels, memory)
        return [self.launch(*_with_arguments(job, kernel, memory)) for kernel in kernels]

    def explain(self, *arrays: Any, **attrs: Any) -> None:
        """Run the decomposition, whose error says which index was bad."""
        metas = (Meta(x.shape, dtypes.from_numpy(x.dtype), self.device) for x in arrays)
        self._forward(*(Tensor._of(Value(x, meta), None) for x, meta in zip(arrays, metas, strict=True)), **attrs)

    def _forward(self, *inputs: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
        op = OPS[self.op]
        with intercepting({Watcher: None, Observer: None}, grad=False, autocast=(), within=op.name):
            return as_tuple(op.forward(*inputs, **attrs) if op.composite else apply(op.name, *inputs, **attrs))


def can_replace_parts(device: Device) -> bool | str:
    """May a kernel take the place of a decomposition into elementwise ops and reductions?"""
    return parts.can_replace(device, PARTS)


def _place_temporaries(job: Job, kernels: list[FusedKernel], memory: dict[GraphBuffer, Window]) -> None:
    """Add the other buffers to `memory`. They share one piece of scratch, so that a call allocates only once."""
    buffers = dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers)
    new = [buffer for buffer in buffers if buffer not in memory and buffer.reuses is None]
    *starts, total = itertools.accumulate((-(-x.meta.nbytes // ALIGNMENT) * ALIGNMENT for x in new), initial=0)
    if new:
        scratch = job.scratch(total)
        memory.update((buffer, scratch[start:]) for buffer, start in zip(new, starts, strict=True))
    for buffer in buffers:
        if buffer.reuses is not None:
            memory[buffer] = memory[buffer.reuses]


def _with_arguments(job: Job, kernel: FusedKernel, memory: dict[GraphBuffer, Window]) -> tuple[Program, list[Any]]:
    """The kernel's program, with its floating-point constants turned into loads, and the pointers for it."""
    pointers: list[Window | int] = []
    for buffer, start in zip(kernel.buffers, kernel.starts, strict=True):
        x = memory[buffer]
        nbytes = x.offset * x.dtype.itemsize + start * buffer.meta.dtype.itemsize
        pointers.append(Window(x.buffer, (), dtypes.uint8, offset=nbytes))
    instructions, everywhere = [*kernel.program.instructions], (0,) * len(kernel.program.axes)
    for i, each in enumerate(instructions):
        value: Any = each.value if each.kind == "constant" else 0
        if each.dtype in (dtypes.float32, dtypes.float64) and np.isfinite(value) and value not in (0, 1):
            instructions[i] = Instruction("load", each.dtype, (), "number", slot=len(pointers), strides=everywhere)
            pointers.append(job.constant(np.array([value])))
    return kernel.program._replace(instructions=tuple(instructions)), pointers


def _can_read(x: Window, metas: Sequence[Any]) -> bool:
    return x.is_contiguous and x.alignment(ALIGNMENT) == ALIGNMENT


def _is_flat(*inputs: Any, **attrs: Any) -> bool | str:
    return len({x.shape for x in inputs if type(x) is Meta and x.ndim}) <= 1 or "its inputs broadcast"


def _casts_16_bits(x: Meta, *, dtype: dtypes.DType) -> bool | str:
    both = {x.dtype, dtype}
    return (both <= {*dtypes.FLOATS} and not both.isdisjoint(dtypes.FLOATS16)) or "array code does it in one pass"


def _in_c(program: Program, pointers: list[Any]) -> KernelLaunch:
    printer = CpuPrinter(program, can_take_any_size(program))
    size = printer.axes[0] if printer.any_size else None
    return KernelLaunch(KernelSource(printer.function("fused")), "fused", [*pointers, size])


def _in_cuda(program: Program, pointers: list[Any]) -> KernelLaunch:
    printer = CudaPrinter(program, can_take_any_size(program))
    words = [driver.fault_address(), *pointers, printer.axes[0] if printer.any_size else None]
    arguments = [f"({kind})w.at[{slot}]" for slot, kind in enumerate(["int*", *printer.pointer_types()])]
    if printer.any_size:
        arguments.append(f"w.at[{len(words) - 1}]")
    head = f'extern "C" __global__ void __launch_bounds__({printer.threads}) fused(const Words w)'
    entry = block(head, [f"work(blockIdx.x, {', '.join(arguments)});"])
    text = "\n".join([printer.function("work"), f"struct Words {{ int64_t at[{len(words)}]; }};", *entry])
    return KernelLaunch(KernelSource(text), "fused", words, printer.blocks, printer.threads)


def register(kind: type[PlannedKernel], launch: Callable[[Program, list[Any]], KernelLaunch], least: int = 0) -> None:
    """Give a device its generated kernels. `launch` and `least` are as in Generated."""
    device, name = DEVICES[kind.device_type], f"generated {kind.language}"
    activations = "silu", "silu_grad", "gelu", "gelu_grad"

    def add(
        op: str,
        *only: Callable[..., Any],
        takes: Any = dtypes.FLOATS,
        least: int = least,
        indices: int | None = None,
        row_ndim: Callable[[dict[str, Any]], int] | None = lambda attrs: 0,
        shared: Container[int] = (),
    ) -> None:
        plan = Generated(op, device, launch, least, op in activations)
        conditions, explain = (*only, plan.accepts, kind.can_compile), None if indices is None else plan.explain
        any_size = row_ndim and AnyRows(lambda: kernel, row_ndim, shared)
        facts: dict[str, Any] = {"reads": _can_read, "indices": indices, "explain": explain, "any_size": any_size}
        kernel = kind(op, device, name, plan, takes, conditions, "never", **facts)
        parts.BUILT_IN_KERNELS.add(kernel)
        kernel.add()

    for op in activations:
        add(op, least=min(least, LEAST_ACTIVATED))
    for op, shared in ("rms_norm", [1]), ("layer_norm", [1, 2]), ("norm_grad", [2]):
        add(op, row_ndim=lambda attrs: len(attrs["shape"]), shared=shared)
    add("scaled_rows_grad", row_ndim=lambda attrs: 1)
    add("dropout")
    add("adam", row_ndim=None)
    add("weight_quantize", row_ndim=None)
    add("fused_layer_norm", least=0, row_ndim=lambda attrs: 1, shared=[1, 2, 3])  # one kernel is its purpose
    add("cross_entropy", indices=1, row_ndim=lambda attrs: 1)
    add("cross_entropy_grad", indices=2, row_ndim=lambda attrs: 1)
    for op in ("draw_key", "uniform"):  # whose array code is dozens of passes
        add(op, _is_flat, takes=None)
    # Array code would widen 16-bit floats, compute and round in separate passes. Autocast widens them for exp and such.
    add("cast", _casts_16_bits)
    for op, traits in OPS.items():
        if traits.kind == "elementwise" and op != "cast" and dtypes.bfloat16 in traits.dtypes and not traits.autocast:
            add(op, _is_flat, takes=dtypes.FLOATS16)


register(CpuKernel, _in_c, LEAST_ELEMENTS)
register(CudaKernel, _in_cuda)
