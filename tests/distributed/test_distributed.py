"""Data-parallel training: real ranks under mpiexec, and one rank in this process."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest
from helpers import TINY, assert_close, metrics, reference_step
from launchers import MPIS, finish, on_ranks

import minigrad as mg
import minigrad.distributed as dist
from minigrad.base import ranks
from minigrad.training import recipe

pytestmark = pytest.mark.slow

TRAIN = "train", "--data", "text.txt", *TINY, "--device", "cpu"


@pytest.fixture(params=MPIS)
def start(request, run):
    """Starts Python on two ranks."""
    jobs = []
    yield lambda *words: jobs.append(on_ranks(request.param, *words)) or jobs[-1]
    for job in jobs:
        job.terminate()


def assert_same_run(first, second):
    for one, other in zip(metrics(first), metrics(second), strict=True):
        assert one == pytest.approx(other, abs=1e-5)
    weights = [mg.load(Path(name, "model.safetensors"))["model"] for name in (first, second)]
    for name, x in weights[0].items():
        assert (x - weights[1][name]).abs().max() < 1e-5


def test_two_ranks_match_one_process_with_the_doubled_batch(run, start):
    options = *TRAIN, "--steps", 30, "--lr", 1e-3
    job = start("-m", "minigrad", *options, "--batch", 4, "--out", "two")
    run(*options, "--batch", 8, "--out", "one")
    status, out, errors = finish(job)
    assert (status, errors, out.count("Model:"), out.count("Ranks: 2"), out.count("Sample:")) == (0, "", 1, 1, 1)
    assert_same_run("two", "one")
    for name in ("two", "one"):  # one process takes over both ranks' batches
        run("train", "--out", name, "--resume", "--steps", 35)
    assert_same_run("two", "one")


def assert_a_signal_saves_the_run(job, receiver):
    log = Path("out/metrics.jsonl")
    while job.poll() is None and not (log.exists() and log.stat().st_size):
        time.sleep(0.01)
    os.kill(receiver(), signal.SIGTERM)
    errors, steps = finish(job)[2], len(mg.load("out/model.safetensors")["history"]["losses"])
    assert steps == len(metrics("out")) > 0
    assert f"saved at step {steps:,}. " in errors
    assert "To go on: mpiexec -n 2 minigrad train --out out --resume" in errors


@pytest.mark.parametrize("start", ["MPICH"], indirect=True)  # Open MPI's kills its ranks before they can save
def test_a_signal_to_the_launcher_saves_the_run(start):
    job = start("-m", "minigrad", *TRAIN, "--steps", 10**6, "--out", "out")
    assert_a_signal_saves_the_run(job, lambda: job.pid)


def test_a_signal_to_one_rank_saves_the_run(start):
    code = (
        "import os, sys, minigrad.cli as c; open(os.environ['RANK'], 'w').write(str(os.getpid())); sys.exit(c.main())"
    )
    job = start("-c", code, *TRAIN, "--steps", 10**6, "--out", "out")
    assert_a_signal_saves_the_run(job, lambda: int(Path("1").read_text()))


def test_a_mistake_is_reported_once(start):
    status, _, errors = finish(start("-m", "minigrad", "train", "--device", "cpu", "--data", "/dev/stdin"))
    ours = re.sub(r"(?ms)^-+\n.*^-+\n", "", errors)  # Open MPI adds its own words, between lines
    assert (status, ours.count("\n"), "several ranks cannot each read it" in ours) == (1, 1, True), errors


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("raise KeyError('its own')", "rank 1 has failed"),
        ("raise SystemExit", "rank 1 has ended"),
        ("os.kill(os.getpid(), 9)", ""),
    ],
    ids=["raises", "exits", "is killed"],
)
def test_a_rank_that_fails_ends_the_job(start, failure, words):
    code = f"import os, minigrad.distributed as d\nd.init_process_group('mpi')\nif d.get_rank(): {failure}\nd.barrier()"
    status, _, errors = finish(start("-c", code))
    assert status != 0
    assert words in errors


def test_a_rank_that_fails_before_it_joins_ends_the_job(start):
    code = "import os, minigrad.distributed as d\nassert os.environ['RANK'] == '0', 'no data'\nd.init_process_group()"
    status, _, errors = finish(start("-c", code))
    assert (status != 0, "no data" in errors) == (True, True)


@pytest.mark.devices("cpu", "cuda")
def test_a_loop_of_ones_own(start, device):
    status, out, errors = finish(start(Path(__file__).with_name("two_ranks.py"), device))
    assert sorted(out.splitlines()[:2]) == ["rank 0 agrees", "rank 1 agrees"], errors
    assert status != 0
    assert "of float32[2], but rank 1 calls all_reduce(sum) of float32[3]" in errors


@pytest.fixture
def group(device):
    dist.init_process_group("nccl" if device == "cuda" else "mpi")
    yield
    dist.destroy_process_group()


def test_gradients_travel_in_one_buffer_inside_the_compiled_step(device, group, monkeypatch):
    """On a GPU this is NCCL, with one rank."""
    losses, calls = [], []
    monkeypatch.setattr(ranks.world, "meet", calls.append)
    monkeypatch.setattr(ranks.world, "all_reduce", lambda x, op: calls.append(f"MPI {list(x.shape)}") or x.copy())
    for parallel in (False, True):
        mg.manual_seed(0)
        _, model, ids, targets = reference_step(device, layers=1, width=32, hidden=48, context=8, batch=2)
        step = mg.compile(recipe.make_step(model, recipe.make_optimizer(model, 1e-2), False, parallel))
        losses.append(mg.stack([step(ids, targets) for _ in range(4)]))
    assert_close(*losses, 1e-5)
    size = [sum(p.numel() + 1 for p in model.parameters())]  # with a count of the ranks that used each
    assert step.explain(ids, targets).why == []  # it replays
    assert calls == [f"NCCL's all_reduce(sum) of float32{size}" if device == "cuda" else f"MPI {size}"] * 4


@pytest.mark.devices("cpu")
def test_a_call_with_a_bad_index_meets_the_other_ranks_once(device, group, monkeypatch):
    calls = []
    monkeypatch.setattr(ranks.world, "all_reduce", lambda x, op: calls.append(op) or x.copy())

    @mg.compile
    def step(count, ids):
        dist.all_reduce(count)
        return mg.ones(4)[ids + count.long()]

    for i in range(6):
        with pytest.raises(IndexError) if i == 4 else contextlib.nullcontext():
            step(mg.ones(1), mg.tensor([9 if i == 4 else 0]))
    assert len(calls) == 6


def test_a_layer_that_no_rank_uses_keeps_its_weights(device, group, mode):
    used, unused = mg.ones(2, requires_grad=True), mg.ones(2, requires_grad=True)
    optimizer = mg.optim.AdamW([used, unused], weight_decay=1.0)

    @mode
    def step():
        optimizer.zero_grad()
        used.sum().backward()
        dist.average_gradients([used, unused])
        optimizer.step()

    for _ in range(5):
        step()
    assert (unused.tolist(), unused.grad, used.max().item() < 1) == ([1, 1], None, True)


def test_one_rank_keeps_its_values(device, group, mode):
    for dtype in (mg.float32, mg.bfloat16, mg.int32, mg.int64):
        mode(dist.all_reduce)(x := mg.arange(6).to(dtype).view(2, 3).T.contiguous())
        assert (x.tolist(), x.dtype) == ([[0, 3], [1, 4], [2, 5]], dtype)


def test_bad_calls():
    with pytest.raises(ValueError, match="'mpi', 'gloo', 'nccl' or None"):
        dist.init_process_group("ucc")
    with pytest.raises(ValueError, match="was started as rank 0 of 1"):
        dist.init_process_group("gloo", rank=0, world_size=2)
    with pytest.raises(ValueError, match="init_method must be"):
        dist.init_process_group("gloo", "file://store")
    with pytest.raises(TypeError, match="parameters"):
        dist.average_gradients(mg.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="floating-point"):
        dist.all_reduce(mg.tensor([1]), dist.ReduceOp.AVG)
    with pytest.raises(mg.CompileError, match="broadcast makes the function pause"):
        mg.compile(dist.broadcast, fullgraph=True)(mg.ones(1))
