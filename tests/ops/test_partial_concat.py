"""partial_concat's whole contract, by kernel and by decomposition."""

import numpy as np
import pytest
from helpers import EVERY_DEVICE, NOT_ON_XPU, SLOW_ON_XPU, array, gradients, leaf
from operands import FLOATS, Operand, assert_exact, assert_same, pick

import minigrad as mg

pytestmark = EVERY_DEVICE

DTYPES = (*FLOATS, mg.int32, mg.int64, mg.complex64, mg.complex128)


class Call:
    def __init__(self, random, dtype, grain):
        """Sizes are multiples of `grain`, which decides how wide a kernel's moves can be."""
        rows, self.count, units = random.integers(1, 40), int(random.integers(1, 6)), int(random.integers(1, 12))
        first = int(random.integers(units))
        self.width, self.columns = units * grain, slice(first * grain, int(random.integers(first, units) + 1) * grain)
        length = self.columns.stop - self.columns.start
        self.start = self.columns.start - pick(random, (0, self.width))
        self.length = pick(random, (length, -1, -7)) if self.columns.stop == self.width else length
        layout = None if grain == 1 else pick(random, ("contiguous", "padded", "misaligned"))
        self.xs = [Operand(random, (rows, self.width), dtype, layout) for _ in range(self.count)]
        self.g = Operand(random, (rows, self.count * length), dtype, layout)

    def run(self):
        joined = mg.partial_concat([x() for x in self.xs], self.start, self.length)
        return joined, *mg.ops.partial_concat_grad(self.g(), self.count, self.width, self.start, self.length)

    def formula(self):
        margins = (0, 0), (self.columns.start, self.width - self.columns.stop)
        parts = [np.pad(part, margins) for part in np.hsplit(self.g.values, self.count)]
        return np.hstack([x.values[:, self.columns] for x in self.xs]), *parts

    def __repr__(self):
        return repr(vars(self))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@SLOW_ON_XPU
def test_random_calls(way, dtype):
    random = np.random.default_rng(dtype.itemsize + len(dtype.name))
    calls = [Call(random, dtype, grain) for grain in (1, 1, 2, 8) * (1 if way is mg.compile else 10)]
    assert_exact(calls, way, dtype)


def test_example(way):
    x, y = (mg.arange(first, first + 8).view(2, 4).clone().requires_grad_() for first in (0.0, 10.0))
    joined, dx, dy = gradients(lambda *xs: mg.partial_concat(xs, 1, 2), [x, y], mg.arange(1.0, 9.0).view(2, 4), way)
    assert joined.tolist() == [[1, 2, 11, 12], [5, 6, 15, 16]]
    assert (dx.tolist(), dy.tolist()) == ([[0, 1, 2, 0], [0, 5, 6, 0]], [[0, 3, 4, 0], [0, 7, 8, 0]])
    assert way(mg.partial_concat)([x.detach(), y.detach()]).tolist() == mg.cat([x, y], 1).tolist()


def test_a_tensor_passed_twice_beside_one_without_a_gradient(way):
    x, fixed, g = leaf([[1j, 2 + 1j, 3]]), mg.tensor([[7j, 8, 9]]), mg.tensor([[1 + 2j, 100, -4j]])
    joined, dx = gradients(lambda x: mg.partial_concat([x, fixed, x], -2, 1), [x], g, way)
    assert (joined.tolist(), dx.tolist()) == ([[2 + 1j, 8, 2 + 1j]], [[0, 1 - 2j, 0]])  # not conjugated


def test_unwanted_gradients_are_not_written(device):
    xs = [mg.randn(4, 8, requires_grad=i == 1) for i in range(3)]
    joined = mg.partial_concat(xs, 2, 4)
    with mg.profile() as p:
        (dx,) = mg.autograd.grad(joined, xs[1], joined.detach())
    read = joined.meta.nbytes // (3 if device == "xpu" else 1)  # only the XPU counts what is really read
    assert (p.launches, p.bytes_moved) == (1, read + dx.meta.nbytes)
    assert_same(dx, np.pad(array(xs[1])[:, 2:6], [(0, 0), (2, 2)]))


@pytest.mark.parametrize(("count", "length"), [(17, 8), (130, 8), (500, 16), (1100, 16)])
@SLOW_ON_XPU
def test_many_inputs(device, mode, count, length):
    """A compiled CPU step fuses the narrow windows, and calls the kernel for the wide ones."""
    data = np.random.default_rng(count).normal(size=(count, 70, 4 + length)).astype(np.float32)
    xs, g = [leaf(x) for x in data], mg.randn(70, count * length)
    with mg.profile() as p:
        joined, *dxs = gradients(lambda *xs: mg.partial_concat(xs, 4, length), xs, g, mode)
    assert_same(joined, np.hstack(data[:, :, 4:]))
    assert_same(np.stack([*map(array, dxs)], 1), np.pad(array(g).reshape(70, count, -1), [(0, 0), (0, 0), (4, 0)]))
    assert p.launches == 2


def test_enough_for_several_threads(way):
    random = np.random.default_rng(0)
    xs = [Operand(random, (1001, 260), mg.float32, "contiguous") for _ in range(3)]
    leaves, g = [x().requires_grad_() for x in xs], mg.randn(1001, 600)
    joined, *dxs = gradients(lambda *xs: mg.partial_concat(xs, 4, 200), leaves, g, way)
    assert_same(joined, np.hstack([x.values[:, 4:204] for x in xs]))
    assert_same(mg.stack(dxs), np.pad(np.hsplit(array(g), 3), [(0, 0), (0, 0), (4, 56)]))


@pytest.mark.parametrize(("rows", "length"), [(0, 2), (2, 0)])
def test_empty(way, rows, length):
    xs = [mg.ones(rows, 4, requires_grad=True) for _ in range(2)]
    joined, *dxs = gradients(lambda *xs: mg.partial_concat(xs, 3 - length, length), xs, mg.ones(rows, 2 * length), way)
    assert joined.shape == (rows, 2 * length)
    assert_same(mg.stack(dxs), np.zeros((2, rows, 4)))


@NOT_ON_XPU
def test_second_derivatives(device):
    def first_derivatives(x, y):
        joined = mg.partial_concat([x, mg.ones_like(x), y, x], 1, 2)
        return mg.autograd.grad((joined * joined.flip(1) ** 2).sum(), (x, y), create_graph=True)

    assert mg.gradcheck(first_derivatives, [mg.randn(2, 4, dtype=mg.float64, requires_grad=True) for _ in range(2)])


def test_errors(way):
    x = mg.ones(2, 4)
    for exception, words, arguments in [
        (ValueError, r"start_index must be in \[-4, 4\)", ([x], 4)),
        (ValueError, "start_index must be", ([x], -5)),
        (IndexError, "pass the width", ([x], 3, 2)),
        (IndexError, "pass the width", ([x], -1, 2)),
        (ValueError, "empty", ([],)),
        (ValueError, r"must be \[B, W\]", ([mg.ones(4)],)),
        (ValueError, r"must be \[B, W\]", ([x, mg.ones(2, 4, 1)],)),
        (ValueError, "one shape and dtype", ([x, mg.ones(3, 4)],)),
        (ValueError, "one shape and dtype", ([x, mg.ones(2, 5)],)),
        (ValueError, "one shape and dtype", ([x, x.double()],)),
        (TypeError, "not supported", ([x.bool()],)),
        (TypeError, "list of tensors", (x,)),
        (TypeError, "expected integers", ([x], 1.0)),
    ]:
        with pytest.raises(exception, match=words):
            way(mg.partial_concat)(*arguments)
