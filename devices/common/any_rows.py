"""One plan for every row count, for a kernel that treats each row alike, as an activation or a norm does.

Take a norm of `[4, 100, 64]`. Its plan is made for `[8191, 64]`, and ends with the number of rows. The call passes 400
in place of that number, and launches 400 / 8191 as many blocks, rounded up. So does every other call of that width.
"""

import functools
import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from minigrad.base import Meta
from minigrad.base.errors import checked_metas
from minigrad.core import OPS
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.planned import REMEMBERED, THREADED_BYTES, Job, PlannedKernel, Start

STAND_IN = 8191  # rows. It is a prime, so that no other size is mistaken for a multiple of it.
ALIGNMENT = 16  # of every buffer, in bytes, as generated CUDA expects


class _Launch(NamedTuple):
    starts: list[Start]  # on one of the CPU's threads, and on all
    outputs: tuple[Meta, ...]
    size: int  # the last argument, for one row
    blocks: Any  # for STAND_IN rows


class AnyRows:
    """The `any_size` of a kernel whose plan is one launch. That launch's last word is the size of its first axis.

    `row_ndim(attrs)` is how many of the last axes make up a row. `shared` are the inputs that all the rows share.
    """

    def __init__(
        self, kernel: Callable[[], PlannedKernel], row_ndim: Callable[[dict[str, Any]], int], shared: Container[int]
    ) -> None:
        self._kernel, self._row_ndim, self._shared = kernel, row_ndim, shared
        self._launch = functools.lru_cache(REMEMBERED)(self._plan)

    def __call__(self, *inputs: Meta | None, **attrs: Any) -> Callable[..., Any] | None:
        largest = max(filter(None, inputs), key=lambda x: len(x.shape))
        leading = largest.shape[: largest.ndim - self._row_ndim(attrs)]
        if not leading or largest.numel >= 2**30:  # such a call may need offsets of 64 bits
            return None
        stand_ins = [*inputs]
        for i, x in enumerate(inputs):
            if x is not None and x.shape and i not in self._shared:
                stand_ins[i] = x.with_shape((STAND_IN, *x.shape[len(leading) :]))
        if (launch := self._launch(tuple(stand_ins), repr(attrs), **attrs)) is None:
            return None
        rows, start = math.prod(leading), launch.starts[2 * largest.nbytes >= THREADED_BYTES]
        sizes = rows * launch.size, -(-rows * launch.blocks // STAND_IN)
        outputs = [(leading + x.shape[1:], x.dtype.numpy) for x in launch.outputs]
        address, allocate = largest.device.backend().address, largest.device.xp.ndarray

        def run(*arrays: Any) -> Any:
            given, copies, results = [], [], []
            for x in arrays:
                if x is not None:
                    if (at := address(x)) % ALIGNMENT or not x.flags.c_contiguous:
                        copies.append(x.copy())
                        at = address(copies[-1])
                    given.append(at)
            for shape, dtype in outputs:
                results.append(out := allocate(shape, dtype))
                given.append(address(out))
            given += sizes
            start(given)
            return results if len(results) > 1 else out

        return run

    def _plan(self, inputs: tuple[Meta | None, ...], text: str, /, **attrs: Any) -> _Launch | None:
        """None unless it is one launch, whose first axis holds the rows. `text` tells 0.0 from -0.0 in the cache."""
        kernel = self._kernel()
        job, outputs = Job(kernel.device), checked_metas(kernel.op, OPS[kernel.op].infer_meta(*inputs, **attrs))
        job.inputs, job.outputs = [x and job.window(x) for x in inputs], [*map(job.window, outputs)]
        assert kernel.run is not None
        launch, *others = kernel.run(job, **attrs)
        *words, size = launch.words
        if others or job.scratches or size is None or size % STAND_IN:
            return None
        job.launches, starts = [launch._replace(words=[*words, Given(-2)], blocks=Given(-1))], []
        for threaded in (False, True):
            job.threaded = threaded
            starts.append(kernel.load(job))
        return _Launch(starts, outputs, size // STAND_IN, launch.blocks)
