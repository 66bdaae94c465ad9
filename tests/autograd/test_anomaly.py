"""Anomaly detection raises at the first value that is not finite, and names the op and the line."""

import math
import sys
import threading

import pytest
from helpers import leaf

import minigrad as mg
from minigrad.autograd import AnomalyError, detect_anomaly, set_detect_anomaly
from minigrad.nn import functional as F


def next_line():
    return rf"test_anomaly\.py:{sys._getframe(1).f_lineno + 1}: "


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (mg.log, "log gave NaN in the forward pass"),
        (lambda x: (x + 1).log(), "log gave -inf"),
        (lambda x: (x * 100).exp(), "exp gave inf"),
        (lambda x: (x * 1e5).half(), "cast gave inf"),
        (lambda x: x.masked_fill(x < 9, -math.inf).softmax(0), "softmax gave NaN"),  # not one of its parts
        (lambda x: (x.abs() * 1.5e38).mean(), r"sum \(in mean\) gave inf"),
    ],
)
def test_forward(device, mode, function, words):
    with detect_anomaly(), pytest.raises(AnomalyError, match=words):
        mode(function)(leaf([-1.0, 2.0]))


def test_backward_names_the_forward_line(device):
    x = leaf([0.0, 4.0])
    with detect_anomaly():
        line = next_line()
        y = (x * 2).sqrt()
        with pytest.raises(AnomalyError, match=line + "the backward of sqrt gave inf, in a gradient for its input 0"):
            y.sum().backward()
    assert x.grad is None


def test_a_sum_of_gradients_and_a_given_one():
    x = leaf([1e-30])
    with detect_anomaly(), pytest.raises(AnomalyError, match="mul gave inf, in the sum of the gradients"):
        (x * 3e38 + x * 3e38).backward()
    nan = mg.tensor([math.nan])
    with detect_anomaly(), pytest.raises(AnomalyError, match="given to backward holds NaN"):
        (x * 2).backward(nan)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_input_is_named(bad):
    w = mg.tensor([bad])
    with detect_anomaly(), pytest.raises(AnomalyError, match=r"test_anomaly.py:\d+: mul .* input 1 already"):
        mg.ones(1) * w


def test_masks_are_no_anomaly(device):
    q = mg.randn(1, 2, 3, 4, requires_grad=True)
    visible = mg.tensor([[False] * 3, [True, False, False], [True] * 3])  # the first row sees nothing
    additive = mg.tensor([0.0, 0.0, -math.inf])
    optimizer = mg.optim.AdamW([q], betas=(0.0, 0.9))
    with detect_anomaly():
        scores = (q @ q.mT).masked_fill(~visible[1], -math.inf) * 0.5 + additive
        loss = scores.softmax(-1).square().sum() + F.scaled_dot_product_attention(q, q, q, visible).sum()
        loss.backward()
        optimizer.step()
    assert q.grad.isfinite().all() and q.grad.abs().sum() > 0


def test_infinities_that_were_meant():
    x, y, mask = leaf([0.0, 2.0]), leaf([2.0, 2.0]), mg.tensor([-math.inf, 1.0])
    with detect_anomaly():
        assert mask.isfinite().tolist() == [False, True]
        assert (x.masked_fill(x < 1, math.inf) * 2).amin().item() == 4
        assert mg.autograd.grad((x**y).sum(), [x, y], create_graph=True)[0].tolist() == [0, 4]  # log(0) inside the rule
        x.sum().backward()
        assert mg.nn.utils.clip_grad_norm_(x, math.inf).item() == pytest.approx(2**0.5)


def test_inside_a_compiled_function():
    log = mg.compile(lambda x: detect_anomaly()(mg.log)(x - 1))
    assert [log(mg.full((1,), 2.0)).item() for _ in range(3)] == [0, 0, 0]
    with pytest.raises(mg.autograd.AnomalyError, match="log gave -inf"):
        log(mg.ones(1))


def test_the_optimizer_is_watched_and_leaves_the_weight():
    w = leaf([1.0])
    w.grad = mg.tensor([1e30])
    with detect_anomaly(), pytest.raises(AnomalyError, match=r"adam \(in Adam\) gave inf"):
        mg.optim.Adam([w]).step()
    assert w.item() == 1


def test_switches():
    x, results = mg.tensor([0.0]), []
    with detect_anomaly(check_inf=False):
        assert (1 / x).item() == math.inf
        with set_detect_anomaly(False):
            assert (x / x).isnan()
        thread = threading.Thread(target=lambda: results.append(x / x))
        thread.start()
        thread.join()
        assert mg.compile(lambda x: x / x).explain(x).launches == 1
        with pytest.raises(AnomalyError):
            x / x
    set_detect_anomaly(True, check_nan=False)
    try:
        assert (x / x).isnan()
        with pytest.raises(AnomalyError):
            1 / x
    finally:
        set_detect_anomaly(False)
    assert results[0].isnan() and (1 / x).item() == math.inf
    with pytest.raises(AnomalyError):
        detect_anomaly()(mg.log)(x)
    with pytest.raises(TypeError, match="parentheses"):
        detect_anomaly(mg.log)
