"""Replaying a call: check that nothing has changed, launch the plan, and follow the recipe. The Python is skipped.

The guards vouch for the Python state. The tensors are checked here: each must have the shape, dtype and layout that it
had in the watched call, and share memory with the same others. This runs at every step, so it looks at the many fixed
tensors all at once, and loops only over the few passing ones.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.autograd.nodes import dead_end
from minigrad.base import dtypes, pytree
from minigrad.core import Cell, Tensor, Value, aliasing, modes, tape
from minigrad.jit.arguments import Arguments
from minigrad.jit.plans.cache import CachedPlan
from minigrad.jit.plans.compiled_autograd import TapedPlan
from minigrad.jit.proof import allowed, cpython
from minigrad.jit.proof.checking import GuardSet
from minigrad.jit.proof.guards import Change, Field
from minigrad.jit.proof.objects import description
from minigrad.jit.proof.watch import FOLLOWED, Watch, is_followed
from minigrad.jit.recipe import HAS_EXTRAS, SPENT, Recipe
from minigrad.memory.backing import origin
from minigrad.plugins import Checkpoint

_NONE = cpython.addresses([None])
_OTHER_TENSORS = "a tensor or .grad that it uses has another shape or type, or shares memory in another way"
_FREED = (
    "backward: the compiled function that made this tensor has already freed what it saved; "
    "pass retain_graph=True to the backward() inside it, or run the forward again"
)
_SPENT = dead_end("compiled", None, RuntimeError, _FREED).node.op  # type: ignore[arg-type]


class Replay:
    def __init__(self, recipe: Recipe, cached: CachedPlan, watch: Watch, arguments: Arguments) -> None:
        self.recipe, self.cached = recipe, cached
        self.runs = 0
        self.is_obsolete = False  # has an object that it needs died, or been replaced?
        for table, key in recipe.rebound:  # these hold another tensor at each call
            table.read.pop(key, None)
        self._objects = self._hold_weakly(arguments.objects, watch)  # the key of the arguments has their ids
        self._guards = GuardSet(watch.guards)
        self._watched = {i for i, x in watch.seen.items() if not issubclass(type(x), Tensor)}
        self._containers = self._watched_among(arguments)

        fixed, count = recipe.fixed, len(recipe.fixed)
        self._numbers = {x: i for i, x in enumerate(fixed)}
        self._pattern = _pattern(recipe.memory[:count])  # which of the fixed tensors share memory
        self._memory = dict(zip(recipe.memory[:count], self._pattern, strict=True))
        passing = [x for x in recipe.passing if x is not None]
        self._sharing = self._sharing_of(passing, [*filter(None, recipe.memory[count:])])
        self._described = recipe.descriptions[count + len(arguments.tensors) :]  # the key has those of the arguments
        # A view or a tie can fall behind its base, and an edge of a computed tensor would keep its tape alive.
        is_steady = [not (x._view or x._cell.backing or (x._edge and x._edge.node.op)) for x in fixed]
        self._unsteady = [(i, x._view and x._view.steps) for i, x in enumerate(fixed) if not is_steady[i]]
        self._leaves = [*itertools.compress(fixed, is_steady)]
        places = [*map(cpython.place_of_type, fixed), *cpython.places_of_slot(Tensor, "_cell", fixed)]
        self._look = cpython.reader(places + cpython.places_of_slot(Tensor, "_edge", self._leaves))
        self._last_seen: bytes | None = None  # that look, when the fixed tensors last passed
        self._alive: list[Any] = []  # the objects of that look, so that no others get their addresses
        self._backings: Callable[[], bytes] = bytes  # reads the `backing` of each of its cells

        self._cells: list[Any] = []  # for the plan's states. Those of passing tensors are filled in at each call.
        self._passing_states = [(i, x) for i, x in enumerate(recipe.states) if isinstance(x, int) and x >= count]
        self._last_floats: list[Any] = [None] * len(recipe.floats)
        recipe.passing, recipe.memory = [], []  # so that the watched call's arguments can be freed

    def _hold_weakly(self, objects: list[Any], watch: Watch) -> list[Any]:
        """A model that is passed as an argument is not kept alive. When it dies, the replay lets go of all it holds."""
        replay = weakref.ref(self)

        def forget(_: object) -> None:
            if (this := replay()) is not None:
                vars(this).update(is_obsolete=True, _guards=GuardSet([]), _last_seen=None, _cells=[], _leaves=[])
                vars(this).update(
                    recipe=Recipe([], []), _numbers={}, _memory={}, _alive=[], _look=bytes, _backings=bytes
                )

        held = {id(x): weakref.ref(x, forget) if type(x).__weakrefoffset__ else x for x in objects}
        for guard in watch.guards:
            if isinstance(guard, Field) and type(reference := held.get(id(guard.owner))) is weakref.ref:
                guard.owner, guard.get = reference, functools.partial(lambda get, weak: get(weak()), guard.get)
                guard.place = 0
        return [*held.values()]

    def has_gone_stale(self) -> bool:
        """Has an object that the guards hold been replaced? A flag or a number may yet be switched back."""
        change = self._guards.change()
        self.is_obsolete |= change is not None and type(change.old) is not tuple and not allowed.is_fixed(change.old)
        return self.is_obsolete

    def _watched_among(self, arguments: Arguments) -> list[int]:
        """Which of the lists and configs among the arguments are ones that the function also reaches by itself?"""
        return [id(x) if id(x) in self._watched else 0 for x in arguments.containers]

    def _sharing_of(self, passing: Sequence[Tensor], roots: Sequence[Cell]) -> list[Any]:
        """For each passing tensor: which others are the same tensor, or have the same memory."""
        found: list[Any] = []
        firsts: dict[Any, int] = {}
        for i, x in enumerate(passing):
            found += self._numbers.get(x), firsts.setdefault(id(x), i)
            found += self._memory.get(roots[i]), firsts.setdefault(roots[i], i)
        return found

    def tensors(self, arguments: Arguments) -> list[Any]:
        """The fixed and the passing tensors of a call, in the recipe's order."""
        tensors: list[Any] = self.recipe.fixed + arguments.tensors
        for x, key in self.recipe.rebound:
            tensors.append(x.base.get(x.table, key))
        tensors += [getattr(tensors[i], "_grad", None) for i in self.recipe.grads]
        return tensors

    def obstacle(self, arguments: Arguments, tensors: list[Any]) -> Change | str | None:
        """Why this call cannot be replayed, if it cannot."""
        has_other_containers = arguments.containers and self._watched_among(arguments) != self._containers
        if self.is_obsolete or has_other_containers or not self.cached.applies():
            return "its plan has been dropped, or it is given other lists or settings"
        if is_followed():
            return FOLLOWED
        if (change := self._guards.change()) is not None:
            self.has_gone_stale()
            return change
        if self._last_floats and any(fetched.fetch() is None for fetched, _ in self.recipe.floats):
            return "a number that it reads has another type"
        passing, others = arguments.tensors, tensors[len(self.recipe.fixed) + len(arguments.tensors) :]
        if any(map(operator.is_not, others, self._described)):  # otherwise all are None, as they were
            if not all(x is None or issubclass(type(x), Tensor) for x in others):
                return _OTHER_TENSORS
            if [x if x is None else description(x._now(reads=False)) for x in others] != self._described:
                return _OTHER_TENSORS
            passing = passing + [x for x in others if x is not None]
        roots, has_backings = [], False
        for x in passing:
            if x._hooks or vars(x):
                return HAS_EXTRAS
            roots.append(root := aliasing.root_cell(x))
            has_backings |= root.backing is not None
        if not self._fixed_hold() or self._sharing_of(passing, roots) != self._sharing:
            return _OTHER_TENSORS
        if has_backings or self._backings() != _NONE * len(self.recipe.fixed):
            return self._follow_backings(tensors, passing, roots)
        return None

    def _follow_backings(self, tensors: list[Any], passing: list[Tensor], roots: list[Cell]) -> str | None:
        """Bring the inputs that share memory up to date. A plan knows only the ties of its fixed tensors."""
        recipe = self.recipe
        for i in (*recipe.feeds, *recipe.states):
            if isinstance(i, int) and tensors[i]._cell.backing is not None:
                tensors[i]._now()
        for i in (*(recipe.states[i] for i in self.cached.plan.updated), *(i for i, _ in recipe.writes)):
            if not isinstance(i, int) or (backing := tensors[i]._now()._cell.backing) is None:
                continue
            if backing.is_foreign or i >= len(recipe.fixed):
                return "it writes a tensor that shares memory with an array, or with a tensor that it is not given"
        for x, root in zip(passing, roots, strict=True):
            if (base := origin(x)[0]._cell) is not root and (base in roots or base in self._memory):
                return _OTHER_TENSORS
        return None

    def _fixed_hold(self) -> bool:
        """Do the fixed tensors still look as they did in the watched call?"""
        fixed, described = self.recipe.fixed, self.recipe.descriptions
        for i, steps in self._unsteady:
            if description(x := fixed[i]._now(reads=False)) != described[i] or (x._view and x._view.steps) != steps:
                return False
        if self._look() == self._last_seen:
            return True
        # `p.data = ...` gives a tensor another cell. That is fine if all else stays as it was.
        self._last_seen, cells = None, [x._cell for x in fixed]
        self._alive = [*map(type, fixed), *cells, *(x._edge for x in self._leaves)]
        self._backings = cpython.reader(cpython.places_of_slot(Cell, "backing", cells))
        roots = [*map(aliasing.root_cell, fixed)]
        if [*map(description, fixed)] != described[: len(fixed)] or _pattern(roots) != self._pattern:
            return False
        self._memory = dict(zip(roots, self._pattern, strict=True))
        self.find_cells()
        self._last_seen = cpython.addresses(self._alive)
        return True

    def find_cells(self) -> None:
        """Look up the fixed tensors' cells for the plan. `obstacle` does so whenever one has changed."""
        fixed, states = self.recipe.fixed, self.recipe.states
        self._cells = [x if isinstance(x, Cell) else fixed[x]._cell if x < len(fixed) else None for x in states]

    def run(self, tensors: list[Any]) -> Any:
        """Do what the call would do, and return its result. The caller holds `plan_lock`."""
        recipe, plan, cells = self.recipe, self.cached.plan, self._cells
        self.runs += 1
        if modes.interceptors and (checkpoint := Checkpoint.current()):
            checkpoint.uses(tensors)
        for i, (fetched, holders) in enumerate(recipe.floats):
            if (number := fetched.fetch()) is not self._last_floats[i]:
                for holder in holders:
                    _, dtype, device = meta = holder.value.meta
                    holder.value = Value(device.from_numpy(np.array(dtypes.scalar(float(number), dtype))), meta)
                self._last_floats[i] = number
        if self._passing_states:
            cells = [*cells]
            for i, number in self._passing_states:
                cells[i] = tensors[number]._cell
        values, saved = plan.run_saving(cells, [tensors[i]._cell.value for i in recipe.feeds])
        node = None
        if isinstance(plan, TapedPlan):
            sources = map(tensors.__getitem__, recipe.sources)
            node = plan.node(saved, [aliasing.snapshot(x, taped=True) if x._view else x for x in sources])
        for i, result in recipe.writes:
            tensors[i]._cell.value = values[result]
        new_cells = [Cell(values[result]) for result in recipe.new_cells]

        def cell(number: int) -> Cell:
            return tensors[number]._cell if number >= 0 else new_cells[-1 - number]

        for made in recipe.new:
            x = Tensor._of(None, None)
            x._cell, x._layout = cell(made.cell), made.layout
            if made.edge == SPENT:
                x._edge = tape.Edge(tape.Node(_SPENT, output_metas=(x.meta,)))
            elif made.edge is not None and node is not None:
                x._edge = tape.Edge(node, made.edge)
            if made.view is not None:
                aliasing.link(x, tensors[made.view[0]], made.view[1])
            tensors.append(x)
        if recipe.new_data:
            for i, new, layout in [(i, cell(number), layout) for i, number, layout in recipe.new_data]:
                tensors[i]._cell, tensors[i]._layout = new, layout
        for i, gradient in recipe.new_grads:
            tensors[i]._grad = None if gradient is None else tensors[gradient]
        for i, (table, key) in enumerate(recipe.rebound):
            table.store(key, tensors[recipe.new_in_rebound[i]])
        return pytree.unflatten(recipe.result[0], [tensors[i] for i in recipe.result[1]])


def _pattern(items: Sequence[Any]) -> list[int]:
    """For each item, the position of the first that equals it."""
    firsts: dict[Any, int] = {}
    return [*map(firsts.setdefault, items, range(len(items)))]
