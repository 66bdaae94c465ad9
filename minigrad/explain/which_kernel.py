"""Which way a call goes: `mg.which_kernel` for one call, and a table of them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from minigrad.base import dtypes, printable
from minigrad.base.errors import broken_promise
from minigrad.core import OPS, Call, Device, Op, Placeholder, Value, intercepting, modes
from minigrad.core.execute import Route, route
from minigrad.core.prepare import metas_of
from minigrad.plugins import Kernel, Watcher
from minigrad.plugins.ops import known_op
from minigrad.plugins.signature import OpFunction

__all__ = ["Choice", "which_kernel"]

_MEANINGS = {
    "array code": "runs the op's array code",
    "decomposition": "decomposes into other ops",
    "copy": "is a copy through the host",
    "fallback": "falls back to the CPU",
}


@dataclass(repr=False)
class Choice:
    """Print it. `declined` has each kernel that was asked first, with its reason."""

    op: str
    device: Device
    inputs: list[Any]  # Metas, numbers and Nones
    attrs: dict[str, Any]
    route: Route
    kernel: Kernel | None
    declined: list[tuple[Kernel, str]]
    parts: list[Choice] = field(default_factory=list)  # of a decomposition, without its views

    def __str__(self) -> str:
        way = f"takes the kernel {self.kernel.name!r}" if self.kernel else _MEANINGS[self.route]
        shown = [*map(str, self.inputs), *(f"{name}={x!r:.200}" for name, x in self.attrs.items() if name[0] != "_")]
        lines = [f"{self.op}({printable(', '.join(shown))}) on {self.device} {way}"]
        lines += [f"  {kernel.name!r} declined: {printable(reason)}" for kernel, reason in self.declined]
        return "\n".join(lines + [f"  {part}".replace("\n", "\n  ") for part in self.parts])

    __repr__ = __str__


class _Choices(Watcher):
    def __init__(self) -> None:
        self.seen: list[tuple[Choice, bool]] = []

    def before(self, call: Call, given: tuple[Any, ...], inputs: Sequence[Any]) -> None:
        device, metas, declined = call.metas[0].device, metas_of(inputs), []
        for kernel in device.kernels.get(call.op.name, ()):
            if kernel is call.kernel:
                break
            taped = "the op has no backward rule, so the tape needs its decomposition"
            if kernel.run is not None and kernel.in_eager:
                declined.append((kernel, kernel.declines(metas, call.attrs) or taped))
        way = route(call.op, device, call.kernel)
        taken = call.kernel if way == "kernel" else None
        choice = Choice(call.op.name, device, metas, call.attrs, way, taken, declined)
        self.seen.append((choice, modes.within is not None))

    def after(self, call: Call, inputs: list[Any], outputs: list[Value], node: object) -> None:
        """The engine cannot check the arrays of a device without an `array_type`. Here there is time to copy them."""
        device = call.metas[0].device
        if call.kernel and device.holds_data and device.xp is None and device.array_type is None:
            for value in (value for value in outputs if not isinstance(value.data, Placeholder)):
                array = device.to_numpy(value.data)
                if array.shape != value.meta.shape or array.dtype != value.meta.dtype.numpy:
                    raise broken_promise(call, value.meta, f"{array.dtype}{list(array.shape)}")


@contextlib.contextmanager
def watching() -> Iterator[list[tuple[Choice, bool]]]:
    """Collects the choice for each call in the block, and whether it was made inside another op."""
    with intercepting({Watcher: (choices := _Choices())}, within=None):
        yield choices.seen


def as_function(caller: str, op: str | Callable[..., Any]) -> Callable[..., Any]:
    return op if callable(op) else OpFunction(known_op(caller, op))


def which_kernel(op: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Choice:
    """How eager mode would compute `op(*args, **kwargs)`, and why. Nothing runs.

    Of a function that calls several ops, it tells about the last that is no view.
    """
    from minigrad.explain.dry_run import DryRun  # the jit is imported at its first use

    function = as_function("which_kernel", op)
    with watching() as seen:
        DryRun(None, frozenset(), None).call(lambda: function(*args, **kwargs), ends=False)
    outermost: list[Choice] = []
    for choice, inside in seen:
        if not inside:
            outermost.append(choice)
        elif outermost and outermost[-1].route == "decomposition" and OPS[choice.op].kind != "view":
            outermost[-1].parts.append(choice)
    if not outermost:
        raise ValueError("which_kernel: the function calls no op")
    return next((choice for choice in reversed(outermost) if OPS[choice.op].kind != "view"), outermost[-1])


_LETTERS = {"kernel": "K", "array code": "a", "decomposition": "d", "copy": "c", "fallback": "F"}
_HEADS = ("bool", "u8", "i8", "i32", "i64", "f16", "bf16", "f32", "f64", "c64", "c128")
_LEGEND = """\
K  a kernel                    a  the op's array code, on NumPy or CuPy
d  decomposes into other ops   F  falls back to the CPU
c  a copy through the host     .  the op does not compute in this dtype
Two letters: the first for the calls that the kernel accepts, else the second.
mg.which_kernel tells about one call."""


def _cell(op: Op, device: Device, dtype: dtypes.DType) -> str:
    """A letter for each way that such a call can go, in the order in which they are tried."""
    if dtype not in op.dtypes:
        return "."
    letters = ""
    for kernel in device.kernels.get(op.name, ()):
        if kernel.in_eager and kernel not in modes.disabled and (kernel.dtypes is None or dtype in kernel.dtypes):
            letters += _LETTERS[route(op, device, kernel)]
            if not kernel.conditions:
                break
    else:
        letters += _LETTERS[route(op, device, None)]
    return "".join(dict.fromkeys(letters))


def table(devices: Sequence[Device]) -> str:
    """Op by device by dtype."""
    ops, names = max(map(len, OPS)), max(len("device"), *(len(device.type) for device in devices))

    def line(op: str, device: str, cells: Sequence[str]) -> str:
        return f"{op:{ops}} {device:{names}}" + "".join(f"{cell:>5}" for cell in cells)

    calls = [(OPS[name], device) for name in sorted(OPS) for device in devices]
    rows = [line(op.name, device.type, [_cell(op, device, dtype) for dtype in dtypes.ALL]) for op, device in calls]
    return "\n".join([line("op", "device", _HEADS), *rows, "", _LEGEND])
