"""Finding the tensors in nested tuples, lists, dicts and dataclasses, and putting others in their place."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from minigrad.compiler.graph import fingerprint
from minigrad.core.tensor import Tensor


class Tree(NamedTuple):
    """A structure with its tensors taken out. Equal trees describe the same call."""

    kind: Any  # Tensor, a container's type, or None for any other value
    label: Any  # the tensor's number, the container's keys, or the value's fingerprint
    children: tuple[Tree, ...] = ()
    value: Any = None


def flatten(root: Any) -> tuple[Tree, list[Tensor]]:
    """A tensor that appears twice is listed once."""
    tensors: dict[Tensor, int] = {}
    return _visit(root, tensors), list(tensors)


def _visit(item: Any, tensors: dict[Tensor, int]) -> Tree:
    if isinstance(item, Tensor):
        return Tree(Tensor, tensors.setdefault(item, len(tensors)))
    if isinstance(item, (tuple, list)):
        return Tree(type(item), None, tuple(_visit(child, tensors) for child in item))
    if isinstance(item, dict):
        factory = _Kept(getattr(item, "default_factory", None))
        return Tree(type(item), tuple(item), tuple(_visit(child, tensors) for child in item.values()), factory)
    if dataclasses.is_dataclass(item) and not callable(item):
        names = tuple(getattr(item, "__dict__", None) or (field.name for field in dataclasses.fields(item)))
        return Tree(type(item), names, tuple(_visit(getattr(item, name), tensors) for name in names))
    return Tree(None, fingerprint(item), (), _Kept(item))


class _Kept:
    """Carries a value without taking part in comparisons, which are the fingerprint's job."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def rebuild(tree: Tree, tensors: Sequence[Any]) -> Any:
    if tree.kind is Tensor:
        return tensors[tree.label]
    if tree.kind is None:
        return tree.value.value
    children = [rebuild(child, tensors) for child in tree.children]
    if tree.label is None:
        return getattr(tree.kind, "_make", tree.kind)(children)  # a named tuple has _make
    container = tree.kind.__new__(tree.kind)
    if isinstance(container, defaultdict):
        container.default_factory = tree.value.value
    store = tree.kind.__setitem__ if isinstance(container, dict) else object.__setattr__
    for name, child in zip(tree.label, children, strict=True):
        store(container, name, child)
    return container


def list_with_gaps(filled: list[bool]) -> Tree:
    """The Tree of a list of tensors and Nones."""
    numbers = itertools.count()
    return Tree(list, None, tuple(Tree(Tensor, next(numbers)) if each else _visit(None, {}) for each in filled))


def plain_values(tree: Tree) -> list[Any]:
    if tree.kind is None:
        return [tree.value.value]
    return [value for child in tree.children for value in plain_values(child)]
