"""Pytrees: nested tuples, lists, dicts and dataclasses, with tensors as their leaves.

`flatten` takes the leaves out, and `unflatten` builds the same structure around others:

>>> structure, leaves = flatten({"a": [1.5, "text"], "b": 2.5}, float)
>>> unflatten(structure, [x * 2 for x in leaves])
{'a': [3.0, 'text'], 'b': 5.0}

Neither calls a method that a subclass may have replaced, so no code of the user's runs.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from minigrad.base.dtypes import DType

Leaf = TypeVar("Leaf")
_LEAF = "leaf"


class TreeDef(NamedTuple):
    """A structure with its leaves taken out."""

    kind: Any  # a container's type, _LEAF, or None for any other value
    label: Any  # the container's positions, keys or names; the leaf's number; or that other value
    children: tuple[TreeDef, ...] = ()
    attributes: TreeDef | None = None  # of a container that has them as well as items


def flatten(root: Any, leaf_type: type[Leaf], whole: Container[int] = ()) -> tuple[TreeDef, list[Leaf]]:
    """A leaf that appears twice is listed once. Containers whose ids are in `whole` are not opened."""
    leaves: dict[Leaf, int] = {}
    return _visit(root, leaf_type, leaves, whole), list(leaves)


def _visit(item: Any, leaf_type: type, leaves: dict[Any, int], whole: Container[int]) -> TreeDef:
    if isinstance(item, leaf_type):
        return TreeDef(_LEAF, leaves.setdefault(item, len(leaves)))
    if id(item) in whole or (parts := parts_of(item)) is None:
        return TreeDef(None, item)
    kind, children = type(item), tuple(_visit(child, leaf_type, leaves, whole) for child in parts.values())
    own = _attributes(item) if issubclass(kind, (tuple, list, dict)) and kind not in (tuple, list, dict) else None
    return TreeDef(kind, tuple(parts), children, _visit(own, leaf_type, leaves, whole) if own else None)


def unflatten(tree: TreeDef, leaves: Sequence[Any]) -> Any:
    """New containers like those that were flattened, which hold these leaves."""
    kind = tree.kind
    if kind is _LEAF:
        return leaves[tree.label]
    if kind is None:
        return tree.label
    children = [unflatten(child, leaves) for child in tree.children]
    attributes = unflatten(tree.attributes, leaves) if tree.attributes else {}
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


def parts_of(item: Any) -> dict[Any, Any] | None:
    """What a container holds, by position, key or name. None for anything else."""
    if issubclass(type(item), (tuple, list)):
        return dict(enumerate(tuple.__iter__(item) if issubclass(type(item), tuple) else list.__iter__(item)))
    if issubclass(type(item), dict):
        return dict(_dict_base(type(item)).items(item))
    return fields_of(item)


def fields_of(item: Any) -> dict[str, Any] | None:
    """The attributes of a dataclass that only carries data. A dtype is a dataclass too, but must not be copied."""
    kind = type(item)
    if not any("__dataclass_fields__" in vars(base) for base in kind.__mro__):
        return None
    has_hidden_state = not all(base in (object, Generic) or is_written_in_python(base) for base in kind.__mro__)
    return None if callable(item) or kind is DType or has_hidden_state else _attributes(item)


def is_written_in_python(cls: type) -> bool:
    """Such a class keeps its instances' state in attributes. One that is written in C can hide it."""
    if cls.__flags__ & 1 << 8:  # Py_TPFLAGS_IMMUTABLETYPE
        return False
    in_c = (types.MethodDescriptorType, types.WrapperDescriptorType)
    has_c_method = any(type(x) in in_c and x.__objclass__ is cls for x in vars(cls).values())
    return not has_c_method and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType


def _attributes(item: Any) -> dict[str, Any]:
    """Those in the item's `__dict__` and in its slots, such as a defaultdict's `default_factory`."""
    kind = type(item)
    if kind.__dictoffset__ and vars(item) is item:  # a dict that is its own __dict__
        return {"__dict__": None}
    fields = {**vars(item)} if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            fields[name] = slot.__get__(item)
    return fields


def _slots(kind: type) -> dict[str, Any]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return {name: x for name, x in members if type(x) is types.MemberDescriptorType}


def _dict_base(kind: type) -> Any:
    return OrderedDict if issubclass(kind, OrderedDict) else dict
