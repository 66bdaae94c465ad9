"""Modules that hold other modules, or parameters, by position or by name."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from minigrad.core.tensor import Tensor
from minigrad.nn.module import Module, Parameter


class _Numbered(Module):
    _holds: type = Module

    def __init__(self, members: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if members is None else members)

    def _put(self, name: str, member: Any) -> None:
        self.add_module(name, member)

    def append(self, member: Any) -> Self:
        self._put(next(name for name in map(str, itertools.count(len(self))) if name not in self._members), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in list(members):
            self.append(member)
        return self

    def _items(self) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in self._watch().items() if isinstance(member, self._holds)]

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Any]:
        return (member for _, member in self._items())

    def __getitem__(self, index: int | slice) -> Any:
        return self._sliced(self._items()[index]) if isinstance(index, slice) else self._items()[index][1]

    def _sliced(self, items: list[tuple[str, Any]]) -> Any:
        return type(self)(member for _, member in items)

    def __setitem__(self, index: int, member: Any) -> None:
        self._put(self._items()[index][0], member)


class ModuleList(_Numbered):
    """A list of modules."""


class ParameterList(_Numbered):
    """A list of parameters. A plain tensor becomes one."""

    _holds = Parameter

    def _put(self, name: str, member: Tensor) -> None:
        self._add(name, member if isinstance(member, Parameter) else Parameter(member))


class Sequential(_Numbered):
    """Calls its modules in turn. Give them one by one, or as one dict to name them."""

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        super().__init__(() if named else modules)
        for name, module in modules[0].items() if named else ():
            self.add_module(name, module)

    def _sliced(self, items: list[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(items))

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(Module):
    """A dict of modules."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        for name, module in dict(modules or {}).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return self._watch()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._watch())

    def __iter__(self) -> Iterator[str]:
        return iter(self._watch())

    def keys(self) -> Iterable[str]:
        return self._watch().keys()

    def values(self) -> Iterable[Module]:
        return self._watch().values()

    def items(self) -> Iterable[tuple[str, Module]]:
        return self._watch().items()
