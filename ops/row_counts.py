"""Preparing a call for a new row count, from the same call on fewer rows and on more.

An expert gets 300 tokens at one step and 420 at the next. Dispatch prepares both calls of its `gelu`, and finds that
they differ only in that count. A later call on 377 rows then takes their decisions with its own count, and is neither
checked nor stored. That is what preparing it would give, because the ops here treat all rows alike, and their kernels
accept whole ranges of sizes. So no result depends on which counts came before.
"""

import functools
from typing import Any, NamedTuple

from minigrad.base import DType, Meta, Shape
from minigrad.core import DEVICES, OPS, Call
from minigrad.core.prepare import MAX_PREPARED, Prepared
from minigrad.plugins.kernel import ReadsSizes

FEWEST_ROWS = 16
_MODE_ITEMS, _TENSOR_ITEMS, _NUMBER_ITEMS = 5, 5, 2  # in the key that dispatch makes
_BY_ROWS = """linear linear_grad autocast_linear matmul relu silu silu_grad gelu gelu_grad dropout rms_norm layer_norm
norm_grad softmax log_softmax cross_entropy cross_entropy_grad add_rows sum_rows mixed_add mixed_mul scaled_rows_grad"""
#: The tensor whose first axis counts the rows, for each op that is neither elementwise nor a reduction.
COUNTED_BY = dict.fromkeys(_BY_ROWS.split(), 0) | {"take_rows": 1, "put_rows": 1, "index_add": 1}
_Counted = tuple[int, Shape, DType, str]  # a position, and all of its Meta but the row count


class _Range(NamedTuple):
    fewest: int
    most: int
    sample: Prepared
    # The sample's outputs and inputs whose first size is its row count:
    outputs: list[_Counted]
    inputs: list[_Counted]


class PreparedByRows(dict[Any, Prepared]):
    """An op's table of prepared calls, which also answers for the row counts between those that it has stored."""

    def __init__(self, counted_by: int) -> None:
        self._counted_by = counted_by
        self._ranges: dict[Any, _Range] = {}

    def _without_rows(self, key: tuple[Any, ...]) -> tuple[int, Any]:
        """The row count, or else 0, and the rest of the key. A range of counts spans less than a factor of two."""
        shapes, at, end = [], _MODE_ITEMS, len(key)
        while at < end and type(key[at]) is not str:  # which is the first attribute's name
            if type(key[at]) is tuple:
                shapes.append(at)
                at += _TENSOR_ITEMS
            else:
                at += _NUMBER_ITEMS
        first = key[shapes[self._counted_by]][:1] if len(shapes) > self._counted_by else ()
        if not first or first[0] < FEWEST_ROWS:
            return 0, None
        rest = [*key, first[0].bit_length()]
        for at in shapes:
            if key[at][:1] == first:
                rest[at] = ..., key[at][1:]
        return first[0], tuple(rest)

    def __setitem__(self, key: Any, prepared: Prepared) -> None:
        super().__setitem__(key, prepared)
        rows, rest = self._without_rows(key)
        if len(self._ranges) >= MAX_PREPARED:
            self._ranges.clear()
        if (known := self._ranges.get(rest)) and _decisions(_resized(known, rows)) == _decisions(prepared):
            self._ranges[rest] = known._replace(fewest=min(known.fewest, rows), most=max(known.most, rows))
        elif rows:
            outputs, inputs = _counted(prepared.call.metas, rows), _counted(prepared.input_metas, rows)
            self._ranges[rest] = _Range(rows, rows, prepared, outputs, inputs)

    def __missing__(self, key: Any) -> Prepared | None:
        rows, rest = self._without_rows(key)
        known = self._ranges.get(rest)
        return _resized(known, rows) if known and known.fewest < rows < known.most else None


def _resized(known: _Range, rows: int) -> Prepared:
    old, before = known.sample, known.sample.call
    call = Call(before.op, before.kernel, before.attrs, _with_rows(before.metas, known.outputs, rows))
    if before.kernel is None or type(before.run) is ReadsSizes:
        call.run, call.array_type, call.is_quiet = before.run, before.array_type, before.is_quiet
    call.is_trusted = before.is_trusted
    ways = old.is_single, old.layout, old.casts, old.is_decomposed, old.is_taped, old.tapes_parts
    input_metas = _with_rows(old.input_metas, known.inputs, rows) if known.inputs else old.input_metas
    return Prepared(call, *ways, input_metas, old.unsaved, old.saves_outputs, old.outside)


def _counted(metas: tuple[Any, ...], rows: int) -> list[_Counted]:
    return [(i, x.shape[1:], x.dtype, x.device.type) for i, x in enumerate(metas) if x and x.shape[:1] == (rows,)]


def _with_rows(metas: tuple[Any, ...], counted: list[_Counted], rows: int) -> tuple[Any, ...]:
    resized = [*metas]
    for i, row, dtype, device in counted:
        resized[i] = _meta(rows, row, dtype, device)
    return tuple(resized)


@functools.lru_cache(1024)  # an expert's ops share their Metas, so the garbage collector has less to look at
def _meta(rows: int, row: Shape, dtype: DType, device: str) -> Meta:
    return Meta((rows, *row), dtype, DEVICES[device])


def _decisions(x: Prepared) -> tuple[Any, ...]:
    """All that could depend on the row count."""
    return x.call.kernel, x.call.attrs, x.call.metas, x.layout, x.input_metas, x.outside


for _op in OPS.values():
    if _op.kind in ("elementwise", "reduction") or _op.name in COUNTED_BY:
        vars(_op)["prepared"] = PreparedByRows(COUNTED_BY.get(_op.name, 0))
