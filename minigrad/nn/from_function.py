"""Modules that only call a function: `nn.LeakyReLU(0.2)(x)` is `leaky_relu(x, 0.2)`.

The function's arguments after its inputs are the module's *settings*. The constructor takes them, with the function's
defaults, and keeps each as an attribute. `forward` passes on what those attributes hold at the time.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec

from minigrad.core.tensor import Tensor
from minigrad.nn.module import Module

Settings = ParamSpec("Settings")


class Takes(Module, Generic[Settings]):
    """Only for type checkers: a Module whose constructor takes these settings."""

    def __init__(self, *args: Settings.args, **kwargs: Settings.kwargs) -> None: ...


def layer_of(name: str, function: Callable[Concatenate[Tensor, Settings], Tensor]) -> type[Takes[Settings]]:
    def forward(self: Module, input: Tensor) -> Tensor:
        """The function of `input`, with this layer's settings."""
        return function(input, **_settings_of(self, self._setting_names))  # type: ignore[call-arg]

    return _module_class(name, function, forward)


def loss_of(name: str, function: Callable[Concatenate[Tensor, Tensor, Settings], Tensor]) -> type[Takes[Settings]]:
    def forward(self: Module, input: Tensor, target: Tensor) -> Tensor:
        """The loss of `input` against `target`, with this module's settings."""
        return function(input, target, **_settings_of(self, self._setting_names))  # type: ignore[call-arg]

    return _module_class(name, function, forward)


def _settings_of(module: Module, names: tuple[str, ...]) -> dict[str, Any]:
    """`mg.compile` knows this function by its name, and guards these attributes."""
    return {name: getattr(module, name) for name in names}


def _module_class(name: str, function: Callable[..., Tensor], forward: Callable[..., Tensor]) -> Any:
    own = inspect.signature(forward).parameters
    left_out = (*own, "dtype")  # PyTorch's Softmax lacks the `dtype` of its function
    settings = [x for x in inspect.signature(function).parameters.values() if x.name not in left_out]
    signature = inspect.Signature([own["self"], *settings], return_annotation=None)
    # `repr` shows these two first.
    names = tuple(sorted((x.name for x in settings), key=lambda setting: setting not in ("inplace", "reduction")))

    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs)
        given.apply_defaults()
        super(cls, self).__init__()
        for setting in names:
            keep = self.register_buffer if setting in ("weight", "pos_weight") else self.__setattr__
            keep(setting, given.arguments[setting])

    vars(__init__)["__signature__"] = signature
    doc = f"`{function.__name__}` as a module.\n\n{function.__doc__}"
    members = {"__init__": __init__, "forward": forward, "_setting_names": names}
    cls: Any = type(name, (Module,), {**members, "__doc__": doc, "__module__": function.__module__})
    return cls
