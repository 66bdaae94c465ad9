"""Storing a value over one that dies in the same kernel, as the gradient of the logits goes over the logits.

That lowers the peak of memory, and writes to lines that the load has just brought into the cache.

>>> from minigrad.compiler.builder import Builder
>>> from minigrad.compiler.schedule import schedule
>>> g = Builder()
>>> x = g.input(4, 4)
>>> step = schedule(g.graph(g.call("matmul", g.call("exp", g.call("matmul", x, x)), x)))
>>> [(buffer.var, buffer.reuses.var) for buffer in step.kernels[0].writes]  # the exp goes over the first product
[(%2, %1)]
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container

from minigrad.compiler.backend import Backends, Batch, Launch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.program import FusedKernel


def overwrite_dead_values(launches: list[Launch], kept: Container[GraphBuffer], backends: Backends) -> None:
    """Buffers that are `kept` are looked at before or after the step, and stay as they are."""
    last_use = {buffer: launch for launch in launches for buffer in launch.reads}
    writers = Counter(buffer for launch in launches for buffer in launch.writes)
    for launch in launches:
        if not (isinstance(launch, Batch) and backends(launch.writes[0].meta.device).overwrites):
            continue
        users = Counter(buffer for kernel in launch.kernels for buffer in kernel.buffers)
        for kernel in launch.kernels:
            own = {x for x in kernel.buffers if x not in kept and x.constant is None and users[x] == 1}
            dying = {x for x in own if last_use[x] is launch and x not in kernel.writes}
            _pair_up(kernel, dying, {x for x in own.intersection(kernel.writes) if writers[x] == 1})


def _pair_up(kernel: FusedKernel, dying: set[GraphBuffer], new: set[GraphBuffer]) -> None:
    """An element may go where the same thread has just read one, if nothing else in the kernel reads there."""
    program, pairs = kernel.program, []
    places: dict[int, set[object]] = {}
    for each in program.instructions:
        if each.slot >= 0:
            visits_once = math.prod(n for n, stride in zip(program.axes, each.strides, strict=True) if not stride) == 1
            place = each.dtype, each.strides, each.offset, kernel.buffers[each.slot].meta.nbytes
            places.setdefault(each.slot, set()).add(place if visits_once and not kernel.starts[each.slot] else each)
    for stored, target in enumerate(kernel.buffers):
        for loaded, source in enumerate(kernel.buffers):
            if target in new and target.reuses is None and source in dying and places[loaded] == places[stored]:
                target.reuses = source
                dying.remove(source)
                pairs.append((stored, loaded))
    kernel.program = program._replace(overwrites=tuple(pairs))
