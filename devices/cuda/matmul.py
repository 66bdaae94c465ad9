"""A compiled step's matrix products: how their operands are laid out, and which of cuBLASLt's algorithms run them.

The fast algorithms need rows of halves that start on multiples of 16 bytes, and are a multiple of that long. With a
vocabulary of 50,257 the others take seven times as long. So a large product's rows are padded, and it is cut into an
aligned part and a sliver.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from minigrad.base import dtypes
from minigrad.base.meta import Meta, replaced
from minigrad.compiler.backend import Address
from minigrad.compiler.graph import Node
from minigrad.compiler.loops import ExternCall, Operand
from minigrad.devices.cuda import cublas
from minigrad.devices.cuda.tuning import Work, fastest

LARGE_FLOPS, TUNED_ALGORITHMS = 2e9, 8  # a product this large has that many algorithms timed
UNIT = cublas.ALIGNMENT // 2  # in halves


def batches_agree(node: Node) -> bool:
    """Is each operand one matrix, or a whole batch? Anything between has no single batch stride."""
    count = math.prod(node.outputs[0].meta.shape[:-2])
    return all(math.prod(var.meta.shape[:-2]) in (1, count) for var in node.operands)


def matrices(operand: Operand, result: Meta) -> Any:
    return cublas.describe(operand.meta.shape, operand.strides, result.shape[:-2])


def _is_large(a: Meta, result: Meta) -> bool:
    return 2 * result.numel * a.shape[-1] >= LARGE_FLOPS


def _is_cut(a: Meta, result: Meta) -> bool:
    return _is_large(a, result) and a.dtype in dtypes.HALVES and result.ndim == 2


def row_pitch(node: Node, meta: Meta) -> int:
    length = meta.shape[-1]
    return -(-length // UNIT) * UNIT if _is_cut(node.metas[0], node.outputs[0].meta) and length > UNIT else length


def _cut(x: Operand, axis: int) -> Iterator[Operand]:
    """The sliver, then the aligned part."""
    sliver = x.meta.shape[axis] % UNIT
    aligned = x.meta.shape[axis] - sliver
    for length, first in ((sliver, aligned), (aligned, 0)):
        yield x._replace(
            meta=x.meta.with_shape(replaced(x.meta.shape, axis, length)), offset=x.offset + first * x.strides[axis]
        )


def pieces(out: Operand, a: Operand, b: Operand, *addend: Operand) -> list[tuple[Operand, ...]]:
    """Products that make this one, if run in order. Where the sum is cut, each of its two parts is rounded."""

    def is_odd(x: Operand, axis: int) -> bool:
        return x.strides[axis] == 1 and x.meta.shape[axis] % UNIT > 0 and x.meta.shape[axis] > UNIT

    if not addend and _is_cut(a.meta, out.meta) and all(max(x.strides) % UNIT == 0 for x in (out, a, b)):
        if is_odd(out, 1):
            return [each for x, y in zip(_cut(out, 1), _cut(b, 1), strict=True) for each in pieces(x, a, y)]
        if is_odd(a, 0):
            return [each for x, y in zip(_cut(out, 0), _cut(a, 0), strict=True) for each in pieces(x, y, b)]
        if is_odd(a, 1) or is_odd(b, 0):
            sliver, aligned = zip(_cut(a, 1), _cut(b, 0), strict=True)
            return [(out, *sliver), (out, *aligned, out)]
    return [(out, a, b, *addend)]


class Products:
    """Those of one step. Equal ones share what cuBLASLt prepares."""

    def __init__(self, address: Address) -> None:
        self._address, self._launchers = address, functools.cache(_launchers)

    def work(self, call: ExternCall) -> Work:
        works = [self._piece(*piece) for piece in pieces(*call.results, *call.inputs)]

        def start(workspace: int) -> None:
            for work in works:
                work.start(workspace)

        return Work(start, max(work.workspace for work in works))

    def _piece(self, out: Operand, a: Operand, b: Operand, *addend: Operand) -> Work:
        addresses = [*map(self._address, (out, a, b, *addend))]
        problem = cublas.Problem(
            *(matrices(a, out.meta), matrices(b, out.meta), out.meta.shape, a.meta.shape[-1], out.strides[-2]),
            *(a.meta.dtype, out.meta.dtype),
            alignments=(math.gcd(addresses[1], cublas.ALIGNMENT), math.gcd(addresses[2], cublas.ALIGNMENT)),
            addend=None if not addend else "matrix" if addend[0].strides[0] else "bias",
            out_alignment=math.gcd(addresses[0], cublas.FULL_ALIGNMENT),
        )

        def way(start: Callable[..., None], size: int) -> Callable[[], Work]:
            return lambda: Work(lambda workspace: start(workspace, *addresses), size)

        found = self._launchers(problem, TUNED_ALGORITHMS if _is_large(a.meta, out.meta) else 1)
        return fastest(f"{problem} {cublas.version()}", [way(*each) for each in found])


def _launchers(problem: cublas.Problem, count: int) -> list[tuple[Callable[..., None], int]]:
    product = cublas.Product(problem)
    return [(product.launcher(algorithm), algorithm.workspace) for algorithm in product.algorithms(count)]
