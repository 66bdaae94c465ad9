"""Switching the tape off and on, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minigrad.core.modes import Switch, modes


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing on the tape, in this thread. A context manager or a decorator."""
    return Switch(grad=False) if function is None else Switch(grad=False)(function)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record again inside `no_grad`."""
    return Switch(grad=True) if function is None else Switch(grad=True)(function)


class set_grad_enabled(Switch):
    """Switch the tape on or off: from here on, for a `with` block, or for a decorated function."""

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"set_grad_enabled: mode must be True or False, got {type(mode).__name__}")
        super().__init__(grad=mode)
        self._before: bool | None = modes.grad
        modes.grad = mode

    def _take_back(self) -> None:
        """It was not a plain call after all."""
        if self._before is not None:
            modes.grad, self._before = self._before, None

    def __enter__(self) -> None:
        self._take_back()
        super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._take_back()
        return super().__call__(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad` under another name. Its results are ordinary tensors. `mode=False` switches the tape on again."""
    if callable(mode):
        return inference_mode()(mode)
    return Switch(grad=not mode, inference=bool(mode))


def is_grad_enabled() -> bool:
    """Whether ops are recorded on the tape, in this thread."""
    return modes.grad


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return modes.inference
