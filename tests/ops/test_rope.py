"""rope's whole contract, by kernel and by decomposition."""

import formulas
import numpy as np
import pytest
from helpers import EVERY_DEVICE, NOT_ON_XPU, SLOW_ON_XPU, TOLERANCE, array, as_list, assert_close, gradients, leaf
from operands import FLOATS, INTEGERS, Operand, assert_same, by_reference, launched, pick

import minigrad as mg
from minigrad.nn import functional as F

pytestmark = EVERY_DEVICE


class Call:
    """Random arguments. The tables are independent numbers, because real angles hide a wrong backward."""

    def __init__(self, random, dtype, pairing, entries, tidy):
        batch, length = random.integers(1, 4), random.integers(1, 6)
        features = pick(random, (32, 64) if tidy else (2, 6, 7, 18, 40, 64, 301))
        partly = features % 2 or random.random() < 0.3
        width = (16 if tidy else 2 * int(random.integers(1, features // 2 + 1))) if partly else features
        time_major, base = bool(random.integers(2)), pick(random, (10000.0, 500000.0, 0.5))
        self.options = {"pairing": pairing, "time_major": time_major, "base": base}
        self.width, self.rotary_dim = width, width if partly else None

        def operand(shape, dtype):
            return Operand(random, shape, dtype, pick(random, ("contiguous", "padded")) if tidy else None)

        leading = (length, batch) if time_major else (batch, length)
        shapes = [(*leading, random.integers(1, 10), features) for _ in range(random.integers(1, 4))]
        self.xs = [operand(shape, dtype) for shape in shapes]
        rows, self.tables = length + random.integers(3), []
        if entries:
            columns, table_type = width * entries // 2, pick(random, (dtype, mg.float32))
            shape = pick(random, [(rows,), (1, 1, rows), (1, rows, 1), (batch, rows, 1)])
            self.tables = [operand((*shape, columns), table_type) for _ in range(2)]
        shape = pick(random, [None, (batch, length), (1, length), (length,)])
        self.ids = shape and Operand(
            random, random.integers(0, rows if entries else 127, shape), pick(random, INTEGERS)
        )

    def run(self, function, xs=None, tables=None):
        sin, cos = tables or [table() for table in self.tables] or (None, None)
        given = {"sin": sin, "cos": cos, "position_ids": self.ids and self.ids(), "rotary_dim": self.rotary_dim}
        return as_list(function(*(xs or [x() for x in self.xs]), **given, **self.options))

    def formula(self, back, tables=None):
        sin, cos = tables or [table.values for table in self.tables] or (None, None)
        ids = self.ids and self.ids.values.astype(int)
        return [formulas.rope(x.values, sin, cos, ids, width=self.width, back=back, **self.options) for x in self.xs]

    def __repr__(self):
        return repr(vars(self))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.slow
def test_random_calls(way, dtype):
    random = np.random.default_rng(dtype.itemsize + len(dtype.name))
    kinds = [(pairing, entries, tidy) for pairing in ("adjacent", "half") for entries in (0, 1, 2) for tidy in (0, 1)]
    calls = [Call(random, dtype, *kind) for kind in kinds * (1 if way is mg.compile else 6)]

    def both_ways():
        return [[call.run(function) for function in (mg.rope, mg.ops.rope_grad)] for call in calls]

    for call, found, decomposed in zip(calls, way(both_ways)(), by_reference(both_ways), strict=True):
        for back in (False, True):
            for y, exact, other in zip(found[back], call.formula(back), decomposed[back], strict=True):
                assert y.dtype is dtype
                # One rounding: half a unit in the last place, beside the float32 arithmetic's own error.
                relative, absolute = {
                    mg.bfloat16: (2**-8, 3e-6),
                    mg.float16: (2**-11, 3e-6),
                    mg.float32: (0, 3e-6),
                }.get(dtype, (0, 1e-12))
                np.testing.assert_allclose(array(y), exact, relative, absolute, err_msg=repr(call))
                if call.tables:
                    assert_same(y, other, call)
                else:
                    assert_close(y, other, note=repr(call))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@SLOW_ON_XPU
def test_table_gradients(way, dtype):
    """The result is linear in the tables, so <gradient, direction> is <g, rope with the direction as its table>."""
    random = np.random.default_rng(dtype.itemsize)
    calls = [Call(random, dtype, pairing, entries, False) for pairing in ("adjacent", "half") for entries in (1, 2)]
    upstream = [[Operand(random, x.values.shape, dtype) for x in call.xs] for call in calls]

    def table_gradients(call, gs):
        tables = [table().detach().requires_grad_() for table in call.tables]
        return mg.autograd.grad(call.run(mg.rope, tables=tables), tables, [g() for g in gs])

    results = way(lambda: [*map(table_gradients, calls, upstream)])()
    for call, gs, found in zip(calls, upstream, results, strict=True):
        zero = np.zeros(found[0].shape)
        for which, gradient in enumerate(found):
            assert gradient.meta == call.tables[which]().meta
            direction = random.normal(size=zero.shape)
            turned = call.formula(False, [direction if i == which else zero for i in (0, 1)])
            expected = sum((g.values * y)[..., : call.width].sum() for g, y in zip(gs, turned, strict=True))
            terms = array(gradient) * direction
            assert abs(terms.sum() - expected) <= TOLERANCE.get(gradient.dtype, 1e-10) * np.linalg.norm(terms), call


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_slices_of_a_packed_qkv(way, dtype):
    random = np.random.default_rng(3)
    stored, upstream = (Operand(random, shape, dtype, "contiguous") for shape in [(2, 5, 97), (16, 4, 5, 2)])

    def split(packed):
        return packed[..., 1:65].reshape(2, 5, 4, 16), packed[..., 65:81].reshape(2, 5, 1, 16)

    def step(packed):
        q, k = mg.rope(*split(packed), pairing="half")
        seeds = upstream().permute(3, 2, 1, 0), mg.full((), -2.0, dtype=dtype).expand(k.shape)
        return q.detach(), k.detach(), *mg.autograd.grad((q, k), packed, seeds)

    *rotated, gradient = way(step)(stored().requires_grad_())
    for y, x in zip(rotated, split(stored.values), strict=True):
        assert_close(y, formulas.rope(x, pairing="half"))
    seeds = upstream.values.T, np.full((2, 5, 1, 16), -2.0)
    parts = [formulas.rope(g, pairing="half", back=True).reshape(2, 5, -1) for g in seeds]
    assert_close(gradient, np.pad(np.concatenate(parts, 2), [(0, 0), (0, 0), (1, 16)]))


def test_examples(way):
    x, at = mg.arange(1.0, 9.0).view(1, 1, 1, 8), mg.tensor([1])
    adjacent = way(mg.rope)(x, position_ids=at)
    assert_close(adjacent.flatten(), [-1.1426, 1.9221, 2.5857, 4.2795, 4.9398, 6.0497, 6.9920, 8.0070], 1e-4)
    half = way(mg.rope)(x, position_ids=at, pairing="half")
    assert_close(half.flatten(), [-3.6671, 1.3910, 2.9299, 3.9920, 3.5430, 6.1697, 7.0296, 8.0040], 1e-4)
    tables = {"sin": mg.tensor([[0.5, 0.25]]), "cos": mg.ones(1, 2)}
    y, dx = gradients(lambda x: mg.rope(x, **tables), [leaf([[[[1.0, 2.0]]]])], mg.tensor([[[[4.0, 8.0]]]]), way)
    assert (y.flatten().tolist(), dx.flatten().tolist()) == ([0, 2.25], [6, 6])


def test_paddles_spelling(way):
    q, v = mg.randn(3, 2, 2, 8), mg.randn(3, 2, 1, 8)
    paddle = way(F.fused_rotary_position_embedding)
    alone, *rest = paddle(q)
    assert rest == [None, None]
    assert_close(alone, formulas.rope(array(q), pairing="adjacent"))
    *_, none, last = paddle(q, None, v, None, None, None, False, True, 50.0)
    assert none is None
    assert_close(last, formulas.rope(array(v), pairing="half", time_major=True, base=50.0))
    sin, cos, ids = mg.randn(1, 5, 1, 8), mg.randn(1, 5, 1, 8), mg.randint(5, (3, 2))
    for x, y in zip((q, v, q * 2), paddle(q, v, q * 2, sin, cos, ids), strict=True):
        assert_close(y, formulas.rope(*map(array, (x, sin, cos, ids))))
    assert [y.shape for y in way(mg.rope)(q, v=v)] == [q.shape, v.shape]


@pytest.mark.parametrize("pairing", ["adjacent", "half"])
@pytest.mark.parametrize("with_ids", [True, False])
def test_angles_far_out(way, pairing, with_ids):
    first, second = (slice(0, 64, 2), slice(1, 64, 2)) if pairing == "adjacent" else (slice(32), slice(32, 64))
    x, at = mg.zeros(1, 1, 1, 64), np.array([1, 4097, 131_071])
    x[..., first] = 1
    if with_ids:
        y = way(lambda: mg.rope(x.expand(1, 3, 1, 64), position_ids=mg.tensor(at), pairing=pairing))()
    else:
        y = way(lambda: mg.rope(x.expand(1, 131_072, 1, 64), pairing=pairing)[:, mg.tensor(at)])()
    angles = at[:, None] * 1e4 ** (-np.arange(32) / 32)
    assert np.abs(array(y)[0, :, 0, second] - np.sin(angles)).max() < 1e-6
    assert np.abs(array(y)[0, :, 0, first] - np.cos(angles)).max() < 1e-6


@NOT_ON_XPU
def test_one_launch_each_way_and_only_wanted_gradients(device):
    q, k, v = (mg.randn(2, 3, heads, 8, requires_grad=heads != 2) for heads in (4, 2, 1))
    assert launched(lambda: mg.rope(q, k, v)) == {"rope": 1}
    ys = mg.rope(q, k, v)
    with mg.profile() as p:
        mg.autograd.grad(ys, (q, v), [y.detach() for y in ys])
    assert (list(p.kernels), p.launches, p.bytes_moved) == (["rope_grad"], 1, 2 * (q.meta.nbytes + v.meta.nbytes))


def test_empty_and_unturned(way):
    def function(x):
        empty = [mg.rope(x[:0]), mg.rope(x[:, :0]), mg.rope(x[:, :, :0]), mg.rope(x[..., :0])]
        return empty, mg.rope(x, x[:, :, :0]), mg.rope(x, rotary_dim=0)

    x = mg.randn(2, 3, 1, 4)
    empty, (q, k), unturned = way(function)(x)
    assert [y.shape for y in (*empty, k)] == [(0, 3, 1, 4), (2, 0, 1, 4), (2, 3, 0, 4), (2, 3, 1, 0), (2, 3, 0, 4)]
    assert_close(q, formulas.rope(array(x)))
    assert_same(unturned, x)


@pytest.mark.parametrize("pairing", ["adjacent", "half"])
@NOT_ON_XPU
def test_second_derivatives(device, pairing):
    inputs = [
        mg.randn(shape, dtype=mg.float64, requires_grad=True) for shape in [(2, 2, 1, 4), (2, 2, 2, 4), (3, 4), (3, 4)]
    ]

    def first_derivatives(q, k, sin, cos):
        ys = mg.rope(q, k, sin=sin, cos=cos, position_ids=mg.tensor([[2, 0], [2, 2]]), pairing=pairing)
        return mg.autograd.grad(sum((y**3).sum() for y in ys), (q, k, sin, cos), create_graph=True)

    assert mg.gradcheck(first_derivatives, inputs, atol=1e-4)


def tables(*shape, dtype=mg.float32):
    return {"sin": mg.ones(shape, dtype=dtype), "cos": mg.ones(shape, dtype=dtype)}


ERRORS = [
    (ValueError, r"head_dim must be even, got q of shape \(2, 8, 4, 7\)", lambda: {"q": mg.ones(2, 8, 4, 7)}),
    (ValueError, "four axes", lambda: {"q": mg.ones(3, 1, 4)}),
    (ValueError, "four axes", lambda: {"v": mg.ones(2, 3, 1, 4, 1)}),
    (TypeError, "floating-point", lambda: {"q": mg.ones(2, 3, 1, 4, dtype=mg.int32)}),
    (ValueError, "both sin and cos", lambda: {"sin": mg.ones(3, 4)}),
    (ValueError, "both sin and cos", lambda: {"cos": mg.ones(3, 4)}),
    (ValueError, "one shape and dtype", lambda: {"sin": mg.ones(3, 4), "cos": mg.ones(3, 2)}),
    (ValueError, "one shape and dtype", lambda: {"sin": mg.ones(3, 4), "cos": mg.ones(3, 4).double()}),
    (TypeError, "tables must be float32", lambda: tables(3, 4, dtype=mg.float64)),
    (
        TypeError,
        "tables must be bfloat16 or",
        lambda: {"q": mg.ones(2, 3, 1, 4).bfloat16(), **tables(3, 4, dtype=mg.half)},
    ),
    (ValueError, r"tables must be \[P, W\]", lambda: tables(1, 3, 4)),
    (ValueError, r"tables must be \[P, W\]", lambda: tables(3, 3, 1, 4)),
    (ValueError, r"tables must be \[P, W\]", lambda: tables(2, 1, 3, 4)),
    (ValueError, "4 or 2 wide", lambda: tables(3, 3)),
    (ValueError, "shorter than the sequence", lambda: tables(2, 4)),
    *((ValueError, "must agree", lambda s=s: {"k": mg.ones(s)}) for s in [(1, 3, 1, 4), (2, 2, 1, 4), (2, 3, 1, 6)]),
    (ValueError, "must agree", lambda: {"v": mg.ones(2, 3, 1, 4).half()}),
    *((ValueError, "rotary_dim must be even", lambda n=n: {"rotary_dim": n}) for n in (3, 6, -2)),
    (TypeError, "expected integers", lambda: {"rotary_dim": 2.0}),
    (ValueError, "pairing must be", lambda: {"pairing": "neox"}),
    (ValueError, "base must be positive", lambda: {"base": 0}),
    (TypeError, "base must be a number", lambda: {"base": "10"}),
    (TypeError, "must hold integers", lambda: {"position_ids": mg.zeros(3)}),
    (ValueError, "position_ids must be", lambda: {"position_ids": mg.zeros(3, 2).long()}),
    (ValueError, "position_ids must be", lambda: {"position_ids": mg.zeros(2, 3).long(), "time_major": True}),
    (IndexError, "out of range", lambda: {"position_ids": mg.tensor([0, -1, 0])}),
    (IndexError, "out of range", lambda: {"position_ids": mg.tensor([0, 0, -1]), **tables(5, 4)}),
    (IndexError, "out of range", lambda: {"position_ids": mg.tensor([[0, 0, 0], [0, 0, 5]]), **tables(2, 5, 1, 4)}),
    (IndexError, "out of range", lambda: {"position_ids": mg.tensor([2**40, 0, 0]), **tables(5, 4)}),
]


def test_errors_leave_the_device_usable(way):
    q = mg.ones(2, 3, 1, 4)
    for exception, words, arguments in ERRORS:
        with pytest.raises(exception, match=words):
            as_list(way(mg.rope)(**{"q": q, **arguments()}))[0].numpy()
    assert way(mg.rope)(q, position_ids=mg.tensor([0, 0, 0])).tolist() == q.tolist()


@pytest.mark.parametrize("way", ["compiled-kernel", "compiled-fused"], indirect=True)
def test_a_bad_id_ends_a_compiled_step(way):
    total, count = mg.zeros(1, 1, 1, 2), mg.zeros(())

    @way
    def step(ids):
        count.add_(1)
        total.add_(mg.rope(mg.ones(1, 1, 1, 2), position_ids=ids))

    for _ in range(2):  # so that the bad call is a replay
        step(mg.tensor([0]))
    with pytest.raises(IndexError, match=r"rope at .*test_rope.py" if count.is_cuda else "is out of range"):
        step(mg.tensor([-1]))
        count.item()
    step(mg.tensor([0]))
    assert (count.item(), total.flatten().tolist()) == (3 if count.is_cuda else 4, [3, 3])
