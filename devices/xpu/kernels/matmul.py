"""C[..., M, N] = A[..., M, K] B[..., K, N].

A core keeps one tile of C in local memory, and walks along K with a tile of A and one of B. So A is read once for
each column of tiles, and B once for each row of them. An operand that is read often is first copied to scratch.
"""

import math

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, in_registers
from minigrad.devices.xpu.launch import fill, kernel, move

WORTH_STAGING = 3  # reads; fewer do not repay the copy


@kernel("always")
def matmul(cores: Cores, a: XpuArray, b: XpuArray, out: XpuArray, *, wide: bool = False) -> None:
    (*batch, m, n), k, total = out.shape, a.shape[-1], in_registers(out.dtype)
    if not k:
        return fill(cores, out)
    # Half of local memory holds the sums. The other half holds a step's operands, and in the end the rounded result.
    half = max(1, cores.room(extra=total.itemsize) // 2)
    longest = max(1, half // 4)
    rows = min(m, longest, max(math.isqrt(half), half // n))
    columns = min(n, longest, half // rows)
    depth = max(1, (cores.local_bytes - rows * columns * total.itemsize) // ((rows + columns) * a.itemsize))
    ones = [1] * len(batch)
    with cores.scope() as scratch:

        def staged(x: XpuArray, reads: int) -> XpuArray:
            if reads < WORTH_STAGING:
                return x
            move(cores, x, copy := scratch(x.shape, x.dtype))
            return copy

        a, b = staged(a, -(-n // columns)), staged(b, -(-m // rows))
        a, b = a[..., None, :], b.transpose(*range(b.ndim - 2), -1, -2)[..., None, :, :]
        for tile in cores.tiles((*batch, m, n, k), (*ones, rows, columns, k)):
            sums = tile.local(tile.shape[-3:-1], total)
            for step in tile.steps((*ones, rows, columns, depth)):
                left, right = (step.load(x).reshape(tile.cores, -1, step.shape[-1]) for x in (a, b))
                sums += np.matmul(left, right.swapaxes(1, 2))
            tile.store(out[..., None], sums.reshape(tile.cores, *tile.shape[:-1], 1))
