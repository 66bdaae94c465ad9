"""Trains the benchmarks' models for ten steps in minigrad and in PyTorch, and prints the losses as JSON.

    python benchmarks/parity.py [--device cpu|cuda]

Both start from the same weights and compute in float32, so their losses differ only by rounding. That shows that the
benchmarks give both libraries the same work.
"""

from __future__ import annotations

import argparse
import json

import torch
import torch_reference
from workloads import WORKLOADS, Workload

import minigrad as mg
from minigrad.training.recipe import Preset

TINY_GPT2 = Workload(Preset(layers=1, width=30, heads=5, hidden=44, context=19, batch=7, lr=5e-3), 23, gpt2=True)
TRAINED = {"micro": WORKLOADS["micro"], "nano": WORKLOADS["nano"], "gpt2": TINY_GPT2}


def losses_of(workload: Workload, device: str) -> dict[str, list[float]]:
    batches = workload.batches()[:10]
    model = (torch_reference.GPT2 if workload.gpt2 else torch_reference.Transformer)(workload.config)
    model.load_state_dict({name: torch.tensor(x) for name, x in workload.weights().items()})
    step = torch_reference.make_step(model, workload.sizes.lr, half=False)
    losses = {"torch": [step(*map(torch.tensor, batch)).item() for batch in batches]}
    eager, compiled = workload.step(device, half=False), mg.compile(workload.step(device, half=False))
    for mode, step in {"eager": eager, "compiled": compiled}.items():
        losses[mode] = [step(*(mg.tensor(part, device=device) for part in batch)).item() for batch in batches]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Print ten losses of each model, in minigrad and in PyTorch.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    print(json.dumps({name: losses_of(workload, device) for name, workload in TRAINED.items()}))


if __name__ == "__main__":
    main()
