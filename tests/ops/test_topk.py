"""topk's whole contract. The shapes reach each kernel, and the edges between them."""

import math

import formulas
import numpy as np
import pytest
from helpers import EVERY_DEVICE, NOT_ON_XPU, ON_XPU, SLOW_ON_XPU, gradients, leaf
from operands import FLOATS, INTEGERS, Operand, assert_same, by_reference, draw, launched, pick

import minigrad as mg

pytestmark = EVERY_DEVICE

inf, nan = math.inf, math.nan

SHORT = [((37, 1), 1), ((300, 8), 2), ((67, 64), 8), ((5, 64), 64), ((9, 17), 17), ((3, 5, 100), 7), ((6, 512), 16)]
BETWEEN = [
    ((5, 65), 17),
    ((3, 513), 1),
    ((4, 1000), 50),
    ((2, 1024), 1024),
    ((260, 130), 40),
    ((3, 1024), 8),
    ((2, 1025), 9),
]
LONG = [((3, 6400), 50), ((2, 2, 4099), 3), ((1, 70_001), 1), ((1, 140_000), 1000), ((257, 640), 2)]
LARGE_K = [((2, 1025), 1025), ((3, 9000), 4097), ((2, 70_003), 2049)]


def orders(random, shape, dtype):
    """Data that a selection might mistake or be slow on."""
    plain = draw(random, shape, dtype)
    yield "shuffled", plain
    yield "ascending", np.sort(plain)
    yield "descending", np.sort(plain)[..., ::-1]
    yield "constant", np.full(shape, 3)
    yield "few values", random.integers(0, 3, shape)
    yield "periodic", np.broadcast_to(np.arange(shape[-1]) % 64, shape)
    if dtype.is_floating_point:
        yield (
            "special",
            np.where(random.random(shape) < 0.2, random.choice([nan, -nan, inf, -inf, 0.0, -0.0], shape), plain),
        )
    else:
        yield (
            "extremes",
            random.choice(np.array([np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max], dtype.numpy), shape),
        )


class Call:
    def __init__(self, random, dtype, name, data, k, layout):
        self.name, self.k, self.largest = name, k, bool(random.integers(2))
        self.dim = data.ndim - 1 if layout else int(random.integers(data.ndim))
        self.x = Operand(random, np.moveaxis(data, -1, self.dim), dtype, layout)

    def run(self):
        return self.x().topk(self.k, self.dim, self.largest)

    def check(self, found):
        values, indices = formulas.topk(self.x.values, self.k, self.dim, self.largest)
        assert (found.values.dtype, found.indices.dtype) == (self.x.stored.dtype, mg.int64)
        assert_same(found.indices, indices, vars(self))
        assert_same(found.values, values, vars(self))


@ON_XPU
@pytest.mark.parametrize("k", [1, 7, 40, 333])
def test_every_order_through_the_xpus_merges(device, k):
    random = np.random.default_rng(k)
    with mg.xpu.configure(local_bytes=512):
        for dtype in (mg.float32, mg.int8):
            for name, data in orders(random, (2, 333), dtype):
                call = Call(random, dtype, name, data, k, None)
                call.check(call.run())


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("sizes", [SHORT, BETWEEN, LONG, LARGE_K], ids=["short", "between", "long", "large k"])
@SLOW_ON_XPU
def test_random_calls(device, mode, dtype, sizes):
    random, calls = np.random.default_rng(dtype.itemsize + len(dtype.name)), []
    for shape, k in sizes:
        kinds = list(orders(random, shape, dtype))
        is_costly = mode is mg.compile or (device == "xpu" and sizes in (LONG, LARGE_K))
        for name, data in [pick(random, kinds)] if is_costly else kinds:
            calls.append(Call(random, dtype, name, data, k, pick(random, ("contiguous", None))))
    results = mode(lambda: [call.run() for call in calls])()
    for call, found in zip(calls, results, strict=True):
        call.check(found)
    for call in calls[:: 1 if mode is mg.compile else 5] * (device != "xpu"):  # where it would be the CPU's again
        call.check(by_reference(call.run))


@pytest.mark.parametrize("dtype", [mg.float32, mg.int64], ids=str)
@pytest.mark.parametrize(
    ("shape", "k"),
    [((1, 1_200_003), 5), ((1, 600_000), 3000), ((9001, 64), 8), ((50, 9000), 100), ((1, 70_000), 70_000)],
)
@NOT_ON_XPU
def test_enough_for_several_threads(device, dtype, shape, k):
    random = np.random.default_rng(k)
    data = draw(random, shape, dtype) if dtype.is_floating_point else random.integers(-(10**6), 10**6, shape)
    call = Call(random, dtype, "shuffled", data, k, "contiguous")
    call.check(call.run())


@pytest.mark.parametrize("dtype", (*FLOATS, mg.int32, mg.int64), ids=str)
@SLOW_ON_XPU
def test_random_gradients(way, dtype):
    random, calls = np.random.default_rng(dtype.itemsize), []
    shapes = [((5,), 0, 5), ((301, 64), 1, 8), ((3, 40_001), 1, 50), ((2, 9001), 1, 9000), ((70, 3, 301), 0, 9)]
    for shape, dim, k in [*shapes, ((3, 7, 5), 1, 2), ((2, 5001, 3), 1, 4), ((3, 9000), 0, 2)] * (
        1 if way is mg.compile else 3
    ):
        at = random.random(shape).argsort(dim).take(range(k), dim)
        layout = pick(random, ("contiguous", "transposed", "gaps", "flipped"))
        indices = Operand(random, at, pick(random, (mg.int64, mg.int32)), layout)
        calls.append((Operand(random, at.shape, dtype), indices, shape, dim))

    def run():
        return [mg.ops.topk_grad(g(), indices(), shape, dim) for g, indices, shape, dim in calls]

    for (g, indices, shape, dim), found, decomposed in zip(calls, way(run)(), by_reference(run), strict=True):
        assert found.dtype is dtype
        assert_same(found, formulas.topk_grad(g.values, indices.values, shape, dim), (g, indices, shape))
        assert_same(found, decomposed)


def test_example(way):
    x, g = leaf([[1.0, 5], [3, 2], [2, 9]]), mg.tensor([[1.0, 2], [3, 4]])
    values, dx = gradients(lambda x: mg.topk(x, 2, dim=0).values, [x], g, way)
    assert (values.tolist(), dx.tolist()) == ([[3, 9], [2, 5]], [[0, 4], [1, 0], [3, 2]])
    found = way(lambda x: mg.topk(x, 2, axis=-2, sorted=False))(x.detach())
    assert (found._fields, found.indices.tolist()) == (("values", "indices"), [[1, 2], [2, 0]])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_order_of_special_values(device, mode, dtype):
    values, indices = mode(mg.topk)(mg.tensor([2, nan, inf, -nan, -1], dtype), 3)
    assert_same(values, [nan, nan, inf])
    assert indices.tolist() == [1, 3, 2]
    assert mode(mg.topk)(mg.tensor([nan, inf, -nan, -inf], dtype), 4, largest=False).indices.tolist() == [3, 1, 0, 2]
    for largest in (True, False):
        values, indices = mode(mg.topk)(mg.tensor([-0.0, 0.0, -0.0], dtype), 3, largest=largest)
        assert (indices.tolist(), [math.copysign(1, zero) for zero in values.tolist()]) == ([0, 1, 2], [-1, 1, -1])
    tiny = np.array([0, 1, 2], f"u{dtype.itemsize}").view(dtype.numpy)  # denormals are not zero
    assert mode(mg.topk)(mg.tensor(tiny), 3).indices.tolist() == [2, 1, 0]


def test_no_elements_and_no_axes(way):
    for shape, k, dim in [((3, 4), 0, 1), ((0, 4), 2, 1), ((3, 0), 0, 1), ((3, 0), 2, 0)]:
        g = mg.ones([k if d == dim else size for d, size in enumerate(shape)])
        values, dx = gradients(
            lambda x, k=k, dim=dim: x.topk(k, dim).values, [mg.ones(shape, requires_grad=True)], g, way
        )
        assert values.shape == g.shape
        assert_same(dx, np.zeros(shape))
    values, dx = gradients(lambda x: x.topk(1).values, [leaf(7.0)], mg.tensor(-3.0), way)
    assert (values.tolist(), dx.tolist(), way(mg.topk)(mg.tensor(7), 1).indices.tolist()) == (7, -3, 0)


def test_k_as_a_tensor(device):
    x = mg.tensor([1.0, 3, 2])
    assert x.topk(mg.tensor([2])).values.tolist() == x.topk(mg.tensor(2, mg.int32)).values.tolist() == [3, 2]
    top = mg.compile(lambda k: (x * 2).topk(k + 1).values)
    assert [top(mg.tensor(k)).tolist() for k in (1, 1, 1, 0)] == [[6, 4]] * 3 + [[6]]


def test_the_gradient_is_one_launch_and_a_compiled_step_stays_native(device):
    x = mg.randn(4, 300, 3, requires_grad=True)
    values, indices = x.topk(5, 1)
    assert not indices.requires_grad
    assert launched(lambda: mg.autograd.grad(values, x, values.detach())) == {"topk_grad": 1}
    for where in (device, "meta"):
        step = mg.compile(lambda x: mg.autograd.grad(x.exp().topk(5, 1).values.square().sum(), x))
        assert step.explain(x.detach().to(where).requires_grad_()).host_calls == 0


@NOT_ON_XPU
def test_second_derivatives(device):
    def first_derivative(x):
        values = x.topk(2, 0).values
        return mg.autograd.grad((values * values.flip(0) ** 2).sum(), x, create_graph=True)

    assert mg.gradcheck(first_derivative, [mg.randn(4, 3, dtype=mg.float64, requires_grad=True)])


def test_errors(way):
    x = mg.ones(2, 3)
    for exception, words, call in [
        (ValueError, r"k must be in \[0, 3\]", lambda: x.topk(4)),
        (ValueError, r"k must be in \[0, 2\]", lambda: x.topk(3, 0)),
        (ValueError, "k must be", lambda: x.topk(-1)),
        (ValueError, r"k must be in \[1, 1\]", lambda: x[0, 0].topk(0)),
        (ValueError, r"k must be in \[1, 1\]", lambda: x[0, 0].topk(2)),
        (TypeError, "expected integers", lambda: x.topk(1.0)),
        (TypeError, "expected integers", lambda: x.topk(mg.tensor(1.0))),
        (TypeError, "expected integers", lambda: x.topk(1, None)),
        (IndexError, "dim must be", lambda: x.topk(1, 2)),
        (TypeError, "floating-point or integer", lambda: x.bool().topk(1)),
        (TypeError, "floating-point or integer", lambda: (x * 1j).topk(1)),
        (ValueError, "do not come from", lambda: mg.ops.topk_grad(x, x.long(), (2, 2))),
        (ValueError, "do not come from", lambda: mg.ops.topk_grad(x, x.long(), (3, 3))),
        (IndexError, "out of range", lambda: mg.ops.topk_grad(x, x.long() * 3, (2, 3))),
        (IndexError, "out of range", lambda: mg.ops.topk_grad(x, -x.long(), (2, 3))),
    ]:
        with pytest.raises(exception, match=words):
            way(call)().numpy()
