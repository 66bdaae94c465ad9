"""Generators and distributions. Frequencies are compared with their formulas, within five standard deviations."""

import copy
import math

import numpy as np
import pytest
from helpers import NOT_ON_XPU

import minigrad as mg

N = 4000
WEIGHTS = np.array([0, 1, 0, 6, 3, 0], np.float32)


def assert_shares(draws, expected):
    shares = np.bincount(draws.numpy().ravel().astype(int), minlength=len(expected)) / draws.numel()
    assert (abs(shares - expected) <= 5 * np.sqrt(expected * (1 - expected) / draws.numel())).all(), shares


def draws_of(generator):
    x, options = mg.ones(5), {"generator": generator}
    made = [mg.rand(5, **options), mg.randn(5, **options), mg.randint(99, (5,), **options), mg.randperm(9, **options)]
    filled = [x.clone().normal_(**options), x.clone().uniform_(**options), x.clone().exponential_(**options)]
    others = [mg.normal(x, 2, **options), x.multinomial(3, **options), mg.bernoulli(x / 2, **options)]
    return [y.tolist() for y in made + filled + others]


def test_a_generator_is_a_stream_of_its_own(device):
    generator, untouched = mg.Generator().manual_seed(7), mg.rand(3).tolist()
    mg.manual_seed(0)
    first, state, twin = draws_of(generator), generator.get_state(), copy.deepcopy(generator)
    second = draws_of(generator)
    assert mg.rand(3).tolist() == untouched
    assert first != second == draws_of(generator.set_state(state)) == draws_of(twin)
    assert draws_of(generator.manual_seed(7)) == first
    assert generator.initial_seed() == 7


def test_rng_state():
    state, first = mg.get_rng_state(), mg.rand(4).tolist()
    assert mg.rand(4).tolist() != first
    mg.set_rng_state(state)
    assert mg.rand(4).tolist() == first


@NOT_ON_XPU
def test_multinomial(device):
    p, rows = WEIGHTS / 10, mg.tensor(WEIGHTS).expand(N, -1)
    assert_shares(rows.multinomial(1), p)
    assert_shares(rows[0].multinomial(N, replacement=True), p)
    assert_shares(mg.stack([rows[0], rows[0].flip(0) * 1e-30]).multinomial(N, True)[1], p[::-1])
    first, second, third = rows.multinomial(3).unbind(1)
    assert_shares(first, p)
    assert_shares(second, p * ((p / (1 - p)).sum() - p / (1 - p)))
    assert (first + second + third == 1 + 3 + 4).all()


@NOT_ON_XPU
def test_other_distributions(device):
    x = mg.empty(N)
    assert_shares(mg.bernoulli(x + 0.2), np.array([0.8, 0.2]))
    assert_shares(x.bool().bernoulli_(0.9), np.array([0.1, 0.9]))
    assert_shares(mg.randint_like(x, 1, 3), np.array([0, 0.5, 0.5]))
    assert_shares(x.clone().uniform_(1, 3).floor(), np.array([0, 0.5, 0.5]))
    assert x.bfloat16().uniform_(1, 3).max() < 3
    assert_shares(x.clone().exponential_(2) > 1, np.array([1 - math.exp(-2), math.exp(-2)]))
    for normal in (x.clone().normal_(5, 2), mg.normal(5, 2, (N,)), mg.normal(x + 5, 2), mg.normal(5, x + 2)):
        assert_shares(normal > 7, np.array([0.8413, 0.1587]))
    order = mg.randperm(N)
    assert sorted(order.tolist()) == list(range(N))
    assert_shares(order[: N // 4] < N // 2, np.array([0.5, 0.5]))


@NOT_ON_XPU
def test_compiled_sampling_gives_the_eager_draws(device):
    generator, weights = mg.Generator(), mg.tensor(WEIGHTS)

    def sample(weights):
        return mg.cat([weights.multinomial(1, generator=generator), weights.multinomial(8, True, generator=generator)])

    compiled, runs = mg.compile(sample), []
    for function in (sample, compiled):
        generator.manual_seed(1)
        runs.append([function(weights).tolist() for _ in range(3)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
    with pytest.raises(IndexError):
        compiled(weights * 0).tolist()


@pytest.mark.parametrize("weights", [[0.0, 0], [1, -1.0], [-1.0, -1], [1, math.nan], [1, math.inf]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weights must be finite"):
        mg.tensor([[1, 1], weights]).multinomial(1)
