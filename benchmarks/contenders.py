"""The contenders of benchmarks/step.py, and the process in which one of them or of ordinary.py runs."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors.numpy
from workloads import Weights, Workload

import minigrad as mg

OURS = ("minigrad", "minigrad-cudnn", "minigrad-eager")
PEERS = ("torch-eager", "torch-compile", "torch-cuda-graph", "jax-jit")
CACHES = ("MINIGRAD_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
CHECKED_STEPS = 10


class Contender(NamedTuple):
    step: Callable[..., Any]
    to_device: Callable[[np.ndarray], Any]
    synchronize: Callable[[], None]
    peak_gpu_bytes: Callable[[], int]


def peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def set_up_minigrad(name: str, workload: Workload, weights: Weights, device: str) -> Contender:
    mg.manual_seed(0)
    step, target = workload.step(device, weights), mg.device(device)
    return Contender(
        step if name == "minigrad-eager" else mg.compile(step),
        lambda array: mg.tensor(array, device=device),
        target.synchronize,
        lambda: target.xp.get_default_memory_pool().total_bytes(),
    )


def set_up_torch(name: str, workload: Workload, weights: Weights, device: str) -> Contender:
    import torch
    import torch_reference

    torch.manual_seed(0)
    on_gpu, graphed = device == "cuda", name == "torch-cuda-graph"
    with torch.device(device):
        model = (torch_reference.GPT2 if workload.gpt2 else torch_reference.Transformer)(workload.config)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    step = torch_reference.make_step(
        model, workload.sizes.lr, half=on_gpu, compiled=name != "torch-eager", capturable=graphed
    )
    return Contender(
        torch_reference.in_cuda_graph(step) if graphed else step,
        lambda array: torch.from_numpy(array).to(device),
        torch.cuda.synchronize if on_gpu else lambda: None,
        torch.cuda.max_memory_reserved,
    )


def set_up_jax(name: str, workload: Workload, weights: Weights, device: str) -> Contender:
    import jax
    import jax_reference

    model = jax_reference.gpt2 if workload.gpt2 else jax_reference.transformer
    step = jax_reference.Step(model, workload.config, weights, workload.sizes.lr, half=device == "cuda")
    return Contender(
        step,
        lambda array: jax.device_put(array.astype(np.int32)),
        step.synchronize,
        lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"],
    )


class Task(Protocol):
    """What a process is given to do."""

    def set_up(self, name: str, device: str) -> Contender: ...

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]: ...


class Training(NamedTuple):
    """The Task of training a workload's model from the weights in a file."""

    workload: Workload
    weights: Path

    def set_up(self, name: str, device: str) -> Contender:
        set_up = {"minigrad": set_up_minigrad, "torch": set_up_torch, "jax": set_up_jax}[name.partition("-")[0]]
        return set_up(name, self.workload, safetensors.numpy.load_file(self.weights), device)

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return self.workload.batches()


# By library: the module whose memory is not counted. PyTorch's optimizers load dynamo even eagerly.
LIBRARIES = {"minigrad": "minigrad", "torch": "torch._dynamo", "jax": "jax"}


def serve(name: str, task: Task, device: str, caches: Path, pipe: Connection) -> None:
    """A contender's process. It reports its first steps, times rounds of the lengths asked, and reports its memory."""
    os.environ.update({variable: str(caches / variable) for variable in CACHES})
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if device == "cuda" else "cpu"  # so that it cannot fall back quietly
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_COMPILATION_CACHE="false")
    os.environ["MINIGRAD_CUDNN"] = "1" if name == "minigrad-cudnn" else "0"
    importlib.import_module("cudnn" if name == "minigrad-cudnn" else LIBRARIES[name.partition("-")[0]])
    libraries = peak_resident_bytes()
    contender = task.set_up(name, device)
    batches = [[*map(contender.to_device, batch)] for batch in task.batches()]

    def seconds_a_step(count: int) -> float:
        contender.synchronize()
        start = time.perf_counter()
        for i in range(count):
            contender.step(*batches[i % len(batches)])
        contender.synchronize()
        return (time.perf_counter() - start) / count

    contender.synchronize()
    start = time.perf_counter()
    losses = [contender.step(*batches[0]).item()]
    first = time.perf_counter() - start
    losses += [contender.step(*batch).item() for batch in batches[1:CHECKED_STEPS]]
    pipe.send({"first_step_s": first, "losses": losses})
    estimate = None
    while seconds := pipe.recv():
        time.sleep(0.2 if device == "cpu" else 0)  # lets the previous contender's threads stop spinning
        seconds_a_step(2)
        estimate = seconds_a_step(max(3, round(seconds / (estimate or seconds_a_step(3)))))
        pipe.send(estimate)
    pipe.send(contender.peak_gpu_bytes() if device == "cuda" else peak_resident_bytes() - libraries)


class Process:
    """The parent's end of `serve`. If the process dies, its answers are None."""

    def __init__(self, name: str, task: Task, device: str, caches: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self._pipe, theirs) = name, context.Pipe()
        self._process = context.Process(target=serve, args=(name, task, device, caches, theirs))
        self._process.start()
        theirs.close()

    def wait(self) -> None:
        """Until it has an answer ready, or has ended."""
        self._pipe.poll(None)

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return None

    def time_a_round(self, seconds: float) -> float | None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(seconds)
        return self.answer()

    def finish(self) -> float | None:
        """Its peak memory in bytes. The process then exits."""
        return self.time_a_round(0)

    def close(self, patience: float = 5) -> None:
        self._process.join(patience)
        self._process.terminate()
        self._process.join()
