"""Finding the tensors in nested tuples, lists, dicts and dataclasses, and putting others in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

from minigrad.core.dtypes import DType
from minigrad.core.tensor import Tensor


class Tree(NamedTuple):
    """A structure with its tensors taken out."""

    kind: Any  # Tensor, a container's type, or None for any other value
    label: Any  # the tensor's number, or the container's keys
    children: tuple[Tree, ...] = ()
    value: Any = None


def flatten(root: Any, whole: Container[int] = ()) -> tuple[Tree, list[Tensor]]:
    """A tensor that appears twice is listed once. Containers whose ids are in `whole` are not opened."""
    tensors: dict[Tensor, int] = {}
    return _visit(root, tensors, whole), list(tensors)


def _visit(item: Any, tensors: dict[Tensor, int], whole: Container[int]) -> Tree:
    if isinstance(item, Tensor):
        return Tree(Tensor, tensors.setdefault(item, len(tensors)))
    if id(item) in whole:
        return Tree(None, None, (), item)
    if isinstance(item, (tuple, list)):
        return Tree(type(item), None, tuple(_visit(child, tensors, whole) for child in item))
    if isinstance(item, dict):
        factory = getattr(item, "default_factory", None)
        return Tree(type(item), tuple(item), tuple(_visit(child, tensors, whole) for child in item.values()), factory)
    if (names := fields_of(item)) is not None:
        return Tree(type(item), names, tuple(_visit(getattr(item, name), tensors, whole) for name in names))
    return Tree(None, None, (), item)


def fields_of(item: Any) -> tuple[str, ...] | None:
    """The attributes of a dataclass that only carries data. A dtype is a dataclass too, but it is one of a kind."""
    if not hasattr(type(item), "__dataclass_fields__") or callable(item) or isinstance(item, (DType, Collection)):
        return None
    members = ((name, x) for base in type(item).__mro__ for name, x in vars(base).items())
    slots = [name for name, x in members if type(x) is MemberDescriptorType and hasattr(item, name)]
    return *getattr(item, "__dict__", ()), *slots


def rebuild(tree: Tree, tensors: Sequence[Any]) -> Any:
    if tree.kind is Tensor:
        return tensors[tree.label]
    if tree.kind is None:
        return tree.value
    children = [rebuild(child, tensors) for child in tree.children]
    if tree.label is None:
        return getattr(tree.kind, "_make", tree.kind)(children)  # a named tuple has _make
    container = tree.kind.__new__(tree.kind)
    if isinstance(container, defaultdict):
        container.default_factory = tree.value
    store = tree.kind.__setitem__ if isinstance(container, dict) else object.__setattr__
    for name, child in zip(tree.label, children, strict=True):
        store(container, name, child)
    return container
