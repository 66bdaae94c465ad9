"""`backward` and `grad` as PyTorch spells them. They check their arguments, and leave the rest to core/backward.py."""

from typing import Any

from minigrad.autograd import hooks
from minigrad.autograd.nodes import scoped
from minigrad.core import Edge, Switch, Tensor, aliasing, as_tuple, dispatch
from minigrad.core import backward as engine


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
    with hooks.backward_pass:
        engine.backward(_seeds(tensors, grad_tensors), targets, retain_graph, create_graph)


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
    found = engine.gradients(_seeds(outputs, grad_outputs), set(targets), retain_graph, create_graph)
    for edge, gradient in found.items():
        if not edge.node.edges and (waiting := hooks.on(edge)):
            with Switch(grad=create_graph, autocast=()):
                found[edge] = hooks.through(waiting, gradient)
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


def _listed(inputs: Any) -> list[Any]:
    return [inputs] if isinstance(inputs, Tensor) else list(inputs)


def _edge_of(x: Tensor, role: str) -> Edge:
    if not isinstance(x, Tensor):
        raise TypeError(f"backward: {role} must be a tensor, got {type(x).__name__}")
    if (edge := x._now()._edge) is None:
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
        elif not isinstance(gradient, Tensor) or gradient.meta != output.meta:
            if not isinstance(gradient, Tensor) or gradient.shape != output.shape:
                raise ValueError(f"backward: the gradient must be a tensor of shape {output.shape}")
            gradient = gradient.to(output)
        else:
            gradient = aliasing.snapshot(gradient, taped=True)  # it may be a `.grad` that this pass adds to
        seeds.append((edge, gradient))
    return seeds
