"""A tape as a function: calling its ops again, inside a trace, lets one recorder serve both ways of drawing."""

import weakref
from collections.abc import Callable
from typing import Any

from minigrad.autograd.function import Function
from minigrad.autograd.nodes import CustomNode
from minigrad.base import Meta
from minigrad.core import Edge, Node, Switch, Tensor, Value, as_tuple, dispatch, modes
from minigrad.explain.naming import Named
from minigrad.jit.tracing.tapes import Subtape
from minigrad.nn import Module, Parameter
from minigrad.plugins import untraced
from minigrad.viz.record import Recorder

MAX_OPS = 6000  # the youngest; what they take from older ones is drawn as an input


class Replay:
    """`named` are tensors and modules that the user holds. They lend their names."""

    def __init__(self, roots: list[Tensor], named: Named) -> None:
        self._roots = [x._now() for x in roots]
        for x in self._roots:
            if x._edge is None:
                advice = "graph(function, *args) draws any function."
                raise ValueError(f"graph: this {x.meta} tensor has no tape: it does not require grad. {advice}")
        nodes = Subtape([edge for x in self._roots if (edge := x._edge)], lambda node: bool(node.edges)).nodes
        self._dropped, self._nodes = max(0, len(nodes) - MAX_OPS), nodes[-MAX_OPS:]
        self._named = [(name, x) for name, x in named if issubclass(type(x), Tensor)]
        modules = {scope.module() for node in self._nodes for scope in node.scope[:1] if scope.module}
        buffers = [buffer for module in modules if isinstance(module, Module) for buffer in module.buffers()]
        held = [*buffers, *(x for _, x in self._named)]
        self._held = {x._cell.value: x for x in held if x._edge is None and x._view is None}

    def _name_of_reshaped(self, value: Value) -> str:
        """A loss flattens its targets before the tape sees them."""
        for name, x in self._named:
            data, meta = x._cell.value.data, x.meta
            is_alike = data is not None and meta.with_shape((meta.numel,)) == value.meta.with_shape((value.meta.numel,))
            if is_alike and x._view is None and meta.device.shares_memory(value.data, data):
                return name
        return ""

    def __call__(self, recorder: Recorder) -> list[Tensor]:
        made: dict[Any, Tensor] = {}  # by Edge; a constant by its Value, or by what is left of it
        versions: dict[Edge, Any] = {}  # the value with which each leaf was first used
        notes = {f"The tape is cut: its oldest {self._dropped:,} ops are left out."} if self._dropped else set()
        recorder.recording.is_cut = bool(self._dropped)

        def knows(x: Tensor, value: Value | None) -> None:
            if value is not None and value.data is not None:
                recorder.pending.known[recorder.var_of(x)] = value

        def stand_in(meta: Meta, edge: Edge | None, value: Value | None = None) -> Tensor:
            parameter = edge.node.attrs.get("parameter") if edge and edge.node.op is None else None
            kind = Parameter if parameter else Tensor
            with untraced():
                real = kind._of(Value(None, meta), None).requires_grad_(edge is not None)
            if name := parameter or (value and self._name_of_reshaped(value)):
                recorder.outside_names[real] = name
            return real._now()

        def outside(key: Any, meta: Meta, edge: Edge | None, value: Value | None) -> Tensor:
            if key not in made:
                leaf = edge.node.leaf if edge else None
                real = leaf() if leaf else self._held.get(value) if value else None
                is_same = real is not None and real.meta == meta and real._edge == edge
                made[key] = real._now() if real is not None and is_same else stand_in(meta, edge, value)
                recorder.pending.known.pop(recorder.var_of(made[key]), None)  # it may have been written since
            knows(made[key], value)
            return made[key]

        def operand(node: Node, i: int) -> Any:
            edge, meta, saved, kept = node.edges[i], node.input_metas[i], node.saved_inputs[i], node.outside.get(i)
            if meta is None:
                return saved
            value = saved if saved is not None else kept() if isinstance(kept, weakref.ref) else kept
            version = value or id(kept)
            if edge is None or kept is None or versions.setdefault(edge, version) == version:
                return outside(edge or version, meta, edge, value)
            if (edge, version) not in made:  # another value, whose gradient goes to the same leaf
                made[edge, version] = Tensor._of(stand_in(meta, None)._cell.value, made[edge]._edge)
                notes.add("A leaf was written between its uses. Its node shows the first value.")
            return outside((edge, version), meta, edge, value)

        with Switch(grad=True, autocast=(), scope=(), source=None):
            for node in self._nodes:
                assert node.op is not None
                modes.scope, modes.source = node.scope, node.source
                inputs = [operand(node, i) for i in range(len(node.edges))]
                if isinstance(node, CustomNode):
                    outputs, recorder.recording.has_closed_box = _closed_box(node, stand_in).apply(*inputs), True
                    notes.add(f"{node.op.name} is one node, and is not run again. Draw the function for all values.")
                else:
                    outputs = as_tuple(dispatch.apply(node.op.name, *inputs, **node.attrs))
                    for x, value in zip(outputs, node.saved_outputs, strict=False):
                        knows(x, value)
                made.update((Edge(node, i), x) for i, x in enumerate(outputs))
                if node.wrapper is not None:
                    notes.add("What the ops of a checkpoint save is not kept, but computed again in backward.")
        results = [outside(x._edge, x.meta, x._edge, None) for x in self._roots]
        for result, x in zip(results, self._roots, strict=True):
            if recorder.var_of(result) not in recorder.pending.known:
                knows(result, x._cell.value)

        def replayed(named: Named) -> Named:
            keys = ((name, x, (x._edge or x._cell.value) if issubclass(type(x), Tensor) else None) for name, x in named)
            return [(name, made.get(key, x)) for name, x, key in keys]

        recorder.learn(replayed(self._named))
        recorder.given = replayed(recorder.given)
        for each in recorder.recording.notes.values():
            each += sorted(notes)
        recorder.recording.notes["fusion"].append("As if the tape's forward ops were one compiled function.")
        return results


def _closed_box(node: Node, unknown: Callable[[Meta, None], Tensor]) -> Any:
    """A Function or a compiled function is not called again. Its stand-in has results and gradients without values."""

    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        given = {kept() if isinstance(kept, weakref.ref) else kept: inputs[i] for i, kept in node.outside.items()}
        ctx.save_for_backward(*(given[x] if x in given else unknown(x.meta, None) for x in node.saved_outputs))
        return tuple(unknown(meta, None) for meta in node.output_metas)

    def backward(ctx: Any, *gradients: Tensor) -> list[Tensor | None]:
        return [meta and unknown(meta, None) for meta in node.input_metas]

    assert node.op is not None
    return type(node.op.name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})
