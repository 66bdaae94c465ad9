"""Work that nothing needs yet can wait for more of its kind, and then share a launch with it.

Only the optimizer needs the weights' gradients, so two kinds of work in a backward pass can wait:

- The last stages of the sums for biases and gains. Each would be a tiny launch between two large ones.
- A weight's gradient, which is a small matrix of very long sums. Alone, it keeps a GPU busy only if each sum is cut
  into parts, which a second launch must add up. Together, a layer's weight gradients have enough whole sums.

But work that waits keeps its operands alive. So none waits where that would raise the peak of memory.
"""

import itertools
import math
from collections.abc import Collection, Container, Sequence

from minigrad.compiler.backend import Launch
from minigrad.compiler.dag import Dag
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.fuse import Group
from minigrad.compiler.native import ExternCall

FULL_ENOUGH = 0.75  # the share of the device that the calls of one launch must fill
MOST_HELD = 1 / 32  # of the most memory that is ever spare. Sums that wait lie all over the arena, and split its gaps.
MOST_CALLS = 8  # in one launch, whose parameters must fit in 4 kB


def put_off_sums(dag: Dag[Group], needed: Container[GraphBuffer], kept: Container[GraphBuffer]) -> dict[Group, float]:
    """For each group that only finishes sums, a later position. Only `needed` buffers are ever in memory."""
    groups = sorted((group for group in dag.before if group.work), key=lambda group: group.position)
    if not (partials := {group: found for group in groups if (found := _partial_sums(group))}):
        return {}
    uses = [{x for item in group.work for x in (*item.reads, *item.writes) if x in needed} for group in groups]
    _, room = _lives(uses, kept)
    most = MOST_HELD * max(room)
    due, waiting, held = dict.fromkeys(partials, math.inf), list[Group](), 0
    for group, spare in zip(groups, room, strict=False):
        if group in partials:
            waiting.append(group)
            held += sum(x.meta.nbytes for x in partials[group])
        elif held > min(spare, most):
            due.update(dict.fromkeys(waiting, group.position - 0.5))
            waiting, held = [], 0
    for group in reversed(partials):  # nor may it hold up the groups that follow it
        first_need = min((due.get(later, later.position) - 0.5 for later in dag.after[group]), default=math.inf)
        due[group] = max(group.position, min(due[group], first_need))
    return due


def _partial_sums(group: Group) -> set[GraphBuffer]:
    """The temporaries that it reads, if they are all stages of sums over rows."""
    reads = {x for loop in group.loops for x in loop.reads if not x.is_input} - {loop.target for loop in group.loops}
    return reads if all(x.is_partial for x in reads) else set()


def share_launches(launches: list[Launch], kept: Container[GraphBuffer]) -> list[Launch]:
    """The same work, with calls that fill the device together as one, in the place of the last of them."""
    shares = {x: x.kernel.fills(x) for x in launches if isinstance(x, ExternCall) and x.kernel and x.kernel.fills}
    shares = {call: share for call, share in shares.items() if share and not call.kernels}
    if len(shares) < 2:
        return launches
    last_use, room = _lives([{*launch.reads, *launch.writes} for launch in launches], kept)
    groups = [list[ExternCall]()]
    for time, launch in enumerate(launches):
        waiting, written = groups[-1], {buffer.reuses or buffer.memory for buffer in launch.writes}
        held = sum(x.meta.nbytes for x in {x for call in waiting for x in call.reads} if last_use[x] < time)
        if held > room[time] or any(call.writes[0] in launch.reads or call.reads & written for call in waiting):
            groups.append(waiting := [])
        if isinstance(launch, ExternCall) and launch in shares:
            group = [*waiting, launch]
            kinds = {(call.inputs[0].shape[-1], call.inputs[0].dtype) for call in group}  # sums must be equally long
            if sum(shares[x] for x in group) > 1 + 1e-9 or len(kinds) > 1 or len(group) > MOST_CALLS:
                groups.append([])
            groups[-1].append(launch)
    groups = [group for group in groups if len(group) > 1 and sum(shares[x] for x in group) >= FULL_ENOUGH]
    joint: dict[Launch, Launch] = {group[-1]: _as_one(group) for group in groups}
    moved = {call for group in groups for call in group[:-1]}
    return [joint.get(launch, launch) for launch in launches if launch not in moved]


def _as_one(calls: list[ExternCall]) -> ExternCall:
    inputs, results = [x for call in calls for x in call.inputs], [x for call in calls for x in call.results]
    origins = frozenset().union(*(call.origins for call in calls))
    return ExternCall(calls[0].node, inputs, results, calls[0].kernel, origins, parts=tuple(calls))


def _lives(
    uses: Sequence[Collection[GraphBuffer]], kept: Container[GraphBuffer]
) -> tuple[dict[GraphBuffer, int], list[int]]:
    """From the buffers in use at each time: when each is last needed, and how far below its peak the memory is then."""
    first_use = {buffer: time for time in reversed(range(len(uses))) for buffer in uses[time]}
    last_use = {buffer: len(uses) if buffer in kept else time for time, each in enumerate(uses) for buffer in each}
    changes = [0] * (len(uses) + 2)
    for buffer, time in first_use.items():
        if not buffer.memory.is_input:
            changes[time + bool(buffer.reuses)] += buffer.meta.nbytes  # one that is stored over another follows it
            changes[last_use[buffer] + 1] -= buffer.meta.nbytes
    peak = max(in_use := [*itertools.accumulate(changes)])
    return last_use, [peak - nbytes for nbytes in in_use]
