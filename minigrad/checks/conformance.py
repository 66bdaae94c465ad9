"""`mg.check_device`: does a device keep its data, compute every built-in op as the CPU does, and train?"""

import collections
import contextlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from minigrad import nn, optim
from minigrad.base import DType
from minigrad.base import dtypes as types
from minigrad.checks import samples
from minigrad.checks.op import OpcheckError, case_of, run_check
from minigrad.checks.steps import Checks
from minigrad.core import Device, Switch, Tensor
from minigrad.memory.copying import from_data
from minigrad.nn.compiled import compile
from minigrad.plugins import get_device, known_device
from minigrad.plugins.profile import Profile

DEFAULT_DTYPES = (types.float32, types.int64, types.bool_)


@dataclass
class Conformance:
    """What `check_device` found. Printing it gives a report."""

    device: Device
    calls: int
    fallbacks: dict[str, list[DType]]  # the ops that the CPU computed, and in the samples of which dtypes

    def __str__(self) -> str:
        lines = [f"{self.device} passed: copies in every dtype, {self.calls} sample calls, and three training steps"]
        by_dtypes = collections.defaultdict(list)
        for op, found in sorted(self.fallbacks.items()):
            by_dtypes[", ".join(map(str, found))].append(op)
        lines += [f"fell back to the CPU in {found}: {', '.join(ops)}" for found, ops in by_dtypes.items()]
        return "\n".join(lines if by_dtypes else [*lines, "nothing fell back to the CPU"])


def check_device(device: str | Device, dtypes: Iterable[DType] = DEFAULT_DTYPES) -> Conformance:
    """Raise an OpcheckError at the first thing that is wrong. A fallback is not wrong, unless in strict mode."""
    chosen, listed = get_device(device), types.checked_list("check_device", dtypes)
    if not chosen.holds_data:
        raise ValueError(f"check_device: the {chosen} device holds no data to check")
    report, cpu, checks = Conformance(chosen, 0, {}), known_device("cpu"), Checks(chosen, None, None)
    with warnings.catch_warnings(), Switch(grad=True, autocast=()):
        warnings.filterwarnings("ignore", ".*; using the CPU")  # the report lists them
        _check_memory(chosen)
        for dtype in listed:
            with Profile() as profile:
                for op, function, arrays in samples.calls(dtype):
                    case = case_of(function, [from_data(a, None, cpu) for a in arrays])
                    run_check(op, "kernel", checks.kernel, case)
                    run_check(op, "compiled", checks.compiled, case)
                    report.calls += 1
            for op in (op for op, row in profile.kernels.items() if row.fallbacks):
                report.fallbacks.setdefault(op, []).append(dtype)
        _check_bad_indices(chosen)
        if not np.allclose(losses := _train(chosen), expected := _train(cpu), rtol=1e-4):
            raise _failure("training", chosen, f"the losses are {losses}, but {expected} on the CPU")
    return report


def _failure(check: str, device: Device, problem: str) -> OpcheckError:
    return OpcheckError(f"check_device: {device} fails the {check} check: {problem}", check)


def _check_memory(device: Device) -> None:
    for dtype in types.ALL:
        for shape in ((2, 3), (), (0, 2)):
            original = np.asarray(np.arange(1, 7)[: int(np.prod(shape))].reshape(shape[::-1]).T % 5, dtype.numpy)
            given, what = original.copy(order="K"), f"{dtype}{list(shape)}"
            try:
                stored = device.from_numpy(given)
                given[...] = 0
                if (first := device.to_numpy(stored)).flags.writeable:
                    first[...] = 0
                back = device.to_numpy(stored)
            except Exception as error:
                raise _failure("memory", device, f"copying {what} raised {type(error).__name__}: {error}") from error
            if (back.dtype, back.shape) != (original.dtype, shape):
                raise _failure("memory", device, f"{what} came back as {back.dtype}{list(back.shape)}")
            if not np.array_equal(back, original):
                problem = "came back with other values: from_numpy and to_numpy must copy, and mind strides"
                raise _failure("memory", device, f"a transposed {what} {problem}")


def _check_bad_indices(device: Device) -> None:
    table = from_data(np.ones((3, 2)), types.float32, device)
    for bad in (-1, 3):
        for embedding in (nn.functional.embedding, compile(nn.functional.embedding)):
            with contextlib.suppress(IndexError):
                embedding(from_data([0, bad], types.int64, device), table).numpy()
                raise _failure("index", device, f"row {bad} of 3 was no IndexError; check_index must raise one")


def _train(device: Device) -> list[float]:
    random = np.random.default_rng(0)
    weights = [nn.Parameter(from_data(random.normal(size=(6, 6)), types.float32, device)) for _ in range(2)]
    optimizer = optim.AdamW(weights, lr=0.1)

    @compile
    def step(ids: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(nn.functional.embedding(ids, weights[0]).tanh() @ weights[1], ids)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step(from_data([0, 3, 5, 3], types.int64, device)).item() for _ in range(3)]
