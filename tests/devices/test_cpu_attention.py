"""The CPU's attention kernels at any two head sizes and with masks, against float64 and PyTorch."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.core.dispatch import apply
from minigrad.nn import functional as F
from minigrad.ops import random


def attend(arrays, dtype, causal):
    *inputs, g = (mg.tensor(x, dtype, requires_grad=True) for x in arrays)
    with mg.profile() as p:
        out = F.scaled_dot_product_attention(*inputs, is_causal=causal)
        out.backward(g.detach())
    assert ("matmul" in p.kernels) == (dtype is mg.float64)
    return [x.detach().numpy() for x in (out, *(x.grad for x in inputs))]


def drawn(queries, keys, width, value_width):
    shapes = (queries, width), (keys, width), (keys, value_width), (queries, value_width)
    rng = np.random.default_rng(0)
    return [rng.standard_normal((2, 2, *shape)) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(33, 70, 20, 7), (70, 67, 16, 48), (3, 5, 1, 3), (40, 9, 256, 100)])
def test_any_head_sizes(sizes, causal):
    arrays = drawn(*sizes)
    for found, expected in zip(attend(arrays, mg.float32, causal), attend(arrays, mg.float64, causal), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_a_nan_stays_with_its_query_and_hopeless_keys_weigh_nothing():
    q, k, v, g = drawn(40, 130, 8, 8)
    q = abs(q)
    k[..., :70, :], q[0, 0, 5, 0] = -np.inf, np.nan  # more than one block of keys
    found, expected = (attend((q, k, v, g), dtype, False)[0] for dtype in (mg.float32, mg.float64))
    assert np.isnan(found).sum() == 8
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


QUERIES, KEYS = 75, 150
ROW, COLUMN = np.ogrid[:QUERIES, :KEYS]


def added(visible, hidden=-np.inf, dtype=np.float32):
    return np.where(visible, 0, hidden).astype(dtype)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


LEFT_PADDING = np.array([40, 3]).reshape(2, 1, 1, 1) <= COLUMN
MASKS = {
    "window": abs(ROW - COLUMN) < 9,
    "window and sinks": added((abs(ROW + 70 - COLUMN) < 9) | (COLUMN < 2)),
    "right padding, one batch all hidden": np.array([0, 101]).reshape(2, 1, 1, 1) > COLUMN,
    "left padding": LEFT_PADDING,
    "left padding by -1e9": added(LEFT_PADDING, -1e9),
    "left padding by finfo.min": added(LEFT_PADDING & (COLUMN <= ROW), np.finfo(np.float32).min),
    "documents": ROW // 20 == COLUMN // 37,
    "ALiBi": (-abs(ROW - COLUMN) * 0.5 ** np.arange(1, 5).reshape(4, 1, 1)).astype(np.float32),
    "scattered": noise(2, 4, QUERIES, KEYS) > 0,
    "hidden rows": added(ROW % 40 > 33),
    "all visible": np.array(True),
    "one number": np.array(-3.5, np.float32),
    "a slice": noise(200, 200)[3 : 3 + QUERIES, 7 : 7 + KEYS],
    "transposed": noise(KEYS, 4, QUERIES).transpose(1, 2, 0),
    "float16": added(COLUMN <= ROW + 5, -np.inf, np.float16) + noise(KEYS).astype(np.float16),
    "float64": noise(QUERIES, KEYS).astype(np.float64),
}


def formula(q, k, v, g, mask, causal, kept=1.0):
    """out, log_total, dq, dk, dv and the scores' gradient in float64. Only the mask's addition rounds to float32."""
    scale, group = q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    keys, values = k.repeat(group, 1), v.repeat(group, 1)
    scores = q @ keys.mT * scale
    mask = np.broadcast_to(added(mask) if mask.dtype == bool else mask, scores.shape).astype(np.float64)
    mask = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), mask, -np.inf)
    shift = np.nan_to_num(mask.max(-1, keepdims=True), neginf=0)
    scores = np.where(mask < -1e8, 0, scores) + (mask - shift)
    log_total = np.nan_to_num(np.logaddexp.reduce(scores, -1, keepdims=True), neginf=0)
    p, dp = np.exp(scores - log_total), g @ values.mT * kept
    ds = p * (dp - (p * dp).sum(-1, keepdims=True))
    dk, dv = (x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2) for x in (ds.mT @ q * scale, (p * kept).mT @ g))
    return p * kept @ values, log_total[..., 0], ds @ keys * scale, dk, dv, ds


def check_mask(mask, causal, dtype=mg.float32, dropout=0.0, mode=lambda f: f, queries=QUERIES, keys=KEYS):
    shapes = (4, queries, 20), (2, keys, 20), (2, keys, 7), (4, queries, 7)
    tensors, key = [mg.randn(2, *shape).to(dtype) for shape in shapes], random.next_key("cpu") if dropout else None
    attrs = {"causal": causal, "scale": 20**-0.5, "dropout": dropout}

    def both(q, k, v, g, mask):
        saved = apply("attention", q, k, v, mask, key, **attrs)
        return *saved, *apply("attention_grad", g, None, *saved, q, k, v, mask, key, **attrs, mask_grad=True)

    with mg.profile() as profile:
        results = mode(both)(*tensors, mg.from_numpy(mask))
    assert ("matmul" in str(profile)) == (dtype is mg.float64)
    kept = (random.uniform(key, (2, 4, queries, keys)).numpy() >= np.float32(dropout)) / (1 - dropout) if dropout else 1
    expected = formula(*(x.double().numpy() for x in tensors), mask, causal, kept)
    tolerance = {mg.float16: 4e-3, mg.bfloat16: 3e-2}.get(dtype, 2e-5)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found.double().numpy(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, causal):
    check_mask(MASKS[name], causal)


@pytest.mark.parametrize("name", ["window", "ALiBi", "a slice", "transposed"])
def test_masks_with_dropout_in_a_compiled_step(name):
    check_mask(MASKS[name], True, dropout=0.3, mode=mg.compile)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16])
def test_16_bit_floats(dtype):
    for name in ("all visible", "window", "ALiBi", "left padding by -1e9"):
        check_mask(MASKS[name], name != "window", dtype, dropout=0.1)
    check_mask(noise(QUERIES, KEYS).astype(dtype.numpy), False, dtype, mode=mg.compile)


@pytest.mark.slow
def test_wide_bands_of_a_long_context():
    column = np.arange(13_001)
    check_mask((column // 45 % 7 == 2) & (column > 40 * np.arange(35)[:, None]), False, queries=35, keys=len(column))


@pytest.mark.parametrize("hidden", [False, -np.inf, -1e9, np.finfo(np.float32).min])
def test_hidden_keys_are_skipped(hidden):
    """0 x NaN is NaN, so a product with any of the poisoned values would show."""
    q, k, v = (mg.randn(2, 2, 256, 8) for _ in range(3))
    visible = np.tri(256, dtype=bool) & ~(poisoned := np.arange(256) // 16 % 3 == 1)
    v[:, :, mg.tensor(poisoned)] = np.nan
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, mg.tensor(added(visible, hidden) if hidden else visible))
    out.sum().backward()
    assert all(np.isfinite(x.detach().numpy()).all() for x in (out, q.grad, k.grad, v.grad))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_in_a_hidden_band_spoils_only_its_row(value):
    mask = added(abs(ROW - COLUMN) < 9)
    mask[5, 140] = value
    out = F.scaled_dot_product_attention(*(mg.randn(1, n, 8) for n in (QUERIES, KEYS, KEYS)), mg.tensor(mask)).numpy()
    assert np.isnan(out[0, 5]).all() and np.isnan(out).sum() == 8


@pytest.mark.slow
@pytest.mark.parametrize("use_kernel", [True, False])
@pytest.mark.parametrize("shape", [(3, 40, 40), (2, 1, 1, 1, 40), (1, 2, 1, 40, 40)])
def test_a_learned_bias_and_rows_pushed_down_against_plain_pytorch(shape, use_kernel):
    torch = pytest.importorskip("torch")
    arrays = [*noise(3, 2, 2, 3, 40, 8 if use_kernel else 260), noise(*shape)]
    arrays[3][..., :5] = -1e9
    ours, theirs = ([library.tensor(x, requires_grad=True) for x in arrays] for library in (mg, torch))
    with mg.profile() as profile:
        F.scaled_dot_product_attention(*ours, is_causal=True).square().sum().backward()
    assert ("matmul" not in profile.kernels) == use_kernel
    q, k, v, bias = theirs
    scores = (q @ k.mT * q.shape[-1] ** -0.5 + bias).masked_fill(torch.ones(40, 40).triu(1).bool(), -np.inf)
    (scores.softmax(-1) @ v).square().sum().backward()
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.grad.numpy(), expected.grad, rtol=1e-4, atol=1e-5 * expected.grad.abs().max())


@pytest.mark.slow
def test_memory_with_padding_grows_linearly_with_the_context():
    def peak(context):
        layer, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), mg.randn(2, context, 16)
        padding = mg.arange(context).expand(2, -1) > context // 2
        tracemalloc.start()
        layer(x, src_key_padding_mask=padding, is_causal=True).sum().backward()
        nbytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return nbytes

    peak(3000), peak(300)  # these compile
    assert peak(3000) < 11 * peak(300)


def test_a_transformer_with_every_mask_runs_the_kernels():
    model, x = nn.Transformer(8, 2, 1, 1, 8, dropout=0.0, batch_first=True), mg.randn(2, 5, 8)
    future, padding = model.generate_square_subsequent_mask(5), mg.arange(5).expand(2, -1) > 3
    with mg.profile() as profile:
        model(x, x, future, future, future < 0, padding, padding, padding).sum().backward()
    assert profile.kernels["attention"].launches == profile.kernels["attention_grad"].launches == 3
    by_flag, by_mask = (model.encoder(x, mask, padding, mask is None).detach().numpy() for mask in (None, future))
    np.testing.assert_allclose(by_flag, by_mask, atol=1e-5)
