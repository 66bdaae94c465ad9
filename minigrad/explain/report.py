"""The report behind `.explain()`: what a step launches, what bounds each launch, and why it ends where it does."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from minigrad.base import amount, dtypes, place, plural
from minigrad.base.text import code_at
from minigrad.compiler import Backend, Batch, ExternCall, FusedKernel, Graph, Launch, Origin, Program
from minigrad.compiler.graph import walk
from minigrad.compiler.memory import plan_arenas
from minigrad.compiler.schedule import Schedule
from minigrad.core import Device
from minigrad.explain.dry_run import Outline
from minigrad.explain.listing import listing
from minigrad.explain.reasons import Reasons
from minigrad.jit.plans.backward import backend_to_plan_for
from minigrad.jit.plans.costs import bytes_moved, describe, flops, op_names
from minigrad.jit.tracing.capture import Capture
from minigrad.plugins import known_device

Bound = Literal["memory", "arithmetic", "launch cost"]
_MODES = {
    "replay": "replays: its Python is skipped for as long as all that it reads stays the same",
    "re-run": "re-runs: its Python runs at each call, and then its plan is launched",
    "pause": "pauses: its Python runs at each call, and each stretch between two pauses has a plan of its own",
    "eager": "runs op by op for now. The launches below are those of the plan that it would get",
}


class KernelReport:
    """One launch of a compiled step. Print it."""

    def __init__(self, number: int, launch: Launch, backend: Backend, reasons: Reasons, pause: str) -> None:
        self.label = str(number)  # a table's is T1, T2 and so on
        self._launch, self._backend, self._reasons = launch, backend, reasons
        self.number, self.name = number, describe(launch)
        self.after_pause = pause if number == reasons.first else ""  # where, if it is the first launch after one
        self._origins = reasons.origins(launch)
        self.ops = op_names(self._origins)
        self.inside = reasons.inside(launch)  # a call's addend and epilogues
        self.bytes_moved, self.flops = bytes_moved(launch), flops(launch)
        limits, rate = backend.limits, backend.limits.flops_a_second
        if isinstance(launch, ExternCall) and launch.node.op.multiplies_matrices:
            half = launch.node.metas[0].dtype in dtypes.FLOATS16
            rate = (half and limits.half_matmul_flops_a_second) or rate
        times: dict[Bound, float] = {
            "memory": self.bytes_moved / limits.bytes_a_second,
            "arithmetic": self.flops / rate,
            "launch cost": limits.launch_seconds,
        }
        self.bound = max(times, key=times.__getitem__)

    @property
    def reasons(self) -> list[str]:
        """Why the launch ends where it does: a sentence for each value that it leaves in memory."""
        return self._reasons.of(self._launch)

    @property
    def lines(self) -> list[str]:
        """For each of the user's lines: where it is, the ops that came from it, and its text."""
        return _lines(self._origins)

    def source(self) -> str:
        """The generated code. A call of a library or of a hand-written kernel has only its epilogue's."""
        return "\n\n".join(self._sources({}))

    def _sources(self, shown: dict[Program, None]) -> list[str]:
        """The code of the kernels that have not been `shown` yet, which are added to those."""
        texts, title = [], f"// Launch {self.label}\n"
        if isinstance(self._launch, ExternCall):
            title += (
                f"// An epilogue: the {self._launch.node.op.name} runs this on each tile. It is shown as a kernel.\n"
            )
        for kernel in self._launch.kernels:
            if kernel.program not in shown:
                header = "".join(f"// {line}\n" for line in _lines(self._reasons.origins(Batch([kernel]))))
                code = self._backend.source(self._named(kernel), f"kernel{len(shown)}")
                texts.append(f"{title}{header}{code}")
                shown[kernel.program] = None
        return texts

    def _named(self, kernel: FusedKernel) -> Program:
        """The kernel's program, labelled with the user's names."""
        names = [_identifier(self._reasons.name(buffer)) for buffer in kernel.buffers]
        instructions = (
            each._replace(label=names[each.slot] if each.slot >= 0 else _identifier(kernel.labels.get(i, "")))
            for i, each in enumerate(kernel.program.instructions)
        )
        return kernel.program._replace(instructions=tuple(instructions))

    def __str__(self) -> str:
        facts = [amount(self.bytes_moved), amount(self.flops, "FLOP"), f"bound by {self.bound}"]
        if isinstance(self._launch, Batch) and len(self._launch.kernels) > 1:
            facts.insert(0, f"{len(self._launch.kernels)} kernels in one launch")
        body = [*self.lines, *self.inside, *(f"why it ends: {reason}" for reason in self.reasons)]
        pause = f"(after the pause at {self.after_pause})\n" if self.after_pause else ""
        return "\n     ".join([f"{pause}{self.label}. {self.name}: {', '.join(facts)}", *body])

    __repr__ = __str__


class Report:
    """What a compiled function would launch. Print it.

    `launches`, `bytes_moved` and their `eager_` counterparts hold the totals, and `kernels` has each launch.
    `tables` has the launches that run only once, when the plan is built. No total counts them.
    `mode` is how the call would go, `why` has the causes, and `plans` says why each plan so far was made.
    `rewrites` says where attention was recognised and matmuls were merged, or why not.
    """

    def __init__(self, outline: Outline, target: Device | None = None) -> None:
        self._outline, self._target = outline, target
        self.mode, self.why, self.plans = outline.mode, outline.why, outline.plans
        self._parts: list[tuple[Capture, Schedule, Reasons]] = []
        self.kernels: list[KernelReport] = []
        for capture, before, after in zip(outline.captures, ["", *outline.pauses], [*outline.pauses, ""], strict=False):
            scheduled = capture.schedule(self._backend)
            self._parts.append((capture, scheduled, reasons := Reasons(scheduled, len(self.kernels) + 1, after)))
            for number, launch in enumerate(scheduled.launches, reasons.first):
                backend = self._backend(launch.writes[0].meta.device)
                self.kernels.append(KernelReport(number, launch, backend, reasons, before))
        self.tables: list[KernelReport] = []
        for launch, reasons in ((x, reasons) for _, scheduled, reasons in self._parts for x in scheduled.tables):
            backend, number = self._backend(launch.writes[0].meta.device), len(self.kernels) + len(self.tables) + 1
            self.tables.append(KernelReport(number, launch, backend, reasons, ""))
            self.tables[-1].label = f"T{len(self.tables)}"
        eager = [moved for capture in outline.captures for moved in capture.eager_launches.values()]
        self.eager_launches, self.eager_bytes_moved = len(eager), sum(eager)
        notes = Counter(note for _, scheduled, _ in self._parts for note in scheduled.graph.notes)
        self.rewrites = [f"{note} ({count} times)" if count > 1 else note for note, count in notes.items()]
        self.launches = len(self.kernels)
        self.host_calls = sum(isinstance(x._launch, ExternCall) and not x._launch.native for x in self.kernels)
        self.bytes_moved = sum(kernel.bytes_moved for kernel in self.kernels)
        self.flops = sum(kernel.flops for kernel in self.kernels)

    @functools.cached_property
    def arena_bytes(self) -> int:
        """The memory for temporaries."""
        total = 0
        for capture, scheduled, _ in self._parts:
            elsewhere = {scheduled.inputs[state.before] for state in capture.states}
            elsewhere.update(buffer for _, buffer in scheduled.half_weights)
            elsewhere.update(scheduled.results[var] for var in capture.uncopied)
            total += sum(plan_arenas(scheduled, elsewhere)[1].values())
        return total

    @functools.cached_property
    def backward(self) -> Report | None:
        """The report for a `backward()` after the call, in which every result that requires grad gets a gradient."""
        return Report(Outline([self._outline.backward]), self._target) if self._outline.backward else None

    @property
    def saved_bytes(self) -> int:
        """What a call keeps for that backward, beside its arguments and the weights."""
        return sum(var.meta.nbytes for var in self._outline.saved)

    def _backend(self, device: Device) -> Backend:
        return backend_to_plan_for(self._target or device)

    def on(self, device: str | Device) -> Report:
        """The same step as another device would run it. That device need not be present."""
        return Report(self._outline, known_device(device))

    def graph(self, after: str = "simplify") -> str:
        """The program after a pass: "trace", a graph pass, "simplify" (all those), "lower", "fuse" or "schedule"."""
        pauses = [f"\npause at {pause}\n" for pause in self._outline.pauses]
        return "".join(listing(*part, after) + end for part, end in zip(self._parts, [*pauses, ""], strict=False))

    def source(self) -> str:
        """The generated C or CUDA. Kernels that share their code appear once."""
        shown: dict[Program, None] = {}
        return "\n\n".join(text for kernel in (*self.kernels, *self.tables) for text in kernel._sources(shown))

    def _assumptions(self) -> list[str]:
        lines = []
        for limits in dict.fromkeys(kernel._backend.limits for kernel in self.kernels):
            rate, half = limits.flops_a_second, limits.half_matmul_flops_a_second
            arithmetic = amount(rate, "FLOP/s") if rate < math.inf else "free arithmetic"
            arithmetic += f" ({amount(half, 'FLOP/s')} in a matmul or attention of 16-bit floats)" if half else ""
            figures = f"{amount(limits.bytes_a_second, 'B/s')}, {arithmetic}, {limits.launch_seconds * 1e6:g} µs"
            lines.append(f"assuming {limits.machine}: {figures} a launch")
        return lines + self.caveats()

    def caveats(self) -> list[str]:
        """Where the device may depart from these launches."""
        calls = (x for x in self.kernels if isinstance(x._launch, ExternCall) and x._launch.node.op.name == "matmul")
        return [*filter(None, dict.fromkeys(x._backend.about_epilogues for x in calls if x._launch.kernels))]

    def __str__(self) -> str:
        bounds = Counter(kernel.bound for kernel in self.kernels).most_common()
        traced = sum(_count_ops(capture.graph) for capture, _, _ in self._parts)
        sizes = [(_count_ops(x.graph), len(x.work), len(x.fusion.groups)) for _, x, _ in self._parts]
        simplified, loops, groups = map(sum, zip(*sizes, strict=True))
        launches = [*self.tables, *self.kernels]
        once = f"{plural(len(self.tables), 'more launch')}, run only once, when the plan is built"
        lines = [
            *_labelled("call:", [_MODES[self.mode], *self.why] if self.mode else []),
            *_labelled("so far:", self._outline.history),
            *_labelled("plans:", [f"{number}. {why}" for number, why in enumerate(self.plans, 1)]),
            *_labelled("rewrites:", self.rewrites),
            f"eager:    {plural(self.eager_launches, 'launch')}, {amount(self.eager_bytes_moved)} moved",
            f"compiled: {plural(self.launches, 'launch')}, {amount(self.bytes_moved)} moved, "
            f"{amount(self.flops, 'FLOP')}, {amount(self.arena_bytes)} of temporaries, "
            f"{plural(self.host_calls, 'call')} back to Python",
            *_labelled("tables:", [once] if self.tables else []),
            *_labelled("bound by:", [", ".join(f"{bound} ({count})" for bound, count in bounds)] if bounds else []),
            *(f"          {line}" for line in self._assumptions()),
            f"passes:   {traced:,} ops and views traced, {simplified:,} after simplifying, {loops:,} loops and calls, "
            f"{groups:,} after fusing, {len(launches):,} after batching; graph(after=...) lists each",
        ]
        parts = ["\n".join(lines), *map(str, launches)]
        if self.backward is not None:
            parts += [f"The backward pass, for which {amount(self.saved_bytes)} is saved:", str(self.backward)]
        return "\n\n".join(parts)

    __repr__ = __str__


def _count_ops(graph: Graph) -> int:
    """A node with a body stands for the ops in there, and for one more if it has a kernel."""
    return sum(not node.body or node.kernel is not None for node in walk(graph.nodes))


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if i else label:10}{line}" for i, line in enumerate(lines)]


def _lines(origins: Iterable[Origin]) -> list[str]:
    """The user's text is in backticks, so that a backslash at its end cannot continue a C comment."""
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for origin in sorted(origins):
        names[place(origin.source), code_at(origin.source)][origin.name] = None
    return [f"{at}  {', '.join(ops)}" + (f"  `{code}`" if code else "") for (at, code), ops in names.items()]


def _identifier(name: str) -> str:
    """The end of a dotted name, fit for C once the printer has numbered it."""
    word = re.sub("[^A-Za-z0-9]+", "_", "_".join(name.split(".")[-2:])).strip("_")[:40]
    return f"v_{word}" if re.fullmatch(r"\d.*|partial|pack|warps|running|other|kernel\d+|M_.*", word) else word
