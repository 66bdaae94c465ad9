"""A `step` written as for PyTorch, under `mg.compile`.

Such a step keeps what it likes in `self.state[p]` or in attributes, and a plan repeats only what it does to tensors.
So it compiles if it updates existing tensors in place. If it stores anything else, that is undone and refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from minigrad.core.modes import CompileError, modes, user_line
from minigrad.core.tensor import Tensor
from minigrad.core.value import Placeholder

_ABSENT = object()


def traceable(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if modes.trace is None or modes.trace.owns(self):
            return step(self, *args, **kwargs)
        self._watch_groups()
        before = {id(table): dict(table) for table in _tables(self)}
        try:
            result = step(self, *args, **kwargs)
        finally:
            undone = [entry for table in _tables(self) for entry in _undo(table, before.get(id(table), {}))]
        if undone:
            raise CompileError(f"{user_line()}: {type(self).__name__}.step {_complaint(undone)}")
        for name in vars(self):
            modes.trace.reads(self, vars(self), name)
        return result

    return checked


def _tables(optimizer: Any) -> list[dict[Any, Any]]:
    state = getattr(optimizer, "state", {})  # a wrapper of another optimizer may have none
    return [vars(optimizer), state, *(x for x in state.values() if isinstance(x, dict))]


def _undo(table: dict[Any, Any], before: dict[Any, Any]) -> list[tuple[Any, bool]]:
    """Put back each entry that a plan could not store. Gives their keys, and whether they were new."""
    undone = []
    for key in {**before, **table}:
        old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
        is_real = isinstance(new, Tensor) and not isinstance(new._cell.value.data, Placeholder)
        if new is old or is_real or (isinstance(key, Tensor) and old is _ABSENT):  # a parameter's new table
            continue
        undone.append((key, old is _ABSENT))
        if old is _ABSENT:
            del table[key]
        else:
            table[key] = old
    return undone


def _complaint(undone: list[tuple[Any, bool]]) -> str:
    if changed := [key for key, is_new in undone if not is_new]:
        return (
            f"assigns {changed[0]!r}, which a compiled function cannot repeat. "
            "Keep it in a tensor and update that in place, or call step() outside."
        )
    return f"makes its state {undone[0][0]!r} at its first call. Run one step eagerly before the compiled ones."
