"""The argument structs of the headers beside this file, filled in from a job, and the types that each expects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.dtypes import DType
from minigrad.base.meta import Shape, replaced
from minigrad.compiler.printer import memory_type, value_type
from minigrad.devices.common.routine import MAX_AXES, Job, Source, Window
from minigrad.ops import partial_concat, rope

Fields = list[int | Window | None]


def source(name: str, *types: str, operands: int = 1, **numbers: int) -> Source:
    defines = (f"#define {key.upper()} {int(number)}" for key, number in {"operands": operands, **numbers}.items())
    return Source(name, "\n".join([*types, *defines]))


def number_type(name: str, dtype: DType) -> str:
    read, write = "(x)", "(x)"
    if dtype in dtypes.HALVES:
        read = f"mg_unpack_{dtype}(x)"
        write = "mg_pack_float16(x)" if dtype is dtypes.float16 else "mg_pack_bfloat16(mg_round_bfloat16(x))"
    return (
        f"typedef {memory_type(dtype)} {name};\ntypedef {value_type(dtype)} {name}_wide;\n"
        f"#define {name}_read(x) {read}\n#define {name}_write(x) {write}"
    )


def _bits_type(itemsize: int) -> str:
    return f"typedef uint{8 * itemsize}_t T;" if itemsize <= 8 else "typedef Bytes16 T;"


def _bits(number: Any, dtype: DType) -> int:
    return int.from_bytes(dtypes.scalar(number, dtype).tobytes().ljust(8, b"\0"), "little", signed=True)


def _ids(ids: Window | None) -> Fields:
    return [ids, 0 if ids is None else -1 if ids.meta.dtype is dtypes.uint8 else ids.meta.dtype.itemsize]


class Axes(NamedTuple):
    at: list[list[int]]  # for each axis, innermost first: its size, then each operand's stride

    @staticmethod
    def of(shape: Shape, *strides: Shape) -> Axes:
        joined: list[list[int]] = []
        for size, *steps in reversed([axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1]):
            if joined and steps == [joined[-1][0] * step for step in joined[-1][1:]]:
                joined[-1][0] *= size
            else:
                joined.append([size, *steps])
        return Axes(joined or [[1] + [0] * len(strides)])

    @property
    def fields(self) -> Fields:
        unused = [0] * len(self.at[0]) * (MAX_AXES - len(self.at))
        return [len(self.at), *(number for axis in self.at for number in axis), *unused]


def _broadcast_strides(x: Any, ndim: int) -> Shape:
    return (0,) * (ndim - x.meta.ndim) + x.strides if isinstance(x, Window) else (0,) * ndim


class Clip:
    """For clip and clip_grad."""

    def __init__(self, job: Job) -> None:
        (*upstream, x, low, high), (out,) = job.inputs, job.outputs
        dtype, g = out.meta.dtype, upstream[0] if upstream else None
        self.operands = out, x, g, low, high
        order = sorted(range(out.meta.ndim), key=lambda d: -out.strides[d])
        columns = [out.shape, *(_broadcast_strides(operand, out.meta.ndim) for operand in self.operands)]
        self.axes = Axes.of(*(tuple(column[d] for d in order) for column in columns))
        self.types = (number_type("T", dtype), f"typedef {memory_type(x.meta.dtype)} X;", "#define X_as_T(x) (T)(x)")

        def bound(given: Any, absent: float) -> Fields:
            return [given, 0] if isinstance(given, Window) else [None, _bits(absent if given is None else given, dtype)]

        limits = None if dtype.is_floating_point else np.iinfo(dtype.numpy)
        bounds = *bound(low, limits.min if limits else -math.inf), *bound(high, limits.max if limits else math.inf)
        self.fields: Fields = [out, x, g, *bounds, *self.axes.fields]

    def source(self, **flags: int) -> Source:
        return source("clip", *self.types, operands=len(self.operands), **flags)


def _heads(xs: Sequence[Window]) -> Fields:
    given: list[Any] = [field for x in xs for field in (x, x.shape[2], *x.strides)]
    return given + [0] * 6 * (3 - len(xs))


def rope_source(x: Window, table: Window | None = None, **flags: int) -> Source:
    return source("rope", number_type("T", x.meta.dtype), number_type("Table", (table or x).meta.dtype), **flags)


def table_strides(table: Window) -> Shape:
    """Those of the table as [B, P, W]. Of the two middle axes of four, one has size 1 and so stride 0."""
    strides = table.strides
    return (0, *strides) if len(strides) == 2 else (strides[0], strides[1] + strides[2], strides[3])


def rope_fields(job: Job, options: rope.Options, *, backward: bool) -> Fields:
    sin, cos, ids, *xs = job.inputs
    q, width, limit = xs[0], options.sizes(xs[0].meta)[2], rope.POSITION_LIMIT
    if sin is None:
        tables: Fields = [*[0] * 9, job.constant(rope.frequencies(options.base, width)) if width else None]
    else:
        tables = [sin, *table_strides(sin), cos, *table_strides(cos), sin.shape[-1], None]
        limit = rope.table_shape(sin.meta)[1]
    if ids is not None:
        allowed = "not be negative, nor reach 2^62" if sin is None else f"be in [0, {limit - 1}]"
        job.bad_index = f"rope: a position id is out of range: it must {allowed}"
    return [
        *(*_heads(xs), *job.outputs, *[None] * (3 - len(xs))),
        *(*q.shape[:2], q.shape[3], width, options.pairing == "adjacent", options.time_major, backward),
        *(*tables, *_ids(ids), *_broadcast_strides(ids, 2), limit),
    ]


def rope_table_fields(job: Job, options: rope.Options) -> Fields:
    gs, xs = job.inputs[::2], job.inputs[1::2]
    return [*_heads(gs), *_heads(xs), *job.outputs, *job.outputs[0].shape, options.pairing == "adjacent"]


class Concat:
    """For partial_concat, or for its gradient if `wanted` says which inputs the outputs belong to."""

    def __init__(self, job: Job, start: int, length: int, wanted: Sequence[int] | None, widest_unit: int) -> None:
        parts: list[Window] = job.inputs if wanted is None else job.outputs
        self.joined: Window = job.outputs[0] if wanted is None else job.inputs[0]
        self.parts = list(zip(parts, wanted or range(len(parts)), strict=True))
        (self.rows, width), itemsize, matrices = parts[0].shape, self.joined.meta.dtype.itemsize, (self.joined, *parts)
        sizes = width, *partial_concat.window(width, start, length)
        self.unit = itemsize
        if all(x.strides[1] == 1 for x in matrices):
            lengths = (itemsize * n for n in (*sizes, *(x.strides[0] for x in matrices)))
            self.unit = max(itemsize, math.gcd(widest_unit, *lengths, *(x.alignment for x in matrices)))
        self._items = self.unit // itemsize
        self.width, self.start, self.length = (size // self._items for size in sizes)

    def source(self, max_parts: int, **flags: int) -> Source:
        return source("partial_concat", _bits_type(self.unit), max_parts=max_parts, **flags)

    def fields(self, parts: Sequence[tuple[Window, int]]) -> Fields:
        def matrix(x: Window) -> Fields:
            return [x, x.strides[0] // self._items, x.strides[1]]

        head = [*matrix(self.joined), self.rows, self.width, self.start, self.length, len(parts)]
        return [*head, *(field for x, number in parts for field in (*matrix(x), number * self.length))]


def along(x: Window, dim: int) -> tuple[int, int, Shape]:
    """The size and stride of axis `dim`, and the strides of the others. A 0-d tensor is one row of one element."""
    return (x.shape[dim], x.strides[dim], replaced(x.strides, dim)) if x.shape else (1, 0, ())


class Topk:
    MIN_GROUP_BITS = 6

    def __init__(self, job: Job, k: int, dim: int, largest: bool, *, may_group: bool = True) -> None:
        (x,), (values, indices) = job.inputs, job.outputs
        (n, stride, x_rows), (_, step, value_rows) = along(x, dim), along(values, dim)
        axes, dtype = Axes.of(replaced(x.shape, dim), x_rows, value_rows), x.meta.dtype
        self.n, self.rows, self.itemsize = n, x.meta.numel // n, dtype.itemsize
        self.across = 0 < abs(axes.at[0][1]) < abs(stride)
        self.wide_ranks = dtype.itemsize > 4 or n >= 2**32 - 1  # a key and an index need more than 64 bits

        # The groups and the elements of the best k of them are both searched, so sqrt(n / k) is the best size.
        self.group_bits = max(self.MIN_GROUP_BITS, (n // k).bit_length() // 2)
        self.groups = -(-n >> self.group_bits)
        if not (may_group and self.groups >= 2 * k and self.groups > 4):
            self.group_bits = self.groups = 0
        self._fields: Fields = [
            *(x, values, indices, self.rows, n, k, not largest, stride, step, n.bit_length()),
            *(self.group_bits, self.groups, self.across, *axes.fields),
        ]
        self.source = source(
            "topk",
            _bits_type(dtype.itemsize),
            operands=2,
            infinity_bits=_bits(math.inf, dtype) if dtype.is_floating_point else 0,
            is_signed=dtype is not dtypes.uint8,
            wide_ranks=self.wide_ranks,
        )

    def fields(self, maxima: Window | None = None) -> Fields:
        return [*self._fields, maxima]


class Scatter:
    """For topk_grad. Tiles have about `tile_bytes`, unless k is large; then there are about `workers` of them."""

    def __init__(self, job: Job, dim: int, tile_bytes: int, workers: int) -> None:
        (g, indices), (out,) = job.inputs, job.outputs
        (k, g_stride, g_rows), (_, index_stride, index_rows) = along(g, dim), along(indices, dim)
        outer, n, inner = math.prod(out.shape[:dim]), along(out, dim)[0], math.prod(out.shape[dim + 1 :])
        room = tile_bytes // out.meta.dtype.itemsize
        wide = min(inner, max(128, room // n))
        # Every tile reads all k indices of its rows, so rows are cut the less the larger k is.
        needed = -(-workers // (outer * -(-inner // wide)))
        pieces = min(-(-n * wide // room), max(n // (8 * k), needed))
        self.k, self.tile = k, (max(1, min(outer, room // (n * inner))), -(-n // pieces), wide)
        tiles = [-(-size // part) for size, part in zip((outer, n, inner), self.tile, strict=True)]
        self.tiles, self.is_contiguous = math.prod(tiles), wide == inner
        self._types = _bits_type(out.meta.dtype.itemsize), f"typedef {memory_type(indices.meta.dtype)} Id;"
        self.fields: Fields = [
            *(out, g, indices, k, g_stride, index_stride, outer, n, inner, *self.tile, *tiles),
            *Axes.of(replaced(g.shape, dim), g_rows, index_rows).fields,
        ]
        job.bad_index = f"topk_grad: an index is out of range: it must be in [0, {n - 1}]"

    def source(self, **flags: int) -> Source:
        return source("topk_grad", *self._types, operands=2, **flags)
