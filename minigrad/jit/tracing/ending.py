"""Tidying up when a traced call ends, so that its plan computes and keeps no more than it must.

A returned view such as `logits[:, -1]` would keep all of `logits` alive, and a returned loss would keep every value
that its tape has saved. So the view lets go of its base, and the tape is replaced by one node, where that is safe.
"""

import weakref
from typing import Any, NamedTuple

from minigrad.base import pytree
from minigrad.core import Tensor, Value, aliasing
from minigrad.jit.tracing.call_trace import CallTrace
from minigrad.jit.tracing.tapes import Subtape


class Ending(NamedTuple):
    """What a call has returned, and the tensors that are still on its own tape."""

    result: Any
    differentiable: list[Tensor]  # a gradient can flow back from these
    tape: Subtape  # what lies behind them
    spent: list[Tensor]  # a `backward()` in the call has freed the tape behind these
    obstacle: str = ""  # why the backward pass cannot be traced now, together with the forward

    @property
    def fused_tape(self) -> Subtape | None:
        """The tape, if its backward is traced now. It then holds Vars in place of its saved Values."""
        return self.tape if self.differentiable and not self.obstacle else None

    def can_hide(self) -> bool:
        """May one node stand for a tape that runs the user's Python?

        Not if a tensor is kept elsewhere. It may belong to a Function or a hook, which expects its tape to be there.
        """
        try:
            returned = pytree.flatten(self.result, Tensor)[1]
        except RecursionError:  # the result contains itself
            return False
        visible = {*returned, *(x._view.base for x in returned if x._view)}
        return visible.issuperset(self.differentiable) and not self.tape.is_freed


def wind_up(trace: CallTrace, result: Any) -> Ending:
    """The function has returned `result`."""
    _settle_views(trace)
    differentiable, spent = list[Tensor](), list[Tensor]()
    for x in (*trace.survivors(), *trace.touched):
        if x._edge is not None and trace.is_own(x._edge.node):
            is_spent = x._edge.node.released and Subtape([x._edge], trace.is_own).is_freed
            (spent if is_spent else differentiable).append(x)
    tape = Subtape([*dict.fromkeys(x._edge for x in differentiable if x._edge)], trace.is_own)
    ending = Ending(result, differentiable, tape, spent)
    if differentiable and (obstacle := _why_not_fused(trace, ending)):
        trace.must_rerun(obstacle)
        return ending._replace(obstacle=obstacle)
    tape.replace_saved(Value, trace.var)
    return ending


def _settle_views(trace: CallTrace) -> None:
    """A view whose base nothing else can see becomes a tensor of its own."""
    for x in [x for x in (*trace.survivors(), *trace.found) if x._cell.backing and x._cell not in trace.cells]:
        x._now(reads=False)  # if it shared memory with a temporary that has died, that ends here
    for x in [x for x in trace.survivors() if x._view is not None]:
        if x._now(reads=False)._view is not None and x._view and x._view.base._maker is trace.token:
            _try_dropping_base(x)
    for x, found in trace.found.items():  # a view from outside need not be computed: it catches up if it is read
        if x._view and found.view and x._view.steps is found.view.steps and x._edge is None is found.edge:
            x._view, found.cell.value = found.view, trace.cells[found.cell]


def _try_dropping_base(x: Tensor) -> None:
    """Only Python's reference counts know whether anything else holds the base. So drop it, and see if it dies."""
    assert x._view is not None
    base, cell, steps, edge = weakref.ref(x._view.base), weakref.ref(x._view.cell), x._view.steps, x._view.edge
    if x._cell.backing or any(step.op == "expand" for step in steps):  # whose elements share memory with others
        return
    base_layout, x._view = x._view.base._layout, None
    if (shared := cell()) is None:
        return
    if (kept := base()) is None:
        kept = Tensor._of(shared.value, edge)
        kept._cell, kept._layout = shared, base_layout
    x._view = aliasing.View(kept, steps, shared, shared.value, edge, base_layout)


def _why_not_fused(trace: CallTrace, ending: Ending) -> str:
    if trace.paused:
        return "it pauses"
    if not ending.tape.is_plain:
        return "its backward pass, which comes later, runs a hook, a Function, a checkpoint or an op of yours"
    if names := trace.stateful:
        return f"its backward pass, which comes later, may run your `{names[0]}`"
    if trace.has_run_hooks and not ending.can_hide():  # whose gradient may be asked for, as Grad-CAM does
        return "a hook keeps a tensor that requires grad"
    return "a part of its tape has been freed" if ending.tape.is_freed else ""
