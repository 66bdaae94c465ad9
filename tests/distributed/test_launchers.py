"""Under any launcher the processes are one job, or say why not. They never train as lone copies."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import TINY
from launchers import MPIS, finish, launch, mpiexec, on_ranks, torchrun

from minigrad.base import launcher

slow = pytest.mark.slow
SCRIPT = Path(__file__).with_name("nano_script.py")
TRAIN = "-m", "minigrad", "train", "--data", "text.txt", *TINY, "--device", "cpu", "--steps", 2, "--eager"
SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}
#: Leaves a rank of Open MPI's with the variables that `srun --mpi=pmix` gives it.
AS_SRUN = """
export SLURM_PROCID=$PMIX_RANK SLURM_LOCALID=$PMIX_RANK SLURM_STEP_NUM_TASKS=2
unset OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK PRTE_LAUNCHED
exec "$@"
"""
WAYS = {
    "MPICH": ("MPICH", []),
    "OpenMPI": ("OpenMPI", []),
    "pmi-port": ("MPICH", ["-pmi-port"]),
    "srun": ("OpenMPI", ["sh", "-c", AS_SRUN, "sh"]),
    "PMIx alone": ("OpenMPI", ["env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]),
}


def start(way, *words, **more):
    mpi, extra = WAYS[way]
    command, variables = mpiexec(mpi)
    return launch([*command, "-n", 2, *extra, sys.executable, *words], **variables | more)


def lines_of(job):
    status, out, errors = finish(job)
    assert status == 0, errors
    return sorted(map(json.loads, out.splitlines()))


@pytest.fixture(scope="module")
def weights():
    """Of one process that takes all the batches."""
    ((rank, size, *weights),) = lines_of(launch([sys.executable, SCRIPT, "gloo"]))
    assert (rank, size) == (0, 1)
    return weights


@slow
@pytest.mark.parametrize("way", WAYS)
def test_a_script_for_torchrun_is_one_job(way, weights):
    wanted = [pytest.approx([rank, 2, *weights], abs=1e-6) for rank in range(2)]
    assert lines_of(start(way, SCRIPT, "gloo", RANK="0", WORLD_SIZE="1")) == wanted  # a container may set those


@slow
@pytest.mark.parametrize("way", ["pmi-port", "srun", "PMIx alone"])
def test_the_command_is_one_job(run, way):
    status, out, errors = finish(start(way, *TRAIN))
    assert (status, out.count("Model:"), out.count("Ranks: 2"), len(os.listdir("runs"))) == (0, 1, 1, 1), errors


@slow
@pytest.mark.parametrize("mpi", MPIS)
def test_the_script_on_one_rank_with_nccl_on_cuda(gpu, mpi):
    (alone,) = lines_of(launch([sys.executable, SCRIPT, "cuda"]))
    assert lines_of(on_ranks(mpi, SCRIPT, "cuda", ranks=1)) == [pytest.approx(alone, abs=1e-6)]


@slow
def test_torchrun_works_with_one_process_and_refuses_more(weights):
    assert lines_of(launch([*torchrun(1), SCRIPT, "gloo"])) == [pytest.approx([0, 1, *weights], abs=1e-6)]
    status, out, errors = finish(launch([*torchrun(2), SCRIPT, "gloo"]))
    assert (status, out, "with mpiexec -n N, not with torchrun" in errors) == (1, "", True)


@slow
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}, "WORLD_SIZE is 2, but"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}, "not with torchrun"),
        ({**SRUN, "SLURM_PROCID": "0"}, "started 4 ranks or more, but MPI sees 1"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "PMI_FD": "200"}, "has not passed on its line"),
    ],
    ids=["variables set by hand", "torchrun", "srun without MPI", "a wrapper that closes files"],
)
def test_ranks_that_cannot_meet_are_refused(run, variables, words):
    variables = variables | mpiexec("MPICH")[1]
    status, out, errors = finish(launch([sys.executable, *TRAIN], **variables))
    assert (status, out, errors.count("\n"), words in errors, Path("runs").exists()) == (1, "", 1, True, False)
    status, out, errors = finish(launch([sys.executable, SCRIPT, "gloo"], **variables))
    assert (status != 0, out, words in errors) == (True, "", True)


@slow
@pytest.mark.parametrize("way", ["MPICH", "pmi-port"])
def test_the_launcher_of_another_mpi_is_refused(way):
    status, out, errors = finish(start(way, SCRIPT, "gloo", **mpiexec("OpenMPI")[1]))
    assert (status != 0, "[0, " in out, "but MPI sees 1" in errors) == (True, False, True)


@slow
def test_open_mpis_launcher_with_mpich_names_the_cure():
    status, _, errors = finish(
        launch([*mpiexec("OpenMPI")[0], "-n", 2, sys.executable, SCRIPT, "gloo"], **mpiexec("MPICH")[1])
    )
    assert status != 0 and "MPI4PY_LIBMPI" in errors


@slow
def test_a_wrapper_without_a_group_is_refused():
    code = "from minigrad import nn; nn.parallel.DistributedDataParallel(nn.Linear(1, 1))"
    assert "call mg.distributed.init_process_group() first" in finish(launch([sys.executable, "-c", code], **SRUN))[2]


@slow
@pytest.mark.parametrize("mpi", MPIS)
def test_the_child_of_a_rank_is_no_rank(mpi):
    child = (
        "import minigrad.distributed as d, os; d.init_process_group('mpi'); os.write(1, b'%d\\n' % d.get_world_size())"
    )
    parent = f"{child}; import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert lines_of(on_ranks(mpi, "-c", parent)) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({**SRUN, "PMIX_RANK": "1"}, (1, 4, 0)),
        ({**SRUN, "OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, (5, 8, None)),
        ({"PMI_PORT": "host:1", "PMI_ID": "3"}, (3, None, None)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),
        ({**SRUN, "SLURM_PTY_PORT": "1"}, None),
        ({**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, None),
        ({**SRUN, "TORCHELASTIC_RUN_ID": "none"}, None),
    ],
    ids=["srun", "mpiexec in srun", "pmi-port", "an sbatch script", "a shell", "one task", "torchrun in srun"],
)
def test_what_the_variables_say(monkeypatch, variables, wanted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launcher.launched() == wanted
