"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex

from minigrad.core import Tensor
from minigrad.nn.module import Module
from minigrad.nn.parameter import Parameter
from minigrad.nn.tree import Tree


class _Container(Module):
    """Its items are those of its members that are of one kind, or None."""

    _holds: type = Tree

    def _checked(self, item: Any) -> Any:
        if self._holds is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            return Parameter(item)
        self._check_kind(type(self).__name__, item, self._holds)
        return item

    def _put(self, name: str, item: Any) -> None:
        self._add(type(self).__name__, name, self._checked(item), self._holds)

    def _items(self) -> dict[str, Any]:
        members, kind = self._members.items(), self._holds
        return {name: x for name, x in members if isinstance(x, kind) or (x is None and name not in self._persistent)}

    def __len__(self) -> int:
        return len(self._items())


class _Numbered(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items().values())

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        items = [*self._items().items()]
        return self._of(items[index]) if isinstance(index, slice) else items[index][1]

    def _of(self, items: list[tuple[str, Any]]) -> Any:
        return type(self)().extend(item for _, item in items)

    def __setitem__(self, index: SupportsIndex, item: Any) -> None:
        self._put([*self._items()][index], item)

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        items = [*self]
        del items[index]
        self._renumber(items)

    def append(self, module: Any) -> Self:
        """Add an item at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add several items at the end."""
        free = (name for name in map(str, itertools.count(len(self))) if name not in self._members)
        for item in [*map(self._checked, modules)]:
            self._put(next(free), item)
        return self

    __iadd__ = extend

    def insert(self, index: SupportsIndex, module: Any) -> Self:
        """Add an item before `index`, and number the items again."""
        items = [*self]
        items.insert(index, self._checked(module))
        return self._renumber(items)

    def pop(self, key: SupportsIndex | slice = -1) -> Any:
        """Remove an item and return it."""
        item = self[key]
        del self[key]
        return item

    def _renumber(self, items: list[Any]) -> Self:
        for name in self._items():
            delattr(self, name)
        return self.extend(items)


class ModuleList(_Numbered):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ParameterList(_Numbered):
    """A list of parameters. A plain tensor becomes one."""

    _holds = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class Sequential(_Numbered):
    """Calls its modules in turn. Give them one by one, or as one dict to name them."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if named else enumerate(modules):
            self._put(str(name), module)

    def _of(self, items: list[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(items))

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*[*self] * times)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class _Named(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def keys(self) -> Iterable[str]:
        """The items' names."""
        return self._items().keys()

    def values(self) -> Iterable[Any]:
        """The items."""
        return self._items().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """Pairs of a name and an item."""
        return self._items().items()

    def update(self, items: Any) -> None:
        """Add the items of a dict, or pairs of a name and an item."""
        for key, item in [(key, self._checked(item)) for key, item in dict(items).items()]:
            self._put(key, item)

    def pop(self, key: str) -> Any:
        """Remove an item and return it."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove every item."""
        for key in self:
            delattr(self, key)


class ModuleDict(_Named):
    """A dict of modules."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterDict(_Named):
    """A dict of parameters. A plain tensor becomes one."""

    _holds = Parameter

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def update(self, items: Any) -> None:
        """A plain dict is sorted by key, which gives the parameters PyTorch's order."""
        super().update(sorted(items.items()) if type(items) is dict else items)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter with this name, or else `default`."""
        return self._items().get(key, default)
