"""The GPU's attention kernels with masks and in float32, against the formula in float64."""

import numpy as np
import pytest
from helpers import array

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.devices.cuda import driver
from minigrad.nn import functional as F
from minigrad.ops import random

pytestmark = [pytest.mark.devices("cuda"), pytest.mark.slow]

QUERIES, KEYS = 139, 203
ROW, COLUMN = np.ogrid[:QUERIES, :KEYS]
#: The dtype, and the most that the error's norm may be of the result's.
PRECISIONS = {"bfloat16": (mg.bfloat16, 6e-3), "float16": (mg.float16, 8e-4)}
PRECISIONS |= {"tf32": (mg.float32, 8e-4), "float32": (mg.float32, 2e-6)}


def added(visible, hidden=-np.inf):
    return np.where(visible, 0, hidden).astype(np.float32)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


LEFT_PADDING = np.array([70, 3]).reshape(2, 1, 1, 1) <= COLUMN
MASKS = {
    "window": abs(ROW - COLUMN) < 9,
    "window and sinks": added((abs(ROW + 60 - COLUMN) < 9) | (COLUMN < 2)),
    "right padding, one batch all hidden": np.array([0, 101]).reshape(2, 1, 1, 1) > COLUMN,
    "right padding by -1e9": added(COLUMN < 60, -1e9),
    "left padding": LEFT_PADDING,
    "left padding by -1e30": added(LEFT_PADDING, -1e30),
    "left padding by finfo.min": added(LEFT_PADDING & (COLUMN <= ROW), np.finfo(np.float32).min),
    "zeros before a larger bias": np.where(COLUMN < 100, 0, 2).astype(np.float32),
    "a rising bias, with finfo.min": np.where(COLUMN <= ROW, COLUMN / 40, np.finfo(np.float32).min).astype(np.float32),
    "documents": ROW // 50 == COLUMN // 77,
    "a window for each head": abs(ROW - COLUMN + np.array([0, 500, 130, -70]).reshape(4, 1, 1)) < 20,
    "ALiBi": (-abs(ROW - COLUMN) * 0.5 ** np.arange(3, 7).reshape(4, 1, 1)).astype(np.float32),
    "scattered": noise(2, 4, QUERIES, KEYS) > 0,
    "hidden rows": added(ROW % 100 < 30),
    "all visible": np.array(True),
    "one number": np.array(-3.5, np.float32),
}


def formula(q, k, v, g, mask, causal, kept):
    """out, log_total, dq, dk, dv and the scores' gradient. A huge mask absorbs the score, as it does in float32."""
    scale, group = q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    keys, values = k.repeat(group, 1), v.repeat(group, 1)
    scores = q @ keys.mT * scale
    mask = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), mask, -np.inf)
    scores = np.where(mask < -1e8, 0, scores) + (mask - np.nan_to_num(mask.max(-1, keepdims=True), neginf=0))
    log_total = np.nan_to_num(np.logaddexp.reduce(scores, -1, keepdims=True), neginf=0)
    p, dp = np.exp(scores - log_total), g @ values.mT * kept
    ds = p * (dp - (p * dp).sum(-1, keepdims=True))
    dk, dv = (x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2) for x in (ds.mT @ q * scale, (p * kept).mT @ g))
    return p * kept @ values, log_total[..., 0], ds @ keys * scale, dk, dv, ds


def check(precision, mask, causal, *, sizes=(2, 4, 2, QUERIES, KEYS, 56, 40), dropout=0.0, learned=False, mode=None):
    """`sizes` are the batch, the heads, the key heads, the queries, the keys and the two head sizes."""
    (dtype, tolerance), (batch, heads, key_heads, queries, keys, width, value_width) = PRECISIONS[precision], sizes
    mg.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    q, g = (mg.randn(batch, queries, heads, size).to(dtype).transpose(1, 2) for size in (width, value_width))
    k, v = (mg.randn(batch, key_heads, keys, size).to(dtype) for size in (width, value_width))
    mask = mg.tensor(mask) if isinstance(mask, np.ndarray) else mask
    key = random.next_key(q.device) if dropout else None
    attrs = {"causal": causal, "scale": width**-0.5, "dropout": dropout}

    def both(q, k, v, g, mask):
        saved = apply("attention", q, k, v, mask, key, **attrs)
        return *saved, *apply("attention_grad", g, None, *saved, q, k, v, mask, key, **attrs, mask_grad=learned)

    with mg.profile() as profile:
        results = (mode(both) if mode else both)(q, k, v, g, mask)
    assert "matmul" not in str(profile) and "attention_grad" in str(profile)
    kept = 1.0
    if dropout:
        kept = (array(random.uniform(key, (batch, heads, queries, keys))) >= np.float32(dropout)) / (1 - dropout)
    bias = 0.0 if mask is None else added(array(mask)) if mask.dtype is mg.bool else array(mask)
    expected = formula(*map(array, (q, k, v, g)), np.asarray(bias, np.float64), causal, kept)
    for name, got, wanted in zip(("out", "log_total", "dq", "dk", "dv", "ds"), results, expected, strict=False):
        error = np.linalg.norm(array(got) - wanted) / np.linalg.norm(wanted)
        assert error <= tolerance, (name, error)
    return [x.numpy().tobytes() for x in results]


@pytest.fixture(autouse=True)
def exact_again():
    yield
    mg.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_masks(device, precision, name):
    check(precision, MASKS[name], False)
    check(precision, MASKS[name], True)


@pytest.mark.parametrize("name", ["window", "window and sinks", "ALiBi", "left padding by -1e30"])
def test_masks_with_aligned_rows(device, name):
    check("bfloat16", MASKS[name][..., :176].copy(), name != "window", sizes=(2, 4, 2, QUERIES, 176, 64, 64))


@pytest.mark.parametrize("name", ["left padding by -1e30", "window", "ALiBi"])
def test_masks_with_the_instructions_of_other_gpus(device, name, monkeypatch):
    architecture = driver.architecture()
    monkeypatch.setattr(driver, "capability", lambda: 80)
    monkeypatch.setattr(driver, "architecture", lambda: architecture)
    check("float16", MASKS[name], True, mode=mg.compile)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16, mg.float64])
def test_masks_of_other_types_and_strides(device, dtype, mode):
    buffer = mg.tensor(noise(4, 250, 250)).to(dtype)
    check("bfloat16", buffer[0, 3 : 3 + QUERIES, 7 : 7 + KEYS], True, mode=mode)
    check("bfloat16", buffer.mT[:, :QUERIES, 1 : 1 + KEYS], False, mode=mode)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_a_learned_bias_with_dropout_gives_the_same_bits_twice(device, precision, mode):
    for keys in (KEYS, KEYS - 1):
        mask, runs = (MASKS["window and sinks"] + noise(4, QUERIES, KEYS))[..., :keys], []
        for _ in range(2):
            mg.manual_seed(1)
            sizes = 2, 4, 2, QUERIES, keys, 32, 32
            runs.append(check(precision, mask, keys == KEYS, sizes=sizes, dropout=0.2, learned=True, mode=mode))
        assert runs[0] == runs[1]


@pytest.mark.parametrize("sizes", [(1, 2, 2, 150, 33, 20, 4), (2, 1, 1, 64, 128, 64, 64), (1, 2, 1, 1, 77, 128, 100)])
@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_float32_at_each_width(device, precision, sizes):
    check(precision, None, sizes[3] > 1, sizes=sizes)


def test_long_sums_keep_the_accuracy_of_float32(device):
    """The keys are more than 32 tiles, which is how far the search for the next visible one looks at once."""
    column = np.arange(4500)
    check("float32", None, False, sizes=(1, 1, 1, 70, len(column), 64, 64))
    check("float32", (column < 5) | (column > 4400), False, sizes=(1, 1, 1, 3, len(column), 64, 64))
    check("float32", (column[:, None] < 5) | (column[:, None] > 4400), False, sizes=(1, 1, 1, len(column), 9, 64, 64))


@pytest.mark.parametrize("hidden", [False, -np.inf, -1e9, np.finfo(np.float32).min])
def test_hidden_tiles_are_skipped(device, hidden):
    """0 x NaN is NaN, so a product with any of the poisoned values would show."""
    q, k, v = (mg.randn(2, 2, 256, 64).bfloat16() for _ in range(3))
    v[:, :, 64:128] = np.nan
    visible = np.tri(256, dtype=bool) & (np.arange(256) // 64 != 1)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, mg.tensor(added(visible, hidden) if hidden else visible))
    out.sum().backward()
    assert all(np.isfinite(array(x)).all() for x in (out, q.grad, k.grad, v.grad))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_in_a_hidden_tile_spoils_only_its_row(device, value):
    mask = added(MASKS["window"])
    mask[5, 140] = value
    q, k, v = (mg.randn(1, length, 64) for length in (QUERIES, KEYS, KEYS))
    found = np.isnan(array(F.scaled_dot_product_attention(q, k, v, mg.tensor(mask))))
    assert found[0, 5].all() and found.sum() == 64
