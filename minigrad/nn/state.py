"""The part of Module that saves and loads its state.

Both walk the tree one module at a time, so that a subclass can step in where PyTorch lets it: `state_dict`,
`_save_to_state_dict`, `_load_from_state_dict`, `get_extra_state` and `set_extra_state`, and the hooks around them.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.hooks import RemovableHandle
from minigrad.base import dtypes, type_name
from minigrad.core import Tensor, aliasing
from minigrad.memory.backing import origin
from minigrad.nn.hooks import Hooked
from minigrad.plugins import warn

EXTRA_STATE = "_extra_state"
When = Literal["before saving", "after saving", "before loading", "after loading"]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _Hook(NamedTuple):
    when: When
    function: Callable[..., Any]
    takes_module: bool


class Stateful(Hooked):
    _version = 1  # a subclass raises it when its entries change, and `_load_from_state_dict` is told the saved one
    _state_hooks: tuple[_Hook, ...] = ()

    # Saving

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """Parameters, buffers and extra state. The tensors follow later writes; `clone()` them for a snapshot."""
        if destination is None:
            vars(destination := OrderedDict())["_metadata"] = {}
        metadata = getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        _run_hooks(self, "before saving", prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._own_modules():
            child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._state_hooks:
            if hook.when == "after saving":
                result = hook.function(self, destination, prefix, metadata)
                destination = destination if result is None else result
        return destination

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """This module's own entries, without its children's."""
        for name, x in self._own_state():
            destination[prefix + name] = x if keep_vars else x.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    # Loading

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in; with `assign`, share them, dtype and device too. If anything is wrong, no tensor changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict of tensors, got {type(state_dict).__name__}")
        keys, problems = IncompatibleKeys([], []), list[str]()
        tensors = [*self.parameters(), *self.buffers()]
        tied = _tied_through_views(tensors) if assign else []
        entries, own = dict(state_dict), {origin(x)[0]._cell for x in tensors}
        for key, x in () if assign else state_dict.items():
            if isinstance(x, Tensor) and origin(x)[0]._cell in own:  # it may be written before it is read
                entries[key] = aliasing.snapshot(x, taped=False)
        with _undone_on_failure(self, tensors):
            _load(self, entries, "", getattr(state_dict, "_metadata", None) or {}, assign, keys, problems)
            labelled = zip(("missing", "unexpected"), keys, strict=True)
            if problems := [*(f"{label} {names}" for label, names in labelled if strict and names), *problems]:
                raise RuntimeError(f"load_state_dict: {'; '.join(problems)}")
        for x, base, steps in tied:  # a file has a view as a copy, which would end the tie
            view = aliasing.replay(base.data, steps)
            if view.meta == x.meta and x.device.holds_data and view.equal(x):
                x.data = view
        return keys

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """This module's own entries. What is wrong goes into the three lists."""
        lists = missing_keys, unexpected_keys, error_msgs
        _run_hooks(self, "before loading", state_dict, prefix, local_metadata, strict, *lists)
        own: dict[str, Any] = {prefix + name: x for name, x in self._own_state()}
        if hasattr(type(self), "set_extra_state"):
            own[prefix + EXTRA_STATE] = None
        for key, x in own.items():
            if key not in state_dict:
                missing_keys += [key] if strict else []
            elif x is None:
                self.set_extra_state(state_dict[key])
            elif problem := _load_tensor(x, state_dict[key], local_metadata.get("assign_to_params_buffers", False)):
                error_msgs.append(f"{key!r} {problem}")
        children = tuple(f"{prefix}{name}." for name, _ in self._own_modules())
        for key in state_dict if strict else ():
            if str(key).startswith(prefix) and key not in own and not str(key).startswith(children):
                unexpected_keys.append(key)

    # Hooks

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, prefix, keep_vars)` runs before this module's entries are made."""
        return self._add_state_hook("before saving", hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, metadata)` may edit what is saved."""
        return self._add_state_hook("after saving", hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)` may edit what is loaded."""
        return self._add_state_hook("before loading", hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, incompatible_keys)` runs after this module and its children are loaded, and may edit those."""
        return self._add_state_hook("after loading", hook)

    # PyTorch's older spellings, which models call on themselves.
    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(self, hook: Any, with_module: bool = False) -> RemovableHandle:
        return self._add_state_hook("before loading", hook, with_module)

    def _add_state_hook(self, when: When, function: Callable[..., Any], takes_module: bool = True) -> RemovableHandle:
        return _uncompiled(self)._attach("_state_hooks", _Hook(when, function, takes_module))


def _load(
    module: Any, entries: dict[str, Any], prefix: str, saved: Any, assign: bool, keys: IncompatibleKeys, problems: Any
) -> None:
    metadata = {**saved.get(prefix[:-1], {}), "assign_to_params_buffers": assign}
    module._load_from_state_dict(entries, prefix, metadata, True, *keys, problems)
    parts: dict[str, dict[str, Any]] = {}  # by the name of the child that they belong to
    for key, x in entries.items():
        if isinstance(key, str) and key.startswith(prefix) and "." in key[len(prefix) :]:
            parts.setdefault(key[len(prefix) :].partition(".")[0], {})[key] = x
    for name, child in module._own_modules():
        own, path = parts.get(name, {}), f"{prefix}{name}."
        inner = _uncompiled(child)
        _load(inner, own if inner is child else without_wrapper(own, path), path, saved, assign, keys, problems)
    _run_hooks(module, "after loading", keys)


def _run_hooks(module: Stateful, when: When, *args: Any) -> None:
    for hook in module._state_hooks:
        if hook.when == when:
            hook.function(*((module, *args) if hook.takes_module else args))


def _tied_through_views(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor, tuple[aliasing.Step, ...]]]:
    """Each of them that is a part of another, with that other and the steps from there."""
    owners, origins = {x._cell: x for x in tensors}, [(x, *origin(x)) for x in tensors]
    return [(x, owners[base._cell], steps) for x, base, steps in origins if steps and base._cell in owners]


@contextlib.contextmanager
def _undone_on_failure(root: Stateful, tensors: list[Tensor]) -> Iterator[None]:
    before = [(x, x.detach(), aliasing.snapshot(x, taped=False), x.grad) for x in tensors]
    members = [(module._members, {**module._members}) for module in root.modules()]
    try:
        yield
    except BaseException:
        for table, as_it_was in members:  # an override may have replaced some
            table.update(as_it_was)
        for x, memory, value, gradient in before:
            if memory._now()._cell.value is not value._cell.value:
                memory.copy_(value)
            x.data, x.grad = memory, gradient
        raise


def _load_tensor(x: Tensor, value: Any, assign: bool) -> str:
    """Returns what is wrong with the value, if it cannot be loaded."""
    if not isinstance(value, Tensor) or value.shape != x.shape:
        got = value.shape if isinstance(value, Tensor) else type_name(value)
        return f"must be a minigrad tensor of shape {x.shape}, got {got}"
    if assign and x.requires_grad and value.dtype.category < dtypes.FLOATING:
        return f"requires grad, so it must be floating-point, got {value.dtype}"
    if assign:
        x.data, x.grad = value, None
        return ""
    if value.device.holds_data and not x.device.holds_data:
        warn("load_state_dict: the meta device keeps no values; pass assign=True", stacklevel=3)
    with no_grad():
        x.copy_(value.to(x).clone())
    return ""


def without_wrapper(state: Mapping[str, Any], prefix: str = "") -> Any:
    """PyTorch puts "_orig_mod." before the names in a compiled module. Such a module takes them here too."""
    old = f"{prefix}_orig_mod."
    if not (isinstance(state, Mapping) and any(str(key).startswith(old) for key in state)):
        return state
    return {prefix + key.removeprefix(old) if key.startswith(old) else key: x for key, x in state.items()}


def _uncompiled(module: Any) -> Any:
    return vars(module).get("_module", module) if hasattr(type(module), "_orig_mod") else module
