"""How a kernel of the GPU is queued: at once in eager mode, or as Work for a compiled step's graph.

A plan may give three kinds of launch: a KernelLaunch of our own CUDA, a LibraryCall, or a Race between such launches.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.base import Window
from minigrad.devices.common.arguments import Given, filler
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.planned import Job, PlannedKernel, Start
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.cuda.tuning import Work, fastest

PIECE_BYTES = 16  # what a thread moves with one instruction
_MAY_START_EARLY = 6  # cuda.h's CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_USUAL_SHARED_BYTES = 48 << 10  # a kernel must ask for more


class LibraryCall(NamedTuple):
    """`function(workspace, *addresses)` queues it on the current stream, given the windows' addresses."""

    function: Callable[..., None]
    windows: Sequence[Window]
    workspace: int = 0  # in bytes


class Race(NamedTuple):
    """In a compiled step: `launches`, unless one of `rivals` is faster. A rival gives None if it cannot run."""

    problem: str  # the name under which the winner is remembered
    launches: Sequence[KernelLaunch | LibraryCall]
    rivals: Sequence[Callable[[], LibraryCall | None]]


def over(threads: int, source: KernelSource, function: str, arguments: Any) -> KernelLaunch:
    """A launch with at least that many threads."""
    return source.launch(function, arguments, -(-threads // THREADS), THREADS)


def packed(x: Any) -> Any:
    """The array if it is contiguous and starts on a piece's boundary, or else a copy that does."""
    return x if x.flags.c_contiguous and not x.data.ptr % PIECE_BYTES else x.copy()


def zeroing(out: Window) -> LibraryCall:
    """A launch that fills a contiguous window with zeros."""
    cuda, nbytes = driver.cupy().cuda, out.meta.nbytes
    return LibraryCall(lambda _, at: cuda.runtime.memsetAsync(at, 0, nbytes, cuda.get_current_stream().ptr), [out])


class CudaKernel(PlannedKernel):
    """Each KernelLaunch is a `__global__` function that takes `MG_ARGUMENTS(Struct)`."""

    device_type, language, alignment = "cuda", "CUDA", 32  # no thread moves more bytes than that at once

    def load(self, job: Job) -> Start:
        queues, allocate = [*map(loaded, job.launches)], driver.cupy().cuda.alloc
        nbytes = max((x.workspace for x in job.launches if isinstance(x, LibraryCall)), default=0)

        def start(addresses: list[int]) -> None:
            if job.bad_index:
                driver.fault_flag().suspects[job.bad_index] = None
            workspace = allocate(nbytes) if nbytes else None
            for queue in queues:
                queue(addresses, 0 if workspace is None else workspace.ptr)

        return start


def sources_of(launches: Sequence[Any]) -> list[KernelSource]:
    """What must be compiled for these launches."""
    opened = (each for launch in launches for each in (launch.launches if isinstance(launch, Race) else [launch]))
    return [launch.source for launch in opened if isinstance(launch, KernelLaunch)]


def work_of(job: Job, launches: Sequence[Any]) -> Work:
    """Launches of a step's job, with its addresses filled in and its races decided. It keeps the job alive."""

    def rival_work(rival: Callable[[], LibraryCall | None]) -> Work | None:
        return None if (call := rival()) is None else work_of(job, [call])

    def one(launch: Any) -> Work:
        if isinstance(launch, Race):
            rivals = (functools.partial(rival_work, rival) for rival in launch.rivals)
            return fastest(launch.problem, [lambda: work_of(job, launch.launches), *rivals])
        if isinstance(launch, KernelLaunch) and launch.awaits:
            function, words = _function_of(launch.source, launch.function), filler(launch.words)(job.addresses)
            return early(function, [words.tobytes()], launch.blocks, launch.threads, launch.shared_bytes)
        queue, nbytes = loaded(launch), launch.workspace if isinstance(launch, LibraryCall) else 0
        return Work(lambda workspace: queue(job.addresses, workspace), nbytes)

    return in_turn([*map(one, launches)], job)


def in_turn(works: Sequence[Work], *kept: object) -> Work:
    """One after another. The result keeps these objects alive."""

    def start(workspace: int, kept: object = kept) -> None:
        for work in works:
            work.start(workspace)

    return Work(start, max(work.workspace for work in works))


def early(function: Any, parameters: Sequence[bytes], blocks: Any, threads: Any, shared_bytes: int = 0) -> Work:
    """The launch of a kernel that begins with `mg_await_earlier_kernels()`: a *programmatic dependent launch*."""
    _allow(function, shared_bytes)
    addresses = (ctypes.c_char_p * len(parameters))(*parameters)
    attribute = ctypes.create_string_buffer(struct.pack("i4xi", _MAY_START_EARLY, True), 72)
    count = driver.capability() >= 90 and driver.version() >= 12030

    def start(workspace: int) -> None:
        sizes, stream = (*_three_axes(blocks), *_three_axes(threads), shared_bytes), driver.this_thread().stream().ptr
        config = struct.pack("7IPPI4x", *sizes, stream, ctypes.addressof(attribute), count)  # a CUlaunchConfig
        driver.call("cuLaunchKernelEx", config, ctypes.c_void_p(function.kernel.ptr), addresses, None)

    return Work(start)


@functools.cache
def module_of(source: KernelSource) -> Any:
    """The source, compiled and loaded."""
    return source.built(nvrtc.load)


def loaded(launch: KernelLaunch | LibraryCall) -> Callable[[list[int], int], None]:
    """A function that queues the launch, given the job's addresses and that of a workspace."""
    if isinstance(launch, LibraryCall):
        call, places = launch.function, [x.buffer.locate(x) for x in launch.windows]
        return lambda addresses, workspace: call(workspace, *[addresses[slot] + nbytes for slot, nbytes in places])
    function, shared_bytes = _function_of(launch.source, launch.function), launch.shared_bytes
    _allow(function, shared_bytes)
    # It calls the driver, in half the time that CuPy would take. The driver wants a list of the parameters' addresses.
    # The struct is the only parameter, so that list is one word, which is put after the struct.
    start, thread, kernel = driver.cupy().cuda.driver.launchKernel, driver.this_thread(), function.kernel.ptr
    fill, struct_bytes = filler([*launch.words, None]), 8 * len(launch.words)
    (blocks, y, z), (a, b, c) = _three_axes(launch.blocks), _three_axes(launch.threads)
    place = blocks if type(launch.blocks) is Given else None

    def queue(given: list[int], workspace: int) -> None:
        words = fill(given)
        words[-1] = at = words.buffer_info()[0]
        x = blocks if place is None else given[place]
        # The driver refuses a grid of 0 blocks.
        start(kernel, x or 1, y, z, a, b, c, shared_bytes, thread.stream().ptr, at + struct_bytes, 0)

    return queue


def _allow(function: Any, shared_bytes: int) -> None:
    if shared_bytes > _USUAL_SHARED_BYTES:
        function.max_dynamic_shared_size_bytes = shared_bytes


@functools.cache
def _function_of(source: KernelSource, name: str) -> Any:
    return module_of(source).get_function(name)


def _three_axes(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3] if isinstance(sizes, tuple) else (sizes, 1, 1)
