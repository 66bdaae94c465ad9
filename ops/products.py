"""Derived products: PyTorch's names for special cases of `matmul`, and `einsum`, which rearranges its way to one."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from minigrad.autograd.nodes import scoped
from minigrad.base import broadcast_shapes, promote_types
from minigrad.core import Switch, Tensor, aliasing, modes
from minigrad.methods.publish import derived, public
from minigrad.ops.common import factor_for, require_tensors, where, wide, zeros
from minigrad.ops.views import tensor_list


def _require_rank(op: str, ndim: int, a: Tensor, b: Tensor) -> None:
    require_tensors(op, first=a, second=b)
    if a.ndim != ndim or b.ndim != ndim or a.shape[:-2] != b.shape[:-2]:
        batch = " and one batch size" if ndim > 2 else ""
        raise ValueError(f"{op}: expected two {ndim}-d tensors{batch}, got shapes {a.shape} and {b.shape}")


@derived()
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of an element of `input` and one of `vec2`."""
    _require_rank("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2


@derived()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors. As in PyTorch, autocast brings both to the wider type."""
    _require_rank("dot", 1, input, tensor)
    if input.device.type in dict(modes.autocast):
        input, tensor = (x.to(promote_types(input.dtype, tensor.dtype)) for x in (input, tensor))
    with Switch(autocast=()):
        return input @ tensor


@derived()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` for two matrices."""
    _require_rank("mm", 2, input, mat2)
    return input @ mat2


@derived()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` for two batches of as many matrices."""
    _require_rank("bmm", 3, input, mat2)
    return input @ mat2


def _scaled_sum(op: str, x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With beta = 0, not even a NaN in `x` counts."""
    beta, alpha = (factor_for(op, product.dtype, factor) for factor in (beta, alpha))
    x = wide(x).expand(product.shape)
    x = x if beta == 1 else x * beta if beta else where(zeros(x.meta).bool(), x, False)
    return x.add(wide(product), alpha=alpha).to(product.dtype)


@derived()
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`"""
    return _scaled_sum("addmm", input, mm(mat1, mat2), beta, alpha)


@derived()
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`"""
    return _scaled_sum("baddbmm", input, bmm(batch1, batch2), beta, alpha)


Label = str | int  # a letter, or the place of an axis within "...", counted from its end
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    x: Tensor
    labels: list[Label]

    def summed(self, but: Container[Label]) -> _Term:
        dims = [dim for dim, label in enumerate(self.labels) if label not in but]
        return _Term(self.x.sum(dims) if dims else self.x, [label for label in self.labels if label in but])

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Sequence[Label]) -> Tensor:
        """With one axis for each group of labels."""
        ordered = self.x.permute([self.labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(self.sizes(group)) for group in groups])


@public
@scoped
def einsum(equation: str, *operands: Any) -> Tensor:
    """Sum products over the labels that the output lacks. Operands are multiplied from left to right."""
    xs = tensor_list("einsum", operands[0] if operands and not isinstance(operands[0], Tensor) else operands)
    terms, output = _parsed(equation, xs)
    sizes: dict[Label, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast_shapes(f"einsum, at label {label!r}", (sizes.get(label, 1),), (size,))
    result, *rest = (_tidied(term, sizes) for term in terms)
    while rest:
        other = rest.pop(0)
        result = _contracted(result, other, {*output, *(label for term in rest for label in term.labels)})
    arranged = result.summed(but=output).grouped(*([label] for label in output))
    return arranged if len(xs) == 1 else aliasing.snapshot(arranged, modes.grad)  # of one operand, it may be a view


def _parsed(equation: str, xs: list[Tensor]) -> tuple[list[_Term], list[Label]]:
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation must be a string, got {type(equation).__name__}")
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(xs):
        raise ValueError(f"einsum: {equation!r} has {left.count(',') + 1} operands, got {len(xs)}")
    terms = []
    for text, x in zip(left.split(","), xs, strict=True):
        terms.append(_Term(x, _labels(text, x.ndim - len(text.replace("...", "")))))
        if len(terms[-1].labels) != x.ndim:
            raise ValueError(f"einsum: {text!r} does not fit a tensor of shape {x.shape}")
    every = [label for term in terms for label in term.labels]
    once = sorted(label for label in every if isinstance(label, str) and every.count(label) == 1)
    output = _labels(right if arrow else "..." + "".join(once), len({x for x in every if isinstance(x, int)}))
    if len(set(output)) != len(output) or not set(output) <= set(every):
        raise ValueError(f"einsum: the output of {equation!r} repeats a label, or has one that no operand has")
    return terms, output


def _labels(text: str, dots: int) -> list[Label]:
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"einsum: expected letters and at most one '...', got {text!r}")
    return [*match[1], *(range(-dots, 0) if match[2] else ()), *match[3]]


def _tidied(term: _Term, sizes: dict[Label, int]) -> _Term:
    """A label that repeats becomes one axis, the diagonal. An axis that only broadcasts goes."""
    x, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        twice = [d for d, label in enumerate(labels) if label == repeated[0]][:2]
        if x.shape[twice[0]] != x.shape[twice[1]]:
            raise ValueError(f"einsum: label {repeated[0]!r} names axes of unequal size in shape {term.x.shape}")
        x, size = x.movedim(twice, (-2, -1)), x.shape[twice[0]]
        x = aliasing.make_view(x, "reshape", shape=(*x.shape[:-2], size * size))  # a view even where `reshape` copies
        x = aliasing.make_view(x, "slice", dim=x.ndim - 1, start=0, length=size, step=size + 1)
        labels = [*(label for d, label in enumerate(labels) if d not in twice), repeated[0]]
    kept = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    return _Term(x.reshape([sizes[label] for label in kept]), kept)


def _contracted(a: _Term, b: _Term, wanted: set[Label]) -> _Term:
    """[batch, rows, inner] @ [batch, inner, columns], where `inner` are the shared labels that nothing wants later."""
    a, b = a.summed(but=wanted.union(b.labels)), b.summed(but=wanted.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    outer = [batch] if batch else []  # the compiler can do more for a product of two plain matrices
    left, right = a.grouped(*outer, rows, inner), b.grouped(*outer, inner, columns)
    product = left @ right if inner else left * right
    return _Term(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)
