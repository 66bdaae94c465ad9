"""From ops to library calls: the XPU's kernels, and the way in for a user's core program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta, Shape
from minigrad.core.device import Device
from minigrad.core.execute import as_tuple
from minigrad.core.kernel import InCompiled
from minigrad.core.op import OPS, Op
from minigrad.devices.xpu import spec
from minigrad.devices.xpu.buffer import Buffer
from minigrad.devices.xpu.library import elementwise, layers, matmul, moves, rope, topk
from minigrad.devices.xpu.library.call import Call
from minigrad.devices.xpu.machine import machine
from minigrad.plugins.kernels import Template, register_kernel
from minigrad.plugins.signature import regrouped


class Filling:
    """The `run` of a kernel whose `fill(*inputs, *outputs, **attrs)` is given its results' memory."""

    def __init__(self, op: Op, device: Device, fill: Callable[..., None]) -> None:
        self._op, self._device, self.fill = op, device, fill

    def __call__(self, *inputs: Any, **attrs: Any) -> list[Buffer]:
        metas = [Meta(x.shape, dtypes.from_numpy(x.dtype), self._device) if type(x) is Buffer else x for x in inputs]
        inferred = as_tuple(self._op.infer_meta(*metas, **attrs))
        outputs = [machine().empty(meta.shape, meta.dtype, self._op.name) for meta in inferred]
        if any(out.size for out in outputs):
            self.fill(*inputs, *outputs, **attrs)
        return outputs


class CoreProgram(Template):
    """A kernel for the XPU: `program(cores, *inputs, *outputs, **attrs)` fills the outputs, tile by tile."""

    is_python = True

    def __init__(self, program: Callable[..., Any]) -> None:
        if not callable(program):
            raise TypeError(f"CoreProgram: expected a function, got {program!r:.60}")
        self._program, self.name = program, getattr(program, "__name__", "core program")

    def bind(self, op: Op, device: Device) -> tuple[Filling, None]:
        if device.array_type is not Buffer:
            raise ValueError(f"register_kernel: a CoreProgram runs on the xpu device, not on {device}")
        run = Filling(op, device, Call(self.name, regrouped(op, self._program, skip=1)).checked)
        functools.update_wrapper(run, self._program, updated=())  # so that a compiled step can see if it has state
        return run, None


class Listed:
    """An op's dtypes in the op list of the generation that the machine has now."""

    def __init__(self, op: str) -> None:
        self._op = op

    def __contains__(self, dtype: object) -> bool:
        return dtype in spec.OP_LIST[machine().spec.generation][self._op]


def contiguous_copy(x: Buffer) -> Buffer:
    out = machine().empty(x.shape, x.dtype, "copy")
    if out.size:
        moves.copy.checked(x, out)
    return out


def _reshape(x: Buffer, *, shape: Shape) -> Buffer:
    try:
        return x.reshape(shape)
    except ValueError:
        return contiguous_copy(x).reshape(shape)


def _cast_is_arithmetic(x: Meta, *, dtype: dtypes.DType) -> bool | str:
    return dtype in spec.ARITHMETIC or f"a core has no {dtype} arithmetic"


def register(device: Device) -> None:
    def add(op: str, run: Callable[..., Any], in_compiled: InCompiled = "never", **options: Any) -> None:
        if OPS[op].composite:  # in another dtype, a listed op falls back whole
            register_kernel(op, device, None)
        options = {"dtypes": Listed(op), "name": "built-in core program", **options}
        register_kernel(op, device, run, in_compiled=in_compiled, **options)

    def add_call(op: str, call: Call, in_compiled: InCompiled = "never", **options: Any) -> None:
        add(op, Filling(OPS[op], device, call.checked), in_compiled, **options)

    for op, instruction in elementwise.INSTRUCTIONS.items():
        add_call(op, elementwise.mapping(op, instruction), accepts=_cast_is_arithmetic if op == "cast" else None)
    add_call(
        "cast",
        moves.copy,
        dtypes=None,
        accepts=lambda x, *, dtype: dtype is x.dtype or "it keeps the dtype",
        name="copy",
    )
    for op in spec.REDUCTIONS:
        add_call(op, elementwise.reduction(op))
    for op in spec.VIEWS:  # these launch nothing; a slice's array code works on a buffer as it is
        by_method = {"reshape": _reshape, "expand": lambda x, *, shape: x.expand(shape)}
        add(op, by_method.get(op) or functools.partial(OPS[op].forward, None), name="view")
    for call in (moves.full, moves.cat, elementwise.iota, elementwise.clip, elementwise.clip_grad):
        add_call(call.name, call)
    for call in (moves.partial_concat, moves.partial_concat_grad):
        add_call(call.name, call, "alone")
    for call in (matmul.matmul, moves.take_rows, moves.put_rows, moves.add_rows, topk.topk, moves.topk_grad):
        add_call(call.name, call, "always")
    add_call("fused_layer_norm", layers.fused_layer_norm)
    add_call("weight_only_linear", layers.weight_only_linear, "always")
    for op in ("rope", "rope_grad"):
        add(op, Filling(OPS[op], device, functools.partial(rope.rope, op)), "alone")
