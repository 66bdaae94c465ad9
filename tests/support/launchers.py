"""Starting Python on several ranks, with each MPI that is installed."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import required

ROOT = Path(__file__).parents[2]
MPIS = "MPICH", "OpenMPI"


@functools.cache
def _installed():
    """The first mpiexec of each MPI: in this environment, on the PATH, or under Debian's name."""
    folders, found = [Path(sys.executable).parent, *os.get_exec_path()], {}
    for path in filter(None, (shutil.which(x, path=f) for f in folders for x in ("mpiexec", "mpiexec.openmpi"))):
        version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        found.setdefault("MPICH" if "HYDRA" in version else "OpenMPI" if "open-mpi" in version else "", path)
    return found


def mpiexec(mpi):
    """The command, and the variables that make mpi4py load the same MPI."""
    required("mpi4py")
    if (path := _installed().get(mpi)) is None:
        (pytest.fail if os.environ.get("MINIGRAD_REQUIRE_PEERS") else pytest.skip)(f"{mpi} is not installed")
    name = "libmpi.so.12" if mpi == "MPICH" else "libmpi.so.40"
    variables = {"MPI4PY_LIBMPI": os.pathsep.join([str(Path(path).resolve().parents[1] / "lib" / name), name])}
    if mpi == "MPICH":
        return [path], variables
    # Shared memory only, under its names in versions 4 and 5. Otherwise it looks at the network, and may complain.
    variables |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}
    return [path, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"], variables


def torchrun(ranks):
    required("torch")
    return [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def launch(command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*map(str, command)], env=environment, text=True, **pipes)


def on_ranks(mpi, *words, ranks=2, options=(), **more):
    command, variables = mpiexec(mpi)
    return launch([*command, *options, "-n", ranks, sys.executable, *words], **variables | more)


def finish(job):
    try:
        out, errors = job.communicate(timeout=200)
    finally:
        job.terminate()  # which mpiexec passes on
    return job.returncode, out, errors
