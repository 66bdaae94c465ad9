"""Finding the tensors in nested tuples, lists, dicts and dataclasses, and putting others in their place."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Container, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

from minigrad.core.dtypes import DType
from minigrad.core.tensor import Tensor


class Tree(NamedTuple):
    """A structure with its tensors taken out."""

    kind: Any  # Tensor, a container's type, or None for any other value
    label: Any  # the tensor's number, or the container's positions, keys or names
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
    # Nothing here or in `rebuild` calls a method that a subclass may have replaced.
    kind, parts = type(item), parts_of(item)
    if parts is None:
        return Tree(None, None, (), item)
    children = tuple(_visit(child, tensors, whole) for child in parts.values())
    return Tree(kind, tuple(parts), children, item.default_factory if issubclass(kind, defaultdict) else None)


def parts_of(item: Any) -> dict[Any, Any] | None:
    """By position, key or name."""
    if issubclass(type(item), (tuple, list)):
        return dict(enumerate(tuple.__iter__(item) if issubclass(type(item), tuple) else list.__iter__(item)))
    if issubclass(type(item), dict):
        return dict(_dict_base(type(item)).items(item))
    return fields_of(item)


def fields_of(item: Any) -> dict[str, Any] | None:
    """The attributes of a dataclass that only carries data. A dtype is a dataclass too, but it is one of a kind."""
    kind = type(item)
    if not any("__dataclass_fields__" in vars(base) for base in kind.__mro__):
        return None
    if callable(item) or issubclass(kind, (DType, Collection, BaseException)):
        return None
    fields = {**vars(item)} if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # it is empty
            fields[name] = slot.__get__(item)
    return fields


def _slots(kind: type) -> dict[str, Any]:
    return {name: x for base in kind.__mro__ for name, x in vars(base).items() if type(x) is MemberDescriptorType}


def _dict_base(kind: type) -> Any:
    return OrderedDict if issubclass(kind, OrderedDict) else dict


def rebuild(tree: Tree, tensors: Sequence[Any]) -> Any:
    kind = tree.kind
    if kind is Tensor:
        return tensors[tree.label]
    if kind is None:
        return tree.value
    children = [rebuild(child, tensors) for child in tree.children]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, children)
    if issubclass(kind, list):
        list.extend(container := list.__new__(kind), children)
        return container
    made = (_dict_base(kind) if issubclass(kind, dict) else object).__new__(kind)
    if issubclass(kind, defaultdict):
        made.default_factory = tree.value
    for name, child in zip(tree.label, children, strict=True):
        if issubclass(kind, dict):
            _dict_base(kind).__setitem__(made, name, child)
        elif name in (slots := _slots(kind)):
            slots[name].__set__(made, child)
        else:
            vars(made)[name] = child
    return made
