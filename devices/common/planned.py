"""The kernels of the CPU and the GPU: each plans its launches once, and then only starts them.

A kernel's `run` is a function `plan(job, **attrs)`. The job shows it the shapes and strides of a call, but no
addresses, and it returns a list of launches. So one plan serves eager mode, which remembers it and fills in new
addresses at each call, and a compiled step, which fills them in once. Hand-written kernels, generated ones, library
calls and users' C and CUDA all go this way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minigrad.base import Meta, Shape, Window, dtypes
from minigrad.base.meta import contiguous_strides
from minigrad.compiler import Address, Epilogue, ExternCall, Launch
from minigrad.compiler.native import NativeKernel
from minigrad.core import DEVICES, OPS, Device
from minigrad.devices.precision import is_tf32_allowed

MAX_AXES = 8  # as in axes.h; axes of size 1 do not count
REMEMBERED = 256  # kinds of call for each kernel, and layouts for each of those
THREADED_BYTES = 1 << 18  # on the CPU, waking a thread costs more than moving fewer bytes than this
Start = Callable[[list[int]], None]  # starts a job's launches, given the address of each of its arrays


class Slot(NamedTuple):
    """The buffer of a job's window. It stands for an array whose address comes later, at this place in a list."""

    number: int
    meta: Meta
    offset: int  # of the element that this address belongs to

    def locate(self, x: Window) -> tuple[int, int]:
        """The place in that list, and how many bytes after that address the window starts."""
        return self.number, x.offset * x.dtype.itemsize - self.offset * self.meta.dtype.itemsize


class Job:
    """One kind of call: its windows, and the memory that the plan asks for besides."""

    def __init__(self, device: Device, *, in_step: bool = False, in_place: bool = False) -> None:
        self.device, self.in_step = device, in_step
        self.in_place = in_place  # is the result's memory that of the first input?
        self.inputs: list[Any] = []  # Windows, numbers and Nones
        self.outputs: list[Window] = []
        self.launches: list[Any] = []
        self.bad_index = ""  # the error in eager mode, if a kernel meets one
        self.threaded: bool | None = None  # does an eager call on the CPU start threads? By default, if it is large.
        self.slots = self.nbytes = 0  # of all its arrays
        self.scratches: list[Callable[[], Any]] = []  # each allocates one
        self.addresses: list[int] = []  # of all its arrays, in a compiled step
        self.epilogues: dict[int, Epilogue] = {}  # in a compiled step, by the number of the result
        self.pointers: list[int] = []  # of all their kernels, in turn
        self.runs_epilogues = False  # do its launches see to them?
        self.kept: list[Any] = []  # arrays that must live as long as the job

    def window(self, meta: Meta, strides: Shape | None = None, offset: int = 0) -> Window:
        """A window on the job's next array."""
        self.slots, self.nbytes = self.slots + 1, self.nbytes + meta.nbytes
        return Window(Slot(self.slots - 1, meta, offset), meta.shape, meta.dtype, strides, offset)

    def scratch(self, nbytes: int) -> Window:
        """Memory that lasts from the job's first launch to its last."""
        meta = Meta((nbytes,), dtypes.uint8, self.device)
        self.scratches.append(_allocator(meta, (1,)))
        return self.window(meta)

    def constant(self, values: np.ndarray) -> int:
        """The address of a copy on the device."""
        self.kept.append(self.device.from_numpy(values))
        return self.device.backend().address(self.kept[-1])


@dataclass(frozen=True, eq=False, repr=False)
class PlannedKernel(NativeKernel):
    """A device's subclass says how to `load` the launches."""

    device_type: ClassVar[str]
    language: ClassVar[str]
    alignment: ClassVar[int]  # in eager mode, a plan knows an input's address up to a multiple of this many bytes

    #: With `explain(*arrays, **attrs)`, an eager call waits for its indices' check, and has it say which was bad.
    explain: Callable[..., Any] | None = None
    #: `any_size(*metas, **attrs)` gives an eager call's function on arrays if the call needs no plan of its own,
    #: because its sizes are arguments of the launch. Otherwise it gives None.
    any_size: Callable[..., Callable[..., Any] | None] | None = None
    _prepared: dict[Any, Callable[..., Any]] = field(default_factory=dict, init=False)

    @classmethod
    def register(cls, op: str, plan: Callable[..., list[Any]], *conditions: Callable[..., Any], **facts: Any) -> None:
        """Add a built-in kernel. `facts` are the other fields of Kernel and its subclasses."""
        if facts.get("in_eager", True):
            conditions += (_is_walkable, cls.can_compile)
        name = facts.pop("name", f"built-in {cls.language}")
        cls(op, DEVICES[cls.device_type], name, plan, conditions=conditions, **facts).add()

    @staticmethod
    def can_compile(*inputs: Any, **attrs: Any) -> bool | str:
        """The condition that the device's compiler is here."""
        return True

    def load(self, job: Job) -> Start:
        """Compile what the job launches. The result keeps the job alive."""
        raise NotImplementedError

    def prepare(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> Callable[..., Any]:
        if not _never_changes(tuple(attrs.values())):
            run: Any = functools.partial(self._run_once, inputs, attrs)
        elif not (self.any_size and (run := self.any_size(*inputs, **attrs))):
            # The text tells 1 from 1.0, and 0.0 from -0.0.
            kind = *(x if type(x) is Meta else type(x) for x in inputs), repr(attrs), is_tf32_allowed()
            run = self._prepared.get(kind) or _remember(self._prepared, kind, self._eager(tuple(inputs), dict(attrs)))
        return run if self.explain is None else functools.partial(self._run_and_wait, run, attrs)

    def _run_once(self, inputs: Sequence[Any], attrs: dict[str, Any], *given: Any) -> Any:
        return self._eager(inputs, attrs)(*given)

    def _eager(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> Callable[..., Any]:
        """The function on arrays. It makes a plan the first time that it sees their strides and alignments."""
        tensors = [i for i, x in enumerate(inputs) if type(x) is Meta]
        numbers = [i for i, x in enumerate(inputs) if type(x) is not Meta and x is not None]
        address, alignment = self.device.backend().address, self.alignment
        plans: dict[Any, _EagerPlan] = {}

        def run(*given: Any) -> Any:
            addresses: list[int] = []
            seen: list[Any] = []
            for i in tensors:
                addresses.append(at := address(given[i]))
                seen += given[i].strides, at % alignment
            for i in numbers:
                seen.append(repr(given[i]))
            plan = plans.get(key := tuple(seen)) or _remember(plans, key, self._plan_eager(inputs, given, attrs))
            copied, allocators, results, start = plan
            if start is None:
                return run(*[x.copy() if i in copied else x for i, x in enumerate(given)])
            arrays = []
            for allocate in allocators:
                arrays.append(array := allocate())
                addresses.append(address(array))
            start(addresses)
            return arrays[results]

        return run

    def _run_and_wait(self, run: Callable[..., Any], attrs: dict[str, Any], *given: Any) -> Any:
        try:
            results = run(*given)
            self.device.synchronize()
            return results
        except IndexError as error:
            vague = error
        assert self.explain is not None
        self.explain(*given, **attrs)
        raise vague

    def _plan_eager(self, inputs: Sequence[Any], given: Sequence[Any], attrs: dict[str, Any]) -> _EagerPlan:
        job, copied = Job(self.device), []
        metas = [meta if type(meta) is Meta else x for meta, x in zip(inputs, given, strict=True)]
        for i, (meta, x) in enumerate(zip(metas, given, strict=True)):
            if type(meta) is Meta:
                offset, stray_bytes = divmod(self.device.backend().address(x) % self.alignment, x.itemsize)
                strides = (0 if n == 1 else step // x.itemsize for n, step in zip(x.shape, x.strides, strict=True))
                x = job.window(meta, tuple(strides), offset)
                if stray_bytes or not self.can_read(x, metas):
                    copied.append(i)
            job.inputs.append(x)
        if copied:
            return _EagerPlan(copied, [], 0, None)
        inferred = OPS[self.op].infer_meta(*metas, **attrs)
        results = [inferred] if type(inferred) is Meta else inferred
        job.outputs = [*map(job.window, results, self.result_strides(job.inputs, results))]
        start = self.load(self._planned(job, attrs))
        allocators = [*(_allocator(x.meta, x.strides) for x in job.outputs), *job.scratches]
        return _EagerPlan([], allocators, 0 if len(results) == 1 else slice(len(results)), start)

    def plan_in_step(self, call: ExternCall, address: Address) -> Job:
        """The job of a compiled step's call, with its addresses and its scratch memory."""
        job = Job(self.device, in_step=True, in_place=call.is_in_place)

        def in_job(x: Any) -> Any:
            if not isinstance(x, Window):
                return x
            job.addresses.append(address(x))
            return job.window(x.meta, x.strides, x.offset)

        job.inputs, job.outputs = [*map(in_job, call.inputs)], [*map(in_job, call.results)]
        job.epilogues = {call.writes.index(x.product.buffer): x for x in call.epilogues}
        job.pointers = [at for kernel in call.kernels for at in kernel.pointers(address)]
        for allocate in self._planned(job, call.node.attrs).scratches:
            job.kept.append(scratch := allocate())
            job.addresses.append(self.device.backend().address(scratch))
        return job

    def _planned(self, job: Job, attrs: dict[str, Any]) -> Job:
        assert self.run is not None
        if any(out.numel for out in job.outputs):
            job.launches = self.run(job, **attrs)
        return job


def jobs_of(launches: Sequence[Launch], address: Address) -> dict[Launch, Job]:
    """The job of each call among a step's launches."""
    kernels = {x: x.kernel for x in launches if isinstance(x, ExternCall) and isinstance(x.kernel, PlannedKernel)}
    return {call: kernel.plan_in_step(call, address) for call, kernel in kernels.items()}


class _EagerPlan(NamedTuple):
    copied: list[int]  # the inputs that the kernel cannot read as they lie. Then the copies get a plan of their own.
    allocators: list[Callable[[], Any]]  # of the results, then of the scratch memory
    results: int | slice  # among those arrays
    start: Start | None


def _remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= REMEMBERED:
        table.clear()
    table[key] = value
    return value


def _never_changes(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_never_changes, value))
    return value is None or isinstance(value, (int, float, complex, str, np.number, np.bool_, dtypes.DType, Device))


def _is_walkable(*inputs: Any, **attrs: Any) -> bool | str:
    shapes = [x.shape for x in inputs if type(x) is Meta]
    if any(0 in shape for shape in shapes):
        return "an input is empty"
    long_axes = {axis for shape in shapes for axis, size in enumerate(shape[::-1]) if size > 1}  # once broadcast
    return len(long_axes) <= MAX_AXES or f"more than {MAX_AXES} axes are longer than 1"


def _allocator(meta: Meta, strides: Shape) -> Callable[[], Any]:
    """It allocates an array with these strides, which leave no gaps."""
    if strides == contiguous_strides(meta.shape):
        return functools.partial(meta.device.xp.ndarray, meta.shape, meta.dtype.numpy)
    order = sorted(range(meta.ndim), key=lambda d: -strides[d])
    allocate = functools.partial(meta.device.xp.ndarray, tuple(meta.shape[d] for d in order), meta.dtype.numpy)
    back = np.argsort(order).tolist()
    return lambda: allocate().transpose(back)
