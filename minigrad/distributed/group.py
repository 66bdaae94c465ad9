"""Joining the job: which rank this is, its cores and its GPU, and how it leaves."""

import atexit
import contextlib
import datetime
import importlib
import os
import signal
import sys
import warnings
from typing import Any, NamedTuple

from minigrad.base import launcher, ranks
from minigrad.base.launcher import TIMEOUT
from minigrad.devices.building import usable_cores
from minigrad.devices.cuda import driver, nccl


class Place(NamedTuple):
    rank: int
    size: int


_MPIEXEC = "start minigrad's ranks with mpiexec -n N"
_backend: str | None = None
_place = Place(0, 1)
_undo = contextlib.ExitStack()

launcher.announce()
_has_peers = launcher.expected_size() > 1


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: object = None,  # a hint: the rank's GPU follows from its place on the machine
) -> None:
    """Join the other ranks. `timeout` is how long a call waits for them.

    With "nccl", CUDA tensors are reduced on the GPUs; with "mpi" or "gloo", on the host, by MPI. The default is NCCL
    where it works. The launcher decides on `world_size` and `rank`, so these are only checked.
    """
    global _backend, _place
    if _backend is not None:
        raise RuntimeError("init_process_group: it has been called already")
    if backend not in (None, "mpi", "gloo", "nccl"):
        raise ValueError(f"init_process_group: backend must be 'mpi', 'gloo', 'nccl' or None, got {backend!r}")
    if init_method not in (None, "env://"):
        raise ValueError(f"init_process_group: init_method must be None or 'env://', got {init_method!r}; {_MPIEXEC}")
    if not isinstance(timeout, datetime.timedelta | None):
        raise TypeError(f"init_process_group: timeout must be a datetime.timedelta, got {timeout!r}")
    backend, world = "mpi" if backend == "gloo" else backend, join(TIMEOUT if timeout is None else timeout)
    if world_size not in (-1, world.size) or rank not in (-1, world.rank):
        started = f"this process was started as rank {world.rank} of {world.size}"
        raise ValueError(f"init_process_group: got rank={rank} and world_size={world_size}, but {started}; {_MPIEXEC}")
    world.meet(f"init_process_group({backend})")
    if has_gpu := driver.why_unavailable() is None:
        nccl.choose_gpu(world)
    reason = "not wanted" if backend == "mpi" else nccl.why_unavailable(world)
    if reason is None:
        _undo.callback(nccl.Communicator(world).close)
    elif backend == "nccl":
        raise RuntimeError(f"init_process_group: cannot use NCCL: {reason}")
    elif backend is None and has_gpu and world.size > 1 and world.rank == 0:
        warnings.warn(f"the ranks' CUDA tensors will travel through the host: {reason}", stacklevel=2)
    _backend, _place = "mpi" if reason else "nccl", Place(world.rank, world.size)


def join(timeout: datetime.timedelta = TIMEOUT) -> ranks.Alone:
    """A process joins its job once, and stays in it until it ends."""
    size, launch = launcher.expected_size(), launcher.launched()
    if size > 1 and (launch is None or launch.size == 1):
        cure = "not with torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "or unset it to train alone"
        raise RuntimeError(f"WORLD_SIZE is {size}, but the processes cannot reach each other; {_MPIEXEC}, {cure}")
    if launch and launch.size != 1 and not isinstance(ranks.world, ranks.MpiJob):
        with launcher.exiting_after(timeout.total_seconds()):
            ranks.world = ranks.MpiJob(size)
        _leave_at_exit(ranks.world)
        _share_cores(ranks.world)
    if launch:
        launcher.export(LOCAL_RANK=ranks.world.local_rank, LOCAL_WORLD_SIZE=ranks.world.local_size)
    ranks.world.timeout = timeout.total_seconds()
    return ranks.world


def _leave_at_exit(world: ranks.Alone) -> None:
    process, report = os.getpid(), sys.excepthook

    def fail(*error: Any) -> None:
        report(*error)
        if os.getpid() == process:  # a forked child is no rank
            world.leave(failed=True)

    sys.excepthook = fail
    atexit.register(lambda: world.close() if os.getpid() == process else None)


@atexit.register
def _end_a_job_never_joined(process: int = os.getpid()) -> None:
    """After an exception. MPICH lets the others wait for a rank that exits before it joins, unless it is killed."""
    failed = hasattr(sys, "last_value") and os.getpid() == process
    if failed and not isinstance(ranks.world, ranks.MpiJob) and launcher.launched() and _has_peers:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        os.kill(process, signal.SIGKILL)


def _share_cores(world: ranks.Alone) -> None:
    """Among the ranks that may run on the same ones. A user's OMP_NUM_THREADS stands."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    threads = max(1, usable_cores() // sum(bool(own & cores) for cores in world.gather(own, local=True)))
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # the tokenizers library's
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        try:
            importlib.import_module("threadpoolctl").threadpool_limits(threads, "blas")  # NumPy has started its own
        except ImportError:
            cure = "install the mpi extra"
            warnings.warn(f"without threadpoolctl, each rank's NumPy uses all cores; {cure}", stacklevel=1)


def destroy_process_group() -> None:
    """Undo `init_process_group`. That is optional: a process also leaves the job when it ends."""
    global _backend
    current("destroy_process_group")
    _backend = None
    _undo.close()


def place(caller: str) -> Place:
    """A compiled step that asks for this can be replayed. With `current`, it could get at MPI's objects."""
    if _backend is None and _has_peers:
        raise RuntimeError(f"{caller}: call mg.distributed.init_process_group() first")
    return _place


def current(caller: str) -> ranks.Alone:
    place(caller)
    return ranks.world


def is_available() -> bool:
    """Always True, because one rank needs nothing installed."""
    return True


def is_initialized() -> bool:
    """Has `init_process_group` been called?"""
    return _backend is not None


def get_backend() -> str:
    """How the ranks exchange tensors: "mpi" or "nccl"."""
    if _backend is None:
        raise RuntimeError("get_backend: call mg.distributed.init_process_group() first")
    return _backend


def get_rank() -> int:
    """This process's number in the job, from 0."""
    return place("get_rank").rank


def get_world_size() -> int:
    """How many processes the job has."""
    return place("get_world_size").size
