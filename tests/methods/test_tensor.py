"""Making tensors, reading them, and indexing, against NumPy."""

import pickle

import numpy as np
import pytest
from helpers import assert_close

import minigrad as mg

KEYS = [
    np.s_[()],
    np.s_[-1, 1:100],
    np.s_[None, ..., ::2],
    np.s_[:, 3:1],
    np.s_[[2, 0]],
    np.s_[[]],
    np.s_[:, [3, 0], [1, -2]],
    np.s_[[0, 2], :, [4, 1]],
    np.s_[[[0], [2]], [1, 3, 0], 1:],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_get_and_set(device, mode, key):
    def both(x):
        picked = x[key].clone()
        x[key] = -picked
        return picked

    source = np.arange(60).reshape(3, 4, 5)
    x = mg.tensor(source)
    assert_close(mode(both)(x), source[key])
    source[key] *= -1
    assert_close(x, source)


def test_masks(device, mode):
    x = mg.tensor([[1.0, -2.0], [-3.0, 4.0]])
    assert (x[x < 0].tolist(), (x < 0).nonzero().tolist()) == ([-2, -3], [[0, 1], [1, 0]])
    x[x > 0] = mg.tensor([5.0, 6.0])
    mode(lambda: x.__setitem__(x < 0, 0))()
    assert x.tolist() == [[5, 0], [0, 6]]


@pytest.mark.parametrize("key", [2, (0, 0, 0), (..., ...), 0.5, "a", [0, 2], ([0, 1], [0, 1, 1]), [True]])
def test_bad_keys_change_nothing(key):
    x = mg.zeros(2, 2)
    with pytest.raises(IndexError, match="index"):
        x[key] = 1
    assert x.sum().item() == 0


def test_constructors():
    made = [mg.tensor(data) for data in (True, [1], [[1.5]], 1j, np.ones(1), np.ones(1, ">i4"))]
    assert [x.dtype for x in made] == [mg.bool, mg.int64, mg.float32, mg.complex64, mg.float64, mg.int32]
    assert (mg.arange(5, 0, -2).tolist(), mg.arange(0, 1, 0.25).tolist()) == ([5, 3, 1], [0, 0.25, 0.5, 0.75])
    assert mg.full((2,), 7).meta == mg.zeros_like(mg.arange(2)).meta


def test_reading():
    x = mg.tensor([1.5, 2.0], mg.bfloat16, requires_grad=True)
    assert repr(x) == "tensor([1.5, 2. ], dtype=bfloat16, requires_grad=True)"
    assert (f"{x[0]:.2f}", float(x[1]), [10, 20][mg.tensor(1)], [y.item() for y in x]) == ("1.50", 2, 20, [1.5, 2])
    with pytest.raises(ValueError, match="one element"):
        bool(x)


def test_in_place_methods(mode):
    def change(row):
        row.sub_(1).pow_(2).clip_(max=5).clamp_(min=0.5).masked_fill_(row == 1, -1).div_(2)

    x = mg.tensor([[1.0, 2.0, 3.0, 4.0]])
    mode(change)(x[0])
    assert x.tolist() == [[0.25, -0.5, 2, 2.5]]


def test_in_place_results_must_fit():
    with pytest.raises(TypeError, match="cannot be written"):
        mg.arange(3).div_(2)
    with pytest.raises(ValueError, match="does not fit"):
        mg.ones(3).add_(mg.ones(2, 3))


def test_devices_do_not_mix():
    with pytest.raises(ValueError, match="move one with"):
        mg.ones(2) + mg.ones(2, device="meta")
    with pytest.raises(ValueError, match="unknown device"):
        mg.ones(2).to("tpu")
    assert (mg.tensor(2.0) * mg.ones(2, device="meta")).device == "meta"


def test_public_names_exist():
    for module in (mg, mg.nn, mg.nn.functional, mg.nn.init, mg.optim, mg.autograd):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_zero_dimensional_tensors_act_like_numbers(device, mode):
    halves = mg.tensor([1000.0, 1e-3], mg.float16)
    for scale in (mg.tensor(65536.0), mg.tensor(65536)):
        assert mode(mg.div)(halves, scale).tolist() == (halves / 65536).tolist() != [0, 0]
        assert mode(mg.mul)(scale, halves).meta == halves.meta
    assert mg.ones(2, 3, 4)[mg.tensor(0), :, [0, 1]].shape == (3, 2)


def test_masked_fill_keeps_the_other_elements(device, mode):
    x, mask = mg.tensor([2**40 + 1, 2]), mg.tensor([False, True])
    assert [mode(mg.Tensor.masked_fill)(x, mask, zero).tolist() for zero in (0.0, mg.tensor(0.0))] == [
        [2**40 + 1, 0]
    ] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: mg.tensor([1, 300], mg.uint8),
        lambda: mg.tensor([float("nan")], mg.int64),
        lambda: mg.tensor([2j], mg.float32),
        lambda: mg.full((2,), 300, dtype=mg.uint8),
        lambda: mg.zeros(2, dtype=mg.int8).__setitem__(0, 300),
        lambda: mg.randint(1000, (3,), dtype=mg.uint8),
        lambda: mg.ones(1).half().masked_fill(mg.tensor([True]), -1e9),
    ],
)
def test_stored_numbers_must_fit(call):
    with pytest.raises(ValueError, match="does not fit"):
        call()


def test_ambiguous_requests_are_refused():
    with pytest.raises(IndexError, match="ambiguous"):
        mg.ones(3)[mg.tensor([1, 0, 1], mg.uint8)]
    with pytest.raises(TypeError, match="safetensors"):
        pickle.dumps(mg.nn.Linear(1, 1))


def test_missing_names_say_so():
    for owner, name in ((mg, "svd"), (mg.linalg, "svd"), (mg.ones(1), "svd")):
        with pytest.raises(AttributeError, match=r"\.svd is not supported"):
            getattr(owner, name)


BAD_CALLS = {
    IndexError: """
        x.index_add_(0, at + 2, x); x.index_copy_(0, -at, x); x.index_fill_(0, at + 2, 1); x.index_select(2, at)
        x.scatter_(1, at[None] + 2, 1); x.index_put_((at + 2,), x, True); x.cumsum(2); one_hot(at, 1); one_hot(-at)
    """,
    TypeError: """
        x.index_add_(0, at, x.double()); x.scatter_(0, x, 1); x.scatter_add_(0, at[None], at[None]); at.normal_()
        at.var(); at.norm(); at.sqrt_(); x.var(0, True, correction=1); mg.view_as_real(x); mg.view_as_complex(x.half())
        mg.cumsum([1], 0); x.isclose(at); x.masked_select(at); mg.rand(2, generator=1); mg.finfo(mg.long)
        mg.normal(0, 1); x.type("float"); x.to(layout=1); x.unique(dim=0); mg.from_numpy([1]); one_hot(x)
    """,
    ValueError: """
        x.index_add_(0, at, x[0]); x.scatter_(0, at, 1); x.scatter_(0, at[None], 1, reduce="multiply"); x.repeat(2)
        x.masked_fill_(x[None] > 0, 1); x.normal_(0, -1); x.uniform_(1, 0); x.bernoulli_(2); x.bernoulli_(x + 1)
        x.roll((1, 1), 0); x.repeat_interleave(at[:1] - 2); x.repeat_interleave(2, output_size=3); at.tril(); x.mm(at)
        x.unflatten(0, (3, -1)); x.movedim((0, 1), (1, 1)); x[None].t(); x.div_(2, rounding_mode="up"); x.norm("nuc")
        mg.linalg.norm(x, 2); x.multinomial(3); x.clone(memory_format="channels_last"); mg.set_default_dtype(mg.half)
        pad(x, (1,)); pad(x, (2, 0), "reflect"); pad(x, (-2, -1)); pad(x, (1, 1), "wrap"); mg.device("cpu", 1)
        mg.einsum("i", x); mg.einsum("ij->k", x); mg.einsum("ij,j", x); mg.einsum("i,i", at, mg.arange(3))
        mg.einsum("ii", x[:1]); mg.einsum("i.", x); mg.einsum("ij->ii", x)
    """,
    RuntimeError: "leaf.normal_(); leaf.unsqueeze_(0); leaf.index_fill_(0, at, 1); leaf[0].detach_()",
}


@pytest.mark.parametrize("error", BAD_CALLS)
def test_bad_calls_change_nothing(error):
    x, at, leaf = mg.ones(2, 2), mg.tensor([1, 0]), mg.ones(2, requires_grad=True)
    for call in BAD_CALLS[error].strip().replace("\n", ";").split(";"):
        with pytest.raises(error):
            eval(call.strip(), vars(mg.ops.functions) | {"mg": mg, "x": x, "at": at, "leaf": leaf})
            pytest.fail(call)
    assert (x.tolist(), at.tolist(), leaf.tolist()) == ([[1, 1], [1, 1]], [1, 0], [1, 1])


def test_derived_results_are_not_views():
    x = mg.ones(1, 1)
    for y in (x.repeat(1, 1), x.repeat_interleave(1), x.cumsum(0), x.prod(0), x.diag(), mg.einsum("ij->i", x)):
        y += 1
    x.to(copy=True).zero_()
    y = x.repeat(3, 1)
    y[0] = 5
    assert (x.tolist(), y.tolist()) == ([[1]], [[5], [1], [1]])


def test_derived_reductions_of_halves_round_once(device):
    ones, large = mg.ones(300, dtype=mg.bfloat16), mg.tensor([300.0, -400], mg.half)
    assert (ones.cumsum(0)[-1].item(), large.norm().item(), large.std(correction=0).item()) == (300, 500, 350)
    assert ones[:1].index_add(0, mg.zeros(299, dtype=mg.long), ones[1:]).item() == 300
    assert (ones.cumsum(0).dtype, large.norm().dtype) == (mg.bfloat16, mg.half)


def test_derived_functions_differentiate_twice():
    def slopes(x):
        y = x.cumprod(1).std(1).norm() + x.prod() + x.logsumexp(0).index_add(0, mg.tensor([1, 1]), x[0, 1:]).norm(3)
        return mg.autograd.grad(y + mg.einsum("ij,kj,ik", x, x, x[:, :2]), x, create_graph=True)

    assert mg.gradcheck(slopes, mg.tensor([[0.5, 0, -2], [1, 3, 0.25]], mg.double, requires_grad=True))


def test_defaults_and_small_habits():
    with mg.device("cpu"):
        mg.set_default_device("meta")
        assert mg.ones(1).device is mg.get_default_device() is mg.device("meta", 0)
    assert (mg.ones(1).device, mg.Tensor().shape, round(mg.tensor(2.567), 1)) == ("cpu", (0,), 2.6)


def test_a_0d_tensor_before_a_half_in_where_acts_like_a_number():
    chosen = mg.where(mg.tensor([True, False]), mg.tensor(0.5), mg.ones(2, dtype=mg.bfloat16))
    assert (chosen.dtype, chosen.tolist()) == (mg.bfloat16, [0.5, 1])
