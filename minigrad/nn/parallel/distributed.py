"""DistributedDataParallel: a wrapper that averages a module's gradients over the ranks.

A call of the wrapper asks for an average. A hook on the parameters then takes it, with `average_gradients`, at the end
of the next backward pass that reaches them. All of it is Tensor code, so a compiled step takes it in.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from minigrad.autograd import hooks
from minigrad.base import type_name
from minigrad.core import Device, Tensor, modes
from minigrad.distributed.calls import average_gradients, broadcast, broadcast_together
from minigrad.distributed.group import current
from minigrad.nn.module import Module
from minigrad.ops.functions import zeros, zeros_like

_NAME = "DistributedDataParallel"
_ABSENT = "process_group", "delay_all_reduce_named_params", "param_to_hook_all_reduce", "mixed_precision", "device_mesh"


class DistributedDataParallel(Module):
    """All ranks start from rank 0's parameters and buffers, and `backward()` leaves the mean gradient on each.

    The gradients travel in one buffer after the backward pass, and unused parameters are always allowed. So the
    arguments about buckets, unused parameters and static graphs are hints that change nothing.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[int | str | Device] | None = None,
        output_device: int | str | Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: None = None,
        param_to_hook_all_reduce: None = None,
        mixed_precision: None = None,
        device_mesh: None = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if given := [name for name, value in locals().items() if name in _ABSENT and value is not None]:
            raise ValueError(f"{_NAME}: {given[0]} is not supported, and must be None")
        if not isinstance(module, Module):
            raise TypeError(f"{_NAME}: expected a Module, got {type_name(module)}")
        world, self.module = current(_NAME), module
        # PyTorch puts "_orig_mod." before the names in a compiled module, and scripts allow for that.
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        self.parameters_to_ignore = {name.replace("_orig_mod.", "") for name in ignored}
        parameters = self._shared(module.named_parameters())
        if not any(p.requires_grad for p in parameters):
            raise RuntimeError(f"{_NAME}: the module has no parameter that requires grad")
        if len(devices := {p.device for p in parameters}) > 1:
            raise ValueError(f"{_NAME}: the parameters must be on one device, got {sorted(map(str, devices))}")
        self.device = parameters[0].device
        _check_devices(self.device, world.local_rank, [*(device_ids or ())], output_device)
        self.device_ids = [self.device.index] if device_ids else None
        self.output_device = self.device.index if device_ids else None

        self.broadcast_buffers = next((x for x in (forward_sync_buffers, broadcast_buffers) if x is not None), True)
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._has_peers = world.size > 1
        # An average is due while this has a `.grad`. A compiled call that set a plain flag could not be replayed.
        self._due = zeros((), device=self.device)
        if init_sync:
            with_buffers = self.broadcast_buffers or forward_sync_buffers is not None
            for x in parameters + (self._shared(module.named_buffers()) if with_buffers else []):
                broadcast(x)
        self._hook_parameters()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_syncing = modes.grad and self.require_backward_grad_sync
        if self._has_peers and self.broadcast_buffers and (buffers := self._shared(self.module.named_buffers())):
            # Only after a call that asked for an average. So one rank can evaluate alone between two steps: its first
            # call meets the others' next one, and its own next one then sends nothing.
            if self.require_forward_param_sync:
                broadcast_together(buffers)
            self.require_forward_param_sync = is_syncing
        if self.device_ids:
            args, kwargs = _moved((args, kwargs), self.device)
        result = self.module(*args, **kwargs)
        if is_syncing:
            self._hook_parameters()
            self._due.grad = zeros_like(self._due)
        return result

    def no_sync(self) -> _NoSync:
        """A `with` block in which gradients add up on each rank. It must hold the forward call too."""
        return _NoSync(self)

    def _shared(self, named: Iterable[tuple[str, Any]]) -> list[Tensor]:
        return [x for name, x in named if name not in self.parameters_to_ignore]

    def _hook_parameters(self) -> None:
        """Also those that were unfrozen, replaced or copied since the last call."""
        for p in self._shared(self.module.named_parameters()):
            if p.requires_grad and not any(hook.function == self._average for hook in hooks.on(p._edge)):
                hooks.register(p, "finished", self._average, _NAME)

    def _average(self) -> None:
        if self._due.grad is not None:
            self._due.grad = None
            average_gradients(self._shared(self.module.named_parameters()))


class _NoSync:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper

    def __enter__(self) -> None:
        self._before, self._wrapper.require_backward_grad_sync = self._wrapper.require_backward_grad_sync, False

    def __exit__(self, *error: object) -> None:
        self._wrapper.require_backward_grad_sync = self._before


def _check_devices(device: Device, local_rank: int, device_ids: list[Any], output_device: Any) -> None:
    """A process uses one device. It calls it number 0, and a script for PyTorch numbers it by the local rank."""
    if len(device_ids) > 1:
        raise ValueError(f"{_NAME}: device_ids can have only one element, got {device_ids}")
    names = [] if device.index is None else [device, local_rank, 0, f"{device.type}:{local_rank}"]
    for given in (*device_ids, output_device):
        if given is not None and given not in names:
            rule = "device_ids and output_device can only name the accelerator that the module is on"
            raise ValueError(f"{_NAME}: {rule}; it is on {device}, got {given!r}")


def _moved(x: Any, device: Device) -> Any:
    """A container in which nothing has to move stays the same object, since the module may write to it."""
    if isinstance(x, Tensor):
        return x.to(device)
    if not isinstance(x, (tuple, list, dict)):
        return x
    items = [*x.values()] if isinstance(x, dict) else x
    moved = [_moved(item, device) for item in items]
    if all(new is old for new, old in zip(moved, items, strict=True)):
        return x
    return dict(zip(x, moved, strict=True)) if isinstance(x, dict) else getattr(x, "_make", type(x))(moved)
