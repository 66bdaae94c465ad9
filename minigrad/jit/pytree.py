"""Finding the tensors in nested tuples, lists, dicts and dataclasses, and putting others in their place."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Container, Sequence
from types import MemberDescriptorType
from typing import Any, Generic, NamedTuple

from minigrad.base.dtypes import DType
from minigrad.core.tensor import Tensor
from minigrad.jit.allowed import is_written_in_python


class Tree(NamedTuple):
    """A structure with its tensors taken out."""

    kind: Any  # Tensor, a container's type, or None for any other value
    label: Any  # the tensor's number, or the container's positions, keys or names
    children: tuple[Tree, ...] = ()
    value: Any = None
    attributes: Tree | None = None  # of a container that has both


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
    own = _attributes(item) if issubclass(kind, (tuple, list, dict)) and kind not in (tuple, list, dict) else None
    return Tree(kind, tuple(parts), children, None, _visit(own, tensors, whole) if own else None)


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
    has_hidden_state = not all(base in (object, Generic) or is_written_in_python(base) for base in kind.__mro__)
    return None if callable(item) or kind is DType or has_hidden_state else _attributes(item)


def _attributes(item: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, such as a defaultdict's `default_factory`."""
    kind = type(item)
    if kind.__dictoffset__ and vars(item) is item:  # a dict that is its own __dict__
        return {"__dict__": None}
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
    attributes = rebuild(tree.attributes, tensors) if tree.attributes else {}
    if issubclass(kind, tuple):
        made = tuple.__new__(kind, children)
    elif issubclass(kind, list):
        list.extend(made := list.__new__(kind), children)
    elif issubclass(kind, dict):
        made = _dict_base(kind).__new__(kind)
        for key, child in zip(tree.label, children, strict=True):
            _dict_base(kind).__setitem__(made, key, child)
    else:
        made, attributes = object.__new__(kind), dict(zip(tree.label, children, strict=True))
    for name, value in attributes.items():
        if name == "__dict__":
            object.__setattr__(made, name, made)
        elif name in (slots := _slots(kind)):
            slots[name].__set__(made, value)
        else:
            vars(made)[name] = value
    return made
