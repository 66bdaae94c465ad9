"""The attention kernels against the formula in float64."""

import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, reference_step

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.devices.cuda import cudnn, driver, tuning
from minigrad.devices.kernels import attention_cuda
from minigrad.nn import functional as F
from minigrad.ops import random

pytestmark = NOT_ON_XPU

# batch, heads, key heads, queries, keys, head size, causal, dropout
CALLS = [
    ((2,), 4, 4, 64, 64, 32, True, 0),
    ((2,), 3, 3, 200, 200, 64, True, 0),
    ((), 6, 2, 131, 131, 128, True, 0),
    ((2, 2), 2, 1, 70, 193, 64, False, 0),
    ((1,), 2, 2, 33, 150, 32, True, 0),  # some keys are seen by no query
    ((1,), 2, 2, 150, 33, 32, True, 0),
    ((3,), 2, 2, 1, 77, 64, False, 0),
    ((1,), 1, 1, 5, 1, 24, False, 0),
    ((2,), 4, 2, 100, 100, 64, True, 0.3),
    ((1,), 2, 2, 67, 90, 64, False, 1.0),
]


def formula(q, k, v, g, g_log_total, causal, scale, kept):
    """out, log_total, dq, dk and dv. `kept` is what dropout multiplies by."""
    group = q.shape[-3] // k.shape[-3]
    keys, values = k.repeat(group, -3), v.repeat(group, -3)
    scores = q @ keys.mT * scale
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    log_total = np.logaddexp.reduce(scores, -1, keepdims=True)
    p, dp = np.exp(scores - log_total), g @ values.mT * kept
    ds = p * (dp - (p * dp).sum(-1, keepdims=True) + g_log_total[..., None]) * scale
    dk, dv = (x.reshape(*k.shape[:-2], group, *x.shape[-2:]).sum(-3) for x in (ds.mT @ q, (p * kept).mT @ g))
    return p * kept @ values, log_total[..., 0], ds @ keys, dk, dv


def check(device, call, mode, dtype=None, layout="packed", size=1.0, uses_log_total=False):
    batch, heads, key_heads, queries, keys, width, causal, dropout = call
    dtype = dtype or (mg.bfloat16 if device == "cuda" else mg.float32)

    def draw(heads, length):
        if layout == "packed":  # as a slice of a projection
            return (mg.randn(*batch, length, 2, heads, width) * size).to(dtype).select(-3, 1).transpose(-2, -3)
        if layout == "awkward":  # the kernels cannot read this as it lies
            return mg.randn(*batch, heads, width + 1, length).to(dtype)[..., 1:, :].mT
        return mg.randn(*batch, heads, length, width).to(dtype)

    q, k, v, g = draw(heads, queries), draw(key_heads, keys), draw(key_heads, keys), draw(heads, queries)
    g_log_total = mg.randn(*batch, heads, queries) * uses_log_total
    key, attrs = (
        random.next_key(device) if dropout else None,
        {"causal": causal, "scale": width**-0.5, "dropout": dropout},
    )

    def both(q, k, v, g, g_log_total):
        out, log_total = apply("attention", q, k, v, None, key, **attrs)
        upstream = g, g_log_total if uses_log_total else None
        return (
            out,
            log_total,
            *apply("attention_grad", *upstream, out, log_total, q, k, v, None, key, **attrs, mask_grad=False),
        )

    with mg.profile() as profile:
        results = mode(both)(q, k, v, g, g_log_total)
    assert "matmul" not in str(profile) and "attention_grad" in str(profile)
    kept = 1.0
    if dropout:
        draws = array(random.uniform(key, (*batch, heads, queries, keys)))
        kept = (draws >= np.float32(dropout)) / (1 - dropout) if dropout < 1 else 0.0
    expected = formula(*map(array, (q, k, v, g, g_log_total)), causal, attrs["scale"], kept)
    tolerance = {mg.float32: 2e-6, mg.float16: 8e-4, mg.bfloat16: 6e-3}[dtype] * size**2
    for name, got, wanted in zip(("out", "log_total", "dq", "dk", "dv"), results, expected, strict=True):
        scale = max(np.linalg.norm(wanted), 0.2 * wanted.size**0.5 * (keys == 1) * 10)
        assert np.linalg.norm(array(got) - wanted) <= tolerance * scale, (name, call)
    return results


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    monkeypatch.setenv("MINIGRAD_CUDNN", "0")


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_against_the_formula(device, mode, call):
    check(device, call, mode)


@pytest.mark.parametrize("layout", ["contiguous", "awkward"])
def test_layouts_and_the_gradient_of_log_total(device, mode, layout):
    check(device, CALLS[3], mode, layout=layout, uses_log_total=True)


def test_large_scores_do_not_overflow(device):
    check(device, CALLS[1], lambda function: function, size=6.0)


def test_twice_the_same_bits(device):
    runs = []
    for _ in range(2):
        mg.manual_seed(1)
        runs.append([x.numpy().tobytes() for x in check(device, CALLS[8], lambda function: function)])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("short_positions", [2**32, 0], ids=["32 bits", "64 bits"])
def test_dropout_decides_as_uniform_does_at_the_very_edge(device, short_positions, monkeypatch):
    monkeypatch.setattr(attention_cuda, "SHORT_POSITIONS", short_positions)
    q, v, key = mg.zeros(3, 100, 64), mg.eye(64).repeat(3, 1, 1), random.next_key(device)
    draws = array(random.uniform(key, (3, 100, 64)))
    edges = [float(x) + step * 2**-25 for x in draws.ravel()[:4] for step in (-2, 0, 1, 2)]
    for rate in [*edges, 1e-50, 1e-30, 1 - 2**-24, 1 - 1e-12, 1.0]:
        out, _ = apply("attention", q, v, v, None, key, causal=False, scale=1.0, dropout=rate)
        assert ((array(out) != 0) == (draws >= np.float32(rate))).all(), rate


def test_nan_stays_in_its_row(device):
    q, k, v = (mg.randn(1, 2, 100, 32).to(mg.bfloat16 if device == "cuda" else mg.float32) for _ in range(3))
    q[0, 1, 70, 3] = float("nan")
    found = np.isnan(array(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
    assert found[0, 1, 70].all() and found.sum() == 32


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_float16_and_the_instructions_of_other_gpus(device, call, monkeypatch):
    check(device, call, mg.compile, mg.float16)
    architecture = driver.architecture()
    monkeypatch.setattr(driver, "capability", lambda: 80)
    monkeypatch.setattr(driver, "architecture", lambda: architecture)
    check(device, call, mg.compile)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    "call", [CALLS[0], CALLS[1], CALLS[4], CALLS[5], ((2,), 6, 2, 131, 131, 128, False, 0)], ids=str
)
def test_cudnn(device, call, monkeypatch, tmp_path):
    pytest.importorskip("cudnn")
    entered = []
    monkeypatch.setenv("MINIGRAD_CUDNN", "1")
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_race", lambda works: entered.append(works[1] is not None) or 1)
    check(device, call, mg.compile)
    assert cudnn.is_wanted() and entered == [True, True]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_memory_grows_linearly_with_the_context(device, target):
    def temporaries(context):
        on_gpu = target == "cuda"
        step, _, ids, targets = reference_step(
            "meta" if on_gpu else "cpu", half=on_gpu, layers=1, batch=1, context=context
        )
        return mg.compile(step).explain(ids, targets).on(target).arena_bytes

    assert temporaries(5120) < 10.5 * temporaries(512)
