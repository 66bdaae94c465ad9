"""rope: rotary position embedding. Each pair of features (a, b) turns by an angle set by the position.

    y[a] = x[a] cos[a] - x[b] sin[a]        dx[a] = g[a] cos[a] + g[b] sin[b]
    y[b] = x[b] cos[b] + x[a] sin[b]        dx[b] = g[b] cos[b] - g[a] sin[a]

Give the pair an axis of size 2, call flipping that axis `swap`, and fold the minus sign into `sin`:

    y = x cos + swap(x) sin                 dx = g cos + swap(g sin)

Each is the other's transpose, so `rope` and `rope_grad` are one routine with a flag.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes, integers
from minigrad.memory.copying import from_data
from minigrad.methods.publish import public
from minigrad.ops.common import checked_ids, positions, require_floating, require_ids, wide
from minigrad.ops.define import IDS, Context, Meta, Sample, Tensor, apply, composite
from minigrad.ops.indexing import add_rows, take_rows
from minigrad.ops.views import cat

POSITION_LIMIT = 2**62  # without tables


@public
def rope(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    pairing: str = "adjacent",
    rotary_dim: int | None = None,
    time_major: bool = False,
    base: float = 10000.0,
) -> Any:
    """Rotate [B, S, H, D] tensors ([S, B, H, D] with `time_major`). Returns a tensor for `q` alone, else a tuple.

    A pair is (2i, 2i + 1) for "adjacent" and (i, i + D/2) for "half". Without `sin` and `cos` tables, pair i
    turns by position * base^(-2i/D). `rotary_dim` rotates only that many leading features.
    """
    given = [q, *(x for x in (k, v) if x is not None)]
    rotated = apply("rope", sin, cos, position_ids, *given, options=Options.of(pairing, rotary_dim, time_major, base))
    return rotated[0] if len(given) == 1 else rotated


def rope_grad(
    *gs: Tensor,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    pairing: str = "adjacent",
    rotary_dim: int | None = None,
    time_major: bool = False,
    base: float = 10000.0,
) -> Any:
    """The gradients of q, k and v, from those of `rope`'s results. It takes `rope`'s keywords."""
    if not 1 <= len(gs) <= 3:
        raise TypeError(f"rope_grad: expected one to three gradients, got {len(gs)}")
    rotated = apply("rope_grad", sin, cos, position_ids, *gs, options=Options.of(pairing, rotary_dim, time_major, base))
    return rotated[0] if len(gs) == 1 else rotated


class Options(NamedTuple):
    pairing: str = "adjacent"
    rotary_dim: int | None = None
    time_major: bool = False
    base: float = 10000.0

    @staticmethod
    def of(pairing: str, rotary_dim: int | None, time_major: bool, base: float) -> Options:
        if not isinstance(base, numbers.Real):
            raise TypeError(f"rope: base must be a number, got {type(base).__name__}")
        width = None if rotary_dim is None else integers("rope", [[rotary_dim]])[0]
        return Options(pairing, width, bool(time_major), float(base))

    def sizes(self, x: Any) -> tuple[int, int, int]:
        """The batch size, the sequence length and the number of features that turn."""
        batch, length = x.shape[1::-1] if self.time_major else x.shape[:2]
        return batch, length, (x.shape[3] if self.rotary_dim is None else self.rotary_dim)

    @property
    def pair_axis(self) -> int:
        return 4 if self.pairing == "adjacent" else 3

    def paired(self, x: Tensor, pairs: int) -> Tensor:
        """The last of four axes as two: the pairs, and their members (one, in a table of D/2 entries)."""
        members = x.shape[3] // pairs if pairs else 2
        return x.reshape(*x.shape[:3], *((pairs, members) if self.pairing == "adjacent" else (members, pairs)))

    def arranged(self, rows: Tensor) -> Tensor:
        """Table rows [B or 1, S, W], ready to broadcast over the heads."""
        return (rows.transpose(0, 1) if self.time_major else rows).unsqueeze(2)


def _infer_meta(sin: Meta | None, cos: Meta | None, ids: Meta | None, *xs: Meta, options: Options) -> tuple[Meta, ...]:
    q = xs[0]
    for x in xs:
        require_floating("rope", input=x)
        if x.ndim != 4:
            raise ValueError(f"rope: inputs must have four axes, [B, S, H, D], got shape {x.shape}")
        if (x.shape[:2], x.shape[3], x.dtype) != (q.shape[:2], q.shape[3], q.dtype):
            raise ValueError(f"rope: k and v must agree with q in B, S, D and dtype, got {q} and {x}")
    batch, length, width = options.sizes(q)
    if options.pairing not in ("adjacent", "half"):
        raise ValueError(f"rope: pairing must be 'adjacent' or 'half', got {options.pairing!r}")
    if options.rotary_dim is None and width % 2:
        raise ValueError(f"rope: head_dim must be even, got q of shape {q.shape}")
    if width % 2 or not 0 <= width <= q.shape[3]:
        raise ValueError(f"rope: rotary_dim must be even and at most head_dim {q.shape[3]}, got {width}")
    if not 0 < options.base < math.inf:
        raise ValueError(f"rope: base must be positive and finite, got {options.base}")
    if ids is not None:
        require_ids("rope", position_ids=ids)
        if ids.shape not in ((batch, length), (1, length), (length,)):
            raise ValueError(f"rope: position_ids must be [{batch}, {length}], [1, {length}] or [{length}], got {ids}")
    if sin != cos:
        raise ValueError(f"rope: give both sin and cos, of one shape and dtype, or neither; got {sin} and {cos}")
    if sin is not None:
        _check_table(sin, q, options, has_ids=ids is not None)
    return xs


def _check_table(table: Meta, q: Meta, options: Options, *, has_ids: bool) -> None:
    require_floating("rope", sin=table)
    (batch, length, width), shape = options.sizes(q), table.shape
    if table.dtype not in (q.dtype, dtypes.float32):
        own = "" if q.dtype is dtypes.float32 else f"{q.dtype} or "
        raise TypeError(f"rope: tables must be {own}float32, got {table.dtype}")
    fits_heads = table.ndim == 4 and (shape[:2] == (1, 1) or (shape[0] in (1, batch) and shape[2] == 1))
    if table.ndim != 2 and not fits_heads:
        raise ValueError(f"rope: tables must be [P, W], [1, 1, P, W], [1, P, 1, W] or [B, P, 1, W], got {shape}")
    if shape[-1] not in (width, width // 2):
        raise ValueError(f"rope: tables must be {width} or {width // 2} wide, got shape {shape}")
    if not has_ids and table_shape(table)[1] < length:
        raise ValueError(f"rope: tables of shape {shape} are shorter than the sequence of {length}")


def table_shape(table: Meta | Tensor) -> tuple[int, int, int]:
    """Any accepted table as [B or 1, P, W]."""
    shape = table.shape
    return (1, shape[0], shape[1]) if len(shape) == 2 else (shape[0], shape[1] * shape[2], shape[3])


def _row_ids(table: Tensor, ids: Tensor | None, length: int) -> Tensor:
    """For each token, [B or 1, S], its row in the flattened table."""
    tables, count, _ = table_shape(table)
    rows = positions((1, length), 1, table.device) if ids is None else checked_ids(ids, count)
    return rows + positions((tables, 1), 0, table.device) * count


def _look_up(table: Tensor, ids: Tensor | None, length: int) -> Tensor:
    by_batch = table.reshape(table_shape(table))
    return by_batch[:, :length] if ids is None else take_rows(by_batch.flatten(0, 1), _row_ids(table, ids, length))


def frequencies(base: float, width: int) -> np.ndarray:
    """How far each pair turns from one position to the next, in units of 2^-64 of a turn.

    A float32 product of position and frequency is off by 3e-3 at position 131,071. These multiply exactly,
    and integer overflow drops the whole turns.
    """
    turns = [base ** (-i / width) / math.tau for i in range(0, width, 2)]
    return np.array([int(turn % 1 * 2**64) for turn in turns], np.uint64).view(np.int64)


def _angles(q: Tensor, ids: Tensor | None, options: Options) -> Tensor:
    """[B or 1, S, D/2]."""
    _, length, width = options.sizes(q)
    position = positions((1, length), 1, q.device)
    if ids is not None:
        position = checked_ids(ids if ids.ndim == 2 else ids.unsqueeze(0), POSITION_LIMIT)
    phase = position.unsqueeze(2) * from_data(frequencies(options.base, width), dtypes.int64, q.device)
    return phase.to(dtypes.widened(q.dtype)) * (math.tau / 2**64)


def _signs(like: Tensor, options: Options) -> Tensor:
    """-1 for a pair's first member and +1 for its second."""
    return (positions((2,) * 5, options.pair_axis, like.device, dtypes.int32) * 2 - 1).to(dtypes.widened(like.dtype))


def _turning(x: Tensor, options: Options) -> Tensor:
    width = options.sizes(x)[2]
    return options.paired(wide(x[..., :width]), width // 2)


@composite("rope_table_grad")
class RopeTableGrad:
    def infer_meta(*gs_and_xs: Meta, options: Options) -> tuple[Meta, Meta]:
        q = _infer_meta(None, None, None, *gs_and_xs, options=options)[0]
        if gs_and_xs[::2] != gs_and_xs[1::2]:
            raise ValueError("rope_table_grad: each gradient must be followed by an input of its shape")
        return (Meta((*q.shape[:2], options.sizes(q)[2]), dtypes.widened(q.dtype), q.device),) * 2

    def forward(*gs_and_xs: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """The gradients of each token's rows of sin and cos: g swap(x) and g x, summed over all heads."""
        turning = [_turning(x, options) for x in gs_and_xs]
        pairs = list(zip(turning[::2], turning[1::2], strict=True))
        d_sin = [(g * x.flip(options.pair_axis) * _signs(g, options)).sum(2) for g, x in pairs]
        d_cos = [(g * x).sum(2) for g, x in pairs]
        return functools.reduce(Tensor.add, d_sin).flatten(2), functools.reduce(Tensor.add, d_cos).flatten(2)


def _table_gradient(table: Tensor, ids: Tensor | None, rows: Tensor, options: Options) -> Tensor:
    """Add each token's row to the row of the table that it used."""
    tables, count, width = table_shape(table)
    if width != rows.shape[2]:
        rows = options.paired(rows.unsqueeze(2), width).sum((2, options.pair_axis))
    rows = rows.transpose(0, 1) if options.time_major else rows
    row_ids = _row_ids(table, ids, rows.shape[1]).expand(rows.shape[:2])
    return add_rows(rows, row_ids, count=tables * count).reshape(table.shape)


@composite("rope", infer_meta=_infer_meta, skips_unused=True)
class Rope:
    def forward(
        sin: Any, cos: Any, ids: Tensor | None, *xs: Tensor, options: Options, transposed: bool = False
    ) -> tuple[Tensor, ...]:
        _, length, width = options.sizes(xs[0])
        if sin is None:
            angles = _angles(xs[0], ids, options)
            sin, cos = angles.sin(), angles.cos()
        else:
            sin, cos = _look_up(sin, ids, length), _look_up(cos, ids, length)
        sin, cos = (options.paired(options.arranged(rows), width // 2) for rows in (sin, cos))
        sin = sin * _signs(xs[0], options)
        if transposed:
            sin = sin.flip(options.pair_axis)

        def rotate(x: Tensor) -> Tensor:
            pairs = _turning(x, options)
            turned = (pairs * cos + pairs.flip(options.pair_axis) * sin).flatten(3).to(x.dtype)
            return turned if width == x.shape[3] else cat([turned, x[..., width:]], 3)

        return tuple(map(rotate, xs))

    def backward(ctx: Context, *gs: Tensor | None, transposed: bool = False) -> list[Tensor | None]:
        """dx is g, turned back by the same angles"""
        (sin, cos, ids, *xs), options = ctx.inputs, ctx.attrs["options"]
        found: dict[int, Tensor] = {}
        if wanted := {i: g for i, g in enumerate(gs, 3) if g is not None and ctx.needs[i]}:
            dxs = apply("rope" if transposed else "rope_grad", sin, cos, ids, *wanted.values(), options=options)
            found.update(zip(wanted, dxs, strict=True))
        if any(ctx.needs[:2]):
            pairs = [(x, g) if transposed else (g, x) for g, x in zip(gs, xs, strict=True) if g is not None]
            rows = apply("rope_table_grad", *itertools.chain(*pairs), options=options)
            found.update((i, _table_gradient(ctx.inputs[i], ids, rows[i], options)) for i in (0, 1) if ctx.needs[i])
        return [found.get(i) for i in range(len(ctx.needs))]

    def flops(sin: Meta | None, cos: Meta | None, ids: Meta | None, *xs: Meta, options: Options) -> int:
        """Two products and a sum for each feature that turns."""
        return sum(3 * math.prod(x.shape[:3]) * options.sizes(x)[2] for x in xs)

    def saves(needs: tuple[bool, ...]) -> range:
        """The tables and the positions. Only the tables' gradients need q, k and v too."""
        return range(len(needs) if any(needs[:2]) else 3)

    samples = [
        Sample(None, None, None, (1, 3, 2, 4), (1, 3, 1, 4), (1, 3, 1, 4), options=Options("half")),
        Sample((3, 4), (3, 4), IDS, (2, 2, 1, 4), options=Options()),
    ]


@composite("rope_grad", infer_meta=_infer_meta, skips_unused=True, flops=Rope.flops, saves=Rope.saves)
class RopeGrad:
    forward = functools.partial(Rope.forward, transposed=True)
    backward = functools.partial(Rope.backward, transposed=True)
