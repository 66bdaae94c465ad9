"""The structs of topk.h and topk_grad.h."""

from __future__ import annotations

import math

from minigrad.base import dtypes
from minigrad.base.meta import Shape, replaced
from minigrad.base.window import Window
from minigrad.compiler.printer import memory_type
from minigrad.devices.common.kernel_source import KernelSource, bits_of, bits_type
from minigrad.devices.common.kernels.axes import Axes
from minigrad.devices.common.planned import Job

MIN_GROUP_BITS = 6


def along(x: Window, dim: int) -> tuple[int, int, Shape]:
    """The size and stride of axis `dim`, and the strides of the others. A 0-d tensor is one row of one element."""
    return (x.shape[dim], x.strides[dim], replaced(x.strides, dim)) if x.shape else (1, 0, ())


class Topk:
    def __init__(self, file: str, job: Job, k: int, dim: int, largest: bool, *, may_group: bool) -> None:
        (self.x,), (self.values, self.indices), dtype = job.inputs, job.outputs, job.inputs[0].dtype
        (n, self.stride, x_rows), (_, self.step, value_rows) = along(self.x, dim), along(self.values, dim)
        self.n, self.k, self.rows, self.smallest, self.index_bits = n, k, self.x.numel // n, not largest, n.bit_length()
        self.axes, self.itemsize = Axes(replaced(self.x.shape, dim), x_rows, value_rows), dtype.itemsize
        self.across = 0 < abs(self.axes.at[0].strides[0]) < abs(self.stride)
        self.wide_ranks = dtype.itemsize > 4 or n >= 2**32 - 1  # a key and an index need more than 64 bits
        self.maxima: Window | None = None

        # The groups and the elements of the best k of them are both searched, so sqrt(n / k) is the best size.
        self.group_bits = max(MIN_GROUP_BITS, (n // k).bit_length() // 2)
        self.groups = -(-n >> self.group_bits)
        if not (may_group and self.groups >= 2 * k and self.groups > 4):
            self.group_bits = self.groups = 0
        infinity = bits_of(math.inf, dtype) if dtype.is_floating_point else 0
        flags = {"infinity_bits": infinity, "is_signed": dtype is not dtypes.uint8, "wide_ranks": self.wide_ranks}
        self.source = KernelSource.of(file, bits_type("T", dtype.itemsize), **flags)


class Scatter:
    """For topk_grad. Tiles have about `tile_bytes`, unless k is large; then there are about `workers` of them."""

    def __init__(self, job: Job, dim: int, tile_bytes: int, workers: int) -> None:
        (self.g, self.indices), (self.out,), shape = job.inputs, job.outputs, job.outputs[0].shape
        (self.k, g_stride, g_rows), (_, index_stride, index_rows) = along(self.g, dim), along(self.indices, dim)
        self.strides, self.axes = (g_stride, index_stride), Axes(replaced(self.g.shape, dim), g_rows, index_rows)
        self.sizes = outer, n, inner = math.prod(shape[:dim]), along(self.out, dim)[0], math.prod(shape[dim + 1 :])
        room = tile_bytes // self.out.dtype.itemsize
        wide = min(inner, max(128, room // n))
        # Every tile reads all k indices of its rows, so rows are cut the less the larger k is.
        needed = -(-workers // (outer * -(-inner // wide)))
        pieces = min(-(-n * wide // room), max(n // (8 * self.k), needed))
        self.tile = max(1, min(outer, room // (n * inner))), -(-n // pieces), wide
        self.tiles = [-(-size // part) for size, part in zip(self.sizes, self.tile, strict=True)]
        self.types = bits_type("T", self.out.dtype.itemsize), f"typedef {memory_type(self.indices.dtype)} Id;"
        job.bad_index = f"topk_grad: an index is out of range: it must be in [0, {n - 1}]"
