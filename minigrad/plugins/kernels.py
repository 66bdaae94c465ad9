"""A kernel computes one op on one device, for the calls that it accepts. The newest is asked first."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, get_args

from minigrad.base import dtypes as types
from minigrad.base.dtypes import DType
from minigrad.base.source import is_users
from minigrad.core.device import DEVICES, Device
from minigrad.core.intercept import changing_kernels
from minigrad.core.kernel import InCompiled, Kernel
from minigrad.core.modes import Switch, modes
from minigrad.core.op import Op, parameters_of
from minigrad.plugins.devices import known_device
from minigrad.plugins.ops import known_op
from minigrad.plugins.signature import regrouped


class Template:
    """Source text or a core program, which becomes a kernel's `run` once the op and the device are known."""

    name: str
    is_python = False

    def bind(self, op: Op, device: Device) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
        """`run`, and what it `accepts` at most."""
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
        raise TypeError(
            f"register_kernel: run must be a function, a CSource, a CudaSource or an xpu.CoreProgram, got {run!r:.60}"
        )
    if callable(run) and [*parameters_of(run)][:1] == ["cores"]:
        raise TypeError("register_kernel: wrap a core program in mg.xpu.CoreProgram")
    if not (accepts is None or callable(accepts)):
        raise TypeError(f"register_kernel: accepts must be a function of the inputs' Metas, got {accepts!r}")
    if isinstance(dtypes, Iterable) or not (dtypes is None or isinstance(dtypes, Container)):
        dtypes = types.checked_list("register_kernel", dtypes)
    if name is None:
        name = run.name if isinstance(run, Template) else getattr(run, "__name__", "python") if run else "fallback"
    is_python = run.is_python if isinstance(run, Template) else callable(run)
    conditions = [] if accepts is None else [regrouped(found, accepts)]
    if isinstance(run, Template):
        run, at_most = run.bind(found, device)
        conditions += [at_most] if at_most else []
    elif run is not None:
        run = regrouped(found, run)
    users_python: tuple[Any, ...] = ()
    if is_users(sys._getframe(1)) and (not found.built_in or type(device).__module__.startswith("minigrad.")):
        users_python = (*([run] if is_python else []), *(conditions[:1] if accepts else []))
        changing_kernels("register_kernel")
    kernel = Kernel(found.name, device, str(name), run, dtypes, tuple(conditions), in_compiled, users_python)
    device.kernels[found.name] = [kernel, *device.kernels.get(found.name, ())]
    modes.kernels_changed()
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
