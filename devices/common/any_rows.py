"""One plan for every row count, for a kernel that treats each row alike, as an activation or a norm does.

Take a norm of `[4, 100, 64]`. Its plan is made for `[8191, 64]`, and ends with the number of rows. The call passes 400
in place of that number, and launches 400 / 8191 as many blocks, rounded up. So does every other call of that width.
"""

import functools
import math
from collections.abc import Callable, Container
from typing import Any

from minigrad.base import Meta
from minigrad.base.errors import checked_metas
from minigrad.core import OPS
from minigrad.devices.common.arguments import Given
from minigrad.devices.common.planned import REMEMBERED, THREADED_BYTES, Job, PlannedKernel
from minigrad.plugins.kernel import ReadsSizes

STAND_IN = 8191  # rows. It is a prime, so that no other size is mistaken for a multiple of it.
MOST_ELEMENTS = 1 << 29  # even twice as many need no offsets of 64 bits
ALIGNMENT = 16  # of every buffer, in bytes, as generated CUDA expects


class AnyRows:
    """The `any_size` of a kernel whose plan is one launch. That launch's last word is the size of its first axis.

    `row_ndim(attrs)` is how many of the last axes make up a row. `shared` are the inputs that all the rows share.
    """

    def __init__(
        self, kernel: Callable[[], PlannedKernel], row_ndim: Callable[[dict[str, Any]], int], shared: Container[int]
    ) -> None:
        self._kernel, self._row_ndim, self._shared = kernel, row_ndim, shared
        self._function = functools.lru_cache(REMEMBERED)(self._plan)

    def __call__(self, *inputs: Meta | None, **attrs: Any) -> Callable[..., Any] | None:
        largest = max(filter(None, inputs), key=lambda x: len(x.shape))
        ndim = largest.ndim - self._row_ndim(attrs)  # of the axes that count the rows
        if not ndim or largest.numel > MOST_ELEMENTS:
            return None
        if not largest.numel:  # only an activation accepts such a call
            return lambda *arrays: largest.device.empty(largest.shape, largest.dtype)
        stand_ins = [*inputs]
        for i, x in enumerate(inputs):
            if x is not None and x.shape and i not in self._shared:
                stand_ins[i] = x.with_shape((STAND_IN, *x.shape[ndim:]))
        function = self._function(tuple(stand_ins), repr(attrs), **attrs)
        return function and ReadsSizes(function, inputs.index(largest), ndim)

    def _plan(self, inputs: tuple[Meta | None, ...], text: str, /, **attrs: Any) -> Callable[..., Any] | None:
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
        address, allocate = kernel.device.backend().address, kernel.device.xp.ndarray
        made, blocks, per_row = [(x.shape[1:], x.dtype.numpy) for x in outputs], launch.blocks, size // STAND_IN

        def run(largest: int, ndim: int, *arrays: Any) -> Any:
            leading, given, copies, results = arrays[largest].shape[:ndim], [], [], []
            for x in arrays:
                if x is not None:
                    if (at := address(x)) % ALIGNMENT or not x.flags.c_contiguous:
                        copies.append(x.copy())
                        at = address(copies[-1])
                    given.append(at)
            for row, dtype in made:
                results.append(out := allocate(leading + row, dtype))
                given.append(address(out))
            rows = math.prod(leading)
            given += rows * per_row, -(-rows * blocks // STAND_IN)
            starts[2 * arrays[largest].nbytes >= THREADED_BYTES](given)
            return results if len(results) > 1 else out

        return run
