"""The backward pass: how a gradient reaches a leaf.

Take `y = x.sin() * x`. Its tape has two ops, and the walk visits their Nodes from the youngest to the oldest:

1. The gradient of `y` is 1. That is the *seed*, and it is sent along the Edge of `y`, to `mul`.
2. The rule of `mul` sends `1 * x` to `sin`, and `1 * sin(x)` to the leaf.
3. The rule of `sin` sends `x * cos(x)` to the leaf too. Gradients for the same tensor are added up.
4. No Node is left, so the leaf's sum is added to `x.grad`.

>>> import minigrad as mg
>>> x = mg.tensor(2.0, requires_grad=True)
>>> backward([((x.sin() * x)._edge, mg.tensor(1.0))])  # which is what `y.backward()` calls
>>> x.grad, (x.sin() + x * x.cos()).detach()
(tensor(0.077), tensor(0.077))

Every op that reads a Node's output is younger than that Node, so the gradient is complete when the Node's turn comes. A
heap ordered by age therefore does the work of a topological sort.
"""

import functools
import heapq
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minigrad.base.dtypes import FLOATING
from minigrad.base.errors import NoGradientError, check_gradient_count
from minigrad.base.meta import Meta
from minigrad.core.dispatch import apply
from minigrad.core.execute import as_tuple
from minigrad.core.intercept import Observer
from minigrad.core.prepare import layout_like
from minigrad.core.switches import Switch, modes
from minigrad.core.tape import Edge, Node
from minigrad.core.tensor import Tensor
from minigrad.core.value import Value

Seeds = list[tuple[Edge, Tensor]]
Sums = dict[int, Tensor]  # the gradients that a Node's outputs have got so far
#: Each may add some of a pass's gradients to their leaves in a quicker way, and returns the rest. devices/ has one.
SHORTCUTS: list[Callable[[dict[Edge, Tensor]], dict[Edge, Tensor]]] = []

# Two threads may add to the same `.grad`. A forked child starts with a free lock.
_adding = threading.RLock()
os.register_at_fork(after_in_child=lambda: globals().update(_adding=threading.RLock()))


class Context(NamedTuple):
    """What a backward rule gets beside the gradients of the outputs. An integer output's gradient is None."""

    inputs: list[Any]  # as the forward saw them; None where not saved
    outputs: list[Tensor]  # empty unless saved
    metas: tuple[Any, ...]  # of the inputs
    attrs: dict[str, Any]
    needs: tuple[bool, ...]  # which inputs want a gradient


def backward(
    seeds: Seeds, targets: set[Edge] | None = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """Walk the tape, and add what reaches each leaf to its `.grad`. The arguments are those of `walk`."""
    found = gradients(seeds, targets, retain_graph, create_graph)
    with Switch(grad=create_graph, autocast=()):
        for shortcut in SHORTCUTS:
            with _adding:
                found = shortcut(found)
        for (node, _), gradient in found.items():
            if node.hooks and not node.edges:  # a leaf with hooks: they run before and after `accumulate`
                node.hooks.deliver(node, gradient)
            elif (leaf := node.leaf() if node.leaf else None) is not None and leaf.requires_grad:
                accumulate(leaf, gradient)


def accumulate(x: Tensor, gradient: Tensor) -> None:
    """Add to `x.grad`. The tape is on only under `create_graph`."""
    with _adding:
        if (before := x.grad) is None:
            own = Tensor._of(gradient._now()._cell.value, gradient._edge if modes.grad else None)  # others may share it
            own = own if own.meta == x.meta else own.to(x)
            own._layout = x._layout and layout_like([x], x.meta)
            x.grad = own
        elif modes.grad:
            x.grad = before + gradient
        else:
            before.add_(gradient)


def gradients(
    seeds: Seeds, targets: set[Edge] | None, retain_graph: bool | None, create_graph: bool
) -> dict[Edge, Tensor]:
    """`walk`, unless an interceptor does that itself."""
    for each in modes.interceptors:
        if (found := each.walk(seeds, targets, retain_graph, create_graph)) is not None:
            return found
    return walk(seeds, targets, retain_graph, create_graph)


def walk(seeds: Seeds, targets: set[Edge] | None, retain_graph: bool | None, create_graph: bool) -> dict[Edge, Tensor]:
    """The gradients that reach `targets`, or without targets those that reach any leaf.

    With `retain_graph`, the Nodes keep what they saved, for another pass. With `create_graph`, the rules run with the
    tape on, so that the gradients can be differentiated in turn.
    """
    useful = None if targets is None else _leading_to(targets, seeds)
    release = not (create_graph if retain_graph is None else retain_graph)
    pending: dict[Node, Sums] = {}  # the Nodes that a gradient has reached, and whose turn has not come
    queue: list[tuple[int, Node]] = []  # the same Nodes, as a heap with the youngest on top
    found: dict[Edge, Tensor] = {}
    memo: dict[Any, Any] = {}  # where the Nodes' wrappers keep things until the pass ends

    def send(sender: Node | None, edge: Edge, gradient: Tensor) -> None:
        node, output = edge
        if node.op is not None:
            if (sums := pending.get(node)) is None:
                sums = pending[node] = {}
                heapq.heappush(queue, (-node.time, node))
            total = sums[output] = apply("add", sums[output], gradient) if output in sums else gradient
        elif targets is None or edge in targets:  # a leaf
            total = found[edge] = apply("add", found[edge], gradient) if edge in found else gradient
        else:
            return
        if observer is not None:
            observer.sent(sender, edge, gradient._now()._cell.value, total._now()._cell.value)

    before = modes.grad, modes.autocast, modes.within, modes.source, modes.scope
    observer = Observer.current() if create_graph else Observer.swap(None)
    try:  # a Switch would do the same more slowly, and on a short tape that shows
        modes.grad, modes.autocast = create_graph, ()
        for edge, gradient in seeds:
            send(None, edge, gradient)
        while queue:
            _, node = heapq.heappop(queue)
            sums = pending.pop(node)
            if node.hooks and node.edges:
                node.hooks.arrive(node, sums)
            if targets is not None:
                _collect(node, sums, targets, found)
            needs = tuple([edge is not None and (useful is None or edge.node in useful) for edge in node.edges])
            # A dead end has no edges. Unless it is itself a target, its rule runs, and raises the error that it holds.
            if any(needs) or (not node.edges and Edge(node) not in found):
                rule = _apply_rule if node.wrapper is None else functools.partial(node.wrapper, _apply_rule, memo)
                for edge, gradient in rule(node, sums, needs):
                    send(node, edge, gradient)
                if release:
                    node.release()
    finally:
        modes.grad, modes.autocast, modes.within, modes.source, modes.scope = before
        Observer.swap(observer)
    return found


def _apply_rule(node: Node, sums: Sums, needs: tuple[bool, ...]) -> Seeds:
    """One step of the chain rule: from the gradients of a Node's outputs to those of the inputs that need one."""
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
    if type(node) is Node or not node.edges:
        results = _call_backward(node, op, sums, needs)
    else:  # an `autograd.Function` or a compiled function, which brings its own rule
        results = node.gradients(sums, needs)  # type: ignore[attr-defined]
    sent: list[Any] = []
    for gradient, needed, edge, meta in zip(results, needs, node.edges, node.input_metas, strict=False):
        if needed and meta and gradient is not None:
            if not isinstance(gradient, Tensor):
                raise TypeError(f"{op.name}: backward must give tensors or None, got a {type(gradient).__name__}")
            sent.append((edge, gradient if gradient._cell.value.meta == meta else _fit(op.name, gradient, meta)))
    return sent


def _call_backward(node: Node, op: Any, sums: Sums, needs: tuple[bool, ...]) -> Sequence[Any]:
    # The saved Values become tensors with their old Edges, which is what lets the rule be differentiated in turn.
    inputs, outputs, count = [*node.saved_inputs], [], len(node.output_metas)
    for i, x in enumerate(inputs):
        if type(x) is Value:
            inputs[i] = Tensor._of(x, node.edges[i])
    for i, value in enumerate(node.saved_outputs):
        outputs.append(Tensor._of(value, Edge(node, i) if modes.grad and value.meta.dtype.is_floating_point else None))
    if len(sums) < count and not op.skips_unused:
        for i, meta in enumerate(node.output_metas):
            if i not in sums and meta.dtype.category >= FLOATING:
                sums[i] = apply("full", value=0, meta=meta)
    context = Context(inputs, outputs, node.input_metas, node.attrs, needs)
    try:
        results = as_tuple(op.backward(context, *map(sums.get, range(count))))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if op.saves in ("nothing", "inputs", "outputs"):
            error.add_note(f"This is in the backward of {op.name}, whose ctx holds only what saves={op.saves!r} keeps.")
        raise
    if len(results) != len(needs) and not op.built_in:
        check_gradient_count(op.name, results, node.input_metas)
    return results


def _fit(name: str, gradient: Tensor, meta: Meta) -> Tensor:
    """Undo broadcasting and type promotion, so that no rule has to. The gradients of broadcast copies are summed."""
    shape, dtype, device = gradient.meta
    if device is not meta.device:
        raise RuntimeError(f"{name}: backward gave a gradient on {device} for an input on {meta.device}")
    if shape != meta.shape:
        padded = (1,) * (len(shape) - meta.ndim) + meta.shape
        if len(padded) != len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
            raise RuntimeError(f"{name}: backward gave a gradient of shape {shape} for an input {meta}")
        gradient = apply("sum", gradient, dims=tuple([d for d, size in enumerate(padded) if size == 1]))
        if padded != meta.shape:
            gradient = apply("reshape", gradient, shape=meta.shape)
    return gradient if dtype is meta.dtype else gradient.to(meta.dtype)


# A walk with targets, as in `autograd.grad`


def _collect(node: Node, sums: Sums, targets: set[Edge], found: dict[Edge, Tensor]) -> None:
    for output in range(len(node.output_metas)):
        if (edge := Edge(node, output)) in targets:
            node.check_watched(output, sums)
            if output in sums:
                found[edge] = sums[output]


def _leading_to(targets: set[Edge], seeds: Seeds) -> set[Node]:
    """The Nodes from which a gradient can reach a target. The rules of the others need not run."""
    reached = [edge.node for edge, _ in seeds]
    seen = set(reached)
    for node in reached:  # which grows
        for edge in node.edges:
            if edge is not None and edge.node not in seen:
                seen.add(edge.node)
                reached.append(edge.node)
    useful = {edge.node for edge in targets}
    for node in sorted(reached, key=operator.attrgetter("time")):
        is_dead_end = node.op is not None and not node.edges  # it stands for a graph that might lead anywhere
        if is_dead_end or any(edge is not None and edge.node in useful for edge in node.edges):
            useful.add(node)
    return useful
