"""What a trace found: a graph, how its inputs and outputs attach to real tensors, and when it still applies."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from minigrad.compiler import pytree
from minigrad.compiler.graph import Graph, Node, Var
from minigrad.compiler.guards import Guards
from minigrad.core import aliasing, hooks, tape
from minigrad.core.meta import Meta
from minigrad.core.modes import CompileError, Switch, user_line
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Value

if TYPE_CHECKING:
    from minigrad.compiler.backward import Backward

Standing = Literal["constant", "leaf", "computed"]
_cell_of, _edge_of = operator.attrgetter("_cell"), operator.attrgetter("_edge")


def standing(tensor: Tensor) -> Standing:
    """A tensor's place on the tape."""
    edge = tensor._edge
    return "constant" if edge is None else "leaf" if edge.node.op is None else "computed"


_CANNOT_CROSS = (
    "a backward() inside a compiled function cannot cross into a tape outside it. Call backward() outside, move the "
    "earlier part of the forward pass inside, or detach() the tensor that crosses."
)


def barrier(meta: Meta) -> tape.Edge:
    """Stands for the tape outside the function, so that nothing is silently detached."""
    return tape.dead_end("compiled", meta, CompileError, _CANNOT_CROSS)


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


@dataclass(eq=False)
class Output:
    """A tensor that a run makes."""

    var: Var
    is_leaf: bool = False  # that requires grad
    #: Is it handed out where it lies, in a Home? That pays if it is likely to be gone before the next run.
    housed: bool = False

    def key(self) -> Any:
        return self.var.number


class Effect(NamedTuple):
    """Something to do to a real tensor after each run."""

    kind: Literal["write", "data", "grad", "standing"]
    place: Place | Output
    value: Any


@dataclass(eq=False)
class Capture:
    graph: Graph
    feeds: dict[Var, Place] = field(default_factory=dict)
    states: list[State] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    result_tree: Any = None
    results: list[Place | Output] = field(default_factory=list)
    attributes: list[tuple[dict[str, Any], str, Place | Output]] = field(default_factory=list)  # `self.loss = ...`
    eager_launches: dict[int, int] = field(default_factory=dict)  # by position: the bytes moved without compiling
    # If gradients are still wanted after the call, it goes on the caller's tape:
    backward: Backward | None = None
    carriers: list[Place | Output] = field(default_factory=list)  # the Node's outputs
    sources: list[Place] = field(default_factory=list)  # its inputs
    new_leaves: list[Place | Output] = field(default_factory=list)  # more inputs, which the function made leaves
    saved: list[Output] = field(default_factory=list)
    # It applies as long as these hold:
    guards: Guards = field(default_factory=Guards)
    grad_guards: list[tuple[Place, bool]] = field(default_factory=list)  # was that `.grad` None?
    hook_guards: list[tuple[Place, list[hooks.Hook]]] = field(default_factory=list)  # where a backward() ended
    bound: list[tuple[Place, Tensor]] = field(default_factory=list)  # feeds that were traced as themselves
    views: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # outside views, and their bases
    _by_cell: dict[Cell, State] = field(default_factory=dict)
    _last_seen: list[Any] | None = None  # the cells and edges of the states' handles, when they last held

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        if not self.guards.hold():
            return False
        for place, was_none in self.grad_guards:
            if (place.find(arguments) is None) is not was_none:
                return False
        for place, seen in self.hook_guards:
            x = place.find(arguments)
            if (seen or (x._edge and x._edge.node.hooks)) and hooks.on(x._now()._edge) != seen:
                return False
            if x._view and hooks.behind(x):
                return False
        return (
            all(_interchangeable(place.find(arguments), tensor) for place, tensor in self.bound)
            and all(x._view and x._view.base is base and x._view.cell is base._cell for x, base in self.views)
            and self._states_hold()
            and not self.entangled(arguments)
        )

    @functools.cached_property
    def _handles(self) -> list[Tensor]:
        return [tensor for state in self.states for tensor, _ in state.handles]

    def _states_hold(self) -> bool:
        now = [*map(_cell_of, self._handles), *map(_edge_of, self._handles)]
        if now == self._last_seen:
            return True
        self._last_seen, moved = None, False
        for state in self.states:
            for tensor, seen in state.handles:
                if standing(tensor) != seen:
                    return False
                moved = moved or tensor._cell is not state.cell
        if moved and not self._follow_moves():
            return False
        if "computed" not in map(standing, self._handles):  # such an edge would keep its tape alive
            self._last_seen = now
        return True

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

    def entangled(self, arguments: Sequence[Tensor]) -> set[Hashable]:
        """The places of the feeds that cannot be treated as copies, because something else shares their memory."""
        if len(self._by_cell) != len(self.states):
            self._by_cell = {state.cell: state for state in self.states}
        written = {effect.place for effect in self.effects if effect.kind == "write"}
        sharers: dict[Cell, list[Place]] = defaultdict(list)
        for place in self.feeds.values():
            x = place.find(arguments)
            sharers[x._view.cell if x._view else x._cell].append(place)
        found: set[Hashable] = set()
        for cell, places in sharers.items():
            state = self._by_cell.get(cell)
            if state is not None or len(places) > 1:
                changes = not written.isdisjoint(places) or (state is not None and state.after is not None)
                if changes or (state is not None and any(place.find(arguments)._edge for place in places)):
                    found.update(place.key() for place in places)
        return found

    @functools.cached_property
    def outputs(self) -> list[Output]:
        """What a run hands out. The graph's other outputs are state, which is updated where it lies."""
        return [*self._tensors, *self.saved]

    @functools.cached_property
    def _tensors(self) -> list[Output]:
        kept = [*(effect.value for effect in self.effects), *(x for _, _, x in self.attributes)]
        return [x for x in (*self.results, *kept) if isinstance(x, Output)]

    def finish(
        self,
        arguments: Sequence[Tensor],
        values: dict[Var, Value],
        new_node: Callable[[list[Tensor]], tape.Node] | None = None,
    ) -> Any:
        """Given the outputs of a run, do what the function would have done, and return its result."""
        made = {x: Tensor._of(values[x.var], None) for x in self._tensors}
        for output, tensor in made.items():
            if output.is_leaf:
                tensor.requires_grad = True

        def real(x: Any) -> Any:
            return x.find(arguments) if isinstance(x, Place) else made.get(x, x)

        results, carriers, leaves = ([*map(real, group)] for group in (self.results, self.carriers, self.new_leaves))
        attributes = [(table, key, real(x)) for table, key, x in self.attributes]
        sources = [aliasing.snapshot(real(place), taped=True) for place in self.sources]
        effects = [
            (kind, real(place), real(value).data if kind == "data" else real(value))
            for kind, place, value in self.effects
        ]
        for kind, tensor, value in effects:
            if kind == "write":
                with Switch(grad=False):
                    aliasing.write(tensor, value)
            elif kind in ("data", "grad"):
                setattr(tensor, kind, value)
            else:
                tensor._edge = None
                tensor.requires_grad = value == "leaf"
        if new_node is not None:
            node = new_node([*sources, *leaves])
            for i, tensor in enumerate(carriers):
                _give_edge(tensor, tape.Edge(node, i))
        self.guards.redo_writes()
        for table, key, tensor in attributes:
            table[key] = tensor
        return pytree.rebuild(self.result_tree, results)

    def check_same(self, other: Capture) -> None:
        """Two traces of one call differ only if the function reads a Python value that changes."""
        advice = "Pass what changes as an argument or keep it in a tensor, and update tensors in place."
        for old, new in zip(self._all_nodes(), other._all_nodes(), strict=False):
            if old.key() != new.key():
                raise CompileError(
                    f"{new.origin.source}: this line depends on a Python value that changes between calls: "
                    f"it traced as `{old}` and then as `{new}`. {advice}"
                )
        if self._outline() != other._outline() or not self.guards.writes_match(other.guards):
            raise CompileError(
                f"{user_line()}: the compiled function used other tensors, or returned other Python values, "
                f"when it was traced again. {advice}"
            )

    def _all_nodes(self) -> list[Node]:
        return self.graph.nodes + (self.backward.nodes if self.backward else [])

    def _outline(self) -> Any:
        return (
            len(self._all_nodes()),
            [var.number for var in self.graph.outputs],
            [id(state.cell) for state in self.states],
            [(effect.kind, effect.place.key()) for effect in self.effects],
            [(id(table), key, x.key()) for table, key, x in self.attributes],
            self.result_tree,
        )


def _give_edge(tensor: Tensor, edge: tape.Edge) -> None:
    if tensor._view is None:
        tensor._edge = edge
    else:  # an argument that was written; its base joins the tape
        with Switch(grad=True):
            aliasing.write(tensor, Tensor._of(tensor._now()._cell.value, edge))


def _interchangeable(a: Tensor, b: Tensor) -> bool:
    """The same tensor, or the same view taken again."""
    if a._view is None or b._view is None or a._view.base is not b._view.base:
        return a is b
    by_tensor = any(isinstance(attr, Tensor) for step in a._view.steps for attr in step.attrs.values())
    return a is b or (not by_tensor and a._view.steps == b._view.steps)
