"""Switching the tape, and mixed precision, under PyTorch's names. Each op's `autocast` trait says what it casts."""

from collections.abc import Callable
from typing import Any

from minigrad.base import dtypes
from minigrad.core import Device, Switch, modes
from minigrad.plugins import known_device, warn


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


class autocast(Switch):
    """Run matmuls and attention on one device in a half type, and norms and losses in float32."""

    def __init__(
        self,
        device_type: str | Device,
        dtype: dtypes.DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,  # only a hint
    ) -> None:
        super().__init__()
        self._device, self._enabled = known_device(device_type).type, enabled
        self._dtype = dtype or get_autocast_dtype(self._device)
        if enabled and self._dtype is dtypes.float32:
            warn("autocast: float32 is no half type, so autocast is off in this block", stacklevel=2)
            self._enabled = False
        elif enabled and self._dtype not in dtypes.FLOATS16:
            raise TypeError(f"autocast: dtype must be float16 or bfloat16, got {dtype!r}")

    def _wanted(self) -> dict[str, Any]:
        others = tuple(entry for entry in modes.autocast if entry[0] != self._device)
        return {"autocast": (*others, (self._device, self._dtype)) if self._enabled else others}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for this type of device, in this thread."""
    return known_device(device_type).type in dict(modes.autocast)


def get_autocast_dtype(device_type: str) -> dtypes.DType:
    """The half type of the enclosing `autocast`, or else the one that it would choose."""
    return dict(modes.autocast).get(device_type, dtypes.float16 if device_type == "cuda" else dtypes.bfloat16)
