"""What a trace found: a graph, how its inputs and outputs attach to real tensors, and when it still applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minigrad.compiler import pytree
from minigrad.compiler.graph import Graph, Var, fingerprint
from minigrad.core import aliasing, tape
from minigrad.core.meta import Meta
from minigrad.core.modes import CompileError, Switch, user_line
from minigrad.core.registry import Op
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Value

Standing = Literal["constant", "leaf", "computed"]


def standing(tensor: Tensor) -> Standing:
    """A tensor's place on the tape."""
    edge = tensor._edge
    return "constant" if edge is None else "leaf" if edge.node.op is None else "computed"


def _refuse(*args: Any) -> None:
    raise CompileError(
        "backward cannot cross the edge of a compiled function. Put the forward pass and backward() inside "
        "the same one, or detach() the tensor that crosses."
    )


_BARRIER = Op("compiled", _refuse, _refuse, _refuse, saves="nothing")


def barrier(meta: Meta) -> tape.Edge:
    """Stands for the tape on the other side of the function's edge, so nothing is silently detached."""
    return tape.Edge(tape.Node(_BARRIER, output_metas=(meta,), source=user_line()))


@dataclass(eq=False)
class Place:
    """Where to find a real tensor at each call."""

    argument: int | None = None
    outside: Tensor | None = None
    grad_of: Place | None = None

    def find(self, arguments: Sequence[Tensor]) -> Any:
        if self.grad_of is not None:
            return self.grad_of.find(arguments)._grad
        return self.outside if self.argument is None else arguments[self.argument]

    def key(self) -> Any:
        return self.argument, id(self.outside), self.grad_of and self.grad_of.key()


@dataclass(eq=False)
class State:
    """Memory that the function reaches by itself: a weight, an optimizer's moment, the random key."""

    cell: Cell
    before: Var
    after: Var | None = None
    handles: list[tuple[Tensor, Standing]] = field(default_factory=list)


class Effect(NamedTuple):
    """Something to do to a real tensor after each run."""

    kind: Literal["write", "grad", "standing"]
    place: Place
    value: Any


@dataclass(eq=False)
class Capture:
    graph: Graph
    feeds: dict[Var, Place] = field(default_factory=dict)
    states: list[State] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    assignments: list[tuple[object, str, Any]] = field(default_factory=list)
    result_tree: Any = None
    results: list[Place | tuple[Var, bool]] = field(default_factory=list)  # the bool: is its gradient still wanted?
    # It applies as long as these hold:
    guards: dict[Any, tuple[object, str, Any]] = field(default_factory=dict)
    grad_guards: list[tuple[Place, bool]] = field(default_factory=list)  # was that `.grad` None?
    bound: dict[int, Tensor] = field(default_factory=dict)  # arguments that were traced as themselves
    _by_cell: dict[Cell, State] = field(default_factory=dict)

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        return (
            all(arguments[i] is tensor for i, tensor in self.bound.items())
            and all(getattr(owner, attribute) == seen for owner, attribute, seen in self.guards.values())
            and all((place.find(arguments) is None) == was_none for place, was_none in self.grad_guards)
            and self._states_hold()
            and not self.entangled(arguments)
        )

    def _states_hold(self) -> bool:
        moved = False
        for state in self.states:
            for tensor, seen in state.handles:
                if standing(tensor) != seen:
                    return False
                moved = moved or tensor._cell is not state.cell
        return not moved or self._follow_moves()

    def _follow_moves(self) -> bool:
        """`p.data = ...` gives a tensor another cell. That is fine if Metas and sharing stay as they were."""
        cells = [{tensor._cell for tensor, _ in state.handles} for state in self.states]
        if any(len(group) > 1 for group in cells) or len(set().union(*cells)) != len(cells):
            return False
        if any(state.handles[0][0].meta != state.before.meta for state in self.states):
            return False
        for state, (cell,) in zip(self.states, cells, strict=True):
            state.cell = cell
        self._by_cell.clear()
        return True

    def entangled(self, arguments: Sequence[Tensor]) -> set[int]:
        """The arguments that cannot be treated as copies, because something else shares their memory."""
        if len(self._by_cell) != len(self.states):
            self._by_cell = {state.cell: state for state in self.states}
        written = {effect.place.argument for effect in self.effects if effect.kind == "write"}
        cells = [x._view.cell if x._view else x._cell for x in arguments]
        found = set()
        for i, cell in enumerate(cells):
            state = self._by_cell.get(cell)
            if state is not None and (state.after is not None or i in written or arguments[i]._edge is not None):
                found.add(i)
            elif i in written and cells.count(cell) > 1:
                found.update(j for j, other in enumerate(cells) if other is cell)
        return found - self.bound.keys()

    def finish(self, arguments: Sequence[Tensor], values: dict[Var, Value]) -> Any:
        """Given the outputs of a run, do what the function would have done, and return its result."""
        results = [
            result.find(arguments)
            if isinstance(result, Place)
            else Tensor._of(values[result[0]], barrier(result[0].meta) if result[1] else None)
            for result in self.results
        ]
        for tensor, (kind, _, value) in [(effect.place.find(arguments), effect) for effect in self.effects]:
            if kind == "grad":
                tensor._grad = None if value is None else Tensor._of(values[value], None)
            elif kind == "write":
                with Switch(grad=False):
                    aliasing.write(tensor, Tensor._of(values[value], None))
            else:
                tensor._edge = barrier(tensor.meta) if value == "computed" else None
                tensor.requires_grad = value != "constant"
        for owner, attribute, value in self.assignments:
            setattr(owner, attribute, value)
        return pytree.rebuild(self.result_tree, results)

    def check_same(self, other: Capture) -> None:
        """Two traces of one call differ only if the function reads a Python value that changes."""
        advice = "Pass what changes as an argument or keep it in a tensor, and update tensors in place."
        for old, new in zip(self.graph.nodes, other.graph.nodes, strict=False):
            if old.key() != new.key():
                raise CompileError(
                    f"{new.origin.source}: this line depends on a Python value that changes between calls: "
                    f"it traced as `{old}` and then as `{new}`. {advice}"
                )
        if self._outline() != other._outline():
            raise CompileError(
                f"{user_line()}: the compiled function used other tensors, or returned other Python values, "
                f"when it was traced again. {advice}"
            )

    def _outline(self) -> Any:
        return (
            len(self.graph.nodes),
            [var.number for var in self.graph.outputs],
            [[id(tensor) for tensor, _ in state.handles] for state in self.states],
            [(effect.kind, effect.place.key()) for effect in self.effects],
            [fingerprint(value) for _, _, value in self.assignments],
            self.result_tree,
        )
