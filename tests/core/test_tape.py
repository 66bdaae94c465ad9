"""The tape, and aliasing: small inputs that have broken other frameworks."""

import gc
import math
import sys
import threading
import weakref

import numpy as np
import pytest
import safetensors.numpy
from helpers import NOT_ON_XPU, assert_close, gradients, leaf

import minigrad as mg
from minigrad.nn import functional as F


def chain(x, length):
    for _ in range(length):
        x = x + 1
    return x


@NOT_ON_XPU
def test_long_chain_needs_no_recursion(device):
    x = leaf(0.0)
    y = chain(x, 100_000)
    y.backward()
    assert y.item() == 100_000
    del y
    assert x.grad.item() == 1


def test_long_chain_compiles(device):
    y, dx = gradients(lambda x: chain(x, 3000), [leaf([0.0, 1.0])], mg.tensor([2.0, -3.0]), mg.compile)
    assert (y.tolist(), dx.tolist()) == ([3000, 3001], [2, -3])


def test_work_is_linear_in_the_length():
    def calls(length):
        counted = []
        sys.setprofile(lambda *event: counted.append(None))
        try:
            chain(leaf(0.0), length).backward()
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(2000) < 4.1 * calls(500)


def test_shared_nodes_are_visited_once(device, mode):
    def doubled(y):
        for _ in range(40):
            y = y + y
        return y

    assert gradients(doubled, [leaf(1.0)], mg.tensor(-1.0), mode)[1].item() == -(2**40)


def test_backward_twice(device, mode):
    def twice(x, retain):
        y = 2 * x * x
        y.backward(retain_graph=retain)
        y.backward()

    x = leaf(3.0)
    mode(twice)(x, True)
    assert x.grad.item() == 24
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        mode(twice)(x, False)


def test_gradient_is_at_the_forward_values(device, mode):
    w = leaf([2.0, 3.0])
    optimizer = mg.optim.SGD([w], lr=1.0)

    def run(x):
        y = w * w * x
        w.grad = mg.ones(2)
        optimizer.step()
        optimizer.zero_grad()
        x += 100
        y.backward(mg.tensor([1.0, -2.0]))

    x = mg.tensor([1.0, 5.0])
    mode(run)(x)
    assert (w.grad.tolist(), w.tolist(), x.tolist()) == ([4, -60], [1, 2], [101, 105])


def test_compiled_step_between_forward_and_backward(device):
    w = leaf([[2.0, 3.0]])
    step = mg.compile(lambda: w.data.mul_(10))
    step()
    y = w.T * w.T
    step()
    y.backward(mg.tensor([[1.0], [-2.0]]))
    assert (w.grad.tolist(), w.tolist()) == ([[40, -120]], [[200, 300]])


def test_writes_and_views(device, mode):
    w = mg.zeros(2, 3)
    row, column, snapshot, alias = w[0], w.T[1], w.clone(), w.detach()

    def write():
        w[0][1] = 5
        w.add_(1)
        return row * 1

    assert mode(write)().tolist() == row.tolist() == [1, 6, 1]
    assert w.tolist() == alias.tolist() == [[1, 6, 1], [1, 1, 1]]
    assert (column.tolist(), snapshot.sum().item()) == ([6, 1], 0)


def test_writes_differentiate(device):
    def write(x, v):
        y = x * 1
        row = y[1]
        y[:, ::2] = v
        y.T[1].mul_(x[:, 0])
        y[mg.tensor([0]), 1] += v[0]
        y += x.exp()
        return y, row

    assert mg.gradcheck(write, [mg.randn(shape, dtype=mg.float64, requires_grad=True) for shape in [(2, 3), (2,)]])


def test_reshape_aliases_only_where_strides_allow():
    x = mg.zeros(2, 3)
    x.T.reshape(6).add_(1)
    x.T.contiguous().add_(1)
    x.reshape(3, 2)[0].add_(7)
    assert x.tolist() == [[7, 7, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="use reshape"):
        x.T.view(6)
    with pytest.raises(RuntimeError, match="share memory"):
        x.expand(2, 2, 3).add_(1)


def test_leaves_are_written_only_without_the_tape():
    w = leaf([1.0, 2.0])
    for target in (w, w[0]):
        with pytest.raises(RuntimeError, match="no_grad"):
            target += 1
    w.data -= 0.5
    old = w.data
    w.data = mg.zeros(2)
    assert (old.tolist(), w.tolist(), w.is_leaf, w.requires_grad) == ([0.5, 1.5], [0, 0], True, True)


def test_repeated_embedding_ids(device, mode):
    ids, upstream = mg.tensor([2, 0, 2, 2]), mg.tensor([[1.0], [2.0], [4.0], [8.0]])
    _, dw = gradients(lambda w: F.embedding(ids, w), [leaf(np.zeros((3, 1), np.float32))], upstream, mode)
    assert dw.flatten().tolist() == [2, 0, 13]


def test_broadcast_matmul(device, mode):
    w = mg.ones(3, 4, requires_grad=True)
    mode(lambda x: (x @ w).sum().backward())(mg.ones(5, 2, 3))
    assert_close(w.grad, np.full((3, 4), 10))


def test_zero_dimensional_stays_so(device, mode):
    x = mode(lambda x: x.contiguous().cpu().to(device).T)(mg.tensor(2.0))
    saved = safetensors.numpy.load(safetensors.numpy.save({"x": x.numpy()}))["x"]
    assert x.shape == mg.tensor(saved).shape == ()


def test_product_over_nothing(device, mode):
    inputs = mg.ones(2, 0, requires_grad=True), mg.ones(0, 3, requires_grad=True)
    y, da, db = gradients(mg.matmul, inputs, mg.randn(2, 3), mode)
    assert (y.tolist(), da.shape, db.shape) == ([[0] * 3] * 2, (2, 0), (0, 3))


@pytest.mark.parametrize("ending", ["dropped", "backward", "detached", "second order"])
def test_graph_is_freed_without_the_collector(device, ending):
    gc.disable()
    try:
        x = leaf([1.0, 2.0])
        hidden = x.exp()
        saved, y = weakref.ref(hidden._cell.value), (hidden * hidden).sum()
        del hidden
        assert saved() is not None
        if ending == "backward":
            y.backward()
        elif ending == "second order":
            y.backward(create_graph=True)
            del x, y
        else:
            y = y.detach() if ending == "detached" else None
        assert saved() is None
    finally:
        gc.enable()


def test_no_grad_is_per_thread_and_restored(device):
    x, seen = leaf(1.0), []

    @mg.no_grad()
    def failing():
        seen.append((x * 2).requires_grad)
        raise KeyError

    with mg.no_grad():
        with mg.no_grad():
            other = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
            other.start()
            other.join()
        seen.append((x * 2).requires_grad)
    with pytest.raises(KeyError):
        failing()
    assert [*seen, (x * 2).requires_grad] == [True, False, False, True]


def test_second_derivative(device, mode):
    def slope(x):
        return mg.autograd.grad(x.tanh(), x, create_graph=True)[0]

    assert gradients(slope, [leaf(0.5)], mg.tensor(1.0), mode)[1].item() == pytest.approx(-0.7269, abs=1e-4)


def test_where_selects_its_gradient(device, mode):
    _, dx = gradients(lambda x: mg.where(x > 0, x, 0), [leaf([0.0, 4.0])], mg.tensor([math.inf, 1]), mode)
    assert dx.tolist() == [0, 1]


def test_ties_share_the_gradient(device, mode):
    assert gradients(mg.max, [leaf([5.0, 1.0, 5.0])], mg.tensor(1.0), mode)[1].tolist() == [0.5, 0, 0.5]


def test_float32_is_not_widened(device, mode):
    results = mode(lambda x, n: (x / n, x * np.sqrt(2.0), np.sqrt(2.0) * x))(mg.ones(2), mg.tensor([2, 4]))
    assert [(y.dtype, y.numpy().dtype) for y in results] == [(mg.float32, np.float32)] * 3
    assert_close(mg.stack(results), [[0.5, 0.25], [2**0.5] * 2, [2**0.5] * 2])


def test_grad_touches_no_dot_grad_and_skips_what_is_not_wanted():
    a, b, unused = (mg.ones(4, 4, requires_grad=True) for _ in range(3))
    hidden = a @ b
    y = (hidden * 3).sum()
    with mg.profile() as p:
        d_hidden, da = mg.autograd.grad(y, [hidden, a], retain_graph=True)
    assert (d_hidden[0, 0].item(), da[0, 0].item(), a.grad, p.kernels["matmul"].launches) == (3, 12, None, 1)
    with pytest.raises(RuntimeError, match="allow_unused"):
        mg.autograd.grad(y, unused)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: mg.ones(()).backward(), "does not require grad"),
        (lambda: leaf([1.0, 2.0]).backward(), "scalar"),
        (lambda: leaf([1.0, 2.0]).backward(mg.ones(3)), "shape"),
        (lambda: leaf([1, 2]), "floating-point"),
    ],
)
def test_misuse(call, words):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=words):
        call()


def test_node_records_op_source_and_scope():
    line = sys._getframe().f_lineno + 1
    node = mg.nn.Sequential(mg.nn.Linear(2, 2))(mg.ones(2)).grad_fn
    assert (node.op.name, node.source) == ("linear", (__file__, line))
    assert [scope.name for scope in node.scope] == ["Sequential", "Linear"]


def test_gradcheck_catches_a_wrong_gradient():
    x = leaf([1.0, 2.0], mg.float64)
    with pytest.raises(mg.autograd.GradcheckError, match="finite differences"):
        mg.gradcheck(lambda x: x * x.detach(), x)
    assert not mg.gradcheck(lambda x: x.detach(), x, raise_exception=False)
    with pytest.raises(TypeError, match="float64"):
        mg.gradcheck(mg.exp, leaf([1.0]))
