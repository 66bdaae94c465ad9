"""Numerical edges: halves, infinities, NaN, bad indices and huge tensors."""

import functools
import math
import operator
import re

import formulas
import numpy as np
import pytest
from helpers import array, assert_close, gradients, leaf

import minigrad as mg
from minigrad.nn import functional as F

inf, nan = math.inf, math.nan


def test_rope_positions_survive_bfloat16(device, mode):
    class Rotary(mg.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = mg.nn.Parameter(mg.tensor([1.0, 0.0]).expand(1, 515, 1, 2).clone())

        def forward(self):
            return mg.rope(self.x)[0, 512:, 0, 0]

    cosines = mode(Rotary().bfloat16())()
    assert cosines.tolist() == mg.tensor([-0.9968, -0.6055, 0.3425]).bfloat16().tolist()


def test_fully_masked_attention_row(device, mode):
    mask = mg.tensor([[False, False], [True, True]])
    inputs = leaf([[1.0], [1.0]]), leaf([[1.0], [1.0]]), leaf([[2.0], [6.0]])
    y, *grads = gradients(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), inputs, mg.tensor([[5.0], [-2.0]]), mode
    )
    assert_close(y, [[0], [4]])
    assert_close(mg.cat(grads, 1), [[0, 2, -1], [0, -2, -1]])


def test_cross_entropy_with_minus_infinity(device, mode):
    loss, dx = gradients(lambda x: F.cross_entropy(x, mg.tensor([0])), [leaf([[0, -inf, 0]])], mg.tensor(-2.0), mode)
    assert_close(loss, math.log(2))
    assert_close(dx, [[1, 0, -1]])


def test_cross_entropy_with_every_target_ignored(device, mode):
    target = mg.tensor([-100, -100])
    loss, dx = gradients(lambda x: F.cross_entropy(x, target), [leaf([[1.0, 2.0]] * 2)], mg.tensor(3.0), mode)
    assert math.isnan(loss.item())
    assert dx.tolist() == [[0, 0], [0, 0]]


def test_float16_rms_norm_does_not_overflow(device, mode):
    y = mode(F.rms_norm)(mg.tensor([300, -400], mg.float16), (2,))
    assert y.tolist() == mg.tensor([0.8486, -1.1318], mg.float16).tolist()


def test_bfloat16_sums_accumulate_in_float32(device, mode):
    ones, ids = mg.ones(1024, 1, dtype=mg.bfloat16), mg.zeros(1024, dtype=mg.int64)
    assert mode(mg.sum)(ones).item() == mode(mg.sum)(ones, 0).item() == mode(mg.matmul)(ones.T, ones).item() == 1024
    assert gradients(lambda w: w[ids], [leaf([[0.0]], mg.bfloat16)], ones, mode)[1].item() == 1024


def test_adam_keeps_float32_master_weights(device, mode):
    w = leaf([1.0], mg.bfloat16)
    optimizer = mg.optim.Adam([w], lr=1e-3)

    @mode
    def step():
        w.grad = mg.ones_like(w)
        optimizer.step()

    for _ in range(50):
        step()
    assert w.item() == pytest.approx(0.95, abs=0.002)
    w.data.fill_(4)  # the master copy must follow an outside write
    step()
    assert optimizer.state[w]["master"].item() == pytest.approx(3.999, abs=1e-5)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float16, mg.bfloat16, mg.float64])
def test_nan_survives(device, mode, dtype):
    def all_of_them(x, long):
        one = mg.ones_like(x)
        pointwise = [(x * 2).clip(-1, 1), x.relu(), x.maximum(one), one.maximum(x), x.minimum(one), one.minimum(x)]
        return pointwise + [reduce(long * 2) for reduce in (mg.max, mg.min)], long.argmax()

    long = mg.ones(1000, dtype=dtype)
    long[501] = nan
    results, position = mode(all_of_them)(mg.tensor([nan], dtype), long)
    assert all(math.isnan(y.item()) for y in results)
    assert position.item() == 501


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64])
@pytest.mark.parametrize(
    ("name", "reference"), [("exp", np.exp), ("log", np.log), ("tanh", np.tanh), ("erf", formulas.erf)]
)
def test_math_functions(device, mode, dtype, name, reference):
    random = np.random.default_rng(0)
    edges = [inf, -inf, nan, 0.0, -0.0, 100, -100, 88.7, 88.8, -87.5, -103.9, -105, 1, 1e-42, 3e38]
    anywhere = random.choice([-1, 1], 20_000) * 2 ** random.uniform(-140, 127, 20_000)
    x = mg.tensor(
        np.concatenate([edges, anywhere, random.uniform(-5, 5, 20_000), random.uniform(-104, 89, 5000)]), dtype
    )
    got = mode(getattr(mg, name))(x).numpy()
    with np.errstate(all="ignore"):
        exact = reference(array(x))
        rounded = exact.astype(got.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    if device == "cuda" and mode is not mg.compile:  # CuPy compiles its kernels to flush denormals to zero
        tiny = np.finfo(np.float32).tiny
        normal = ~((np.abs(exact) < tiny) & (exact != 0)) & ~((np.abs(array(x)) < tiny) & (array(x) != 0))
        got, exact, rounded, special = got[normal], exact[normal], rounded[normal], special[normal]
    np.testing.assert_array_equal(got[special], rounded[special])
    assert (np.abs(got[~special] - exact[~special]) / np.spacing(np.abs(rounded[~special]))).max() <= 4


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16])
def test_every_half_converts_and_rounds_to_even(device, mode, dtype):
    with np.errstate(all="ignore"):
        halves = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        exact = halves.astype(np.float32)
        ties = exact[:-1] / 2 + exact[1:] / 2
        probes = np.concatenate(
            [exact, ties, np.nextafter(ties, inf), np.nextafter(ties, -inf), [65520, 3.4e38]], dtype=np.float32
        )
        expected = probes.astype(dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(mode(mg.Tensor.float)(mg.tensor(halves)).numpy(), exact)
    np.testing.assert_array_equal(mode(lambda x: x.to(dtype).float())(mg.tensor(probes)).numpy(), expected)


def test_fused_halves_round_where_eager_does(device):
    def chain(x):
        return ((x * 1.1 + 0.3) * x - x / 3).float()

    for dtype in (mg.bfloat16, mg.float16, mg.float32):
        x = mg.randn(1000).to(dtype)
        assert mg.compile(chain)(x).tolist() == chain(x).tolist()


def test_integer_arithmetic(device, mode):
    def compute(a, b, x):
        return a // b, a % b, a * 2**62, a**b, x.long(), x.bool(), a.to(mg.uint8) + 250

    results = mode(compute)(mg.tensor([-7, 7, -1]), mg.tensor([2, -2, -3]), mg.tensor([-1.7, 1.7, 0.0]))
    expected = [-4, -4, 0], [1, -1, -1], [2**62, -(2**62), -(2**62)], [49, 0, -1], [-1, 1, 0], [1, 1, 0], [243, 1, 249]
    assert tuple(y.tolist() for y in results) == expected


@pytest.mark.parametrize(
    "divide",
    [
        operator.floordiv,
        pytest.param(operator.mod, marks=pytest.mark.slow),
        pytest.param(lambda a, b: 7 // b + a, marks=pytest.mark.slow),
        pytest.param(functools.partial(mg.div, rounding_mode="floor"), marks=pytest.mark.slow),
        pytest.param(functools.partial(mg.div, rounding_mode="trunc"), marks=pytest.mark.slow),
    ],
)
def test_integer_division_by_zero_is_an_error_and_changes_nothing(device, mode, divide):
    total, a = mg.zeros(2, dtype=mg.int64), mg.tensor([7, 9])
    step = mode(lambda b: total.add_(divide(a, b)))
    for _ in range(4):  # until it replays
        step(mg.tensor([2, 4]))
    before = total.tolist()
    with pytest.raises(IndexError if device.type == "cuda" else ValueError):
        step(mg.tensor([2, 0])).tolist()
    assert total.tolist() == before != step(mg.tensor([2, 4])).tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x // 0, ValueError, "floor_divide: integer division by zero"),
        (lambda x: x % 0, ValueError, "remainder: integer division by zero"),
        (lambda x: x.div_(0, rounding_mode="trunc"), ValueError, "division by zero"),
        (lambda x: x**-1, ValueError, "no negative powers"),
        (lambda x: x.byte().pow_(np.int64(-2)), ValueError, "no negative powers"),
        (lambda x: x[1 - (x > 1)], TypeError, "invert a mask with ~"),
        (lambda x: (x > 1) - x, TypeError, "invert a mask with ~"),
        (lambda x: x.addcmul(x, x, value=0.5), TypeError, "whole number"),
        (lambda x: x.index_add(0, x - 1, x, alpha=0.5), TypeError, "whole number"),
        (lambda x: x[:1].addmm(x[None], x[:, None], beta=0.5), TypeError, "whole number"),
        (lambda x: mg.arange(0, 2, 0.5, dtype=mg.int32), ValueError, "is 0 in int32"),
        (lambda x: F.cross_entropy(x / 3, x / 3, ignore_index=0), ValueError, "needs class numbers"),
    ],
)
def test_what_would_be_a_wrong_number_is_an_error(mode, call, error, words):
    with pytest.raises(error, match=words):
        mode(call)(mg.tensor([1, 2]))


@pytest.mark.slow
def test_integer_sums_at_indices_are_exact(device, mode):
    def sums(table, ids, rows):
        return table.index_add(0, ids, rows), table.scatter_add(0, ids, rows), table.index_put((ids,), rows, True)

    with mg.strict():
        results = mode(sums)(mg.tensor([1, 1]), mg.tensor([0, 1, 0, 1]), mg.tensor([2**60 + 1, -(2**62), 2, -3]))
    assert [y.tolist() for y in results] == [[2**60 + 4, -(2**62) - 2]] * 3


def slope(function, x):
    x = leaf(x)
    return mg.autograd.grad(function(x).sum(), x)[0]


CORNERS = [  # each with PyTorch's result
    (lambda: mg.arange(3.1, dtype=mg.int64), [0, 1, 2], mg.int64),
    (lambda: mg.arange(-0.9, 2.1, 2.0, dtype=mg.int32), [0, 2], mg.int32),
    (lambda: mg.linspace(0.9, 2.9, 4, dtype=mg.int64), [0, 0, 1, 2], mg.int64),
    (lambda: mg.tensor([True]).square(), [1], mg.int64),
    (lambda: mg.tensor([[0, 3], [4, 5]]).byte().all(1), [0, 1], mg.uint8),
    (lambda: mg.tensor([[0, 3], [0, 0]]).byte().any(1), [1, 0], mg.uint8),
    (lambda: mg.tensor([[0, 3]]).any(()), [[False, True]], mg.bool),
    (lambda: mg.tensor([[0, 3]]).all(()), [[False, True]], mg.bool),
    (lambda: mg.tensor([[0, 3]]).squeeze(()), [[0, 3]], mg.int64),
    (lambda: 1 / mg.tensor([-0.3, -0.5, 0.3]).round(), [-inf, -inf, inf], mg.float32),
    (lambda: 1 / mg.tensor([-0.0, 0.0]).sign(), [inf, inf], mg.float32),
    (lambda: 1 / (mg.tensor([-1.0, 1.0]) // -3), [inf, -1], mg.float32),
    (lambda: mg.complex(mg.ones(2), mg.tensor([inf, nan])).real, [1, 1], mg.float32),
    (lambda: mg.view_as_complex(mg.tensor([1, -inf])), complex(1, -inf), mg.complex64),
    (lambda: mg.polar(mg.tensor(inf), mg.tensor(1.0)), complex(inf, inf), mg.complex64),
    (lambda: 1.0 - mg.tensor([True, False]), [0, 1], mg.float32),
    (lambda: mg.tensor([1]).byte().div(-1, rounding_mode="trunc"), [0], mg.uint8),
    (lambda: mg.zeros(1).add_(mg.full((1,), 2**-10).half(), alpha=2**-20), [2**-30], mg.float32),
    (lambda: mg.zeros(1).addcmul(mg.tensor([200]).byte(), mg.ones(1), value=2), [400], mg.float32),
    (lambda: mg.mul(2.0**17, mg.tensor([0.25]).half()), [2**15], mg.float16),
    (lambda: slope(lambda v: mg.zeros(3).index_fill(0, mg.tensor([1, 1]), v), 5.0), 1, mg.float32),
    (lambda: slope(lambda x: mg.div(x, 0.0, rounding_mode="trunc"), 1.0), 0, mg.float32),
    (lambda: slope(lambda x: mg.div(1.0, x, rounding_mode="trunc"), 0.0), 0, mg.float32),
    (lambda: slope(mg.bernoulli, [0.5]), [0], mg.float32),
]


@pytest.mark.slow
def test_corners(device, mode):
    results = mode(lambda: [call() for call, _, _ in CORNERS])()
    assert [(y.tolist(), y.dtype) for y in results] == [(values, dtype) for _, values, dtype in CORNERS]


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("where", ["id", "target"])
def test_bad_index_is_an_error_and_changes_nothing(device, mode, bad, where):
    table = mg.nn.Embedding(5, 5)
    optimizer = mg.optim.Adam(table.parameters())

    @mode
    def step(ids, targets):
        loss = F.cross_entropy(table(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    good, wrong = mg.tensor([0, 4]), mg.tensor([0, bad])
    step(good, good)
    before = table.weight.tolist()
    with pytest.raises(IndexError, match="out of range"):
        step(*((wrong, good) if where == "id" else (good, wrong))).item()
    assert (table.weight.tolist(), optimizer.state[table.weight]["step"].item()) == (before, 1)
    assert math.isfinite(step(good, good).item())
    assert table.weight.tolist() != before


def test_more_than_two_billion_elements(gpu):
    rows, columns = 2**21 + 3, 1024
    if mg.device(gpu).xp.cuda.Device().mem_info[0] < 60e9:
        pytest.skip("needs 60 GB of free GPU memory")
    last = (mg.arange(columns, device=gpu) % 7).bfloat16()
    x = mg.cat([mg.ones(1, columns, dtype=mg.bfloat16, device=gpu).expand(rows - 1, columns), last[None]])

    def compute(x):
        y = x * 2
        return y, y.sum(1), x[mg.tensor([-1], device=gpu)]

    for run in (compute, mg.compile(compute)):
        y, sums, picked = run(x)
        assert (y[-1].tolist(), picked[0].tolist()) == ((last * 2).tolist(), last.tolist())
        assert sums[-2:].tolist() == [2048, (last * 2).sum().item()]
        del y
    del x, run
    mg.device(gpu).xp.get_default_memory_pool().free_all_blocks()


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16], ids=str)
def test_silu_of_every_16_bit_float_rounds_right_but_for_near_ties(device, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        wide = (x := x[x.astype(np.float64) > -87]).astype(np.float64)  # below that, float32 underflows
        exact = wide / (1 + np.exp(-wide))
        low, high = ((exact * (1 + error)).astype(dtype.numpy).astype(np.float64) for error in (-1e-5, 1e-5))
    found = array(mg.compile(F.silu)(mg.tensor(x)))
    assert ((found == low) | (found == high)).all()


def test_the_short_exp_goes_with_the_op_and_not_with_the_kernel():
    def exps(function, dtype=mg.bfloat16):
        report = mg.compile(function).explain(mg.ones(512, 1024, dtype=dtype, device="meta"))
        return {*re.findall(r"mg_(\w*exp)f\(", report.on("cuda").source())}

    assert exps(F.silu) == exps(lambda x: F.cross_entropy(x, x[:, 0].long()), mg.float32) == {"short_exp"}
    assert exps(F.silu, mg.float32) == exps(mg.exp) == exps(mg.sigmoid) == exps(peaks(mg.exp)) == {"exp"}
    assert exps(lambda x: F.silu(x) + x.float().sigmoid()) == {"exp", "short_exp"}
    on_the_cpu = mg.compile(F.silu).explain(mg.ones(8).bfloat16())
    assert "mg_short" not in on_the_cpu.source()


def peaks(function):
    """Two kernels compute y, and must agree to the last bit."""
    return lambda x: mg.where((y := function(x.float())) == y.amax(0), x, 0)


@pytest.mark.parametrize("function", [mg.exp, mg.sigmoid, lambda x: F.silu(x.half())], ids=["exp", "sigmoid", "silu"])
def test_each_column_finds_its_own_maximum(device, function):
    x = mg.rand(64, 256).bfloat16() + 1
    assert (mg.compile(peaks(function))(x) != 0).any(0).all()
