"""Plain float64 formulas for the larger ops. They share no code with the library."""

import math
from functools import partial

import numpy as np

erf = np.vectorize(math.erf, otypes=[float])


def silu(x):
    return x / (1 + np.exp(-x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(x / math.sqrt(2))) / 2


def softmax(x, axis=-1):
    e = np.exp(x)
    return e / e.sum(axis, keepdims=True)


def norm(x, weight, bias=0.0, *, centre):
    axes = tuple(range(-weight.ndim, 0))
    x = x - x.mean(axes, keepdims=True) if centre else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-3) * weight + bias


def attention(q, k, v, mask=None, *, causal=False, keep=1.0):
    k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]))
    if mask is not None:
        weights = weights * (mask if mask.dtype == bool else np.exp(mask))
    if causal:
        weights = weights * np.tri(*weights.shape[-2:])
    total = weights.sum(-1, keepdims=True)
    return (weights / np.where(total == 0, 1, total) * keep) @ v


def rope(x, sin=None, cos=None, ids=None, *, pairing="adjacent", width=None, time_major=False, base=1e4, back=False):
    x = x.swapaxes(0, 1) if time_major else x
    y, width = x.copy(), x.shape[3] if width is None else width
    i = np.arange(width // 2)
    a, b = (2 * i, 2 * i + 1) if pairing == "adjacent" else (i, i + width // 2)
    for n, s in np.ndindex(*x.shape[:2]):
        position = s if ids is None else np.broadcast_to(ids, x.shape[:2])[n, s]
        if sin is None:
            angle = position * base ** (-2 * i / width)
            (sin_a, sin_b), (cos_a, cos_b) = [np.sin(angle)] * 2, [np.cos(angle)] * 2
        else:
            rows = ((t if t.ndim == 2 else t[n % len(t)].reshape(-1, t.shape[3]))[position] for t in (sin, cos))
            (sin_a, sin_b), (cos_a, cos_b) = ((row[a], row[b]) if len(row) == width else (row, row) for row in rows)
        sin_a, sin_b = (-sin_b, -sin_a) if back else (sin_a, sin_b)
        y[n, s][:, a] = x[n, s][:, a] * cos_a - x[n, s][:, b] * sin_a
        y[n, s][:, b] = x[n, s][:, b] * cos_b + x[n, s][:, a] * sin_b
    return y.swapaxes(0, 1) if time_major else y


def topk(x, k, axis, largest=True):
    """By each element's place among the distinct values, where NaNs count as one value, and so do zeros."""
    level = np.unique(x, return_inverse=True, equal_nan=True)[1].reshape(x.shape)
    order = np.argsort(-level if largest else level, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def topk_grad(g, indices, shape, axis):
    result = np.zeros(shape, g.dtype)
    np.put_along_axis(result, indices, g, axis)
    return result


def scramble(x):
    """In Python's integers."""
    x %= 2**32
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return x ^ x >> 16


@partial(np.vectorize, otypes=[np.int64])
def draw_key(counter):
    low = scramble(int(counter))
    high = scramble((int(counter) >> 32) + low)
    return (high * 2**32 + scramble(low + high) + 2**63) % 2**64 - 2**63


@partial(np.vectorize, otypes=[float])
def uniform(key, position):
    key, position = int(key), int(position)
    return (scramble(scramble(position + key) ^ ((key >> 32) + (position >> 32))) >> 8) / 2**24


def kept(key, shape, p):
    return (uniform(key, np.arange(math.prod(shape)).reshape(shape)) >= p) / (1 - p)


def finite_gradient(function, inputs, which, upstream):
    """Central differences of sum(function(inputs) * upstream)."""
    gradient = np.zeros(inputs[which].shape)
    for position in np.ndindex(gradient.shape):
        for sign in (1, -1):
            moved = [x.copy() for x in inputs]
            moved[which][position] += sign * 1e-5
            gradient[position] += sign * (function(*moved) * upstream).sum() / 2e-5
    return gradient


def levels_and_scales(groups, bits):
    """It divides in the dtype of `groups`, since that decides where a tie falls."""
    scale = np.abs(groups).max(-1) / (2 ** (bits - 1) - 1)
    levels = (groups / scale[..., None]).astype(np.float64)
    return np.trunc(levels + np.copysign(0.5, levels)), scale


def quantized(w, bits, group_size=None):
    """What a matrix becomes."""
    levels, scale = levels_and_scales(w.reshape(len(w), -1, group_size or w.shape[1]), bits)
    return (levels * scale[..., None]).reshape(w.shape)
