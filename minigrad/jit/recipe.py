"""Can a watched call be replayed, and what must the replay do besides launching the plan? The answer is a Recipe.

A replay can write tensors, set `.grad` and `.data`, build the result, and *rebind* a variable from an old tensor to a
new one, as `self.loss = loss` does. A call that does anything else gets no recipe. It re-runs, which is always right.
"""

import operator
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.base import pytree
from minigrad.compiler import Var
from minigrad.core import Cell, Tensor, user_line
from minigrad.core.aliasing import Step
from minigrad.jit.arguments import Arguments, is_named_tuple
from minigrad.jit.proof import allowed
from minigrad.jit.proof.floats import FetchedFloat
from minigrad.jit.proof.guards import Change, Table
from minigrad.jit.proof.objects import description
from minigrad.jit.proof.watch import Watch
from minigrad.jit.tracing.call_trace import CallTrace, Piece, hooks_of
from minigrad.jit.tracing.ending import Ending
from minigrad.plugins import untraced

SPENT = -1  # in place of an edge: the call's own `backward()` has freed the tape behind this tensor
HAS_EXTRAS = "it is given a tensor that has hooks or attributes of its own"
_UNWATCHED = "it uses a tensor that cannot be watched"


class NewTensor(NamedTuple):
    """A tensor that the call makes, and that outlives it."""

    cell: int
    layout: Any
    view: tuple[int, tuple[Step, ...]] | None  # its base, and the way from there
    edge: int | None  # which output of the call's tape node; SPENT; or None if it wants no gradient


@dataclass(eq=False)
class Recipe:
    """What a replay does. It refers to tensors by their numbers in one list, which has three parts:

    - The *fixed* tensors are the same objects at each call, as weights are.
    - The *passing* ones may be others: the arguments, what is in the `rebound` variables, and the `grads`.
    - The `new` ones are made by the replay.

    Cell number i is that of tensor i, as the call found it. Number -1 - i is the new cell `new_cells[i]`.
    """

    fixed: list[Tensor]
    rebound: list[tuple[Table, Any]]
    grads: list[int] = field(default_factory=list)  # the tensors whose `.grad` is read
    # What must be as in the watched call:
    passing: list[Tensor | None] = field(default_factory=list)
    descriptions: list[Any] = field(default_factory=list)  # of the fixed and the passing tensors
    memory: list[Cell | None] = field(default_factory=list)  # for each of those, its own cell or that of its base
    # The plan's inputs:
    feeds: list[int] = field(default_factory=list)
    states: list[int | Cell] = field(default_factory=list)  # a Cell holds a number that the trace made a tensor
    floats: list[tuple[FetchedFloat, list[Cell]]] = field(default_factory=list)  # each with the Cells that it fills
    sources: list[int] = field(default_factory=list)  # the inputs of the call's tape node
    # What is done with the plan's results:
    writes: list[tuple[int, int]] = field(default_factory=list)  # a passing tensor, and a result of the plan
    new_cells: list[int] = field(default_factory=list)  # for each, a result of the plan
    new: list[NewTensor] = field(default_factory=list)
    new_data: list[tuple[int, int, Any]] = field(default_factory=list)  # a tensor, a cell and a layout
    new_grads: list[tuple[int, int | None]] = field(default_factory=list)
    new_in_rebound: list[int] = field(default_factory=list)
    result: Any = None  # its TreeDef, and the tensors in it


def recipe_for(trace: CallTrace, ending: Ending, piece: Piece) -> Recipe | None:
    """The recipe of a watched call that has just returned. If there is none, the watch's `refusal` says why."""
    watch = trace.watch
    if watch is not None and not (watch.refusal or trace.paused):
        with watch.refusing_errors(user_line()), untraced():
            try:
                return _Writer(trace, watch, ending, piece).write(ending.result)
            except _NoReplay as refusal:
                watch.refuse(*refusal.args)
    return None


class _NoReplay(Exception):
    """Has the reason, and the user's line."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _NoReplay(otherwise, user_line())


class _Writer:
    """Writes one Recipe, and checks each condition where it relies on it."""

    def __init__(self, trace: CallTrace, watch: Watch, ending: Ending, piece: Piece) -> None:
        self.trace, self.watch, self.arguments, self.piece = trace, watch, trace.arguments, piece
        self.tensors: dict[Tensor, int] = {}  # their numbers
        self.cells: dict[Cell, int] = {}
        self.results = {var: i for i, var in enumerate(piece.results)}
        self.edges = {edge: i for i, edge in enumerate(ending.tape.roots)}
        self.spent = set(ending.spent)

    def write(self, result: Any) -> Recipe:
        before, after = self.arguments, Arguments(self.arguments.args, self.arguments.kwargs, describes=False)
        _require(self.piece.nodes or self.piece.written, "it calls no op, so there is no plan to replay")
        _require(after.modes == before.modes, "it leaves a mode switched, such as that of set_grad_enabled")
        same = map(operator.is_, after.tensors + after.containers, before.tensors + before.containers)
        _require(after.tree == before.tree and all(same), "it changes a list, dict or dataclass that it is given")
        rebound = [*map(self._rebinding, self.watch.changes())]
        self._number_tensors(rebound)
        self._inputs()
        self._effects()
        self.recipe.new_in_rebound = [self._tensor(change.new) for change in rebound]
        self._check_result(result, set())
        tree, returned = pytree.flatten(result, Tensor, whole=self.watch.seen)
        self.recipe.result = tree, [*map(self._tensor, returned)]
        numbers = {cell.value: cell for cell in self.recipe.states if isinstance(cell, Cell)}
        for fetched in self.watch.floats.release(self.watch):
            self.recipe.floats.append((fetched, [numbers[value] for value in fetched.values if value in numbers]))
        return self.recipe

    def _rebinding(self, change: Change) -> Change:
        """The only change to Python state that a replay can make: a new tensor takes the place of one like it."""
        guard, key, _, old, new = change
        is_read = isinstance(guard, Table) and guard.cls is None and key in guard.read
        is_new = issubclass(type(new), Tensor) and new._maker is self.trace.token
        if not (is_read and is_new and issubclass(type(old), Tensor) and self.watch.tensors[old] == description(new)):
            raise _NoReplay(f"it changes {change.what()}", change.path.source)
        return change

    def _number_tensors(self, rebound: list[Change]) -> None:
        found, watched, replaced = self.trace.found, self.watch.tensors, [change.old for change in rebound]
        ways_lost = Counter(replaced)
        fixed = [x for x in watched if self.watch.ways_to[x] > ways_lost[x]]
        self.recipe = recipe = Recipe(fixed, [(change.guard, change.key) for change in rebound])  # type: ignore[misc]
        recipe.passing = [*self.arguments.tensors, *replaced]
        recipe.descriptions = [*map(watched.get, fixed), *self.arguments.descriptions, *map(watched.get, replaced)]
        self._add_grads()
        for i, x in enumerate([*fixed, *recipe.passing]):
            if x is None:
                recipe.memory.append(None)
                continue
            cell, view = (found[x].cell, found[x].view) if x in found else (x._cell, x._view)
            recipe.memory.append(view.cell if view else cell)
            self.tensors.setdefault(x, i)
            self.cells.setdefault(cell, i)
        passing = {x: recipe.memory[i] for i, x in enumerate(recipe.passing, len(fixed)) if x is not None}
        # The view that is passed next time may be of another part of its base. So the base must be left alone.
        self.off_limits = {cell for x, cell in passing.items() if x._view is not None}
        for x in passing:
            _require(not (x._hooks or vars(x) or type(x).__basicsize__ > Tensor.__basicsize__), HAS_EXTRAS)
        _require(not any(x and x[-1] for x in recipe.descriptions), "it uses a computed tensor that has hooks")
        _require(all(x in self.tensors or then.cell in self.off_limits for x, then in found.items()), _UNWATCHED)

    def _add_grads(self) -> None:
        """Each `.grad` that the call has read is a passing tensor, or None."""
        recipe, found = self.recipe, self.trace.found
        numbers = {x: i for i, x in reversed([*enumerate([*recipe.fixed, *recipe.passing])])}
        for x in [x for x, was_read in self.trace.grads.items() if was_read]:
            _require(x in numbers, "it reads the .grad of a tensor that cannot be watched")
            if (grad := found[x].grad) is not None:
                _require(grad not in found or grad._cell is found[grad].cell, "it changes how a .grad is stored")
                _require(type(grad) is Tensor or id(type(grad)) in self.watch.seen, "a .grad has a class of its own")
            recipe.grads.append(numbers[x])
            recipe.passing.append(grad)
            recipe.descriptions.append(None if grad is None else description(grad))

    def _inputs(self) -> None:
        trace, piece, numbers = self.trace, self.piece, set(self.trace.lifter.values.values())
        cell_of = {value: cell for cell, value in trace.cells.items()}
        self.recipe.feeds = [self._old_cell(cell_of[value]) for value in piece.feeds.values()]
        self.recipe.states = [
            Cell(cell.value) if cell.value in numbers and cell not in trace.cells else self._old_cell(cell)
            for cell in piece.cells.values()
        ]
        edges = [then.edge for then in trace.found.values() if then.edge is not None]
        _require(len(set(edges)) == len(edges), "two of its tensors share their place on the tape")
        for edge in piece.tape.sources if piece.tape else ():
            _require(trace.outside.get(edge) in self.tensors, "it makes a tensor that requires grad")
            self.recipe.sources.append(self.tensors[trace.outside[edge]])

    def _effects(self) -> None:
        """What the call has done to the tensors from outside. The plan itself writes the fixed ones."""
        trace, recipe = self.trace, self.recipe
        recipe.writes = [(self._old_cell(x), self._result_in(x)) for x in trace.passing() if trace.is_written(x)]
        for x, then in trace.found.items():
            _require(x._edge is then.edge, "it changes whether, or how, a tensor from outside gets its gradient")
            _require(hooks_of(x._edge) == then.hooks, "it leaves a hook on a tensor from outside")
            _require(x._view is then.view, "it changes a view from outside")
            if x._cell is not then.cell:
                self._old_cell(then.cell)
                self._check_backing(x)
                recipe.new_data.append((self.tensors[x], self._cell(x._cell), x._layout))
            if x in trace.grads and not (trace.grads[x] and x._grad is then.grad):
                _require(x in self.tensors, "it sets the .grad of a tensor that cannot be watched")
                recipe.new_grads.append((self.tensors[x], None if x._grad is None else self._tensor(x._grad)))

    def _check_backing(self, x: Tensor) -> None:
        is_new = x._view is None and x._cell not in self.trace.cells
        _require(not (is_new and x._cell.backing), "it hands on a tensor that is tied to another, or to an array")

    def _check_result(self, x: Any, met: set[int]) -> None:
        """A replay builds the result again, so it must consist of what `pytree` can build."""
        kind = type(x)
        if (allowed.is_fixed(x) and kind is not object) or issubclass(kind, Tensor) or id(x) in self.watch.seen:
            return
        is_shared = (id(x) in met and kind is not tuple) or any(x is given for given in self.arguments.containers)
        is_empty_tuple = kind is tuple and not x  # of which Python has only one
        _require(is_empty_tuple or not is_shared, f"it returns a {kind.__name__} that is also held elsewhere")
        met.add(id(x))
        if kind in (dict, defaultdict) or (kind is OrderedDict and not vars(x)):
            keys = (*x, getattr(x, "default_factory", None))
            _require(all(type(key) in (*allowed.PLAIN, type) for key in keys), "it returns a dict with objects as keys")
        elif kind not in (tuple, list) and not is_named_tuple(x):
            _require(pytree.fields_of(x) is not None, f"it returns a new {kind.__name__}")
        for part in (pytree.parts_of(x) or {}).values():
            self._check_result(part, met)

    # These return numbers, and add to the recipe what is new

    def _result_in(self, cell: Cell) -> int:
        var = cell.value.data
        _require(type(var) is Var and var in self.results, "it leaves one value in two tensors")
        return self.results[var]

    def _old_cell(self, cell: Cell) -> int:
        _require(cell not in self.off_limits, "it is given a view, and also uses or writes what that is a view of")
        _require(cell in self.cells, _UNWATCHED)
        return self.cells[cell]

    def _cell(self, cell: Cell) -> int:
        if cell in self.trace.cells or self.cells.get(cell, -1) >= 0:
            return self._old_cell(cell)
        if cell not in self.cells:
            self.recipe.new_cells.append(self._result_in(cell))
            self.cells[cell] = -len(self.recipe.new_cells)
        return self.cells[cell]

    def _tensor(self, x: Tensor) -> int:
        if x in self.tensors:
            return self.tensors[x]
        _require(x._maker is self.trace.token, "it hands on a tensor that cannot be watched")
        is_plain = type(x) is Tensor and x._grad is None and not vars(x) and not hooks_of(x._edge)
        has_known_edge = x._edge is None or x in self.spent or x._edge in self.edges
        why = "it makes a tensor that requires grad, or has attributes or hooks of its own"
        _require(is_plain and has_known_edge, why)
        self._check_backing(x)
        view = None
        if x._view is not None:
            self._cell(x._view.cell)
            by_tensor = any(isinstance(attr, Tensor) for step in x._view.steps for attr in step.attrs.values())
            _require(not by_tensor, "it hands on a view that a tensor has picked")
            view = self._tensor(x._view.base), x._view.steps
        edge = None if x._edge is None else SPENT if x in self.spent else self.edges[x._edge]
        self.tensors[x] = len(self.recipe.descriptions) + len(self.recipe.new)
        self.recipe.new.append(NewTensor(self._cell(x._cell), x._layout, view, edge))
        return self.tensors[x]
