"""Core programs for two whole layers: a layer norm with its additions, and a product with quantized weights."""

import math
from typing import Any

import numpy as np

from minigrad.devices.xpu.array import XpuArray
from minigrad.devices.xpu.cores import Cores
from minigrad.devices.xpu.launch import kernel


@kernel("never")
def fused_layer_norm(cores: Cores, x: XpuArray, *operands: Any, eps: float, alpha: float) -> None:
    """A core takes a row. It writes h, and reads that back for the mean, the variance and y, so any width fits."""
    weight, norm_bias, bias, residual, y, h = operands  # the first four may be None
    width = x.shape[-1]
    for tile in cores.tiles(x.shape, (*[1] * (x.ndim - 1), width)):
        mean, variance = (tile.local([1] * x.ndim, np.float32) for _ in range(2))
        size = cores.room(x, bias or weight, residual or norm_bias, extra=8)
        for step in tile.steps(size):
            total = step.load(x) if bias is None else step.load(x) + step.load(bias)
            step.store(h, total if residual is None else total + np.float32(alpha) * step.load(residual))
        for step in tile.steps(size):
            mean += step.load(h).sum(-1, keepdims=True) / width
        for step in tile.steps(size):
            variance += np.square(step.load(h) - mean).sum(-1, keepdims=True) / width
        for step in tile.steps(size):
            normal = (step.load(h) - mean) / np.sqrt(variance + np.float32(eps))
            normal = normal if weight is None else normal * step.load(weight)
            step.store(y, normal if norm_bias is None else normal + step.load(norm_bias))


@kernel("always")
def weight_only_linear(cores: Cores, x: XpuArray, q: XpuArray, scale: XpuArray, bias: Any, out: XpuArray) -> None:
    """A core keeps a tile of the result, and walks along the bytes of its rows of q, which it unpacks in registers."""
    (n, length), k, parts = q.shape, x.shape[-1], 1 if q.dtype == np.int8 else 2
    scale, ones = scale[:, None] if scale.ndim == 1 else scale, [1] * (x.ndim - 1)
    rows = min(x.shape[-2], 4) if x.ndim > 1 else 1
    columns = max(1, min(n, math.isqrt(cores.local_bytes) // 8))
    depth = max(1, (cores.local_bytes - 12 * rows * columns) // (columns + 4 * parts * (rows + columns)))
    leading = [*ones[1:], rows][: len(ones)]
    for tile in cores.tiles((*out.shape, length), (*leading, columns, length)):
        sums = tile.local((*tile.shape[:-1], 1), np.float32)
        for step in tile.steps((*leading, columns, depth)):
            packed = step.load(q).astype(np.int32).reshape(tile.cores, *ones, *step.shape[-2:])
            for part in range(parts):
                level = packed if parts == 1 else ((packed >> 4 * part & 15) ^ 8) - 8
                column = step.index(-1) + part * length
                factor = step.gather(scale, [step.index(-2), column // (k // scale.shape[1])], column < k)
                inputs = step.gather(x, [*map(step.index, range(len(ones))), column], column < k)
                sums += (inputs * (level.astype(np.float32) * factor)).sum(-1, keepdims=True)
        sums = sums if bias is None else sums + tile.load(bias[:, None]).reshape(tile.cores, *ones, -1, 1)
        tile.store(out[..., None], sums)
