"""Seeded random programs over views, elementwise ops, reductions, products, writes and state."""

import math
import random

import minigrad as mg
from minigrad.nn import functional as F

SIZES = (1, 2, 3, 4, 4, 6, 8, 12, 17, 40)


def _shape(rng):
    return tuple(rng.choice(SIZES) for _ in range(rng.randint(1, 3)))


def _factors(rng, count):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count)


def _partner(rng, pool, x):
    """Another value, made to broadcast against x."""
    y = rng.choice([y for y in pool if x.numel() % y.numel() == 0])
    if y.numel() == x.numel():
        return y.reshape(x.shape)
    if y.numel() in x.shape:
        dim = x.shape.index(y.numel())
        return y.reshape([n if d == dim else 1 for d, n in enumerate(x.shape)])
    return y.reshape(1, -1).expand(x.numel() // y.numel(), -1).reshape(x.shape)


def _window(rng, x, dim):
    start = rng.randrange(x.shape[dim])
    return (slice(None),) * dim + (slice(start, rng.randint(start + 1, x.shape[dim]), rng.choice([1, 1, 2, 3])),)


def _written(rng, x, y, dim):
    x, window = x.clone(), _window(rng, x, dim)
    x[window] = y.expand(x.shape)[window] * 0.5
    return x


def _step(rng, pool):
    x = rng.choice(pool[-4:] if rng.random() < 0.7 else pool)
    y, dim = _partner(rng, pool, x), rng.randrange(x.ndim)
    dims = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    small = x.numel() < 3000
    result = rng.choice(
        [
            lambda: rng.choice([mg.tanh, mg.sin, mg.sigmoid, mg.neg, F.silu, F.gelu, mg.erf])(x),
            lambda: x + y,
            lambda: x * y.tanh(),
            lambda: x / (y * y + 1) - 0.25,
            lambda: mg.where(mg.arange(x.shape[-1]) % 3 > 0, x, y),
            lambda: x.clip(-0.7071, 0.9137),
            lambda: x.permute(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape(_factors(rng, x.numel())),
            lambda: x[_window(rng, x, dim)],
            lambda: x.flip(dims),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]) if small and x.ndim < 4 else x,
            lambda: mg.cat([x, y.expand(x.shape)[_window(rng, x, dim)]] * rng.choice([1, 1, 3]), dim) if small else x,
            lambda: x.mean(dims, keepdim=rng.random() < 0.5),
            lambda: x - x.detach().amax(dims, keepdim=True),
            lambda: x.softmax(dim),
            lambda: F.layer_norm(x, x.shape[dim:], eps=0.1),
            lambda: x.mT @ x / x.shape[-2] if x.ndim > 1 and x.shape[-1] < 50 and small else x,
            lambda: x[mg.tensor([rng.randrange(len(x)) for _ in range(3)])] if small else x,
            lambda: _written(rng, x, y, dim),
            lambda: F.dropout(x, 0.3),
        ]
    )()
    return result if result.ndim else result.unsqueeze(0)


def make(seed, dtype=mg.float64):
    """A function, its arguments, and the outside tensors that it reads and overwrites."""
    rng = random.Random(seed)
    mg.manual_seed(seed)
    shape = _shape(rng)
    arguments = [mg.randn(s, dtype=dtype, requires_grad=True) for s in (shape, _shape(rng))]
    state = [mg.randn(s, dtype=dtype) for s in (shape, _factors(rng, math.prod(shape)))]

    def function(*arguments):
        rng = random.Random(seed)
        pool = [*(x.clone() for x in state), *arguments]
        for _ in range(rng.randint(4, 22)):
            pool.append(_step(rng, pool))
        outputs = [pool[-1], *rng.sample(pool, 2)]
        loss = sum((y * (mg.arange(y.numel()) % 5 - 1.5).reshape(y.shape)).mean() for y in [*outputs, *arguments])
        gradients = mg.autograd.grad(loss, arguments)
        for x in state:
            x.copy_(_partner(rng, pool, x).detach().tanh() + x * rng.choice([0, 0.5]))
        return [y.detach() for y in (*outputs, *gradients)]

    return function, arguments, state
