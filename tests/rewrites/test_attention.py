"""Hand-written attention in many spellings, and near misses. Eager mode is the judge, and PyTorch is its judge."""

import math

import numpy as np
import pytest

import minigrad as mg

B, H, T, D = 2, 4, 12, 16
INF, LOWEST = math.inf, float(np.finfo(np.float32).min)


class Inputs:
    """The same tensors for either library. The first example is padded on the left, so some of its rows see no key."""

    def __init__(self, lib, device, length=T, frozen=""):
        self.lib, self.F, self.leaves = lib, lib.nn.functional, {}
        random, self.length = np.random.default_rng(0), length

        def tensor(array):
            return lib.tensor(array, device=device)

        shapes = dict.fromkeys("qkv", (B, H, length, D)) | {"bias": (H, length, length), "gain": (H, 1, 1)}
        for name, shape in shapes.items():
            self.leaves[name] = tensor(random.standard_normal(shape, np.float32)).requires_grad_(name not in frozen)
        vars(self).update(self.leaves)
        self.g = tensor(random.standard_normal(B * H * length * max(length, D), np.float32))
        places = np.arange(length)
        self.past = tensor(places[:, None] >= places)
        self.tril = tensor(np.tril(np.ones((1, 1, 2 * length, 2 * length), np.float32)))
        self.real = tensor(np.stack([places >= 3, places >= 0])[:, None, None])
        self.alibi = tensor(np.float32(-abs(places[:, None] - places) * 0.5 ** np.arange(1, H + 1)[:, None, None]))
        self.additive = tensor(np.float32(np.where(places[:, None] >= places, 0, -INF)))

    def scores(self):
        return self.q @ self.k.transpose(-2, -1) / math.sqrt(D)

    def weights(self):
        return self.scores().masked_fill(~self.past, -INF).softmax(-1)


def nanogpt(x):
    scores = (x.q @ x.k.transpose(-2, -1)) * (1.0 / math.sqrt(x.k.size(-1)))
    return x.F.softmax(scores.masked_fill(x.tril[:, :, : x.length, : x.length] == 0, float("-inf")), dim=-1) @ x.v


def in_place(x):
    scores = x.q @ x.k.mT
    scores /= 4
    scores += x.alibi
    scores.masked_fill_(~x.past, -INF)
    return scores.softmax(-1) @ x.v


def bmm(x):
    q, k, v = (each.reshape(B * H, -1, D) for each in (x.q, x.k, x.v))
    scores = x.lib.bmm(q * D**-0.5, k.transpose(1, 2)).view(B, H, x.length, -1).masked_fill(~x.real, -INF)
    return x.lib.bmm(scores.view(B * H, x.length, -1).softmax(2), v)


def baddbmm(x):
    q, k, v = (each.flatten(0, 1) for each in (x.q, x.k, x.v))
    return x.lib.baddbmm(x.additive, q, k.mT, alpha=0.25).softmax(-1).bmm(v)


def einsum(x):
    q, k, v = (each.transpose(1, 2) for each in (x.q, x.k, x.v))
    scores = x.lib.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(~x.real, -1e20)
    return x.lib.einsum("bhqk,bkhd->bqhd", (scores / 4).softmax(3), v)


def einsum_time_first(x):
    q, k, v = (each.permute(2, 0, 1, 3) for each in (x.q, x.k, x.v))
    scores = x.lib.einsum("ibhd,jbhd->ijbh", q, k) * 0.25 + x.bias.permute(1, 2, 0)[:, :, None]
    return x.lib.einsum("ijbh,jbhd->ibhd", scores.masked_fill(~x.past[:, :, None, None], -INF).softmax(1), v)


def keys_first(x):
    weights = (x.k @ x.q.mT / 4).masked_fill(~x.past.T, -INF).softmax(-2)
    return (x.v.mT @ weights).mT


def repeated(x):
    k, v = (each[:, :2].repeat_interleave(H // 2, dim=1) for each in (x.k, x.v))
    return (x.q @ k.mT / 4 + x.additive).softmax(-1) @ v


def grouped_einsum(x):
    scores = x.lib.einsum("bgrqd,bgkd->bgrqk", x.q.view(B, 2, H // 2, -1, D), x.k[:, :2]) / 4
    return x.lib.einsum("bgrqk,bgkd->bgrqd", x.lib.where(x.past, scores, -INF).softmax(-1), x.v[:, :2])


def gpt2(x):
    """Both masks use the lowest float, and a padded row's weights go to the keys that only one of them hides."""
    scores = x.lib.where(x.past, x.scores(), x.lib.full([], LOWEST, device=x.q.device))
    return (scores + (1.0 - x.real.float()) * LOWEST).softmax(-1) @ x.v


def upcast(x):
    weights = (x.q.bfloat16() @ x.k.bfloat16().mT / 4 + x.additive.bfloat16()).softmax(-1, dtype=x.lib.float32)
    return (weights.bfloat16() @ x.v.bfloat16()).float()


SPELLINGS = {
    **{f.__name__: f for f in (nanogpt, in_place, bmm, baddbmm, einsum, einsum_time_first, keys_first, repeated)},
    "grouped_einsum": grouped_einsum,
    "no mask": lambda x: x.scores().softmax(-1) @ x.v,
    "no scale": lambda x: x.lib.matmul(x.lib.softmax(x.lib.matmul(x.q, x.k.mT), -1), x.v),
    "both scaled": lambda x: ((x.q * 0.5) @ (x.k * 0.5).mT + x.additive).softmax(-1) @ x.v,
    "scale is a tensor": lambda x: (x.q @ x.k.mT / x.lib.tensor(16.0, device=x.q.device).sqrt()).softmax(-1) @ x.v,
    "a scale for each head": lambda x: (x.gain.detach() * x.scores() + x.alibi).softmax(-1) @ x.v,
    "where": lambda x: x.lib.where(x.past, x.scores(), -INF).softmax(-1) @ x.v,
    "mask, then scale": lambda x: ((x.q @ x.k.mT).masked_fill(~x.past, -INF) / 4).softmax(-1) @ x.v,
    "mask on the left": lambda x: (x.additive + x.scores()).softmax(-1) @ x.v,
    "subtracted mask": lambda x: (x.scores() - 1e4 * (~x.real).float()).softmax(-1) @ x.v,
    "alibi": lambda x: (x.scores() + x.alibi).masked_fill(~x.past, -INF).softmax(-1) @ x.v,
    "learned bias": lambda x: (x.scores() + x.bias).masked_fill(~x.past, -INF).softmax(-1) @ x.v,
    "blind rows, -1e9": lambda x: x.scores().masked_fill(~(x.past & x.real), -1e9).softmax(-1) @ x.v,
    "two fills": lambda x: x.scores().masked_fill(~x.real, -1e9).masked_fill(~x.past, -INF).softmax(-1) @ x.v,
    "blind rows, added": lambda x: (x.scores() + (~(x.past & x.real)).float() * LOWEST).softmax(-1) @ x.v,
    "one head": lambda x: (x.q[:, 0] @ x.k[:, 0].mT * 0.25).masked_fill(~x.past, -INF).softmax(-1) @ x.v[:, 0],
    "one example": lambda x: (x.q[0, 0] @ x.k[0, 0].T + x.additive).softmax(1) @ x.v[0, 0],
    "one key head": lambda x: (x.q @ x.k[:, :1].mT / 4 + x.additive).softmax(-1) @ x.v[:, :1],
    "one query": lambda x: (x.q[:, :, -1:] @ x.k.mT).softmax(-1) @ x.v,
    "cross, narrow values": lambda x: (x.q[:, :, :5] @ x.k.mT).softmax(-1) @ x.v[..., :8],
    "mask with more axes": lambda x: (
        (x.q[0] @ x.k[0].mT).masked_fill(x.tril[..., :T, :T] == 0, -INF).softmax(-1) @ x.v[0]
    ),
    "self": lambda x: (x.q @ x.q.mT / 16).softmax(-1) @ x.q,
}


def hooked(x):
    (weights := x.weights()).register_hook(lambda g: 2 * g)
    return weights @ x.v


def top_scores(x):
    scores = x.scores()
    return scores.masked_fill(scores < scores.mean(-1, keepdim=True), -INF).softmax(-1) @ x.v


def two_values(x):
    weights = x.weights()
    return weights @ x.v + weights @ x.k


def both_ways(x):
    weights = x.weights()
    return weights @ x.v + weights.mT @ x.k


def with_entropy(x):
    weights = x.weights()
    return weights @ x.v + weights.square().sum(-1, keepdim=True)


NEAR_MISSES = {
    "hooked": (hooked, "not recognised"),
    "top_scores": (top_scores, "the scores are also read by"),
    "two_values": (two_values, "the weights are also read by matmul"),
    "both_ways": (both_ways, "the weights are also read by matmul"),
    "with_entropy": (with_entropy, "the weights are also read by"),
    "weights returned": (lambda x: x.weights(), "the weights are also"),
    "soft cap": (lambda x: (5 * (x.scores() / 5).tanh()).softmax(-1) @ x.v, "its scores come from tanh"),
    "weak fill": (lambda x: x.scores().masked_fill(~x.past, -2.0).softmax(-1) @ x.v, "a fill of -2 may not hide"),
    "fill of zero": (lambda x: x.scores().tril().softmax(-1) @ x.v, "a fill of 0 may not hide"),
    "multiplied mask": (lambda x: (x.scores() * x.past).softmax(-1) @ x.v, "does not scale all keys alike"),
    "along the queries": (lambda x: x.scores().softmax(-2) @ x.v, "not recognised"),
    "along the heads": (lambda x: x.scores().softmax(1) @ x.v, "does not run along the keys"),
    "mask after": (lambda x: (x.scores().softmax(-1) * x.past) @ x.v, "the weights are also read by mul"),
    "learned scale": (lambda x: (x.scores() * x.gain).softmax(-1) @ x.v, "the scores are also read by mul_backward"),
    "negative scale": (lambda x: (x.scores() * -1).softmax(-1) @ x.v, "positive scale"),
    "bias minus scores": (lambda x: (x.alibi - x.scores()).softmax(-1) @ x.v, "not recognised"),
    "heads reordered": (lambda x: x.weights().transpose(0, 1) @ x.v.transpose(0, 1), "not recognised"),
    "float64": (lambda x: ((x.q.double() @ x.k.double().mT).softmax(-1) @ x.v.double()).float(), "declines"),
}


def run(spelling, x, how):
    """The result and the gradients, and the report if it was compiled."""

    def forward():
        return spelling(x)

    def backward(out):
        out.backward(x.g[: out.numel()].view(out.shape).to(out.dtype))
        return out.detach()

    function = forward if how != "step" else lambda: backward(forward())
    function = function if how == "eager" else mg.compile(function)
    report = None if how == "eager" else function.explain()
    x.lib.manual_seed(0)
    out = function() if how == "step" else backward(function())
    found = {"out": out} | {name: leaf.grad for name, leaf in x.leaves.items() if leaf.grad is not None}
    return {name: np.asarray(value.float().cpu().tolist()) for name, value in found.items()}, report


def check(spelling, device, how, tolerance=2e-5, **options):
    expected, _ = run(spelling, Inputs(mg, device, **options), "eager")
    found, report = run(spelling, Inputs(mg, device, **options), how)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * abs(array).max(), err_msg=name)
    return report


def launches(report):
    return [kernel.name.split()[0] for part in (report, report.backward) if part for kernel in part.kernels]


def assert_recognised(report, count=1):
    assert report.rewrites and all("is recognised" in note for note in report.rewrites), report.rewrites
    names = launches(report)
    assert (names.count("attention"), names.count("attention_grad"), names.count("matmul")) == (count, 1, 0)


HOW = ["model", "step"]


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_recognised_and_gives_eager_values(name, how, device):
    assert_recognised(check(SPELLINGS[name], device, how))


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_and_the_report_says_why(name, how, device):
    spelling, why = NEAR_MISSES[name]
    report = check(spelling, device, how)
    assert "attention" not in launches(report)
    assert why in report.rewrites[0] and report.rewrites[0] in str(report)
