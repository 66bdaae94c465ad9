"""A training script that finds out about its job as nanoGPT's does. Its argument is the backend, or "cuda"."""

import os
import sys

import minigrad as torch
from minigrad.distributed import destroy_process_group, init_process_group
from minigrad.nn.parallel import DistributedDataParallel as DDP

on_gpu, accumulation = sys.argv[1] == "cuda", 4
ddp, early_size = int(os.environ.get("RANK", -1)) != -1, int(os.environ.get("WORLD_SIZE", 1))
rank, local_rank, size = 0, 0, 1
if ddp:
    init_process_group(backend="nccl" if on_gpu else sys.argv[1])
    rank, local_rank, size = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
assert (early_size, local_rank) == (size, rank)
device = f"cuda:{local_rank}" if on_gpu else "cpu"
if on_gpu:
    torch.cuda.set_device(device)

torch.manual_seed(1337 + rank)
model = torch.compile(torch.nn.Linear(3, 1).to(device))
if ddp:
    model = DDP(model, device_ids=[local_rank] if on_gpu else None)
raw_model = model.module if ddp else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batches in torch.linspace(-1, 1, 72, device=device).view(3, accumulation, 2, 3):
    for i, x in enumerate(own := batches[rank::size]):
        if ddp:
            model.require_backward_grad_sync = i == len(own) - 1
        ((model(x) - 1).square().mean() / len(own)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
os.write(1, f"{[rank, size, *raw_model.state_dict()['weight'][0].tolist()]}\n".encode())
if ddp:
    destroy_process_group()
