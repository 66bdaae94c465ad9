"""Generated kernels for eager mode: one op, fused by the compiler as if it were a whole step.

`silu` is three passes over memory as primitives, and Adam's update is thirty launches. Here the op's decomposition is
traced for the Metas of a call and scheduled, and the fused kernels become the launches of a routine. The number of
rows and the floating-point constants are passed at run time, so a new batch size or `eps` compiles nothing. The width
of a row is compiled in. That rules out softmax, whose rows are often as long as a sequence.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta, Shape
from minigrad.compiler.backend import Batch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.program import FusedKernel, Instruction, Program
from minigrad.compiler.schedule import schedule
from minigrad.core.device import Device
from minigrad.core.dispatch import apply
from minigrad.core.execute import as_tuple
from minigrad.core.intercept import Observer, intercepting
from minigrad.core.modes import modes
from minigrad.core.op import OPS
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value
from minigrad.devices.common.routine import Job, Routine, Window
from minigrad.jit.dry_run import graph_of
from minigrad.plugins.kernels import register_kernel
from minigrad.plugins.watching import Watcher

ALIGNMENT = 16  # of every buffer, in bytes, as generated CUDA expects

# What the decompositions are made of.
_PARTS = {name: op for name, op in OPS.items() if op.kind in ("elementwise", "reduction", "index")}
_PARTS |= {name: OPS[name] for name in ("mean", "integer_power", "softmax", "log_softmax")}


class Fused(Routine):
    """`launcher` is a routine of the device, which loads and starts launches. `printer` writes their source."""

    def __init__(self, launcher: Routine, printer: Callable[[Program], Any], least: int) -> None:
        super().__init__(launcher.device, launcher.op, launcher.plan)
        self.launcher, self.printer, self.least = launcher, printer, least
        self._prepared = functools.lru_cache(256, typed=True)(self._prepare)

    def accepts(self, *inputs: Any, **attrs: Any) -> bool | str:
        sizes = [x.numel for x in inputs if type(x) is Meta]
        if sum(sizes) < self.least or 0 in sizes:
            return "the call is too small to be worth compiling for"
        if len(sizes) + sum(x is None for x in inputs) < len(inputs):
            return "an input is a number"
        if any(isinstance(attr, Tensor) for attr in attrs.values()):
            return "an attribute is a tensor"
        for name, op in _PARTS.items() if OPS[self.op].composite else ():
            kernels = self.device.kernels.get(name, ())
            if OPS[name] is not op or any(not isinstance(x.run, Fused) and x not in modes.disabled for x in kernels):
                return f"{name} has been given code of its own, which the decomposition may call"
        return self.launcher.available()

    def __call__(self, /, *inputs: Any, **attrs: Any) -> list[Any]:
        address, addresses, copies = self._address, [], []
        kinds: list[Any] = []
        for x in inputs:
            kinds.append(None if x is None else (x.shape, x.dtype))
            if x is not None:
                if not x.flags.c_contiguous or (at := address(x)) % ALIGNMENT:
                    copies.append(x.copy())
                    at = address(copies[-1])
                addresses.append(at)
        count, allocators, pointers, start = self._prepared(*kinds, **attrs)
        arrays = [*map(operator.call, allocators)]
        addresses += map(address, arrays)
        start([addresses[slot] + offset for slot, offset in pointers])
        return arrays[:count]

    def _forward(self, *inputs: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
        op = OPS[self.op]
        with intercepting({Watcher: None, Observer: None}, grad=False, autocast=(), within=op.name):
            return as_tuple(op.forward(*inputs, **attrs) if op.composite else apply(op.name, *inputs, **attrs))

    def _tensor(self, shape: Shape, dtype: np.dtype[Any], data: Any = None) -> Tensor:
        return Tensor._of(Value(data, Meta(shape, dtypes.from_numpy(dtype), self.device)), None)

    def _prepare(self, *kinds: Any, **attrs: Any) -> tuple[int, list[Any], list[tuple[int, int]], Callable[..., None]]:
        """How many results there are, what allocates them and the rest, the pointers, and what starts the launches."""
        inputs = [kind and self._tensor(*kind) for kind in kinds]
        tensors = [x for x in inputs if x is not None]
        captured = graph_of(functools.partial(self._forward, *inputs, **attrs), tensors)
        scheduled = schedule(captured, lambda device: device.backend())
        job, results = Job(self.device), [var.meta for var in scheduled.results]
        job.inputs, job.outputs = [job.window(x.meta) for x in tensors], [*map(job.window, results)]
        memory = _Memory(job, [*(scheduled.inputs[var] for var in captured.feeds), *scheduled.results.values()])
        for batch in scheduled.launches:
            assert isinstance(batch, Batch), f"{self.op} does not fuse"
            for kernel in batch.kernels:
                program, pointers = memory.arguments(kernel)
                job.launches.append(self.printer(program).launch(pointers))
                if program.can_fault:
                    job.bad_index = f"{self.op}: an index is out of range"
        places = memory.finish()
        allocators = [functools.partial(self.device.xp.ndarray, meta.shape, meta.dtype.numpy) for meta in results]
        return len(results), allocators + job.extras, places, self.launcher.load(job)


class Checking(Fused):
    """For an op that checks indices. Eager mode reports a bad one at once, and the decomposition says which it was."""

    def __call__(self, /, *inputs: Any, **attrs: Any) -> list[Any]:
        try:
            results = super().__call__(*inputs, **attrs)
            self.device.synchronize()
            return results
        except IndexError as error:
            vague = error
        self._forward(*(self._tensor(x.shape, x.dtype, x) for x in inputs), **attrs)
        raise vague


class _Memory:
    """Where the kernels' pointers point: into an input or a result, one piece of scratch, or a table of numbers."""

    def __init__(self, job: Job, given: list[GraphBuffer]) -> None:
        self.job, self.scratch_bytes, self.numbers = job, 0, bytearray()
        self.places: dict[GraphBuffer, tuple[int | str, int]] = {buffer: (slot, 0) for slot, buffer in enumerate(given)}
        self.pointers: dict[tuple[int | str, int], int] = {}  # a number for each place and offset in bytes

    def _pointer(self, meta: Meta, place: int | str, offset: int) -> Window:
        return Window.of(self.pointers.setdefault((place, offset), len(self.pointers)), meta, None, offset)

    def arguments(self, kernel: FusedKernel) -> tuple[Program, list[Window]]:
        """The kernel's program, with its floating-point constants turned into loads, and the pointers for it."""
        pointers = []
        for buffer, start in zip(kernel.buffers, kernel.starts, strict=True):
            if buffer.reuses is not None:
                self.places[buffer] = self.places[buffer.reuses]
            elif buffer not in self.places:
                self.places[buffer] = "scratch", self.scratch_bytes
                self.scratch_bytes += -(-buffer.meta.nbytes // ALIGNMENT) * ALIGNMENT
            place, offset = self.places[buffer]
            pointers.append(self._pointer(buffer.meta, place, offset + start * buffer.meta.dtype.itemsize))
        instructions, everywhere = [*kernel.program.instructions], (0,) * len(kernel.program.axes)
        for i, each in enumerate(instructions):
            value: Any = each.value if each.kind == "constant" else 0
            if each.dtype in (dtypes.float32, dtypes.float64) and np.isfinite(value) and value not in (0, 1):
                instructions[i] = Instruction("load", each.dtype, (), "number", slot=len(pointers), strides=everywhere)
                pointers.append(self._pointer(Meta((), each.dtype, self.job.device), "numbers", len(self.numbers)))
                self.numbers += value.tobytes().ljust(8, b"\0")
        return kernel.program._replace(instructions=tuple(instructions)), pointers

    def finish(self) -> list[tuple[int, int]]:
        """For each pointer, the slot of the job that it points into, and how many bytes."""
        made = {"scratch": self.job.scratch(self.scratch_bytes)} if self.scratch_bytes else {}
        made |= {"numbers": self.job.constant(np.frombuffer(self.numbers, np.uint8))} if self.numbers else {}
        return [(made[place].slot if isinstance(place, str) else place, offset) for place, offset in self.pointers]


def _total_norm(xp: Any, *xs: Any, order: float) -> Any:
    """Array code, because generated code would have every tensor's size compiled in."""
    with np.errstate(all="ignore"):
        return xp.sqrt(xp.stack([xp.square(x).sum() for x in xs]).sum())


def _is_euclidean(*xs: Meta, order: float) -> bool | str:
    return (order == 2 and len({x.dtype for x in xs}) == 1) or "it takes the 2-norm of tensors of one dtype"


def _is_flat(*inputs: Any, **attrs: Any) -> bool | str:
    return len({x.shape for x in inputs if type(x) is Meta and x.ndim}) <= 1 or "its inputs broadcast"


def _casts_a_half(x: Meta, *, dtype: dtypes.DType) -> bool | str:
    both = {x.dtype, dtype}
    return (both <= {*dtypes.FLOATS} and not both.isdisjoint(dtypes.HALVES)) or "array code does it in one pass"


def register(device: Device, routine: type[Routine], printer: Callable[[Program], Any], least: int = 0) -> None:
    """Calls whose inputs hold fewer than `least` elements are left to the decomposition or the array code."""

    def add(
        op: str,
        only: Callable[..., Any] | None = None,
        takes: Any = dtypes.FLOATS,
        kind: Any = Fused,
        least: int = least,
    ) -> None:
        run = kind(routine(device, op, lambda job: []), printer, least)

        def accepts(*inputs: Any, **attrs: Any) -> bool | str:
            verdict = only is None or only(*inputs, **attrs)
            return run.accepts(*inputs, **attrs) if verdict is True else verdict

        name = f"generated {routine.language}"
        register_kernel(op, device, run, dtypes=takes, accepts=accepts, in_compiled="never", name=name)

    for op in ("silu", "silu_grad", "gelu", "gelu_grad", "rms_norm", "layer_norm", "norm_grad", "dropout"):
        add(op)
    add("adam")
    add("weight_quantize")
    add("fused_layer_norm", least=0)  # one kernel is its purpose
    register_kernel(
        "total_norm",
        device,
        lambda *xs, order: _total_norm(device.xp, *xs, order=order),
        dtypes=(dtypes.float32, dtypes.float64),
        accepts=_is_euclidean,
        in_compiled="never",
        name="sums of squares",
    )
    for op in ("cross_entropy", "cross_entropy_grad"):
        add(op, kind=Checking)
    for op in ("draw_key", "uniform"):  # whose array code is dozens of passes
        add(op, _is_flat, takes=None)
    # Array code would widen halves, compute and round in separate passes. Autocast gives exp and the like no halves.
    add("cast", _casts_a_half)
    for op, traits in _PARTS.items():
        if traits.kind == "elementwise" and op != "cast" and dtypes.bfloat16 in traits.dtypes and not traits.autocast:
            add(op, _is_flat, takes=dtypes.HALVES)
