"""Training in float16: `autocast`, and the loss scaling that keeps small gradients from rounding to zero.

The loss is multiplied by a large scale before backward, and the gradients are divided by it afterwards. If one has
overflowed, the step is skipped and the scale shrinks. After many good steps it grows again.

Eager mode looks at the gradients and decides. A compiled function would have to pause for that. So with a built-in
optimizer it always computes the step, and then selects the old or the new value of every weight and tensor of state.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from minigrad.autograd.grad_mode import autocast
from minigrad.base import dtypes
from minigrad.core import Device, Switch, Tensor, apply
from minigrad.devices.kernels.multi_tensor import for_each
from minigrad.nn.utils import scale_gradient
from minigrad.ops.common import where
from minigrad.ops.functions import full
from minigrad.optim.optimizer import Optimizer, is_built_in
from minigrad.plugins import is_tracing, known_device, untraced, warn

__all__ = ["GradScaler", "autocast"]

_untaped = Switch(grad=False, autocast=())


class GradScaler:
    """`scaler.scale(loss).backward()`, then `scaler.step(optimizer)` for each optimizer, then `scaler.update()`."""

    def __init__(
        self,
        device: str | Device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and (reason := known_device(device).why_unavailable()):
            warn(f"GradScaler is disabled, because {device} is not available: {reason}", stacklevel=2)
            enabled = False
        self._enabled = bool(enabled)
        self._settings: dict[str, Any] = {}
        self._configure(growth_factor=growth_factor, backoff_factor=backoff_factor, growth_interval=growth_interval)
        if enabled:
            self._scale = full((), _checked_scale(init_scale), dtype=dtypes.float32, device=device)
            self._good_steps = full((), 0, dtype=dtypes.int32, device=device)
            self._since_update: dict[str, tuple[int, ...]] = {"unscaled": (), "stepped": ()}  # the ids of optimizers
            self._overflows: list[Tensor] = []  # a flag for each of the unscaled, in that order

    def _configure(self, **settings: Any) -> None:
        for name, value in settings.items() if self._enabled else ():
            low, high = {"growth_factor": (1, math.inf), "backoff_factor": (0, 1)}.get(name, (0, math.inf))
            if not low < value < high:
                raise ValueError(f"GradScaler: {name} must be above {low} and below {high}, got {value}")
        self._settings.update(settings)

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of several, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * self._scale.to(outputs.device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, (str, Mapping)):
            raise TypeError(f"GradScaler.scale: expected a tensor or several, got {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return list(scaled) if isinstance(outputs, list) else tuple(scaled) if isinstance(outputs, tuple) else scaled

    @_untaped
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, so that they can be clipped. Otherwise `step` does it."""
        if not self._enabled:
            return
        unscaled = self._since_update["unscaled"]
        if id(optimizer) in self._since_update["stepped"]:
            raise RuntimeError("GradScaler: unscale_() is being called after step(); call update() first")
        if id(optimizer) in unscaled:
            raise RuntimeError("GradScaler: unscale_() has already been called on this optimizer since update()")
        by_device: dict[Device, list[Tensor]] = defaultdict(list)
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if (gradient := parameter.grad) is not None and 0 not in (meta := parameter.meta).shape:
                if meta.dtype is dtypes.float16:
                    cure = "Keep the parameters in float32, and run the model under autocast."
                    raise ValueError(f"GradScaler: float16 gradients would underflow again when unscaled. {cure}")
                by_device[meta.device].append(gradient)
        if len(self._overflows) == len(unscaled):
            with untraced():  # state, as an optimizer's is
                self._overflows.append(full((), False, device=self._scale.device))
        overflow = self._overflows[len(unscaled)].fill_(False)
        for device, gradients in by_device.items():
            for_each(scale_gradient, gradients, factor=(1 / self._scale).to(device))
            overflow |= ~apply("total_norm", *gradients, order=math.inf).isfinite().to(overflow.device)
        self._since_update["unscaled"] = (*unscaled, id(optimizer))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()`, unless a gradient is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("GradScaler: a closure is not supported, because its gradients would not be unscaled")
        if id(optimizer) in self._since_update["stepped"]:
            raise RuntimeError("GradScaler: step() has already been called on this optimizer since update()")
        if id(optimizer) not in self._since_update["unscaled"]:
            self.unscale_(optimizer)
        overflow = self._overflows[self._since_update["unscaled"].index(id(optimizer))]
        if (
            is_tracing() and is_built_in(optimizer.step, getattr(optimizer, "update", None))
        ) or not overflow.device.holds_data:
            result = _step_and_select(overflow, optimizer, *args, **kwargs)
        else:
            result = None if overflow.item() else optimizer.step(*args, **kwargs)
        self._since_update["stepped"] += (id(optimizer),)
        return result

    @_untaped
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Shrink the scale if any optimizer met an overflow, and grow it after `growth_interval` steps without."""
        if not self._enabled:
            return
        if isinstance(new_scale, Tensor):
            if new_scale.numel() != 1:
                raise ValueError(f"GradScaler.update: new_scale must have one element, got shape {new_scale.shape}")
            self._scale.copy_(new_scale.reshape(()))
        elif new_scale is not None:
            self._scale.fill_(_checked_scale(new_scale))
        elif not (count := len(self._since_update["unscaled"])):
            raise RuntimeError("GradScaler: update() needs a step() or an unscale_() before it")
        else:
            overflow = self._overflows[0]
            for other in self._overflows[1:count]:
                overflow = overflow | other
            factors = {"growth": self.get_growth_factor(), "backoff": self.get_backoff_factor()}
            for_each(
                _adapt, [self._scale], [self._good_steps], [overflow], **factors, interval=self.get_growth_interval()
            )
        self._since_update.update(unscaled=(), stepped=())

    def is_enabled(self) -> bool:
        """Is it scaling? A disabled scaler passes the loss and the step through."""
        return self._enabled

    def get_scale(self) -> float:
        """The present scale. Reading it waits for the device."""
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after `growth_interval` steps without an overflow."""
        return self._settings["growth_factor"]

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after an overflow."""
        return self._settings["backoff_factor"]

    def get_growth_interval(self) -> int:
        """How many steps in a row without an overflow make the scale grow."""
        return self._settings["growth_interval"]

    def set_growth_factor(self, new_factor: float) -> None:
        """Set the growth factor, which must be above 1."""
        self._configure(growth_factor=new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        """Set the backoff factor, which must be between 0 and 1."""
        self._configure(backoff_factor=new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        """Set the growth interval, which must be positive."""
        self._configure(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, under PyTorch's keys."""
        if not self._enabled:
            return {}
        return {"scale": self.get_scale(), **self._settings, "_growth_tracker": self._good_steps.item()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over the scale and the settings of a `state_dict()`."""
        if not self._enabled:
            return
        if missing := {"scale", *self._settings, "_growth_tracker"} - state_dict.keys():
            raise RuntimeError(f"load_state_dict: the state lacks {sorted(missing)}; was that GradScaler disabled?")
        scale, good_steps = float(state_dict["scale"]), int(state_dict["_growth_tracker"])
        self._configure(**{name: state_dict[name] for name in self._settings})
        self._scale.fill_(scale)
        self._good_steps.fill_(good_steps)


def _checked_scale(scale: float) -> float:
    if not 0 < scale < math.inf:
        raise ValueError(f"GradScaler: the scale must be positive and finite, got {scale}")
    return float(scale)


def _adapt(scale: Tensor, good_steps: Tensor, overflow: Tensor, growth: Any, backoff: Any, interval: int) -> None:
    good = where(overflow, 0, good_steps + 1)
    due, grown = good >= interval, scale * growth
    scale.copy_(where(overflow, scale * backoff, where(due & grown.isfinite(), grown, scale)))
    good_steps.copy_(where(due, 0, good))


def _step_and_select(overflow: Tensor, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Take the step, and give each tensor its old value back if `overflow` is set. That fuses with the update."""
    with _untaped:
        old = {x: x.clone() for x in _tensors_of(optimizer, set())}
    result = optimizer.step(*args, **kwargs)
    with _untaped:
        for x, value in old.items():
            x.copy_(where(overflow.to(x.device), value, x))
    return result


def _tensors_of(x: Any, seen: set[int]) -> list[Tensor]:
    """What a step may write: the tensors that an optimizer holds, or an optimizer inside it."""
    if id(x) in seen or not isinstance(x, (Tensor, Optimizer, dict, list, tuple)):
        return []
    seen.add(id(x))
    if isinstance(x, Tensor):
        return [x]
    if isinstance(x, Optimizer):
        x._make_state()
        x = vars(x)
    return [found for item in (dict.values(x) if isinstance(x, dict) else x) for found in _tensors_of(item, seen)]
