"""Lowering an op that is not fused, such as a matmul: its operands must be in memory, in a layout that it can read.

A kernel that takes strides reads a view where it lies. Here the `exp` is stored once, and the transpose costs nothing:

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.lower import lower
>>> g = Builder()
>>> e = g.call("exp", g.input(4, 8))
>>> loop, call = lower(g.graph(g.call("matmul", e, g.call("permute", e, dims=(1, 0))))).work
>>> call, [operand.strides for operand in call.inputs]
(%3: float32[4, 4] = call matmul(%1, %1), [(8, 1), (1, 8)])
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minigrad.base import Meta, NotStridedError, Shape, Window
from minigrad.base.meta import contiguous_strides
from minigrad.compiler.expr import Expr, GraphBuffer, Loop, load, nests
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.native import ExternCall, NativeKernel
from minigrad.compiler.passes import adds_bias

if TYPE_CHECKING:
    from minigrad.compiler.lower import Lowering


def lower_call(state: Lowering, node: Node) -> ExternCall:
    """Add the call, after any loops that store its operands."""
    kernel = state.backends(node.outputs[-1].meta.device).kernel_for(node)
    if kernel and (check := kernel.checks(node)) not in state.checks:  # a repeated check cannot be the first to fail
        state.checks.add(check)
        node = node._replace(origin=node.origin._replace(checks=True))
    inputs = [_operand(state, x, kernel, node.metas) if type(x) is Var else x for x in node.inputs]
    metas = [var.meta for var in node.outputs]
    strides = kernel.result_strides(inputs, metas) if kernel else [contiguous_strides(x.shape) for x in metas]
    placed = _places_in_cats(state, node, kernel)
    results = [placed.get(var) or new_window(var, each) for var, each in zip(node.outputs, strides, strict=True)]
    state.work.append(call := ExternCall(node, inputs, results, kernel))
    state.values.update((var, load_window(x)) for var, x in zip(node.outputs, results, strict=True))
    return call


def _places_in_cats(state: Lowering, node: Node, kernel: NativeKernel | None) -> dict[Var, Window]:
    """For each result that is a piece of a cat, its place there, if the kernel can write it."""
    placed = {}
    for var in node.outputs if kernel and len(kernel.follows) == len(node.outputs) else ():
        if kernel and var in state.pieces:
            whole, place = state.pieces[var]
            buffer = state.begun_cats.get(whole) or GraphBuffer(whole.meta, "{} is stored piece by piece", var=whole)
            with contextlib.suppress(NotStridedError):
                if kernel.can_read(window := window_of(load(buffer)._replace(layout=place), var.meta), node.metas):
                    placed[var], state.begun_cats[whole] = window, buffer
    return placed


def lower_matmul_with_epilogue(state: Lowering, node: Node) -> None:
    """Add a call of the plain matmul, with a result of the final dtype, and with the addend as one more operand."""
    (result,), addend = node.outputs, state.store(node.inputs[-1], "a matmul adds {} to its result")
    if (matmul := next((part for part in node.body if part.op is node.op), None)) is None:
        raise ValueError(f"{node.op.name} was never opened; a pass that makes it must come before open_composites")
    product = replace(matmul.outputs[0], meta=matmul.outputs[0].meta.with_dtype(result.meta.dtype))
    call, shape = lower_call(state, matmul._replace(outputs=(product,))), product.meta.shape
    window = Window(addend, shape, result.meta.dtype, (0 if adds_bias(node) else shape[1], 1))
    absorbed = frozenset(part.origin for part in node.body if part.op.is_add) | {node.origin}
    state.work[-1] = replace(call, inputs=[*call.inputs, window], absorbed=absorbed)
    call.writes[0].var, state.values[result] = result, state.values[product]


def _operand(state: Lowering, var: Var, kernel: NativeKernel | None, metas: list[Any]) -> Window:
    """A window on `var` that the call can read. Any store goes as early in the chain of views as will do."""
    chain = state.chain(var)

    def window(expr: Expr, at: int) -> Window | None:
        """That window, if the value at this place in the chain were `expr`."""
        with contextlib.suppress(NotStridedError):
            for view in chain[at + 1 :]:
                expr = expr.relaid(state.views[view].relayout)
            if expr.kind == "load" and not expr.args:
                x = window_of(expr, var.meta)
                return x if (kernel.can_read(x, metas) if kernel else x.is_contiguous) else None
        return None

    if found := window(state.values[chain[0]], 0):
        return found
    at = next(at for at, link in enumerate(chain) if link is var or window(load(GraphBuffer(link.meta)), at))
    stored, why = chain[at], "a call reads {} from memory"
    shape = stored.meta.shape
    if kernel and (strides := kernel.padded_strides(shape, metas)) != contiguous_strides(shape):
        expr, padded = state.get(stored), new_window(stored, strides, why)
        if nests(expr.cuts() | padded.layout.cuts()) and (found := window(load_window(padded), at)):
            state.work.append(Loop(padded.buffer, expr, padded.layout))
            state.values[stored] = load_window(padded)
            return found
    state.store(stored, why)
    return window_of(state.get(var), var.meta)


def window_of(expr: Expr, meta: Meta) -> Window:
    """What a load reads, in the shape of `meta`."""
    assert expr.buffer is not None and expr.layout is not None
    strides = expr.layout.strides(meta.shape) if meta.numel else (0,) * meta.ndim
    return Window(expr.buffer, meta.shape, meta.dtype, strides, expr.layout.offset)


def load_window(window: Window) -> Expr:
    """The load that reads a window."""
    return load(window.buffer)._replace(layout=window.layout) if window.numel else load(window.buffer)


def new_window(var: Var, strides: Shape, why: str = "") -> Window:
    """A buffer for `var`. It is longer than the value if the strides leave gaps."""
    room = max((size * stride for size, stride in zip(var.meta.shape, strides, strict=True)), default=1)
    meta = var.meta if room == var.meta.numel or not var.meta.numel else var.meta.with_shape((room,))
    return Window(GraphBuffer(meta, why, var=var), var.meta.shape, var.meta.dtype, strides)
