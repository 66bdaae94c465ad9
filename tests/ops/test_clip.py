"""clip's whole contract, by kernel and by decomposition."""

import math

import numpy as np
import pytest
from helpers import EVERY_DEVICE, NOT_ON_XPU, SLOW_ON_XPU, array, gradients, leaf
from operands import FLOATS, INTEGERS, Operand, assert_exact, assert_same, draw, launched, pick

import minigrad as mg

pytestmark = EVERY_DEVICE

inf, nan = math.inf, math.nan
SHAPES = [(), (1,), (64,), (1031,), (5, 32), (7, 3), (3, 1, 37), (2, 3, 2, 3, 2, 3, 2, 16)]


class Call:
    def __init__(self, random, dtype, shape, layout):
        def values(shape):
            data = np.asarray(draw(random, shape, dtype))
            if dtype.is_floating_point:  # some on the bounds, and some that are no ordinary numbers
                special = random.choice([nan, inf, -inf, 0.0, 0.5, -0.5], shape)
                data = np.where(random.random(shape) < 0.3, special, data)
            return data

        def bound(number):
            broadcast = tuple(pick(random, (1, size)) for size in shape[random.integers(len(shape) + 1) :])
            return pick(random, [None, number, number, Operand(random, values(broadcast), dtype, layout)])

        self.x, self.g = (Operand(random, values(shape), dtype, layout) for _ in range(2))
        numbers = (-0.5, 0.5) if dtype.is_floating_point else sorted(draw(random, 2, dtype).tolist())
        self.bounds = [*map(bound, numbers)]

    def run(self):
        low, high = (bound() if isinstance(bound, Operand) else bound for bound in self.bounds)
        return mg.clip(self.x(), low, high), mg.ops.clip_grad(self.g(), self.x(), low, high)

    def formula(self):
        x = self.x.values
        low, high = (x if bound is None else getattr(bound, "values", bound) for bound in self.bounds)
        raised = np.maximum(x, low)
        y = raised if self.bounds[1] is None else np.minimum(raised, high)
        return y, np.where((low <= x) & (x <= high), self.g.values, 0)

    def __repr__(self):
        return repr(vars(self))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@SLOW_ON_XPU
def test_random_calls(way, dtype):
    random = np.random.default_rng(dtype.itemsize + len(dtype.name))
    layouts = [None] if way is mg.compile else [None] * 8 + ["contiguous"] * 3 + ["padded"]
    calls = [Call(random, dtype, shape, layout) for shape in SHAPES for layout in layouts]
    assert_exact(calls, way, dtype)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned"])
def test_enough_for_several_threads(way, layout):
    random = np.random.default_rng(0)
    x, g = (Operand(random, (7, 301, 263), mg.float32, layout) for _ in range(2))
    low = Operand(random, (301, 1), mg.float32)
    y, dx = way(lambda: (x().clip(low(), 1), mg.ops.clip_grad(g(), x(), -1, 1)))()
    assert_same(y, np.minimum(np.maximum(x.values, low.values), 1))
    assert_same(dx, np.where(np.abs(x.values) <= 1, g.values, 0))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_example_and_infinite_gradients(way, dtype):
    x = leaf([-2, -1, 0, 1, 2, nan], dtype)
    for g in ([2, 3, -4, 5, 6, 7], [inf, 3, -4, 5, -inf, nan]):
        y, dx = gradients(lambda x: x.clip(-1, 1), [x], mg.tensor(g, dtype), way)
        assert_same(y, [-1, -1, 0, 1, 1, nan])
        assert dx.tolist() == [0, 3, -4, 5, 0, 0]


def test_none_is_no_bound(way):
    def function(x, n):
        return x.clip(), x.clip(min=0), x.clip(max=0), n.clip(), n.clip(min=0), n.clip(max=0), n.clip(-(2**70), 2**70)

    results = way(function)(mg.tensor([inf, -inf]), mg.tensor([2**63 - 1, -(2**63)]))
    top, bottom = 2**63 - 1, -(2**63)
    expected = [inf, -inf], [inf, 0], [0, -inf], [top, bottom], [top, 0], [0, bottom], [top, bottom]
    assert tuple(y.tolist() for y in results) == expected
    assert gradients(mg.clip, [leaf([inf, -inf, nan])], mg.tensor([2.0, 3, 4]), way)[1].tolist() == [2, 3, 0]


def test_number_bounds_round_once(way):
    y, dx = gradients(lambda x: x.clip(max=0.1), [leaf([0.1, 1], mg.bfloat16)], mg.tensor([-3.0, 2]), way)
    assert (y.tolist(), dx.tolist()) == ([0.10009765625] * 2, [-3, 0])
    assert way(mg.clip)(mg.tensor([inf], mg.float16), max=1e9).item() == inf
    assert way(mg.clip)(mg.tensor([inf]), -(10**400), 10**400).item() == inf
    assert way(mg.clip)(mg.tensor([2**62 + 3]), max=2**62 + 1).item() == 2**62 + 1


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_between_floats_give_float32(way, dtype):
    x = mg.arange(40).to(dtype)
    whole, mixed, also_whole = way(lambda x: (x.clip(1, 30), x.clip(1, 30.5), x.clip(1.0, 30.0)))(x)
    assert (whole.dtype, mixed.dtype, also_whole.dtype) == (dtype, mg.float32, mg.float32)
    assert_same(mixed, np.arange(40).clip(1, 30.5))
    assert_same(also_whole, whole)
    assert not mixed.requires_grad


def test_tensor_bounds_and_their_gradients(way):
    """The last two columns cross, so max wins. The expected values are PyTorch's."""
    x, low, high = leaf([[-2.0, 0, 3, 0, 5], [-1, 1, 4, 9, 0]]), leaf([-1.0, -1, -1, 2, 2]), leaf([[1.0]])
    y, dx, d_low, d_high = gradients(mg.clip, [x, low, high], mg.tensor([[1.0, 2, 3, 4, 5], [-6, 7, 8, 9, 10]]), way)
    assert y.tolist() == [[-1, 0, 1, 1, 1], [-1, 1, 1, 1, 1]]
    assert dx.tolist() == [[0, 2, 0, 0, 0], [-6, 7, 0, 0, 0]]
    assert (d_low.tolist(), d_high.tolist()) == ([1, 0, 0, 0, 0], [[39]])
    widened = way(mg.clip)(mg.tensor([5, -5], mg.int32), mg.tensor([[0.5], [-9.0]]), mg.tensor(4.0, device="cpu"))
    assert (widened.tolist(), widened.dtype) == ([[4, 0.5], [4, -5]], mg.float32)


def test_spellings_and_launches(device):
    x = leaf([[-2.0, 0.5], [3.0, 0.0]])
    results = [f(x, -1, 1) for f in (mg.clip, mg.clamp, mg.Tensor.clip, mg.Tensor.clamp)]
    assert [y.tolist() for y in results] == [[[-1, 0.5], [1, 0]]] * 4
    assert launched(lambda: x.T.clip(0, 1)) == {"clip": 1}
    assert launched(lambda: mg.autograd.grad(results[0], x, x.detach())) == {"clip_grad": 1}


def test_empty_and_many_axes(way):
    x = mg.randn([2] * 10)
    empty, many = way(lambda x: (x[:0].clip(0, 1), x.T.clip(0, 1)))(x)
    assert empty.shape == (0, *[2] * 9)
    assert_same(many, array(x).T.clip(0, 1))


def test_bounds_that_broadcast_to_many_axes(way):
    x, low = mg.randn(2, 1, 2, 1, 2, 1, 2, 1, 2), mg.randn(2, 1, 2, 1, 2, 1, 2, 1)
    assert_same(way(mg.clip)(x, low), np.maximum(array(x), array(low)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_zero_on_a_bound_keeps_its_sign(way, dtype):
    results = way(lambda x: (x.clip(0.0, 1), x.clip(-1, -0.0)))(mg.tensor([-0.0, 0.0], dtype))
    assert [np.signbit(array(y)).tolist() for y in results] == [[True, False]] * 2


@NOT_ON_XPU
def test_second_derivatives(device):
    def first_derivatives(*inputs):
        return mg.autograd.grad((mg.clip(*inputs) ** 3).sum(), inputs, create_graph=True)

    inputs = [leaf(data, mg.float64) for data in ([[-2, 0.3, 1.7], [0.1, -0.9, 0.6]], [-1, -0.5, 0.2], 0.8)]
    assert mg.gradcheck(first_derivatives, inputs, atol=1e-4)


def test_errors(way):
    for exception, words, arguments in [
        (ValueError, "NaN", (mg.ones(2), nan)),
        (ValueError, "NaN", (mg.ones(2).long(), None, nan)),
        (ValueError, "must not exceed", (mg.ones(2), 1, 0)),
        (ValueError, "do not broadcast", (mg.ones(2), mg.ones(3))),
        (TypeError, "floating-point or integer", (mg.ones(2).bool(),)),
        (TypeError, "floating-point or integer", (mg.ones(2) * 1j, 0, 1)),
        (TypeError, "floating-point or integer", (mg.ones(2), 1j)),
        (TypeError, "expected a tensor", (mg.ones(2), "0")),
    ]:
        with pytest.raises(exception, match=words):
            way(mg.clip)(*arguments)
