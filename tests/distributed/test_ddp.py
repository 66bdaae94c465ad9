"""DistributedDataParallel: PyTorch's numbers on two ranks, and its surface on one."""

import collections
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close
from launchers import MPIS, finish, launch, on_ranks, torchrun

import minigrad as mg
import minigrad.distributed as dist
from minigrad import nn
from minigrad.base import ranks
from minigrad.nn.parallel import DistributedDataParallel as DDP


def saved(folder):
    return [dict(np.load(folder / f"{rank}.npz")) for rank in range(2)]


@pytest.fixture(scope="module")
def by_pytorch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytorch")
    command = [*torchrun(2), Path(__file__).with_name("ddp_cases.py"), "torch", "cpu", folder]
    status, _, errors = finish(launch(command, GLOO_SOCKET_IFNAME="lo"))
    assert status == 0, errors
    return saved(folder)


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("mpi", MPIS)
def test_two_ranks_get_pytorchs_numbers(mpi, device, by_pytorch, tmp_path):
    status, _, errors = finish(on_ranks(mpi, Path(__file__).with_name("ddp_cases.py"), "minigrad", device, tmp_path))
    assert status == 0, errors
    for ours, theirs in zip(saved(tmp_path), by_pytorch, strict=True):
        for way in ("eager", "DDP(compile)", "compile(DDP)", "whole step"):
            for name, wanted in theirs.items():
                got = ours[name if name.startswith(("two models", "nested")) else name.replace("eager", way)]
                if wanted.dtype.kind == "U" or got.dtype.kind == "U":
                    assert str(got) == str(wanted), f"{name}, {way}"
                else:
                    np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, equal_nan=False, err_msg=f"{name}, {way}")
        unmatched = {name for name in ours if "|eager|" in name} - theirs.keys()
        assert all(name.startswith("BuffersSentOnce") for name in unmatched)  # which older versions of PyTorch lack


def test_alone_it_needs_no_group():
    model = DDP(inner := nn.Linear(2, 1), find_unused_parameters=True, static_graph=True)
    with model.no_sync():
        assert not model.require_backward_grad_sync
        model(mg.ones(2)).backward()
    model(input=mg.ones(2)).backward()
    assert model.require_backward_grad_sync and model.module is inner and inner.weight.grad.tolist() == [[2, 2]]
    assert [*model.state_dict()] == ["module.weight", "module.bias"]
    model.load_state_dict({"module.weight": mg.ones(1, 2), "module.bias": mg.ones(1)})
    assert model.eval()(mg.ones(2)).item() == 3 and not inner.training


@pytest.fixture
def averages(device, monkeypatch):
    """One rank, and the calls to MPI that it makes. On a GPU they go to NCCL."""
    calls = []
    monkeypatch.setattr(ranks.world, "all_reduce", lambda x, op: calls.append(op) or x.copy())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    monkeypatch.setattr(ranks.world, "meet", calls.append)
    yield calls
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "DDP(compile)", "compile(DDP)", "whole step"])
def test_one_average_for_each_step(device, averages, way):
    net = nn.Linear(2, 1)
    model = DDP(mg.compile(net) if way == "DDP(compile)" else net, device_ids=None if device == "cpu" else [0])
    model = mg.compile(model) if way == "compile(DDP)" else model

    def step(x, is_last):
        model.require_backward_grad_sync = is_last
        model(x).sum().backward()
        model.require_backward_grad_sync = True

    step = mg.compile(step) if way == "whole step" else step
    for i in range(15):
        step(mg.ones(1, 2), i % 3 == 2)
        assert len(averages) == (i + 1) // 3
    assert_close(net.weight.grad, np.full((1, 2), 15.0))


@pytest.mark.devices("cpu")
def test_a_parameter_that_is_unfrozen_later_is_averaged(device, averages):
    net = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    model = DDP(net)
    net[0].requires_grad_(True), net[1].requires_grad_(False)
    model(mg.ones(2)).backward()
    assert len(averages) == 1


@pytest.mark.devices("cpu")
def test_only_a_whole_backward_pass_is_averaged(device, averages):
    model = DDP(nn.Linear(2, 1))
    mg.autograd.grad(model(mg.ones(2)), model.module.weight)
    with model.module.bias.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
        model(mg.ones(2)).backward()
    mg.ones(1, requires_grad=True).backward()
    assert averages == []
    model(mg.ones(2)).backward()
    assert len(averages) == 1


@pytest.mark.devices("cuda", "kl3")
def test_device_ids_move_the_inputs(device):
    class Net(nn.Linear):
        def forward(self, pair, more, notes):
            notes.append((type(pair), pair.x.device, more["y"][0].device))

    pair, notes, x = collections.namedtuple("Pair", "x n"), [], mg.ones(1, device="cpu")
    DDP(Net(1, 1), device_ids=[0], output_device=device)(pair(x, 1), more={"y": [x]}, notes=notes)
    assert notes == [(pair, device, device)]
    for ids in ([1], [0, 0], ["cpu"]):
        with pytest.raises(ValueError, match="device_ids"):
            DDP(Net(1, 1), device_ids=ids)


def test_what_is_refused():
    for name in "process_group", "mixed_precision", "device_mesh", "delay_all_reduce_named_params":
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            DDP(nn.Linear(1, 1), **{name: object()})
    with pytest.raises(ValueError, match="it is on cpu, got 0"):
        DDP(nn.Linear(1, 1), device_ids=[0])
    with pytest.raises(ValueError, match="on one device"):
        DDP(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta")))
    with pytest.raises(RuntimeError, match="no parameter that requires grad"):
        DDP(nn.Tanh())
    with pytest.raises(TypeError, match="expected a Module"):
        DDP(mg.tanh)
