"""The arguments of a call, taken apart into its tensors and a key for all the rest.

`step(x, lr=0.1)` and `step(y, lr=0.1)` have the same key if `x` and `y` have the same shape, dtype, device and layout,
and the same modes are on. A replay is only ever tried for a call with the key of the watched one.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from minigrad.base.fingerprint import fingerprint
from minigrad.base.pytree import fields_of
from minigrad.core import Tensor, modes
from minigrad.jit.proof.allowed import FLOATS, PLAIN, is_numpy_number
from minigrad.jit.proof.objects import description


def is_named_tuple(x: Any) -> bool:
    return issubclass(type(x), tuple) and hasattr(type(x), "_fields") and not type(x).__dictoffset__


class Arguments:
    """Calls with equal `key`s differ only in which tensors, lists, dicts and dataclasses hold their arguments."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], describes: bool = True) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []
        #: For a Watch: the other arguments, which count by their identity, and also classes, floats and strings.
        self.objects: list[Any] = []
        self._ids: dict[int, int] = {}  # numbered, so that the key tells `f(x, x)` from `f(x, y)`
        self.tree: tuple[Any, ...] = len(args), *map(self._visit, args)
        for name, x in kwargs.items():
            self.tree += ((name, self._visit(x)),)
        self.descriptions = tuple([description(x._now(reads=False), with_tie=False) for x in self.tensors if describes])
        switches = modes.grad, modes.inference, modes.autocast, modes.default_devices, modes.strict
        self.modes = *switches, modes.disabled, modes.kernel_generation
        self.key: Hashable = self.tree, self.descriptions, self.modes

    def _visit(self, x: Any) -> Any:
        """The part of the key for `x`."""
        kind = type(x)
        if kind is not Tensor and (kind in PLAIN or is_numpy_number(x)):
            if kind in FLOATS or kind is str:
                self.objects.append(x)
            elif kind not in PLAIN:  # so that NumPy's settings are guarded
                self.objects.append(kind)
            return fingerprint(repr(x) if kind is range else x), kind
        if id(x) in self._ids:
            return self._ids[id(x)]
        if kind is tuple or kind is slice:
            self.containers.append(x)
            return kind, *map(self._visit, x if kind is tuple else (x.start, x.stop, x.step))
        self._ids[id(x)] = len(self._ids)
        if issubclass(kind, Tensor):
            self.tensors.append(x)
            if kind is not Tensor:
                self.objects.append(kind)
            return Tensor
        if kind is list or is_named_tuple(x):
            parts = (*x,) if kind is list else (*tuple.__iter__(x),)
        elif kind is dict or (kind is OrderedDict and not vars(x)):
            parts = (*x, *x.values())
        elif kind is OrderedDict and vars(x).keys() == {"_metadata"}:  # a module's state
            parts = (*x, *x.values(), repr(x._metadata))
        elif (fields := fields_of(x)) is not None:
            parts = (*fields, *fields.values())
        else:
            self.objects.append(x)
            return object, id(x)
        self.containers.append(x)
        self.objects.append(kind)
        return kind, *map(self._visit, parts)

    def shapes(self) -> tuple[Hashable, Hashable]:
        """The *kind* of the call, which is all about its tensors but their sizes; and those sizes."""
        kind = tuple((x.ndim, x.dtype, x.device, x._edge is None) for x in self.tensors), self.modes
        return kind, tuple(x.shape for x in self.tensors)
