"""The part of Module that is a tree of named parameters, buffers and submodules.

All three kinds of member live in one dict, which attribute access falls back on.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any, Literal

from minigrad.base.missing import not_supported
from minigrad.core import Tensor
from minigrad.nn.parameter import Buffer, Parameter

# Any other name that a module lacks is the user's own.
_ONLY_IN_PYTORCH = {"compile", "ipu", "mtia", "register_backward_hook", "share_memory", "xpu"}


class Tree:
    _members: dict[str, Any]  # parameters, buffers and submodules, in the order they were assigned
    _persistent: dict[str, bool]  # the buffers, and whether each is saved

    def __init__(self) -> None:
        vars(self).update(_members={}, _persistent={})

    # PyTorch has a dict for each kind of member, and subclasses use them.
    _parameters = property(lambda self: _OneKind(self, "parameter"))
    _buffers = property(lambda self: _OneKind(self, "buffer"))
    _modules = property(lambda self: _OneKind(self, "module"))
    _non_persistent_buffers_set = property(lambda self: frozenset(x for x in self._buffers if not self._persistent[x]))

    # Attributes

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_members", ()):
            if name in _ONLY_IN_PYTORCH:
                raise AttributeError(not_supported(f"Module.{name}"))
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._members[name]

    def __setattr__(self, name: str, value: Any) -> None:
        joins = isinstance(value, (Parameter, Buffer, Tree))
        if "_members" not in vars(self):
            if joins:
                self._check_started(name)
            return object.__setattr__(self, name, value)
        if isinstance(value, Tensor) and value is self._members.get(name, vars(self).get(name)):
            return  # the end of `self.total += x`
        if joins:
            vars(self).pop(name, None)
            self._persistent.pop(name, None)
            if isinstance(value, Buffer):
                self._persistent[name] = value.persistent
        elif name not in self._members:
            return object.__setattr__(self, name, value)
        elif not (value is None or (name in self._persistent and isinstance(value, Tensor))):
            kind = "a buffer" if name in self._persistent else "a parameter or a submodule"
            raise TypeError(f"{name!r} is {kind}, and cannot become a {type(value).__name__}; copy_() writes a tensor")
        self._put_member(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in self._members and name not in vars(self):
            raise AttributeError(name)
        for table in (self._members, self._persistent, vars(self)):
            table.pop(name, None)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, vars(self).get("_members", ()))]

    # Adding members. None keeps a place for one.

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, as assigning it does."""
        self._add("register_parameter", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add a tensor that moves with the module but is not trained. If `persistent`, it is saved too."""
        self._add("register_buffer", name, tensor, Tensor)
        self._persistent[name] = persistent

    def add_module(self, name: str, module: Any) -> None:
        """Add a submodule, as assigning it does."""
        self._add("add_module", name, module, Tree)

    register_module = add_module

    def _add(self, op: str, name: str, member: Any, kind: type) -> None:
        self._check_started(name)
        self._check_kind(op, member, kind)
        if not isinstance(name, str):
            raise TypeError(f"{op}: the name must be a string, got {name!r}")
        if name in self._members:  # it may replace one of its own kind
            old = self._members[name]
            taken = (name in self._persistent) != (kind is Tensor) or not (old is None or isinstance(old, kind))
        else:
            taken = hasattr(self, name)
        if not name or "." in name or taken:
            raise KeyError(f"{name!r} cannot name a member: it is empty, has a dot, or is taken")
        self._put_member(name, member)

    def _check_started(self, name: str) -> None:
        if "_members" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {name!r} in {type(self).__name__}")

    @staticmethod
    def _check_kind(op: str, member: Any, kind: type) -> None:
        if not (member is None or isinstance(member, kind)):
            wanted = "Module" if kind is Tree else kind.__name__
            raise TypeError(f"{op}: expected a {wanted} or None, got {type(member).__name__}")

    def _put_member(self, name: str, member: Any) -> None:
        """A tape may outlive the model. For its picture's sake, a member remembers its name."""
        self._members[name] = member
        if isinstance(member, Tree):
            vars(member)["_attribute"] = name
        elif isinstance(member, Parameter) and member._edge is not None:
            member._edge.node.attrs["parameter"] = name

    # Finding one by its dotted path

    def get_submodule(self, target: str) -> Any:
        """The submodule at a path such as "blocks.0.mlp"."""
        module = self
        for name in target.split(".") if target else ():
            if not isinstance(module := getattr(module, name), Tree):
                raise AttributeError(f"{name!r} in {target!r} is not a Module")
        return module

    def set_submodule(self, target: str, module: Any, strict: bool = False) -> None:
        """Put a module at a path such as "blocks.0.mlp". With `strict`, it must replace one that exists."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a path such as "blocks.0.norm.weight"."""
        path, _, name = target.rpartition(".")
        if not isinstance(found := getattr(self.get_submodule(path), name), Parameter):
            raise AttributeError(f"{target!r} is not a Parameter")
        return found

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a path such as "norm.running_mean"."""
        path, _, name = target.rpartition(".")
        if name not in (owner := self.get_submodule(path))._persistent:
            raise AttributeError(f"{target!r} is not a buffer")
        return getattr(owner, name)

    # Listing them. A module's own tensors come before its children's, and what is shared comes under its first name.

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """This module and every module below it, each with its path."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, member in self._members.items():
            if isinstance(member, Tree):
                yield from member.named_modules(memo, f"{prefix}.{name}" if prefix else name, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """The direct submodules, each with its name."""
        first: dict[int, tuple[str, Any]] = {}
        for name, child in self._own_modules():
            first.setdefault(id(child), (name, child))
        return iter(first.values())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, each with its path. With `recurse=False`, only this module's own."""
        return self._tensors("parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, each with its path. With `recurse=False`, only this module's own."""
        return self._tensors("buffers", prefix, recurse, remove_duplicate)

    def modules(self) -> Iterator[Any]:
        """This module and every module below it."""
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Any]:
        """The direct submodules."""
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The tensors to train, which is what an optimizer takes. A tied weight comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The tensors that are not trained, such as a batch norm's running mean."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _own_modules(self) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in self._members.items() if isinstance(member, Tree)]

    def _own_state(self) -> list[tuple[str, Tensor]]:
        """What is saved: the parameters and then the persistent buffers, under all their names."""
        parameters, buffers = (self._tensors(kind, "", False, False) for kind in ("parameters", "buffers"))
        return [*parameters, *((name, x) for name, x in buffers if self._persistent[name])]

    def _tensors(self, kind: str, prefix: str, recurse: bool, distinct: bool) -> Iterator[tuple[str, Any]]:
        """`kind` is "parameters" or "buffers". Every training step lists the parameters, so the loop calls nothing."""
        seen, buffers = set(), kind == "buffers"
        for path, module in self.named_modules(None, prefix, distinct) if recurse else [(prefix, self)]:
            for name, x in [*module._members.items()]:
                if isinstance(x, Tensor) and (name in module._persistent) == buffers and id(x) not in seen:
                    if distinct:
                        seen.add(id(x))
                    yield f"{path}.{name}" if path else name, x


class _OneKind(MutableMapping[str, Any]):
    """A module's parameters, buffers or submodules. A None that keeps a place counts as a buffer or a parameter."""

    def __init__(self, tree: Tree, kind: Literal["parameter", "buffer", "module"]) -> None:
        self._tree, self._kind = tree, kind

    def _has(self, name: str) -> bool:
        if name in self._tree._persistent:
            return self._kind == "buffer"
        return self._kind == ("module" if isinstance(self._tree._members[name], Tree) else "parameter")

    def __iter__(self) -> Iterator[str]:
        return iter([*filter(self._has, self._tree._members)])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, name: str) -> Any:
        if not self._has(name):
            raise KeyError(name)
        return self._tree._members[name]

    def __setitem__(self, name: str, member: Any) -> None:
        if self._kind == "buffer":
            self._tree._persistent.setdefault(name, True)
        else:
            self._tree._persistent.pop(name, None)
        self._tree._put_member(name, member)

    def __delitem__(self, name: str) -> None:
        if not self._has(name):
            raise KeyError(name)
        Tree.__delattr__(self._tree, name)
