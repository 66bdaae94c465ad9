"""A routine is a hand-written kernel, with the Python that decides how to launch it.

Its `plan` function sees the shapes and strides of a call, but no addresses, and gives a list of launches. So one
plan serves eager mode, which remembers it and fills in new addresses at each call, and a compiled step, which
fills them in once. Sources are compiled for each dtype and a few flags, never for a shape.
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.layout import Layout
from minigrad.base.meta import Meta, Shape, contiguous_strides
from minigrad.compiler.backend import Address
from minigrad.compiler.loops import ExternCall, Operand
from minigrad.core.device import Device
from minigrad.core.kernel import InCompiled
from minigrad.core.op import OPS
from minigrad.devices.cache import read_source
from minigrad.plugins.kernels import register_kernel

MAX_AXES = 8  # as in axes.h; axes of size 1 do not count
ALIGNMENT = 32  # no kernel moves more bytes than this at once

# For each result, the input whose order in memory it takes, so that a transposed input costs nothing.
_FOLLOWS = {"clip": (0,), "clip_grad": (1,), "attention": (0,), "attention_grad": (4, 5, 6)}
# The input that holds indices, which the kernel checks.
_IDS = {"rope": 2, "rope_grad": 2, "topk_grad": 1}


class Window(NamedTuple):
    """An array without its address. Among a launch's words, it stands for that address."""

    slot: int
    meta: Meta
    strides: Shape  # in elements; 0 for an axis of size 1
    alignment: int  # of the address, in bytes

    @staticmethod
    def of(slot: int, meta: Meta, strides: Sequence[int] | None = None, address: int = 0) -> Window:
        strides = contiguous_strides(meta.shape) if strides is None else strides
        strides = tuple(0 if size == 1 else stride for size, stride in zip(meta.shape, strides, strict=True))
        return Window(slot, meta, strides, math.gcd(address, ALIGNMENT))

    @property
    def shape(self) -> Shape:
        return self.meta.shape

    @property
    def dtype(self) -> dtypes.DType:
        return self.meta.dtype

    @property
    def numel(self) -> int:
        return self.meta.numel

    @property
    def is_contiguous(self) -> bool:
        return not self.numel or Layout.of(zip(self.shape, self.strides, strict=True)) == Layout.contiguous(self.numel)


class Source(NamedTuple):
    name: str | None  # of the header in common/, and of the device's kernel file
    definitions: str  # the types and flags that both expect; without a name, the whole text
    about: str = ""  # what to add to the compiler's errors

    def text(self, *files: str) -> str:
        if self.name is None:
            return self.definitions
        return "\n".join([self.definitions, *map(read_source, ("common/axes.h", f"common/{self.name}.h", *files))])

    def built(self, build: Callable[[str], Any], *files: str) -> Any:
        try:
            return build(self.text(*files))
        except RuntimeError as error:
            raise RuntimeError(f"{self.about}{error}") from None


class Launch(NamedTuple):
    source: Source
    function: str
    words: Sequence[int | Window | None]  # the argument struct, whose fields are all 64 bits wide
    blocks: int | Shape = 1
    threads: int | Shape = 1
    shared_bytes: int = 0


class Job:
    """One kind of call: its windows, and the memory that the plan asks for besides."""

    def __init__(self, device: Device) -> None:
        self.device, self.slots, self.nbytes = device, 0, 0
        self.inputs: list[Any] = []  # Windows, numbers and Nones
        self.outputs: list[Window] = []
        self.copied: list[tuple[int, int]] = []  # in eager mode: the position and slot of inputs that are copied first
        self.extras: list[Callable[[], Any]] = []  # each gives an array: scratch memory, or a constant
        self.kept: list[Any] = []  # those arrays, in a compiled step
        self.bad_index = ""  # the error, if a kernel meets one
        self.launches: list[Launch] = []

    def window(self, meta: Meta, strides: Sequence[int] | None = None, address: int = 0) -> Window:
        self.slots, self.nbytes = self.slots + 1, self.nbytes + meta.nbytes
        return Window.of(self.slots - 1, meta, strides, address)

    def scratch(self, nbytes: int) -> Window:
        meta = Meta((nbytes,), dtypes.uint8, self.device)
        self.extras.append(_allocator(meta))
        return self.window(meta)

    def constant(self, values: np.ndarray) -> Window:
        stored = self.device.from_numpy(values)
        self.extras.append(lambda: stored)
        return self.window(Meta(values.shape, dtypes.from_numpy(values.dtype), self.device))


class Words:
    """A launch's argument struct, with gaps for the addresses."""

    def __init__(self, launch: Launch) -> None:
        self._known = array.array("q", [0 if x is None or isinstance(x, Window) else x for x in launch.words])
        self._gaps = [(at, x.slot) for at, x in enumerate(launch.words) if isinstance(x, Window)]

    def fill(self, addresses: list[int]) -> array.array[int]:
        words = self._known[:]
        for at, slot in self._gaps:
            words[at] = addresses[slot]
        return words


class Routine:
    """The `run` of a registered kernel. A device's subclass says how to load and start the launches."""

    language: str
    strided = True  # does it read operands where they lie?

    def __init__(
        self, device: Device, op: str, plan: Callable[..., list[Launch]], reads: Callable[..., bool] | None = None
    ) -> None:
        """`reads(window, the inputs' Metas)` says if an input can be read as it lies. Any other is copied first."""
        self.device, self.op, self.plan, self._reads = device, op, plan, reads
        self.follows, self.ids = _FOLLOWS.get(op, ()), _IDS.get(op, -1)
        self._address = device.backend().address
        self._eager = functools.lru_cache(256, typed=True)(self._prepare_eager)

    def register(self, in_compiled: InCompiled, only: Callable[..., Any] | None = None) -> None:
        """`only` narrows `accepts`, and is called like it."""

        def narrowed(*inputs: Any, **attrs: Any) -> bool | str:
            verdict = only is None or only(*inputs, **attrs)
            return self.accepts(*inputs, **attrs) if verdict is True else verdict

        accepts, name = self.accepts if only is None else narrowed, f"built-in {self.language}"
        name += ", also in compiled steps" * (in_compiled == "alone" and only is not None)
        register_kernel(self.op, self.device, self, accepts=accepts, in_compiled=in_compiled, name=name)

    def accepts(self, *inputs: Any, **attrs: Any) -> bool | str:
        for x in inputs:
            if type(x) is Meta and 0 in x.shape:
                return "an input is empty"
            if type(x) is Meta and len(x.shape) > MAX_AXES and _long_axes(inputs) > MAX_AXES:
                return f"more than {MAX_AXES} axes are longer than 1"
        return self.available()

    def can_read(self, x: Window, metas: Sequence[Any]) -> bool:
        return (self.strided or x.is_contiguous) and (self._reads is None or self._reads(x, metas))

    def result_strides(self, inputs: Sequence[Any], metas: Sequence[Meta]) -> list[Shape]:
        """Each result fills its memory without gaps. `inputs` are Windows or Operands."""
        strides = [contiguous_strides(meta.shape) for meta in metas]
        for i, leader in enumerate(self.follows):
            if order := _memory_order(inputs[leader], metas[i].shape):
                stored = contiguous_strides(tuple(metas[i].shape[d] for d in order))
                strides[i] = tuple(stored[order.index(d)] for d in range(len(order)))
        return strides

    def remembers(self, attrs: dict[str, Any]) -> bool:
        """May a later call with equal attributes use this one's plan?"""
        return True

    def available(self) -> bool | str:
        return True

    def load(self, job: Job) -> Callable[[list[int]], None]:
        """A function that starts the job's launches, given the address for each slot. It keeps the job alive."""
        raise NotImplementedError

    def _planned(self, job: Job, attrs: dict[str, Any]) -> Job:
        if any(out.meta.numel for out in job.outputs):
            job.launches = self.plan(job, **attrs)
        return job

    def __call__(self, /, *inputs: Any, **attrs: Any) -> list[Any]:
        address, array_type, addresses = self._address, self.device.xp.ndarray, []
        kinds: list[tuple[Any, ...]] = []
        for x in inputs:
            if type(x) is array_type:
                addresses.append(address(x))
                kinds.append((x.shape, x.strides, x.dtype, addresses[-1] % ALIGNMENT))
            else:
                kinds.append((x, repr(x)))  # the text tells 1 from 1.0, and 0.0 from -0.0
        job, allocators, start = (self._eager if self.remembers(attrs) else self._prepare_eager)(*kinds, **attrs)
        copies = [(slot, inputs[i].copy()) for i, slot in job.copied]
        for slot, copy in copies:
            addresses[slot] = address(copy)
        arrays = [allocate() for allocate in allocators]
        for made in arrays:
            addresses.append(address(made))
        start(addresses)
        return arrays[: len(job.outputs)]

    def _prepare_eager(self, *kinds: tuple[Any, ...], **attrs: Any) -> tuple[Job, list[Any], Callable[..., None]]:
        job, allocators = Job(self.device), []

        def window(shape: Shape, strides: Shape, dtype: np.dtype[Any], address: int) -> Window:
            meta = Meta(shape, dtypes.from_numpy(dtype), self.device)
            return job.window(meta, [stride // dtype.itemsize for stride in strides], address)

        job.inputs = [kind[0] if len(kind) == 2 else window(*kind) for kind in kinds]
        given = [x.meta if isinstance(x, Window) else x for x in job.inputs]
        for i, x in enumerate(job.inputs):
            if isinstance(x, Window) and not self.can_read(x, given):
                job.inputs[i] = Window.of(x.slot, x.meta)
                job.copied.append((i, x.slot))
        inferred = OPS[self.op].infer_meta(*given, **attrs)
        metas = [inferred] if isinstance(inferred, Meta) else inferred
        for meta, strides in zip(metas, self.result_strides(job.inputs, metas), strict=True):
            job.outputs.append(job.window(meta, strides))
            allocators.append(_allocator(meta, strides))
        start = self.load(self._planned(job, attrs))
        return job, allocators + job.extras, start

    def bind(self, call: ExternCall, address: Address) -> tuple[Job, list[int]]:
        """For a compiled step: the job and its addresses. The job holds its scratch memory, so keep it."""
        job = Job(self.device)
        job.inputs = [job.window(x.meta, x.strides, address(x)) if isinstance(x, Operand) else x for x in call.inputs]
        job.outputs = [job.window(x.meta, x.strides) for x in call.results]
        job.kept = [allocate() for allocate in self._planned(job, call.node.attrs).extras]
        job.bad_index = ""  # a step has its own words for that
        operands = [x for x in call.inputs if isinstance(x, Operand)]
        return job, [
            *map(address, operands),
            *map(address, call.writes),
            *map(self._address, job.kept),
        ]


def is_contiguous(x: Window, metas: Sequence[Any]) -> bool:
    """The `reads` of a routine that takes no strides."""
    return x.is_contiguous


def _long_axes(inputs: Sequence[Any]) -> int:
    """How many axes are longer than 1, once the inputs are broadcast."""
    return len({axis for x in inputs if type(x) is Meta for axis, size in enumerate(x.shape[::-1]) if size > 1})


def _memory_order(x: Window | Operand, shape: Shape) -> list[int] | None:
    """The axes of `x` from the outermost in memory to the innermost, unless that is the usual order."""
    strides = [abs(stride) for size, stride in zip(x.meta.shape, x.strides, strict=True) if size > 1]
    if x.meta.shape != shape or 0 in strides or strides == sorted(strides, reverse=True):
        return None
    return sorted(range(len(shape)), key=lambda d: -abs(x.strides[d]))


def _allocator(meta: Meta, strides: Shape | None = None) -> Callable[[], Any]:
    allocate = functools.partial(meta.device.xp.ndarray, meta.shape, meta.dtype.numpy)
    if strides is None or strides == contiguous_strides(meta.shape):
        return allocate
    order = sorted(range(meta.ndim), key=lambda d: -strides[d])
    stored, back = _allocator(meta.with_shape([meta.shape[d] for d in order])), np.argsort(order).tolist()
    return lambda: stored().transpose(back)
