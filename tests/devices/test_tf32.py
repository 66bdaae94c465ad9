"""`allow_tf32` reaches every product that is called while it is on, and no other."""

import numpy as np
import pytest
from helpers import array

import minigrad as mg
from minigrad.nn import functional as F

on_gpu = pytest.mark.devices("cuda")


@pytest.fixture(autouse=True)
def exact_again():
    yield
    allow(False)


def allow(allowed):
    mg.backends.cuda.matmul.allow_tf32 = allowed


def is_tf32(found, exact):
    error = np.linalg.norm(array(found) - exact) / np.linalg.norm(exact)
    assert error < 2e-6 or 5e-5 < error < 2e-3
    return error > 5e-5


@on_gpu
def test_each_call_follows_the_switch(device, mode):
    x, weight, bias, q = mg.randn(512, 256), mg.randn(384, 256), mg.randn(384), mg.randn(2, 128, 64)
    p = np.exp(array(q) @ array(q).mT / 64)
    exact = array(x) @ array(weight).T + array(bias), p / p.sum(-1, keepdims=True) @ array(q)
    both = mode(lambda x, q: (F.linear(x, weight, bias), F.scaled_dot_product_attention(q, q, q, scale=1 / 64)))
    for allowed in (False, False, False, True, True, True, False, True):
        allow(allowed)
        assert [*map(is_tf32, both(x, q), exact)] == [allowed] * 2


@on_gpu
def test_the_switch_inside_a_function_and_before_backward(device, mode):
    x, weight, g = mg.randn(512, 512).requires_grad_(), mg.randn(512, 512), mg.randn(512, 512)

    @mode
    def both(x):
        allow(True)
        quick = F.linear(x, weight)
        allow(False)
        return quick, F.linear(x, weight)

    layer = mode(lambda x: F.linear(x, weight))
    for allowed in (False, True, True, False):
        assert [is_tf32(y, array(x) @ array(weight).T) for y in both(x.detach())] == [True, False]
        y = layer(x)
        allow(allowed)
        assert is_tf32(mg.autograd.grad(y, x, g)[0], array(g) @ array(weight)) == allowed


@on_gpu
def test_large_products_of_odd_sizes(device):
    allow(True)
    x, weight, g = mg.randn(2048, 256).requires_grad_(), mg.randn(4099, 256).requires_grad_(), mg.randn(2048, 4099)

    def both(g):
        y = F.linear(x, weight)
        return y.detach(), *mg.autograd.grad(y, (x, weight), g * 2)

    exact = array(x) @ array(weight).T, 2 * array(g) @ array(weight), 2 * array(g).T @ array(x)
    assert all(map(is_tf32, mg.compile(both)(g), exact))


def test_flipping_back_and_forth_builds_no_more_plans():
    x = mg.randn(4, 4)
    square = mg.compile(lambda x: x @ x)
    for step in range(8):
        allow(step % 2 == 1)
        np.testing.assert_allclose(array(square(x)), array(x) @ array(x), rtol=1e-5, atol=1e-6)
    assert square.compilations == 2


def test_the_switch_may_be_set_inside_a_function_that_must_not_pause():
    @mg.compile(fullgraph=True)
    def square(x):
        y = x @ x
        mg.set_float32_matmul_precision("high")
        return y @ x

    try:
        assert square.explain(mg.eye(2)).launches
        mg.set_float32_matmul_precision("highest")
        assert square(2 * mg.eye(2)).tolist() == [[8, 0], [0, 8]]
        assert mg.backends.cuda.matmul.allow_tf32
    finally:
        mg.set_float32_matmul_precision("highest")
