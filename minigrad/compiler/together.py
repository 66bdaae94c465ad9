"""Calls that each fill only a part of the device wait for one another, and then share a launch.

A weight's gradient is a small matrix of very long sums. Alone, it keeps a GPU busy only if each sum is cut into parts,
which a second launch must add up. Together, a layer's weight gradients have enough whole sums. Only the optimizer
needs them, so they can wait. But their operands then live longer, so no call waits where memory is at its peak.
"""

import itertools
from collections.abc import Container

from minigrad.compiler.backend import Launch
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.native import ExternCall

FULL_ENOUGH = 0.75  # of the device


def share_launches(launches: list[Launch], kept: Container[GraphBuffer]) -> list[Launch]:
    """The same work, with each group of such calls in the place of its last one. `kept` buffers outlive the step."""
    shares = {x: x.kernel.fills(x) for x in launches if isinstance(x, ExternCall) and x.kernel and x.kernel.fills}
    shares = {call: share for call, share in shares.items() if share and not call.kernels}
    if len(shares) < 2:
        return launches
    last_use, in_use = _lives(launches, kept)
    peak, groups = max(in_use), [list[ExternCall]()]
    for time, launch in enumerate(launches):
        waiting, written = groups[-1], {buffer.reuses or buffer.memory for buffer in launch.writes}
        held = sum(x.meta.nbytes for x in {x for call in waiting for x in call.reads} if last_use[x] < time)
        is_in_the_way = any(call.writes[0] in launch.reads or call.reads & written for call in waiting)
        if waiting and (is_in_the_way or in_use[time] + held > peak):
            groups.append(waiting := [])
        if isinstance(launch, ExternCall) and launch in shares:
            group = [*waiting, launch]
            if sum(shares[x] for x in group) > 1 + 1e-9 or len({_sums(x) for x in group}) > 1:
                groups.append([])
            groups[-1].append(launch)
    groups = [group for group in groups if len(group) > 1 and sum(shares[x] for x in group) >= FULL_ENOUGH]
    joint: dict[Launch, Launch] = {group[-1]: _as_one(group) for group in groups}
    moved = {call for group in groups for call in group[:-1]}
    return [joint.get(launch, launch) for launch in launches if launch not in moved]


def _sums(call: ExternCall) -> object:
    """Equal for the calls whose sums take equally long."""
    return call.inputs[0].shape[-1], call.inputs[0].dtype


def _lives(launches: list[Launch], kept: Container[GraphBuffer]) -> tuple[dict[GraphBuffer, int], list[int]]:
    """The last launch that needs each buffer, and how many bytes of temporaries each launch finds in use."""
    uses = [(buffer, time) for time, launch in enumerate(launches) for buffer in (*launch.reads, *launch.writes)]
    last_use, changes = (
        {buffer: len(launches) if buffer in kept else time for buffer, time in uses},
        [0] * (len(launches) + 2),
    )
    for buffer, time in dict(reversed(uses)).items():
        if not buffer.memory.is_input:
            changes[time + bool(buffer.reuses)] += buffer.meta.nbytes
            changes[last_use[buffer] + 1] -= buffer.meta.nbytes
    return last_use, [*itertools.accumulate(changes)]


def _as_one(calls: list[ExternCall]) -> ExternCall:
    inputs, results = [x for call in calls for x in call.inputs], [x for call in calls for x in call.results]
    origins = frozenset().union(*(call.origins for call in calls))
    return ExternCall(calls[0].node, inputs, results, calls[0].kernel, origins, parts=tuple(calls))
