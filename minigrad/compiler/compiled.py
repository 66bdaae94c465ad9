"""What `mg.compile` returns: a callable, and its cache of plans."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.compiler import plan as plans
from minigrad.compiler import pytree
from minigrad.compiler.backend import Backend
from minigrad.compiler.capture import Capture, standing
from minigrad.compiler.explain import Report
from minigrad.compiler.naming import NamingTrace
from minigrad.compiler.plan import Plan
from minigrad.compiler.taped import TapedPlan
from minigrad.compiler.trace import capture
from minigrad.core import aliasing
from minigrad.core.modes import modes
from minigrad.core.tensor import Tensor

MAX_PLANS = 16


@dataclass(eq=False)
class _Entry:
    key: Hashable
    capture: Capture
    plan: Plan | TapedPlan | None  # None if one of its devices has no backend
    settings: list[tuple[Backend, Hashable]]
    confirmed: bool = False  # has a second trace agreed with the first?

    def holds(self, tensors: list[Tensor]) -> bool:
        if isinstance(self.plan, TapedPlan) and self.plan.thread != threading.get_ident():
            return False
        return all(backend.settings() == then for backend, then in self.settings) and self.capture.holds(tensors)


class Compiled:
    """A compiled function."""

    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._check = function, check
        self._entries: list[_Entry] = []  # the most recently used comes first
        self._turned_away: deque[Hashable] = deque(maxlen=4 * MAX_PLANS)
        self._built: Counter[str] = Counter()

    @property
    def compilations(self) -> int:
        """How many plans were built for it, forward and backward."""
        return self._built.total()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.trace is None and modes.observer is None:  # an outer trace or an observer must see each op
            tree, tensors = pytree.flatten((args, kwargs))
            with plans.lock:
                if (plan := self._plan(tree, tensors)) is not None:
                    return plan.run(tensors)
        return self._function(*args, **kwargs)

    def _plan(self, tree: pytree.Tree, tensors: list[Tensor]) -> Plan | TapedPlan | None:
        """None means: run this call eagerly."""
        switches = modes.grad, modes.inference, modes.autocast, modes.default_devices
        context = switches, modes.kernel_generation, modes.disabled
        key: Any = tree, tuple((type(x), x.meta, standing(x._now()), aliasing.layout(x).runs) for x in tensors), context
        for i, entry in enumerate(self._entries):
            if entry.key == key and entry.holds(tensors):
                if self._check or not entry.confirmed:
                    entry.capture.check_same(capture(self._function, tree, tensors))
                    entry.confirmed = True
                self._entries.insert(0, self._entries.pop(i))
                return entry.plan
        _check_plain_arguments(tree)
        if len(self._entries) == MAX_PLANS and not self._make_room(key):
            return None
        captured = capture(self._function, tree, tensors)
        graph = captured.graph
        variables = [*graph.inputs, *(var for node in graph.nodes for var in node.outputs)]
        backends = [device.backend() for device in {var.meta.device for var in variables}]
        if None in backends:
            self._entries.insert(0, _Entry(key, captured, None, [], confirmed=True))
        else:
            plan = TapedPlan(captured, captured.backward, self._built) if captured.backward else Plan(captured)
            self._entries.insert(0, _Entry(key, captured, plan, [(x, x.settings()) for x in backends]))
            self._built["forward"] += 1
        return self._entries[0].plan

    def _make_room(self, key: Hashable) -> bool:
        """With the cache full, only a call that comes back earns a plan, and only if its last one was of use."""
        if key in self._turned_away and all(entry.confirmed for entry in self._entries if entry.key == key):
            self._entries.pop()
            return True
        if not self._turned_away:
            warnings.warn(
                f"mg.compile has traced this function {MAX_PLANS} times, for different shapes or Python values. "
                "Calls of a new kind now run eagerly until they repeat. Pass numbers that change as tensors.",
                stacklevel=4,
            )
        self._turned_away.append(key)
        return False

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would launch, and why. Nothing is built or run."""
        tree, tensors = pytree.flatten((args, kwargs))
        _check_plain_arguments(tree)
        return Report(capture(self._function, tree, tensors, NamingTrace))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans, because they hold this one's addresses."""
        return Compiled, (self._function, self._check)


def _check_plain_arguments(tree: pytree.Tree) -> None:
    for value in pytree.plain_values(tree):
        if isinstance(value, np.ndarray):
            raise TypeError("compile: pass arrays as tensors; mg.tensor() makes one")
        if not isinstance(value, (Hashable, slice)):
            raise TypeError(f"compile: a {type(value).__name__} argument could change unseen; pass a hashable value")
