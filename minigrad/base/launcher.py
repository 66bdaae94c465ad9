"""What the program that started this process says about it: is it one rank of a job, and which?

A launcher tells that in environment variables, and each has its own. They only decide whether MPI is asked, and
whether its answer can be believed: under a launcher that it does not know, MPI takes each process for a job of one.

Scripts for PyTorch look for torchrun's variables instead, and train alone without them. So `announce` sets those.
"""

import contextlib
import datetime
import faulthandler
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

#: The variable that gives a launcher away, and those with the rank, the size and the rank on this machine.
#: One launcher may run inside another, so the inner ones come first.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),  # Open MPI
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # MPICH, Intel MPI and srun --mpi=pmi2
    ("PMI_PORT", "PMI_ID", "", "MPI_LOCALRANKID"),  # mpiexec -pmi-port
    ("PRTE_LAUNCHED", "PMIX_RANK", "", ""),  # prterun
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # srun
    ("PMIX_RANK", "PMIX_RANK", "", ""),  # any other that speaks PMIx
)
TIMEOUT = datetime.timedelta(minutes=30)
_TAKEN = "MINIGRAD_RANK_PROCESS"  # the id of the process that has taken this rank's place in the job


class Launched(NamedTuple):
    rank: int
    size: int | None  # None where only MPI can tell
    local_rank: int | None

    @property
    def least_size(self) -> int:
        return self.size or max(self.rank + 1, _number("MPI_LOCALNRANKS") or 1)


def _number(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def _is_child_of_a_rank() -> bool:
    """It has the rank's environment, but no part in the job."""
    return _number(_TAKEN) not in (None, os.getpid())


def launched() -> Launched | None:
    """This process's place in the job, if a launcher that MPI can work with started it."""
    if "TORCHELASTIC_RUN_ID" in os.environ or _is_child_of_a_rank():
        return None
    for sign, *variables in _LAUNCHERS:
        rank, size, local_rank = map(_number, variables)
        if sign in os.environ and rank is not None:
            is_no_job = sign.startswith("SLURM") and (size == 1 or "SLURM_PTY_PORT" in os.environ)  # or a shell
            return None if is_no_job else Launched(rank, size, local_rank)
    return None


def expected_size() -> int:
    """How many ranks there must be at least, also by the word of a launcher such as torchrun."""
    launch, claimed = launched(), None if _is_child_of_a_rank() else _number("WORLD_SIZE")
    return max(launch.least_size if launch else 1, claimed or 1)


@contextlib.contextmanager
def exiting_after(seconds: float) -> Iterator[None]:
    """Starting MPI waits for every rank, and runs no Python meanwhile. This timer needs none."""
    faulthandler.dump_traceback_later(min(max(seconds, 10), 1e6), exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def start_mpi() -> Any:
    """mpi4py's `MPI`."""
    if _TAKEN not in os.environ and (line := _number("PMI_FD")) and not Path("/dev/fd", str(line)).is_socket():
        raise RuntimeError(
            "mpiexec started a wrapper that has not passed on its line to MPI (PMI_FD); "
            "let mpiexec start Python itself, or use mpiexec -pmi-port"
        )
    try:
        if "mpi4py.MPI" not in sys.modules:  # look at the library before it starts, which it may not survive
            importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second is how mpi4py says that it found no MPI
        cause = str(error).partition("\n")[0]
        raise RuntimeError(f"MPI does not load ({cause}); install the mpi extra: pip install '.[mpi]'") from None
    if not mpi.Is_initialized():
        if "OMPI_COMM_WORLD_RANK" in os.environ and (vendor := mpi.get_vendor()[0]) == "MPICH":
            raise RuntimeError(
                f"Open MPI's mpiexec started this, but mpi4py has loaded {vendor}; "
                "use that MPI's mpiexec, or name Open MPI's library in MPI4PY_LIBMPI"
            )
        mpi.Init_thread(getattr(mpi, f"THREAD_{sys.modules['mpi4py'].rc.thread_level.upper()}"))
    os.environ[_TAKEN] = str(os.getpid())
    return mpi


def export(**numbers: int | None) -> None:
    os.environ.update({name: str(number) for name, number in numbers.items() if number is not None})


def announce() -> None:
    """Set torchrun's variables, before the script can look for them."""
    if (launch := launched()) is None:
        return
    size = launch.least_size
    if launch.size is None:
        with exiting_after(TIMEOUT.total_seconds()), contextlib.suppress(RuntimeError):  # joining raises it again
            size = max(size, start_mpi().COMM_WORLD.size)
    if size > 1 or "WORLD_SIZE" not in os.environ:  # else its one task may be a part of another launcher's job
        export(RANK=launch.rank, WORLD_SIZE=size, LOCAL_RANK=launch.local_rank)
