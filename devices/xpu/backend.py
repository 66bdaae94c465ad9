"""A compiled step on the XPU: a list of launches, each a fused kernel's interpreter or a library call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.base import DType, Window
from minigrad.compiler import (
    Address,
    Arrays,
    Backend,
    ExternCall,
    FusedKernel,
    Launch,
    Limits,
    Program,
    bad_index,
)
from minigrad.core import Op
from minigrad.devices.xpu import products, spec
from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, Tile
from minigrad.devices.xpu.epilogue import Finisher
from minigrad.devices.xpu.interpreter import Interpreter
from minigrad.devices.xpu.launch import XpuCall, contiguous_copy
from minigrad.devices.xpu.machine import machine
from minigrad.devices.xpu.status import Error, IndexOutOfRange, Outcome, Status
from minigrad.jit.plans.costs import describe, flops
from minigrad.plugins import profile
from minigrad.plugins.profile import count_flops

_INTERPRETED = {*spec.ELEMENTWISE, *spec.REDUCTIONS}


class XpuBackend(Backend):
    device = "xpu"
    fixes_addresses = False
    refusals = (*Backend.refusals, Error)
    limits = Limits("the XPU", spec.BYTES_A_SECOND["global"], math.inf, spec.LAUNCH_SECONDS)

    def settings(self) -> tuple[str, int]:
        return machine().spec.generation, machine().spec.local_bytes

    def computes_in(self, dtype: DType) -> bool:
        return dtype in spec.ARITHMETIC

    def fuses(self, op: Op) -> bool:
        """A core cannot run the C expression of a user's op."""
        return op.expression is None or (op.built_in and op.name in _INTERPRETED)

    def contiguous(self, array: XpuArray) -> XpuArray:
        return array if array.is_contiguous else contiguous_copy(array)

    def address(self, array: XpuArray) -> int:
        return array.address

    def source(self, program: Program, name: str) -> str:
        return Interpreter(program, machine().spec.local_bytes).listing(name)

    def build(self, segments: list[list[Launch]], address: Address, arrays: Arrays) -> list[XpuSegment]:
        interpreter = functools.cache(lambda program: Interpreter(program, machine().spec.local_bytes))

        def start(launch: Launch) -> Callable[[], None]:
            if isinstance(launch, ExternCall) and not launch.epilogue:
                return functools.partial(_call, launch, arrays)
            if isinstance(launch, ExternCall) and (finishers := _finishers(launch)):
                return functools.partial(XpuCall(describe(launch), _carry).checked, launch, finishers, arrays)
            interpreters = [interpreter(kernel.program) for kernel in launch.kernels]
            # This is checked now, and not when the step has half run.
            if (needs := max(each.needs for each in interpreters)) > machine().spec.local_bytes:
                detail = f"local memory overflows: one element needs {needs:,} bytes. Raise local_bytes"
                raise Outcome(Status.RUNTIME_ERROR, detail).error(describe(launch))
            return functools.partial(_apart, XpuCall(describe(launch), _fused), launch, interpreters, arrays)

        return [XpuSegment(segment, [*map(start, segment)]) for segment in segments]


def _lines(kernel: FusedKernel, arrays: Arrays) -> list[XpuArray]:
    wholes = zip((arrays[buffer] for buffer in kernel.buffers), kernel.starts, strict=True)
    return [whole.as_strided([whole.size - start], [1], start) for whole, start in wholes]


def _window(x: Any, arrays: Arrays) -> Any:
    return arrays[x.buffer.memory].as_strided(x.shape, x.strides, x.offset) if isinstance(x, Window) else x


def _fused(cores: Cores, launch: Launch, interpreters: list[Interpreter], arrays: Arrays) -> None:
    for kernel, interpreter in zip(launch.kernels, interpreters, strict=True):
        interpreter(cores, _lines(kernel, arrays))


def _call(call: ExternCall, arrays: Arrays) -> None:
    assert call.kernel is not None and call.kernel.run is not None
    results = (arrays[x.buffer.memory] for x in call.results)
    call.kernel.run(*(_window(x, arrays) for x in call.inputs), *results, **call.node.attrs)


def _apart(fused: XpuCall, launch: Launch, interpreters: list[Interpreter], arrays: Arrays) -> None:
    if isinstance(launch, ExternCall):
        _call(launch, arrays)
    fused.checked(launch, interpreters, arrays)


def _finishers(call: ExternCall) -> list[Finisher]:
    """None of them if one loads too much to fit beside the tile. The epilogue then runs after the matmul."""
    assert call.epilogue is not None
    tiles, pairs = (
        products.tiles_of(call, call.epilogue.tiling),
        zip(call.kernels, call.epilogue.tiling.firsts, strict=True),
    )
    found = [Finisher(kernel, call.results[0], first, machine().spec.local_bytes) for kernel, first in pairs]
    return found if all(each.rows_in(tiles.room, tiles.width) > 0 for each in found) else []


def _carry(cores: Cores, call: ExternCall, finishers: list[Finisher], arrays: Arrays) -> None:
    assert call.epilogue is not None
    a, b, out = (_window(x, arrays) for x in (*call.inputs, *call.results))
    tiles, kept = products.tiles_of(call, call.epilogue.tiling), call.epilogue.kept

    def finish(tile: Tile, sums: np.ndarray) -> None:
        sums[...] = sums.astype(out.dtype)
        column = tile.index(1) * (out.shape[1] // tiles.parts) + tile.index(2)
        tile.scatter(out, [tile.index(0), column], sums[..., None], (column >= kept.start) & (column < kept.stop))
        for kernel, finisher in zip(call.kernels, finishers, strict=True):
            finisher.finish(tile, sums, tiles.room, _lines(kernel, arrays))

    products.multiply(cores, a, b, out, tiles, finish)


class XpuSegment:
    def __init__(self, launches: list[Launch], starts: list[Callable[[], None]]) -> None:
        self._work = [(x, describe(x), start) for x, start in zip(launches, starts, strict=True)]

    def run(self) -> None:
        for launch, name, start in self._work:
            try:
                with profile.labelled(name):
                    start()
            except IndexOutOfRange as error:
                raise bad_index([launch]) from error
            if profile.running():
                count_flops(name, flops(launch))
