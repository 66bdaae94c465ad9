"""`register_kernel` checks what the user gave and makes a Kernel of it. `disable_kernels` switches kernels off."""

import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, get_args

from minigrad.base import DType
from minigrad.base import dtypes as types
from minigrad.base.source import is_users
from minigrad.core import DEVICES, Device, Op, Switch, modes
from minigrad.core.op import parameters_of
from minigrad.plugins import tracing
from minigrad.plugins.devices import known_device
from minigrad.plugins.kernel import InCompiled, Kernel
from minigrad.plugins.ops import known_op
from minigrad.plugins.signature import regrouped


class Template:
    """Source text or a core program, which becomes a kernel once the op and the device are known."""

    is_python = False

    def kernel(self, op: Op, device: Device) -> Kernel:
        """The kernel, with its default name and the conditions that it always has."""
        raise NotImplementedError


def register_kernel(
    op: str | Callable[..., Any],
    device: str | Device,
    run: Callable[..., Any] | Template | None,
    *,
    dtypes: Container[DType] | None = None,
    accepts: Callable[..., Any] | None = None,
    in_compiled: InCompiled = "always",
    name: str | None = None,
) -> Kernel:
    """Let `run` compute `op` on a device, for calls in these `dtypes` that it `accepts`.

    `run` is a function of the device's arrays, a `CSource`, a `CudaSource` or an `xpu.CoreProgram`. None sends the
    calls to the CPU. `in_compiled` says when a compiled step calls the kernel instead of generating code for the
    op: "always", "never", or where the op is "alone", with no neighbours to fuse with.
    """
    found, device = known_op("register_kernel", op), known_device(device)
    if in_compiled not in get_args(InCompiled):
        raise ValueError(f"register_kernel: in_compiled must be 'always', 'alone' or 'never', got {in_compiled!r}")
    if found.kind in ("constant", "transfer"):
        raise ValueError(f"register_kernel: {found.name} takes no kernel; a device's from_numpy and to_numpy do it")
    if not (run is None or callable(run) or isinstance(run, Template)):
        allowed = "a function, a CSource, a CudaSource or an xpu.CoreProgram"
        raise TypeError(f"register_kernel: run must be {allowed}, got {run!r:.60}")
    if callable(run) and [*parameters_of(run)][:1] == ["cores"]:
        raise TypeError("register_kernel: wrap a core program in mg.xpu.CoreProgram")
    if not (accepts is None or callable(accepts)):
        raise TypeError(f"register_kernel: accepts must be a function of the inputs' Metas, got {accepts!r}")
    if isinstance(dtypes, Iterable) or not (dtypes is None or isinstance(dtypes, Container)):
        dtypes = types.checked_list("register_kernel", dtypes)
    if isinstance(run, Template):
        kernel = run.kernel(found, device)
    elif run is None:
        kernel = Kernel(found.name, device, "fallback", None)
    else:
        kernel = Kernel(found.name, device, str(getattr(run, "__name__", "python")), regrouped(found, run))
    conditions: tuple[Any, ...] = () if accepts is None else (regrouped(found, accepts),)
    if is_users(sys._getframe(1)) and (not found.built_in or type(device).__module__.startswith("minigrad.")):
        tracing.stop("register_kernel")
        is_python = run.is_python if isinstance(run, Template) else run is not None
        kernel = replace(kernel, users_python=(kernel.run, *conditions) if is_python else conditions)
    name, conditions = kernel.name if name is None else str(name), conditions + kernel.conditions
    kernel = replace(kernel, name=name, dtypes=dtypes, conditions=conditions, in_compiled=in_compiled)
    kernel.add()
    return kernel


class disable_kernels(Switch):
    """Switch kernels off for a block, in this thread: the given ones, all those of the given ops, or else all."""

    def __init__(self, *which: Kernel | Callable[..., Any] | str, device: str | Device | None = None) -> None:
        super().__init__()
        self._which = {x if isinstance(x, Kernel) else known_op("disable_kernels", x).name for x in which}
        self._device = None if device is None else known_device(device)

    def _wanted(self) -> dict[str, Any]:
        devices = DEVICES.values() if self._device is None else [self._device]
        kernels = (kernel for device in devices for listed in device.kernels.values() for kernel in listed)
        chosen = (x for x in kernels if not self._which or x in self._which or x.op in self._which)
        return {"disabled": modes.disabled.union(chosen)}
