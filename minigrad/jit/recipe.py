"""Can a watched call be replayed? This file has the conditions, and finds out what a replay would have to do.

A replay can write tensors, set `.grad` and `.data`, make the results, and put a new tensor in the place of an old one,
as in `self.loss = loss`. A call that does anything else re-runs, which is always right.
"""

from __future__ import annotations

import operator
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.base import pytree
from minigrad.compiler.graph import Var
from minigrad.core.aliasing import Step
from minigrad.core.modes import Switch, user_line
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell
from minigrad.jit.arguments import Arguments, is_named_tuple
from minigrad.jit.proof import allowed
from minigrad.jit.proof.guards import MISSING, Change, Table
from minigrad.jit.proof.objects import description
from minigrad.jit.proof.operands import Operand
from minigrad.jit.proof.watch import Watch
from minigrad.jit.trace import Piece, Trace, hooks_of
from minigrad.jit.tracing.ending import Leftovers


class NoReplay(Exception):
    pass


class Made(NamedTuple):
    """A tensor that the call makes."""

    cell: int
    layout: Any
    view: tuple[int, tuple[Step, ...]] | None  # its base, and the way from there
    edge: int | None  # which output of the call's tape node; SPENT; or None if it wants no gradient


SPENT = -1


@dataclass(eq=False)
class Recipe:
    """Tensors go by number: first the `fixed` ones, then those that are passing, then those that are `made`.

    The passing ones are others at each call: the arguments, what is in the `slots`, and the `grads` that it found.
    Cell number i is that of tensor i, as the call found it. Number -1 - i is a new one, for the plan's result i.
    """

    fixed: list[Tensor]
    slots: list[tuple[Table, Any]]
    grads: list[int] = field(default_factory=list)  # the tensors whose `.grad` is read
    passing: list[Tensor | None] = field(default_factory=list)  # as they were in the watched call
    descriptions: list[Any] = field(default_factory=list)  # of the fixed and passing ones
    roots: list[Cell | None] = field(default_factory=list)  # the memory of each of them
    states: list[int | Cell] = field(default_factory=list)  # for the plan; a Cell holds a constant
    operands: list[tuple[Operand, list[Cell]]] = field(default_factory=list)  # and those among the Cells that it fills
    feeds: list[int] = field(default_factory=list)
    new_cells: list[int] = field(default_factory=list)  # for each, a result of the plan
    made: list[Made] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # of the tape node
    writes: list[tuple[int, int]] = field(default_factory=list)  # a passing tensor, and a result of the plan
    new_data: list[tuple[int, int, Any]] = field(default_factory=list)  # a tensor, a cell and a layout
    new_grads: list[tuple[int, int | None]] = field(default_factory=list)
    new_in_slots: list[int] = field(default_factory=list)
    result: tuple[pytree.TreeDef, list[int]] | None = None


def recipe_for(trace: Trace, call: Arguments, arguments: tuple[Any, Any], *end: Any) -> Recipe | None:
    """`end` is the call's result, piece and leftovers. Without a recipe, the watch has the reason."""
    watch = trace.watch
    assert watch is not None
    if not watch.refusal:
        with watch.refusing_errors(user_line()), Switch(trace=None):
            try:
                return _Prover(trace, watch, call, *end).recipe(Arguments(*arguments, describes=False))
            except NoReplay as refusal:
                watch.refuse(str(refusal), user_line())
    return None


def is_first_use(change: Change) -> bool:
    """Does it fill in something that was not there, as an optimizer does with its state?"""
    return change.old is None or change.old is MISSING


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoReplay(otherwise)


class _Prover:
    def __init__(self, trace: Trace, watch: Watch, call: Arguments, result: Any, piece: Piece, left: Leftovers) -> None:
        self.trace, self.watch, self.call, self.result, self.piece, self.left = trace, watch, call, result, piece, left
        self.numbers: dict[Tensor, int] = {}
        self.cells: dict[Cell, int] = {}
        self.results = {var: i for i, var in enumerate(piece.results)}
        self.spent, self.roots = set(left.spent), {edge: i for i, edge in enumerate(left.tape.roots)}

    def recipe(self, after: Arguments) -> Recipe:
        call = self.call
        _require(self.piece.nodes or self.piece.written, "it calls no op, so there is no plan to replay")
        _require(after.modes == call.modes, "it leaves a mode switched, such as that of set_grad_enabled")
        is_same = after.tree == call.tree and all(map(operator.is_, after.tensors, call.tensors))
        is_same = is_same and all(map(operator.is_, after.containers, call.containers))
        _require(is_same, "it changes a list, dict or dataclass that it is given")
        slots = self._slots()
        self._number_tensors(slots)
        self._inputs()
        self._effects()
        self.out.new_in_slots = [self._tensor(change.new) for change in slots]
        self._check_result(self.result, set())
        tree, returned = pytree.flatten(self.result, Tensor, whole=self.watch.seen)
        self.out.result = tree, [*map(self._tensor, returned)]
        constants = {cell.value: cell for cell in self.out.states if isinstance(cell, Cell)}
        for operand in self.watch.operands.release(self.watch):
            self.out.operands.append((operand, [constants[value] for value in operand.values if value in constants]))
        return self.out

    def _slots(self) -> list[Change]:
        """The only changes to Python state that a replay can make."""
        changes = self.watch.changes()
        for change in changes:
            old, new, guard = change.old, change.new, change.guard
            is_new_tensor = issubclass(type(new), Tensor) and new._maker is self.trace.token
            is_read = isinstance(guard, Table) and guard.cls is None and change.key in guard.read
            if not (is_new_tensor and is_read and issubclass(type(old), Tensor)) or (
                self.watch.tensors[old] != description(new)
            ):
                self.watch.refuse(f"it changes {change}", change.path.source)
                raise NoReplay
        return changes

    def _number_tensors(self, slots: list[Change]) -> None:
        found, watched = self.trace.found, self.watch.tensors
        replaced = Counter(change.old for change in slots)
        fixed = [x for x in watched if self.watch.ways_to[x] > replaced[x]]
        self.out = out = Recipe(fixed, [(change.guard, change.key) for change in slots])  # type: ignore[misc]
        out.passing = [*self.call.tensors, *(change.old for change in slots)]
        out.descriptions = [*map(watched.get, fixed), *self.call.descriptions, *(watched[x.old] for x in slots)]
        holders = {x: i for i, x in reversed([*enumerate([*fixed, *out.passing])])}
        for x in [x for x, was_read in self.trace.grads.items() if was_read]:
            _require(x in holders, "it reads the .grad of a tensor that cannot be watched")
            out.grads.append(holders[x])
            out.passing.append(grad := found[x].grad)
            _require(grad is None or grad not in found or self._is_as_found(grad), "it changes how a .grad is stored")
            _require(
                grad is None or type(grad) is Tensor or id(type(grad)) in self.watch.seen,
                "a .grad has a class of its own",
            )
            out.descriptions.append(None if grad is None else description(grad))
        everything: list[Any] = [*fixed, *out.passing]
        for i, x in enumerate(everything):
            cell, view = (
                (None, None) if x is None else (found[x].cell, found[x].view) if x in found else (x._cell, x._view)
            )
            out.roots.append(view.cell if view else cell)
            if x is not None and cell is not None:
                self.numbers.setdefault(x, i)
                self.cells.setdefault(cell, i)
        # The view that is passed next time may be of another part of its base. So the base must be left alone.
        self.off_limits = {root for x, root in zip(out.passing, out.roots[len(fixed) :], strict=True) if _is_view(x)}
        for x in [x for x in out.passing if x is not None]:
            has_slots = type(x).__basicsize__ > Tensor.__basicsize__
            _require(
                not (x._hooks or vars(x) or has_slots), "it is given a tensor that has hooks or attributes of its own"
            )
        _require(not any(x and x[-1] for x in out.descriptions), "it uses a computed tensor that has hooks")
        for x, then in found.items():
            _require(x in self.numbers or then.cell in self.off_limits, "it uses a tensor that cannot be watched")

    def _is_as_found(self, x: Tensor) -> bool:
        return x._cell is self.trace.found[x].cell

    def _found_cell(self, cell: Cell) -> int:
        _require(cell not in self.off_limits, "it is given a view, and also uses or writes what that is a view of")
        _require(cell in self.cells, "it uses a tensor that cannot be watched")
        return self.cells[cell]

    def _inputs(self) -> None:
        piece, out, constants = self.piece, self.out, set(self.trace.lifter.values.values())
        owners = {value: cell for cell, value in self.trace.cells.items()}
        out.feeds = [self._found_cell(owners[value]) for value in piece.feeds.values()]
        out.states = [
            Cell(x.value) if x.value in constants and x not in self.trace.cells else self._found_cell(x)
            for x in piece.cells.values()
        ]
        edges = [then.edge for then in self.trace.found.values() if then.edge is not None]
        _require(len(set(edges)) == len(edges), "two of its tensors share their place on the tape")
        for edge in piece.tape.sources if piece.tape else ():
            _require(self.trace.outside.get(edge) in self.numbers, "it makes a tensor that requires grad")
            out.sources.append(self.numbers[self.trace.outside[edge]])

    def _result_in(self, cell: Cell) -> int:
        var = cell.value.data
        _require(type(var) is Var and var in self.results, "it leaves one value in two tensors")
        return self.results[var]

    def _effects(self) -> None:
        trace, out = self.trace, self.out
        for cell in trace.passing():
            if trace.is_written(cell):
                out.writes.append((self._found_cell(cell), self._result_in(cell)))
        for x, then in trace.found.items():
            _require(x._edge is then.edge, "it changes whether, or how, a tensor from outside gets its gradient")
            _require(hooks_of(x._edge) == then.hooks, "it leaves a hook on a tensor from outside")
            _require(x._view is then.view, "it changes a view from outside")
            if x._cell is not then.cell:
                self._found_cell(then.cell)
                self._check_backing(x)
                out.new_data.append((self.numbers[x], self._cell(x._cell), x._layout))
            if x in trace.grads and not (trace.grads[x] and x._grad is then.grad):
                _require(x in self.numbers, "it sets the .grad of a tensor that cannot be watched")
                out.new_grads.append((self.numbers[x], None if x._grad is None else self._tensor(x._grad)))

    def _check_backing(self, x: Tensor) -> None:
        is_new = x._view is None and x._cell not in self.trace.cells
        _require(not (is_new and x._cell.backing), "it hands on a tensor that is tied to another, or to an array")

    def _cell(self, cell: Cell) -> int:
        if cell in self.trace.cells or self.cells.get(cell, -1) >= 0:
            return self._found_cell(cell)
        if cell not in self.cells:
            self.out.new_cells.append(self._result_in(cell))
            self.cells[cell] = -len(self.out.new_cells)
        return self.cells[cell]

    def _tensor(self, x: Tensor) -> int:
        if x in self.numbers:
            return self.numbers[x]
        _require(x._maker is self.trace.token, "it hands on a tensor that cannot be watched")
        is_plain = type(x) is Tensor and x._grad is None and not vars(x)
        is_plain = is_plain and (x._edge is None or x in self.spent or x._edge in self.roots) and not hooks_of(x._edge)
        _require(is_plain, "it makes a tensor that requires grad, or has attributes or hooks of its own")
        self._check_backing(x)
        view = None
        if x._view is not None:
            self._cell(x._view.cell)
            by_tensor = any(isinstance(attr, Tensor) for step in x._view.steps for attr in step.attrs.values())
            _require(not by_tensor, "it hands on a view that a tensor has picked")
            view = self._tensor(x._view.base), x._view.steps
        edge = None if x._edge is None else SPENT if x in self.spent else self.roots[x._edge]
        self.numbers[x] = len(self.out.descriptions) + len(self.out.made)
        self.out.made.append(Made(self._cell(x._cell), x._layout, view, edge))
        return self.numbers[x]

    def _check_result(self, x: Any, met: set[int]) -> None:
        """A replay builds the result again, so it must consist of what `pytree` can build."""
        kind = type(x)
        if (allowed.is_fixed(x) and kind is not object) or issubclass(kind, Tensor) or id(x) in self.watch.seen:
            return
        is_shared = (id(x) in met and kind is not tuple) or any(x is given for given in self.call.containers)
        _require(
            not is_shared or (kind is tuple and not x), f"it returns a {kind.__name__} that is also held elsewhere"
        )
        met.add(id(x))
        if kind in (dict, defaultdict) or (kind is OrderedDict and not vars(x)):
            keys = (*x, getattr(x, "default_factory", None))
            _require(all(type(key) in (*allowed.PLAIN, type) for key in keys), "it returns a dict with objects as keys")
        elif kind not in (tuple, list) and not is_named_tuple(x):
            _require(pytree.fields_of(x) is not None, f"it returns a new {kind.__name__}")
        for part in (pytree.parts_of(x) or {}).values():
            self._check_result(part, met)


def _is_view(x: Tensor | None) -> bool:
    return x is not None and x._view is not None
