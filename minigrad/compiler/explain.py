"""The report behind `.explain()`: what a step launches, what bounds each launch, and why it ends where it does."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from minigrad.compiler.backend import Backend, Batch, Launch, bytes_moved, describe, flops
from minigrad.compiler.capture import Capture
from minigrad.compiler.expr import Call
from minigrad.compiler.graph import Origin
from minigrad.compiler.kernel import Kernel, Program
from minigrad.compiler.listing import Listing
from minigrad.compiler.memory import plan_arenas
from minigrad.compiler.reasons import Reasons
from minigrad.compiler.schedule import schedule
from minigrad.core import dtypes
from minigrad.core.device import Device, known_device
from minigrad.core.registry import OPS, Op
from minigrad.core.text import amount, code_at, place, plural

Bound = Literal["memory", "arithmetic", "launch cost"]


class KernelReport:
    """One launch of a compiled step. Print it."""

    def __init__(self, number: int, launch: Launch, backend: Backend, reasons: Reasons) -> None:
        self._launch, self._backend, self._reasons = launch, backend, reasons
        self.number, self.name = number, describe(launch)
        self._origins = reasons.origins(launch)
        self.ops = list(dict.fromkeys(origin.name for origin in sorted(self._origins)))
        self.bytes_moved, self.flops = bytes_moved(launch), flops(launch)
        limits, rate = backend.limits, backend.limits.flops_a_second
        if isinstance(launch, Call) and _multiplies_matrices(launch.node.op):
            half = launch.node.metas[0].dtype in dtypes.HALVES
            rate = (half and limits.half_matmul_flops_a_second) or rate
        times: dict[Bound, float] = {
            "memory": self.bytes_moved / limits.bytes_a_second,
            "arithmetic": self.flops / rate,
            "launch cost": limits.launch_seconds,
        }
        self.bound = max(times, key=times.__getitem__)

    @property
    def reasons(self) -> list[str]:
        return self._reasons.of(self._launch)

    @property
    def lines(self) -> list[str]:
        """For each of the user's lines: where it is, the ops that came from it, and its text."""
        return _lines(self._origins)

    def source(self) -> str:
        """The generated code. A call of a library or of a hand-written kernel has none."""
        return "\n\n".join(self._sources({}))

    def _sources(self, shown: dict[Program, None]) -> list[str]:
        texts = []
        for kernel in self._launch.kernels if isinstance(self._launch, Batch) else ():
            if kernel.program not in shown:
                header = "".join(f"// {line}\n" for line in _lines(self._reasons.origins(Batch([kernel]))))
                code = self._backend.source(self._named(kernel), f"kernel{len(shown)}")
                texts.append(f"// Launch {self.number}\n{header}{code}")
                shown[kernel.program] = None
        return texts

    def _named(self, kernel: Kernel) -> Program:
        names = [_identifier(self._reasons.name(buffer)) for buffer in kernel.buffers]
        instructions = (
            each._replace(label=names[each.slot] if each.slot >= 0 else _identifier(kernel.labels.get(i, "")))
            for i, each in enumerate(kernel.program.instructions)
        )
        return kernel.program._replace(instructions=tuple(instructions))

    def __str__(self) -> str:
        count = len(self._launch.kernels) if isinstance(self._launch, Batch) else 1
        facts = [f"{count} kernels in one launch"] * (count > 1)
        facts += [amount(self.bytes_moved), amount(self.flops, "FLOP"), f"bound by {self.bound}"]
        body = [*self.lines, *(f"why it ends: {reason}" for reason in self.reasons)]
        return "\n     ".join([f"{self.number}. {self.name}: {', '.join(facts)}", *body])

    __repr__ = __str__


class Report:
    """Print it. `launches`, `bytes_moved` and their `eager_` counterparts hold the totals; `kernels` has the rest."""

    def __init__(self, capture: Capture, target: Device | None = None) -> None:
        self._capture, self._target = capture, target
        self._schedule = schedule(capture, self._backend)
        self._reasons = Reasons(self._schedule)
        self.eager_launches, self.eager_bytes_moved = len(capture.eager_launches), sum(capture.eager_launches.values())
        launches = self._schedule.launches
        self.kernels = [
            KernelReport(number, launch, self._backend(launch.writes[0].meta.device), self._reasons)
            for number, launch in enumerate(launches, 1)
        ]
        self.launches = len(launches)
        self.host_calls = sum(isinstance(launch, Call) and not launch.native for launch in launches)
        self.bytes_moved = sum(kernel.bytes_moved for kernel in self.kernels)
        self.flops = sum(kernel.flops for kernel in self.kernels)

    @functools.cached_property
    def arena_bytes(self) -> int:
        state = {self._schedule.inputs[state.before] for state in self._capture.states}
        state.update(self._schedule.inputs[copy.before] for copy in self._schedule.copies)
        state.update(self._schedule.results[x.var] for x in self._capture.saved)
        return sum(plan_arenas(self._schedule, state)[1].values())

    @functools.cached_property
    def backward(self) -> Report | None:
        """Of a `backward()` after the call, in which every result that requires grad gets a gradient."""
        traced = self._capture.backward
        if traced is None or not any(traced.gradients):
            return None
        given = [i for i in range(len(traced.seeds)) if i not in traced.failures]
        return Report(traced.capture(given, [True] * len(traced.gradients)), self._target)

    @property
    def saved_bytes(self) -> int:
        """What a call keeps for that backward, beside its arguments and the weights."""
        return sum(x.var.meta.nbytes for x in self._capture.saved)

    def _backend(self, device: Device) -> Backend:
        return (self._target or device).backend() or known_device("cpu").backend()

    def on(self, device: str | Device) -> Report:
        """The same step as another device would run it. That device need not be present."""
        return Report(self._capture, known_device(device))

    def graph(self, after: str = "simplify") -> str:
        """The program after a pass: "trace", "simplify", "lower", "fuse" or "schedule"."""
        return Listing(self._capture, self._schedule, self._reasons).after(after)

    def source(self) -> str:
        """The generated C or CUDA. Kernels that share their code appear once."""
        shown: dict[Program, None] = {}
        return "\n\n".join(text for kernel in self.kernels for text in kernel._sources(shown))

    def _assumptions(self) -> list[str]:
        lines = []
        for limits in dict.fromkeys(kernel._backend.limits for kernel in self.kernels):
            rate, half = limits.flops_a_second, limits.half_matmul_flops_a_second
            arithmetic = amount(rate, "FLOP/s") if rate < math.inf else "free arithmetic"
            arithmetic += f" ({amount(half, 'FLOP/s')} in a matmul or attention of halves)" if half else ""
            figures = f"{amount(limits.bytes_a_second, 'B/s')}, {arithmetic}, {limits.launch_seconds * 1e6:g} µs"
            lines.append(f"assuming {limits.machine}: {figures} a launch")
        return lines

    def __str__(self) -> str:
        bounds = Counter(kernel.bound for kernel in self.kernels).most_common()
        lines = [
            f"eager:    {plural(self.eager_launches, 'launch')}, {amount(self.eager_bytes_moved)} moved",
            f"compiled: {plural(self.launches, 'launch')}, {amount(self.bytes_moved)} moved, "
            f"{amount(self.flops, 'FLOP')}, {amount(self.arena_bytes)} of temporaries, "
            f"{plural(self.host_calls, 'call')} back to Python",
            *[f"bound by: {', '.join(f'{bound} ({count})' for bound, count in bounds)}"] * bool(bounds),
            *(f"          {line}" for line in self._assumptions()),
            f"passes:   {len(self._capture.graph.nodes):,} ops and views traced, {len(self._schedule.graph.nodes):,} "
            f"after simplifying, {len(self._schedule.work):,} loops and calls, {len(self._schedule.groups):,} after "
            f"fusing, {self.launches:,} after batching; graph(after=...) lists each",
        ]
        parts = ["\n".join(lines), *map(str, self.kernels)]
        if self.backward is not None:
            parts += [f"The backward pass, for which {amount(self.saved_bytes)} is saved:", str(self.backward)]
        return "\n\n".join(parts)

    __repr__ = __str__


def _multiplies_matrices(op: Op) -> bool:
    """Those are the ops that autocast lowers, and their gradients."""
    return OPS.get(op.name.removesuffix("_grad"), op).autocast == "lower"


def _lines(origins: Iterable[Origin]) -> list[str]:
    """The user's text is in backticks, so that a backslash at its end cannot continue a C comment."""
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for origin in sorted(origins):
        names[place(origin.source), code_at(origin.source)][origin.name] = None
    return [f"{at}  {', '.join(ops)}" + f"  `{code}`" * bool(code) for (at, code), ops in names.items()]


def _identifier(name: str) -> str:
    """The end of a dotted name, fit for C once the printer has numbered it."""
    word = re.sub("[^A-Za-z0-9]+", "_", "_".join(name.split(".")[-2:])).strip("_")[:40]
    return f"v_{word}" if re.fullmatch(r"\d.*|partial|pack|warps|running|other|kernel\d+|M_.*", word) else word
