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
