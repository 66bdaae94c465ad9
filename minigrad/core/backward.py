"""The backward pass: visit the tape's Nodes from youngest to oldest, and apply each op's rule.

Every consumer of a Node is younger than it, so by the time a Node's turn comes its gradient is complete.
A heap keyed on age therefore replaces both recursion and a topological sort.
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.core import aliasing, dispatch, hooks
from minigrad.core import tensor as tensors
from minigrad.core.execute import as_tuple
from minigrad.core.modes import Switch, modes, scoped
from minigrad.core.tape import CustomNode, Edge, Node, Saved
from minigrad.core.value import Value

if TYPE_CHECKING:
    from minigrad.core.tensor import Tensor

_time = operator.attrgetter("time")


class NoGradientError(RuntimeError):
    """The backward pass reached an op without a rule."""


class Context(NamedTuple):
    """What a backward rule gets beside the gradients of the outputs. An integer output's gradient is None."""

    inputs: list[Any]  # as the forward saw them; None where not saved
    outputs: list[Tensor]  # empty unless saved
    metas: tuple[Any, ...]  # of the inputs
    attrs: dict[str, Any]
    needs: tuple[bool, ...]  # which inputs want a gradient


@scoped
def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf they depend on, or only to that of `inputs`."""
    targets = None
    if inputs is not None:
        inputs = _listed(inputs)
        if not (targets := {_edge_of(x, "an input") for x in inputs}):
            raise RuntimeError("backward: inputs cannot be empty; None means every leaf")
        for x in inputs:
            x.retain_grad()
    with hooks.backward_pass as at_the_end:
        found = _walker()(_seeds(tensors, grad_tensors), targets, retain_graph, create_graph)
        with Switch(grad=create_graph, autocast=()):
            for edge, gradient in found.items():
                if not edge.node.edges:
                    _deliver(edge, gradient, at_the_end)


def _deliver(edge: Edge, gradient: Tensor, at_the_end: list[hooks.Hook]) -> None:
    """Add to a leaf's `.grad`, between its hooks."""
    if waiting := edge.node.hooks and hooks.on(edge):
        gradient = _through_hooks(waiting, gradient)
    leaf = edge.node.leaf() if edge.node.leaf else None
    if leaf is not None and leaf.requires_grad:
        hooks.accumulate(leaf, gradient)
        for hook in waiting or ():
            if hook.kind == "accumulated" and hooks.call(hook, leaf) is not None:
                raise RuntimeError(f"the hook from {hook.source} must return None; it may change the tensor")
            if hook.kind == "finished":
                at_the_end.append(hook)


@scoped
def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No `.grad` changes."""
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True gives zeros for unused inputs, so it needs allow_unused")
    targets = [_edge_of(x, "an input") for x in _listed(inputs)]
    found = _walker()(_seeds(outputs, grad_outputs), set(targets), retain_graph, create_graph)
    for edge, gradient in found.items():
        if not edge.node.edges and (waiting := hooks.on(edge)):
            with Switch(grad=create_graph, autocast=()):
                found[edge] = _through_hooks(waiting, gradient)
    results: list[Tensor | None] = []
    for i, edge in enumerate(targets):
        if edge in found:
            results.append(aliasing.snapshot(found[edge], create_graph))
        elif materialize_grads:
            zeros = dispatch.apply("full", value=0, meta=edge.node.output_metas[edge.output])
            results.append(zeros.requires_grad_(create_graph))
        elif allow_unused:
            results.append(None)
        else:
            raise RuntimeError(f"grad: the outputs do not depend on input {i}; allow_unused=True gives None for it")
    return tuple(results)


def _walker() -> Callable[..., dict[Edge, Tensor]]:
    return walk if modes.trace is None else modes.trace.walk


def walk(
    seeds: list[tuple[Edge, Tensor]], targets: set[Edge] | None, retain_graph: bool | None, create_graph: bool
) -> dict[Edge, Tensor]:
    """The gradients that reach `targets`, or any leaf. The hooks where the tape ends are left to the caller."""
    useful = None if targets is None else _leading_to(targets, seeds)
    release = not (create_graph if retain_graph is None else retain_graph)
    pending: dict[Node, dict[int, Tensor]] = {}
    queue: list[tuple[int, Node]] = []
    found: dict[Edge, Tensor] = {}
    recomputed: dict[object, dict[int, Saved]] = {}  # by checkpoint
    observer = modes.observer

    def send(sender: Node | None, gradients: list[tuple[Edge, Tensor]]) -> None:
        for edge, gradient in gradients:
            node, output = edge
            if node.op is not None:
                if node not in pending:
                    pending[node] = {}
                    heapq.heappush(queue, (-node.time, node))
                sums = pending[node]
                total = sums[output] = sums[output] + gradient if output in sums else gradient
                if targets is not None and edge in targets:
                    found[edge] = total
            elif targets is None or edge in targets:  # a leaf
                total = found[edge] = found[edge] + gradient if edge in found else gradient
            else:
                continue
            if observer is not None:
                observer.sent(sender, edge, gradient._now()._cell.value, total._now()._cell.value)

    # A Switch would do the same more slowly, and on a short tape that shows.
    before = modes.grad, modes.autocast, modes.within, modes.source, modes.scope, observer
    try:
        modes.grad, modes.autocast, modes.observer = create_graph, (), observer if create_graph else None
        send(None, seeds)
        while queue:
            _, node = heapq.heappop(queue)
            sums = pending.pop(node)
            needs = tuple(map(bool, node.edges))
            if node.edges and (node.hooks or targets):
                _arrive(node, sums, targets or (), found)
            if useful is not None:
                needs = tuple([edge is not None and edge.node in useful for edge in node.edges])
            if any(needs) if node.edges else Edge(node) not in found:
                if node.dropped is None:
                    send(node, _apply_rule(node, sums, needs))
                else:
                    send(node, _apply_recomputed(node, sums, needs, recomputed))
                if release:
                    node.release()
    finally:
        modes.grad, modes.autocast, modes.within, modes.source, modes.scope, modes.observer = before
    return found


def _arrive(node: Node, sums: dict[int, Tensor], targets: Container[Edge], found: dict[Edge, Tensor]) -> None:
    """The gradients of a Node's outputs are complete: show them to whoever waits for them."""
    for output in range(len(node.output_metas)):
        edge = Edge(node, output)
        waiting = hooks.on(edge)
        if isinstance(node, CustomNode) and (waiting or edge in targets):
            node.check_watched(output, sums)
        if waiting and output in sums:
            sums[output] = _through_hooks(waiting, sums[output])
            if edge in targets:
                found[edge] = sums[output]


def _through_hooks(waiting: list[hooks.Hook], gradient: Tensor) -> Tensor:
    gradient = hooks.filtered(waiting, gradient)
    for hook in waiting:
        if hook.kind == "retain":
            hook.function(gradient)
    return gradient


def is_in_rule() -> bool:
    return (modes.within or "").endswith("_backward")


def _apply_rule(node: Node, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> list[tuple[Edge, Tensor]]:
    op = node.op
    assert op is not None
    if op.backward is None:
        raise NoGradientError(f"{op.name} (at {node.source}) has no gradient; detach its input")
    if node.released and op.saves != "nothing":
        raise RuntimeError(
            f"backward: {op.name} (at {node.source}) has already freed what it saved; "
            "pass retain_graph=True to the earlier backward, or run the forward again"
        )
    modes.within, modes.source, modes.scope = f"{op.name}_backward", node.source, node.scope
    if isinstance(node, CustomNode) and node.edges:
        gradients = node.gradients(sums, needs)
    else:
        gradients = _by_op(node, op, sums, needs)
        if len(gradients) != len(needs) and not op.built_in:
            _check_count(op.name, gradients, node.input_metas)
    sent = []
    for gradient, needed, edge, meta in zip(gradients, needs, node.edges, node.input_metas, strict=False):
        if needed and edge and meta and gradient is not None:
            if not isinstance(gradient, tensors.Tensor):
                raise TypeError(f"{op.name}: backward must give tensors or None, got a {type(gradient).__name__}")
            sent.append((edge, gradient if gradient.meta == meta else _fit(op.name, gradient, meta)))
    return sent


def _apply_recomputed(
    node: Node, sums: dict[int, Tensor], needs: tuple[bool, ...], recomputed: dict[object, dict[int, Saved]]
) -> list[tuple[Edge, Tensor]]:
    """The first Node of a checkpoint that the walk meets has the function run again, for all of them."""
    assert node.dropped is not None
    again, number = node.dropped
    if again not in recomputed:
        recomputed[again] = again()
    node.saved_inputs, node.saved_outputs = recomputed[again].pop(number)
    if not recomputed[again]:
        del recomputed[again]  # and with it the function's arguments
    try:
        return _apply_rule(node, sums, needs)
    finally:
        node.drop_saved()


def _by_op(node: Node, op: Any, sums: dict[int, Tensor], needs: tuple[bool, ...]) -> Sequence[Any]:
    handle, taped = tensors.Tensor._of, modes.grad
    # Saved values get their edges back, which is what lets the rule be differentiated in turn.
    inputs, outputs = [*node.saved_inputs], []
    for i, x in enumerate(inputs):
        if type(x) is Value:
            inputs[i] = handle(x, node.edges[i])
    for i, value in enumerate(node.saved_outputs):
        outputs.append(handle(value, Edge(node, i) if taped and value.meta.dtype.is_floating_point else None))
    context = Context(inputs, outputs, node.input_metas, node.attrs, needs)
    if len(sums) < len(node.output_metas) and not op.skips_unused:
        for i, output in enumerate(node.output_metas):
            if i not in sums and output.dtype.category >= dtypes.FLOATING:
                sums[i] = dispatch.apply("full", value=0, meta=output)
    try:
        return as_tuple(op.backward(context, *map(sums.get, range(len(node.output_metas)))))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if op.saves in ("nothing", "inputs", "outputs"):
            error.add_note(f"This is in the backward of {op.name}, whose ctx holds only what saves={op.saves!r} keeps.")
        raise


def _check_count(name: str, gradients: Sequence[Any], metas: tuple[Meta | None, ...]) -> None:
    """At the end, a rule may leave out inputs that never have a gradient, such as indices, or add Nones."""
    too_few = any(meta and meta.dtype.category >= dtypes.FLOATING for meta in metas[len(gradients) :])
    if too_few or any(extra is not None for extra in gradients[len(metas) :]):
        raise RuntimeError(
            f"{name}: backward must give a gradient or None for each of its {len(metas)} inputs, got {len(gradients)}"
        )


def _fit(name: str, gradient: Tensor, meta: Meta) -> Tensor:
    """Undo broadcasting and type promotion, so that no rule has to."""
    if gradient.device is not meta.device:
        raise RuntimeError(f"{name}: backward gave a gradient on {gradient.device} for an input on {meta.device}")
    if gradient.shape != meta.shape:
        padded = (1,) * (gradient.ndim - meta.ndim) + meta.shape
        if len(padded) != gradient.ndim or any(a not in (1, b) for a, b in zip(padded, gradient.shape, strict=True)):
            raise RuntimeError(f"{name}: backward gave a gradient of shape {gradient.shape} for an input {meta}")
        gradient = gradient.sum([d for d, size in enumerate(padded) if size == 1]).reshape(meta.shape)
    return gradient.to(meta.dtype)


def _leading_to(targets: set[Edge], seeds: list[tuple[Edge, Tensor]]) -> set[Node]:
    """The Nodes from which a gradient can reach a target."""
    reached = [edge.node for edge, _ in seeds]
    seen = set(reached)
    for node in reached:  # which grows
        for edge in node.edges:
            if edge is not None and edge.node not in seen:
                seen.add(edge.node)
                reached.append(edge.node)
    useful = {edge.node for edge in targets}
    reached.sort(key=_time)
    for node in reached:
        if node.op is not None and not node.edges:  # it stands for a graph out of sight, which might lead anywhere
            useful.add(node)
        for edge in node.edges:
            if edge is not None and edge.node in useful:
                useful.add(node)
    return useful


def _listed(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, tensors.Tensor) else list(inputs)


def _edge_of(x: Tensor, role: str) -> Edge:
    if not isinstance(x, tensors.Tensor):
        raise TypeError(f"backward: {role} must be a tensor, got {type(x).__name__}")
    if (edge := aliasing.current(x)._edge) is None:
        raise RuntimeError(f"backward: {role} does not require grad; was it made under no_grad, or detached?")
    return edge


def _seeds(outputs: Any, gradients: Any) -> list[tuple[Edge, Tensor]]:
    outputs = as_tuple(outputs)
    gradients = (None,) * len(outputs) if gradients is None else as_tuple(gradients)
    if len(gradients) != len(outputs):
        raise ValueError(f"backward: got {len(gradients)} gradients for {len(outputs)} outputs")
    seeds = []
    for i, output in enumerate(outputs):
        edge, gradient = _edge_of(output, "the output"), gradients[i]
        if gradient is None:
            if output.numel() != 1 or output.dtype.is_complex:
                raise RuntimeError(f"backward: only a real scalar needs no gradient argument, got {output.meta}")
            gradient = dispatch.apply("full", value=1, meta=output.meta)
        elif not isinstance(gradient, tensors.Tensor) or gradient.meta != output.meta:
            if not isinstance(gradient, tensors.Tensor) or gradient.shape != output.shape:
                raise ValueError(f"backward: the gradient must be a tensor of shape {output.shape}")
            gradient = gradient.to(output)
        else:
            gradient = aliasing.snapshot(gradient, taped=True)  # it may be a `.grad` that this pass adds to
        seeds.append((edge, gradient))
    return seeds
