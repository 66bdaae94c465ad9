"""Module: a tree of named parameters, buffers and submodules."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from minigrad.core import dtypes
from minigrad.core.modes import Scope, modes, no_grad
from minigrad.core.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a Module lists among its parameters. It shares its value with `data`."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, got {type(data).__name__}")
        self._cell, self._edge = data._now()._cell, None
        self.data = data
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method's ops are noted as the module's. `__call__`, `forward` and `super().forward` share one Scope."""

    @functools.wraps(method)
    def wrapper(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = modes.scope
        try:
            if not (outer and outer[-1].module and outer[-1].module() is self):
                modes.scope = (*outer, Scope(type(self).__name__, weakref.ref(self), vars(self).get("_attribute", "")))
            return method(self, *args, **kwargs)
        finally:
            modes.scope = outer

    return wrapper


class Module:
    """Subclass it, assign layers and Parameters in `__init__`, and write `forward`."""

    _members: dict[str, Any]  # parameters, buffers and submodules, in the order they were assigned
    _buffers: dict[str, bool]  # is each persistent?
    training: bool

    def __init__(self) -> None:
        vars(self).update(_members={}, _buffers={}, training=True)
        if modes.trace is not None:
            modes.trace.adopt(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if inspect.isfunction(forward := vars(cls).get("forward")):
            cls.forward = _in_scope(forward)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    @_in_scope
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    # Attributes. A trace is told of each read and write, so that a compiled step notices a change.

    def __getattribute__(self, name: str) -> Any:
        if (
            modes.trace is not None
            and name != "_members"
            and name in (own := object.__getattribute__(self, "__dict__"))
        ):
            modes.trace.reads(self, own, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_members", ()):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if modes.trace is not None:
            modes.trace.reads(self, self._members, name)
        return self._members[name]

    def _watch(self) -> dict[str, Any]:
        """The members, for code that depends on all of them."""
        if modes.trace is not None:
            modes.trace.reads(self, vars(self), "_members")
        return self._members

    def _changing(self, table: dict[str, Any], name: str) -> dict[str, Any]:
        if modes.trace is not None:
            modes.trace.writes(self, table, name)
        return table

    def __setattr__(self, name: str, value: Any) -> None:
        if "_members" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {name!r} in {type(self).__name__}")
        if isinstance(value, Tensor) and value is self._members.get(name, vars(self).get(name)):
            return  # the end of `self.total += x`
        if isinstance(value, (Parameter, Module)):
            self._changing(vars(self), name).pop(name, None)
            self._changing(self._buffers, name).pop(name, None)
        elif name not in self._members:
            self._changing(vars(self), name)
            return object.__setattr__(self, name, value)
        elif not (value is None or (name in self._buffers and isinstance(value, Tensor))):
            kind = "a buffer" if name in self._buffers else "a parameter or a submodule"
            raise TypeError(f"{name!r} is {kind}, and cannot become a {type(value).__name__}; copy_() writes a tensor")
        self._put_member(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in self._members and name not in vars(self):
            raise AttributeError(name)
        for table in (self._members, self._buffers, vars(self)):
            self._changing(table, name).pop(name, None)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that moves and saves with the module, but is not trained."""
        if not (tensor is None or isinstance(tensor, Tensor)):
            raise TypeError(f"register_buffer: expected a tensor or None, got {type(tensor).__name__}")
        self._add(name, tensor)
        self._changing(self._buffers, name)[name] = persistent

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"add_module: expected a Module, got {type(module).__name__}")
        self._add(name, module)

    def _add(self, name: str, member: Any) -> None:
        if not name or "." in name or (hasattr(self, name) and name not in self._members):
            raise KeyError(f"{name!r} cannot name a member: it is empty, has a dot, or is taken")
        self._put_member(name, member)

    def _put_member(self, name: str, member: Any) -> None:
        """A tape may outlive the model. For its picture's sake, a member remembers its name."""
        self._changing(self._members, name)[name] = member
        if isinstance(member, Module):
            vars(member)["_attribute"] = name
        elif isinstance(member, Parameter) and member._edge is not None:
            member._edge.node.attrs["parameter"] = name

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    # The tree

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Every path, so a shared module comes once for each."""
        yield prefix, self
        for name, member in self._watch().items():
            if isinstance(member, Module):
                yield from member._walk(f"{prefix}{name}.")

    def _tensors(self, wanted: Callable[[Module, str, Tensor], bool]) -> Iterator[tuple[str, Any]]:
        for prefix, module in self._walk():
            for name, member in module._members.items():
                if isinstance(member, Tensor) and wanted(module, name, member):
                    yield prefix + name, member

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        return _distinct((prefix[:-1], module) for prefix, module in self._walk())

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _distinct((name, member) for name, member in self._watch().items() if isinstance(member, Module))

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        return _distinct(self._tensors(lambda module, name, tensor: name not in module._buffers))

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._tensors(lambda module, name, tensor: name in module._buffers))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def apply(self, function: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    # State

    def _state(self) -> dict[str, Tensor]:
        return dict(self._tensors(lambda module, name, tensor: module._buffers.get(name, True)))

    def state_dict(self) -> dict[str, Tensor]:
        """The entries follow the module's later values; `clone()` them for a snapshot."""
        return {name: tensor.detach() for name, tensor in self._state().items()}

    @no_grad
    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> IncompatibleKeys:
        """Copy values in. If anything is wrong, nothing is copied."""
        own = self._state()
        keys = IncompatibleKeys(
            [name for name in own if name not in state_dict], [name for name in state_dict if name not in own]
        )
        problems = [
            f"{label} {names}" for label, names in zip(("missing", "unexpected"), keys, strict=True) if strict and names
        ]
        given = {name: state_dict[name] for name in own if name in state_dict}
        for name, value in given.items():
            if not isinstance(value, Tensor) or value.shape != own[name].shape:
                got = value.shape if isinstance(value, Tensor) else type(value).__name__
                problems.append(f"{name!r} must be a tensor of shape {own[name].shape}, got {got}")
        if problems:
            raise RuntimeError(f"load_state_dict: {'; '.join(problems)}")
        for name, value in [(name, value.to(own[name]).clone()) for name, value in given.items()]:
            own[name].copy_(value)
        return keys

    @no_grad
    def to(self, *targets: Any, **named: Any) -> Self:
        """Move or cast in place, with Tensor.to's arguments. Only floating-point tensors change dtype."""

        def convert(tensor: Tensor) -> Tensor:
            moved = tensor.to(*targets, **named)
            if tensor.dtype.category < dtypes.FLOATING:
                return tensor.to(moved.device)
            if moved.dtype.category < dtypes.FLOATING:
                raise TypeError(f"Module.to: dtype must be floating-point, got {moved.dtype}")
            return moved

        tensors = [*self.parameters(), *self.buffers()]
        converted = [(convert(x), None if x.grad is None else convert(x.grad)) for x in tensors]
        for tensor, (value, gradient) in zip(tensors, converted, strict=True):
            tensor.data, tensor.grad = value, gradient
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def extra_repr(self) -> str:
        shown = (int, float, str, tuple)
        return ", ".join(
            f"{k}={v!r}" for k, v in vars(self).items() if k[0] != "_" and k != "training" and isinstance(v, shown)
        )

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members.items() if isinstance(child, Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        return f"{type(self).__name__}(\n  " + "\n".join(children).replace("\n", "\n  ") + "\n)"


def clear_gradients(parameters: Any, set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad = (parameter.grad.detach() if parameter.grad.requires_grad else parameter.grad).zero_()


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, member in pairs:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
