"""The matmul of products.py, with nothing after it but a store."""

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores, Tile, in_registers
from minigrad.devices.xpu.launch import call, fill, register
from minigrad.devices.xpu.products import carries, multiply, tiles_for


@call
def matmul(cores: Cores, a: XpuArray, b: XpuArray, out: XpuArray, *, wide: bool = False) -> None:
    def store(tile: Tile, sums: np.ndarray) -> None:
        tile.store(out[..., None, :, None], sums.reshape(tile.cores, *tile.shape[:-1], 1))

    if not a.shape[-1]:
        return fill(cores, out)
    multiply(cores, a, b, out, tiles_for(out.shape[-2], out.shape[-1], in_registers(out.dtype).itemsize), store)


register("matmul", matmul, "always", carries=carries)
