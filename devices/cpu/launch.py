"""How a kernel of the CPU is started in eager mode: its C functions run one after another on a team of threads."""

import array
from collections.abc import Sequence
from typing import Any

from minigrad.devices.common.arguments import filler
from minigrad.devices.common.kernel_source import KernelLaunch
from minigrad.devices.common.planned import THREADED_BYTES, Job, PlannedKernel, Start
from minigrad.devices.cpu import runtime


def function_of(launch: KernelLaunch) -> int:
    """The address of the launch's C function, which is compiled if need be."""
    return runtime.pointer(runtime.library_of(launch.source), launch.function)


class CpuKernel(PlannedKernel):
    """Each launch is a function `int name(const Struct* arguments, int thread, int threads)`, as runtime.c says."""

    device_type, language, alignment = "cpu", "C", 16

    @staticmethod
    def can_compile(*inputs: Any, **attrs: Any) -> bool | str:
        return runtime.usable() or "there is no C compiler"

    def load(self, job: Job) -> Start:
        threaded = job.nbytes >= THREADED_BYTES if job.threaded is None else job.threaded
        return starter(job.launches, threaded, job)


def starter(launches: Sequence[KernelLaunch], threaded: bool, job: Job | None = None) -> Start:
    """Compile the launches. The result keeps their job alive, if they have one."""
    loaded = [(function_of(launch), filler(launch.words), phase) for phase, launch in enumerate(launches)]
    run = runtime.runner(runtime.thread_count() if threaded else 1)

    def start(addresses: list[int]) -> None:
        tasks, structs = array.array("q"), []  # the tasks point into the structs
        for function, fill, phase in loaded:
            structs.append(struct := fill(addresses))
            tasks.extend((function, struct.buffer_info()[0], phase))
        if run(tasks.buffer_info()[0], len(loaded)) != runtime.NO_FAULT:
            raise IndexError(job and job.bad_index)

    return start
