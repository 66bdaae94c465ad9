"""`mg.profile()`: what ran, how often, for how long, and how many bytes it had to move."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from minigrad.base import Meta
from minigrad.base.files import write_bytes
from minigrad.core import Call, Interceptor, Op, Value
from minigrad.core.execute import execute, route
from minigrad.plugins.tracing import stop

TRACE_VERSION = 1


@dataclass
class Row:
    launches: int = 0
    bytes_moved: int = 0
    seconds: float = 0.0
    fallbacks: int = 0
    flops: int = 0
    # Only from a device that counts its own work:
    bytes_by_level: Counter[str] = field(default_factory=Counter)
    spills: int = 0
    modelled_seconds: float = 0.0

    def add(self, other: Row) -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)


class Event(NamedTuple):
    """One launch, or one copy between a device and the host."""

    name: str
    device: str
    start: float  # by time.perf_counter
    row: Row


class Profile(Row):
    """Counts this thread's kernels inside a `with` block. Printing it gives a table by kernel.

    An eager op is one launch and a view is none. Bytes are each operand read once and each result written
    once. To time a kernel the device is waited for, so code runs slower under a profile. The XPU instead
    reports the launches and copies that it made.
    """

    def __init__(self) -> None:
        super().__init__()
        self.kernels: dict[str, Row] = {}
        self.events: list[Event] = []
        self.peak_memory: Counter[str] = Counter()  # bytes, by level

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __enter__(self) -> Profile:
        stop("profile")
        Profiler.swap(Profiler((*running(), self)))
        return self

    def __exit__(self, *error: object) -> None:
        others = tuple(other for other in running() if other is not self)
        Profiler.swap(Profiler(others) if others else None)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the launches as JSON for Perfetto or chrome://tracing, with a track for each device."""
        tracks = {device: i for i, device in enumerate(dict.fromkeys(event.device for event in self.events), 1)}
        lines = [{"ph": "M", "name": "thread_name", "pid": 1, "tid": i, "args": {"name": x}} for x, i in tracks.items()]
        origin = min((event.start for event in self.events), default=0)
        for name, device, start, row in self.events:
            counts: dict[str, float] = {"bytes": row.bytes_moved, "flops": row.flops}
            counts |= {f"{level} bytes": amount for level, amount in row.bytes_by_level.items()}
            counts |= {"modelled µs": row.modelled_seconds * 1e6} if row.modelled_seconds else {}
            when = {"ts": (start - origin) * 1e6, "dur": row.seconds * 1e6}
            lines.append({"ph": "X", "name": name, "pid": 1, "tid": tracks[device], **when, "args": counts})
        about = {"format": "minigrad-profile", "version": TRACE_VERSION}
        write_bytes(Path(path), json.dumps({"traceEvents": lines, "otherData": about}).encode())

    def __str__(self) -> str:
        modelled = bool(self.peak_memory)
        levels = sorted(self.bytes_by_level)

        def cells(row: Row) -> list[str]:
            amounts = [row.launches, row.bytes_moved, *(row.bytes_by_level[level] for level in levels)]
            extra = [f"{row.spills:,}", f"{row.modelled_seconds * 1e6:,.1f}"] if modelled else []
            return [f"{row.seconds * 1e3:.3f}", *(f"{amount:,}" for amount in amounts), *extra]

        rows = sorted(self.kernels.items(), key=lambda item: (-item[1].modelled_seconds, -item[1].seconds))
        table = [(["ms", "launches", "bytes", *levels, *(["spills", "modelled µs"] if modelled else [])], "kernel")]
        table += [(cells(row), f"{name} ({row.fallbacks} fallbacks)" if row.fallbacks else name) for name, row in rows]
        table.append((cells(self), f"total ({self.fallbacks} fallbacks)"))
        widths = [max(map(len, column)) + 2 for column in zip(*(line for line, _ in table), strict=True)]
        lines = ["".join(map(str.rjust, line, widths)) + f"  {name}" for line, name in table]
        peaks = ", ".join(f"{level} {size:,}" for level, size in sorted(self.peak_memory.items()))
        return "\n".join([*lines, f"peak bytes in use: {peaks}"] if modelled else lines)


class Profiler(Interceptor):
    """Times each op that is computed, for the profiles that are open."""

    order = 2

    def __init__(self, profiles: tuple[Profile, ...]) -> None:
        self.profiles = profiles
        self.label: str | None = None  # the row for what a device counts by itself

    def run(self, call: Call, inputs: list[Any]) -> list[Value] | None:
        op, device, operands = call.op, call.metas[0].device, [x.meta for x in inputs if type(x) is Value]
        if not device.holds_data or route(op, device, call.kernel) == "decomposition":
            return None
        flops = flops_of(op, [x.meta if type(x) is Value else x for x in inputs], call.attrs, call.metas)
        if op.kind == "view" or any(meta.device.counts_itself for meta in (*call.metas, *operands)):
            with labelled(op.name):
                results = execute(call, inputs)
            count_flops(op.name, flops)
            return results
        device.synchronize()
        start = time.perf_counter()
        results = execute(call, inputs)
        device.synchronize()
        seconds = time.perf_counter() - start
        moved = bytes_of(op, [meta.nbytes for meta in operands], sum(meta.nbytes for meta in call.metas))
        count(op.name, Row(1, moved, seconds, flops=flops), device.type, start)
        return results


def bytes_of(op: Op, read: Sequence[int], written: int) -> int:
    """Given each operand's bytes. An op that only moves elements reads no more of the first than it writes."""
    return sum(read) + written - (max(0, read[0] - written) if op.only_moves and read else 0)


def flops_of(op: Op, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Meta]) -> int:
    """The floating-point operations of a call."""
    if op.flops is not None:
        return int(op.flops(*inputs, **attrs))
    meta = inputs[0] if op.kind == "reduction" else outputs[0]
    return meta.numel if op.expression and not op.is_cast and meta.dtype.is_floating_point else 0


def running() -> tuple[Profile, ...]:
    """The profiles that are open in this thread."""
    return profiler.profiles if (profiler := Profiler.current()) else ()


@contextlib.contextmanager
def labelled(name: str) -> Iterator[None]:
    """What a device counts by itself in this block goes into the row `name`."""
    profiler = Profiler.current() or Profiler(())
    before, profiler.label = profiler.label, name
    try:
        yield
    finally:
        profiler.label = before


def label_or(name: str) -> str:
    """The name that `labelled` has given, or else this one."""
    return (profiler.label if (profiler := Profiler.current()) else None) or name


def count(name: str, amounts: Row, device: str | None = None, start: float = 0.0) -> None:
    """With a device, it is also an event."""
    for profile in running():
        profile.add(amounts)
        profile.kernels.setdefault(name, Row()).add(amounts)
        if device is not None:
            profile.events.append(Event(name, device, start, amounts))


def count_flops(name: str, flops: int) -> None:
    """Add the arithmetic to what a device has just counted by itself."""
    if flops:
        count(name, Row(flops=flops))
        for profile in running():
            if profile.events and profile.events[-1].name == name:
                profile.events[-1].row.flops = flops


def count_memory(level: str, nbytes: int) -> None:
    """So many bytes are in use at this level of a device's memory."""
    for profile in running():
        profile.peak_memory[level] = max(profile.peak_memory[level], nbytes)
