"""A user's own data-parallel program. test_distributed.py starts it with mpiexec."""

import os
import sys

import pytest
import threadpoolctl
from helpers import assert_close

import minigrad as mg
import minigrad.distributed as dist
from minigrad.devices.building import usable_cores
from minigrad.devices.cpu.runtime import thread_count

with pytest.raises(RuntimeError, match="init_process_group"):
    dist.get_rank()
dist.init_process_group("mpi")
rank, device = dist.get_rank(), mg.device(sys.argv[1])
assert dist.get_world_size() == 2
share = max(usable_cores() // 2, 1)
assert thread_count() == share
assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"} <= {share}

for dtype in (mg.float32, mg.bfloat16, mg.int64):
    for op, wanted in {"SUM": [5, 10], "PRODUCT": [6, 24], "MIN": [2, 4], "MAX": [3, 6]}.items():
        dist.all_reduce(x := mg.tensor([1, 2], dtype, device) * (rank + 2), dist.ReduceOp[op])
        assert (x.tolist(), x.dtype) == (wanted, dtype)
dist.all_reduce(x := mg.tensor([1.0, mg.nan, 1.0], device=device).roll(rank), dist.ReduceOp.MAX)
assert x.isnan().tolist() == [False, True, True]


def train(model, inputs, parallel, mode):
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @mode
    def step(x):
        (loss := (model(x) - x).square().mean()).backward()
        if parallel:
            dist.average_gradients(model.parameters())
            dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = mg.stack([step(x) for x in inputs])
    assert mode is not mg.compile or step.explain(inputs[0]).why == []  # it replays
    return losses


def make(seed):
    mg.manual_seed(seed)
    return mg.nn.Sequential(mg.nn.Linear(4, 8), mg.nn.Tanh(), mg.nn.Linear(8, 4)).to(device)


alone = make(0)
batches = mg.randn(5, 6, 4).to(device)
wanted = train(alone, batches, False, lambda step: step)
for mode in (lambda step: step), mg.compile:
    dist.broadcast_parameters(model := make(rank))
    assert_close(train(model, batches[:, rank::2], True, mode), wanted, 1e-5)
    assert_close(model[0].weight, alone[0].weight, 1e-5)

for mode in (lambda step: step), mg.compile:
    everywhere, on_one, nowhere = weights = [mg.ones(2, device=device, requires_grad=True) for _ in range(3)]
    optimizer = mg.optim.AdamW(weights, weight_decay=1.0)

    @mode
    def step(weights, optimizer):
        optimizer.zero_grad()
        sum(weights[: rank + 1]).sum().backward()
        dist.average_gradients(weights)
        optimizer.step()

    for _ in range(20):
        step(weights, optimizer)
    assert (everywhere.grad.tolist(), on_one.grad.tolist(), nowhere.grad) == ([1, 1], [0.5, 0.5], None)
    assert nowhere.tolist() == [1, 1]

assert [*mg.utils.data.DistributedSampler(range(5), shuffle=False)] == [[0, 2, 4], [1, 3, 0]][rank]
dist.barrier()
os.write(1, f"rank {rank} agrees\n".encode())
dist.all_reduce(mg.ones(2 + rank))  # a mistake, which must not hang
