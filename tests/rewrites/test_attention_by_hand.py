"""Hand-written attention in many spellings, and near misses. Eager mode is the judge, and PyTorch is its judge."""

import math

import numpy as np
import pytest
from helpers import required

import minigrad as mg
from minigrad.utils.checkpoint import checkpoint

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


def stable(x):
    scores = x.scores()
    return (scores - scores.amax(-1, keepdim=True).detach()).masked_fill(~x.past, -INF).softmax(-1) @ x.v


def upcast(x):
    weights = (x.q.bfloat16() @ x.k.bfloat16().mT / 4 + x.additive.bfloat16()).softmax(-1, dtype=x.lib.float32)
    return (weights.bfloat16() @ x.v.bfloat16()).float()


SPELLINGS = {
    **{f.__name__: f for f in (nanogpt, in_place, bmm, baddbmm, einsum, einsum_time_first, keys_first, repeated)},
    **{f.__name__: f for f in (grouped_einsum, stable)},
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


def shift_between_fills(x):
    scores = x.scores().masked_fill(~(x.past & x.real), -1e9)
    return (scores - scores.amax(-1, keepdim=True).detach()).masked_fill(~x.past, -1e9).softmax(-1) @ x.v


def with_entropy(x):
    weights = x.weights()
    return weights @ x.v + weights.square().sum(-1, keepdim=True)


NEAR_MISSES = {
    "hooked": (hooked, "not recognised"),
    "top_scores": (top_scores, "the scores are also read by"),
    "two_values": (two_values, "the weights are also read by matmul"),
    "both_ways": (both_ways, "sums the weights over another axis"),
    "with_entropy": (with_entropy, "the weights are also read by"),
    "shift_between_fills": (shift_between_fills, "the scores are also read by amax"),
    "weights returned": (lambda x: x.weights(), "the weights are also"),
    "exp over its sum": (lambda x: ((e := x.scores().exp()) / e.sum(-1, keepdim=True)) @ x.v, "call softmax"),
    "exp of log_softmax": (lambda x: x.scores().log_softmax(-1).exp() @ x.v, "call softmax"),
    "soft cap": (lambda x: (5 * (x.scores() / 5).tanh()).softmax(-1) @ x.v, "its scores come from tanh"),
    "weak fill": (lambda x: x.scores().masked_fill(~x.past, -2.0).softmax(-1) @ x.v, "a fill of -2 may not hide"),
    "fill of zero": (lambda x: x.scores().tril().softmax(-1) @ x.v, "a fill of 0 may not hide"),
    "multiplied mask": (lambda x: (x.scores() * x.past).softmax(-1) @ x.v, "does not scale all keys alike"),
    "along the queries": (lambda x: x.scores().softmax(-2) @ x.v, "sums the weights over another axis"),
    "along the heads": (lambda x: x.scores().softmax(1) @ x.v, "does not run along the keys"),
    "mask after": (lambda x: (x.scores().softmax(-1) * x.past) @ x.v, "the weights are also read by mul"),
    "learned scale": (lambda x: (x.scores() * x.gain).softmax(-1) @ x.v, "the scores are also read by mul_backward"),
    "negative scale": (lambda x: (x.scores() * -1).softmax(-1) @ x.v, "positive scale"),
    "bias minus scores": (lambda x: (x.alibi - x.scores()).softmax(-1) @ x.v, "not recognised"),
    "heads reordered": (lambda x: x.weights().transpose(0, 1) @ x.v.transpose(0, 1), "do not agree on which axes"),
    "whole scores": (lambda x: (x.scores().long().float() + x.bias).softmax(-1) @ x.v, "gives int64"),
    "whole weights": (lambda x: x.weights().bool().float() @ x.v, "gives bool"),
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
    assert_close(found, expected, tolerance)
    return report


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.isfinite(array).all()
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * abs(array).max(), err_msg=name)


def launches(report):
    return [kernel.name.split()[0] for part in (report, report.backward) if part for kernel in part.kernels]


def assert_has_kernels(report):
    assert {"attention", "attention_grad"} <= {*launches(report)}, report.rewrites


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


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_compiled_spelling_gives_pytorchs_values(name):
    expected, _ = run(SPELLINGS[name], Inputs(required("torch"), "cpu"), "eager")
    found, _ = run(SPELLINGS[name], Inputs(mg, "cpu"), "model")
    assert_close(found, expected, 2e-5)


@pytest.mark.devices("cpu", slow=["cuda"])
def test_attention_by_hand_is_one_kernel_each_way(device):
    assert_recognised(check(nanogpt, device, "model"))


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("how", HOW)
class TestVariations:
    @pytest.mark.parametrize("name", ["nanogpt", "einsum", "repeated", "learned bias", "blind rows, -1e9"])
    def test_autocast_at_a_length_of_several_tiles(self, name, how, device):
        spelling = mg.autocast(device.type, mg.bfloat16)(SPELLINGS[name])
        assert_recognised(check(spelling, device, how, tolerance=0.03, length=150))

    def test_softmax_in_float32(self, how, device):
        assert_recognised(check(upcast, device, how, tolerance=0.03))

    def test_all_in_16_bits(self, how, device):
        def spelling(x):
            q, k, v = (each.half() for each in (x.q, x.k, x.v))
            return (q @ k.mT / 4).masked_fill(~(x.past & x.real), -1e4).softmax(-1) @ v

        assert_recognised(check(spelling, device, how, tolerance=0.005))

    def test_dropout_draws_eager_modes_bits(self, how, device):
        assert_recognised(check(lambda x: x.F.dropout(x.weights(), 0.3) @ x.v, device, how))

    def test_dropout_in_another_order_is_left_alone(self, how, device):
        report = check(lambda x: x.F.dropout(x.weights().mT, 0.3).mT @ x.v, device, how)
        assert "its dropout" in report.rewrites[0]

    @pytest.mark.parametrize("frozen", ["q", "k", "v", "qk", "kv", "qkv"])
    def test_only_some_need_a_gradient(self, frozen, how, device):
        assert_has_kernels(check(SPELLINGS["learned bias"], device, how, frozen=frozen))
        if frozen != "qkv":
            assert_has_kernels(check(nanogpt, device, how, frozen=frozen))

    def test_detached_weights_send_no_gradient_to_q_and_k(self, how, device):
        assert_recognised(check(lambda x: x.weights().detach() @ x.v, device, how))

    def test_a_checkpoint_computes_it_twice(self, how, device):
        def spelling(x):
            return checkpoint(
                lambda q, k, v: (q @ k.mT + x.additive).softmax(-1) @ v, x.q, x.k, x.v, use_reentrant=False
            )

        assert_recognised(check(spelling, device, how), count=2)

    def test_a_hook_on_the_scores_is_obeyed(self, how, device):
        def spelling(x):
            (scores := x.scores()).register_hook(lambda g: g.clamp(-0.01, 0.01))
            return scores.softmax(-1) @ x.v

        check(spelling, device, how)

    def test_a_fill_that_ties_with_an_added_mask_stops_the_gradient(self, how, device):
        assert_has_kernels(check(gpt2, device, how))

    def test_a_second_product_is_a_bias(self, how, device):
        assert_has_kernels(check(lambda x: (x.q @ x.k.mT + (x.q + 1) @ x.v.mT).div(8).softmax(-1) @ x.v, device, how))

    def test_a_row_of_nan_sends_nothing_through_its_fills(self, how, device):
        def spelling(x):
            return (x.scores().masked_fill(~(x.past & x.real), -INF).softmax(-1) @ x.v).nan_to_num()

        assert_recognised(check(spelling, device, how, frozen="v"))

    @pytest.mark.parametrize("added", [False, True])
    def test_a_row_that_sees_nothing_is_nan_as_in_eager_mode(self, added, how, device):
        def spelling(x):
            shown = x.past & x.real
            scores = x.scores() + mg.where(shown, 0.0, -INF) if added else x.scores().masked_fill(~shown, -INF)
            return scores.softmax(-1) @ x.v

        expected, _ = run(spelling, Inputs(mg, device), "eager")
        found, report = run(spelling, Inputs(mg, device), how)
        assert_recognised(report)
        assert np.isnan(expected["out"]).sum() == H * 3 * D
        for name in ("out", "q", "k", "v"):  # of which `masked_fill` keeps the gradients of q and k finite
            assert np.isnan(expected[name]).any() == (added or name in ("out", "v"))
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)

    def test_a_hidden_key_may_hold_nan(self, how, device):
        def spelling(x):
            k = x.k.detach().masked_fill(~x.real.mT, math.nan)
            return (x.q.detach() @ k.mT + x.alibi).masked_fill(~x.real, -INF).softmax(-1) @ x.v

        assert_recognised(check(spelling, device, how))

    @pytest.mark.parametrize("by_hand", [False, True])
    def test_repeated_heads_are_not_copied(self, by_hand, how, device):
        def attend(x, k, v, **options):
            return x.F.scaled_dot_product_attention(x.q, k, v, x.additive, **options)

        def spelling(x):
            if by_hand:
                return repeated(x)
            return attend(x, *(each[:, :2, None].expand(B, 2, 2, T, D).reshape(B, H, T, D) for each in (x.k, x.v)))

        def moved(report):
            return [
                x.bytes_moved for part in (report, report.backward) if part for x in part.kernels if x.flops > 10**4
            ]

        grouped = check(lambda x: attend(x, x.k[:, :2], x.v[:, :2], enable_gqa=True), device, how)
        assert moved(check(spelling, device, how)) == moved(grouped) != []

    def test_heads_that_are_tiled_are_not_taken_for_groups(self, how, device):
        def spelling(x):
            return (x.q @ x.k[:, :2].repeat(1, 2, 1, 1).mT).softmax(-1) @ x.v[:, :2].repeat(1, 2, 1, 1)

        assert_recognised(check(spelling, device, how))

    def test_repeated_keys_that_are_used_again_get_the_whole_gradient(self, how, device):
        def spelling(x):
            k, v = (each[:, :2].repeat_interleave(2, dim=1) for each in (x.k, x.v))
            return (x.q @ k.mT).softmax(-1) @ v + k

        assert_recognised(check(spelling, device, how))


@pytest.mark.slow
def test_memory_is_linear_in_the_context_apart_from_the_mask():
    def held(length):
        q, k, v = (mg.zeros(4, 8, length, 32, requires_grad=True) for _ in range(3))
        future = mg.ones(length, length, dtype=mg.bool).triu(1)
        report = mg.compile(lambda: (q @ k.mT).masked_fill(future, -INF).softmax(-1) @ v).explain()
        return report.saved_bytes + report.arena_bytes + report.backward.arena_bytes - 2 * length**2

    assert 0 < held(2560) <= 10.1 * (held(256) + 2 * 256**2)


@pytest.mark.slow
def test_a_result_without_a_gradient_does_not_spoil_the_others():
    def both(x):
        return nanogpt(x), (x.q @ x.k.mT * x.gain.detach() / 0).softmax(-1) @ x.v

    x, y = Inputs(mg, "cpu"), Inputs(mg, "cpu")
    both(x)[0].sum().backward()
    mg.compile(both)(y)[0].sum().backward()
    for name in "qkv":
        np.testing.assert_allclose(y.leaves[name].grad.numpy(), x.leaves[name].grad.numpy(), atol=1e-5)


@pytest.mark.slow
def test_a_scale_that_changes_is_followed():
    x = Inputs(mg, "cpu")
    attend = mg.compile(plain := lambda scale: (x.q @ x.k.mT * scale + x.additive).softmax(-1) @ x.v)
    for scale in (0.25, 0.5, -1.0, 0.0, 0.125):
        np.testing.assert_allclose(attend(scale).detach().numpy(), plain(scale).detach().numpy(), atol=1e-5)
    assert "attention" in launches(attend.explain(0.3))


@pytest.mark.slow
def test_a_second_derivative_is_left_alone():
    def penalty(x):
        (dq,) = mg.autograd.grad(nanogpt(x).square().sum(), x.q, create_graph=True)
        return dq

    assert "not recognised" in check(penalty, "cpu", "step", tolerance=1e-4).rewrites[0]


@pytest.mark.slow
@pytest.mark.usefixtures("registries")
def test_a_softmax_kernel_of_the_users_is_still_called():
    mg.register_kernel("softmax", "cpu", lambda x, dim: np.full_like(x, 0.5))
    report = check(nanogpt, "cpu", "step")
    assert "attention" not in launches(report)


@pytest.mark.slow
def test_multihead_attention_whose_weights_are_dropped_is_recognised():
    layer, x = mg.nn.MultiheadAttention(32, 2, batch_first=True), mg.randn(2, 9, 32)
    future = mg.ones(9, 9, dtype=mg.bool).triu(1)
    attend = mg.compile(plain := lambda: layer(x, x, x, attn_mask=future)[0])
    np.testing.assert_allclose(attend().detach().numpy(), plain().detach().numpy(), atol=1e-5)
    assert_has_kernels(attend.explain())


def test_a_softmax_that_is_no_attention_gets_no_note():
    x, w = mg.ones(4, 8), mg.ones(8, 3)
    assert mg.compile(lambda: (x @ w).softmax(-1)).explain().rewrites == []


@pytest.mark.parametrize("middle", [mg.exp, mg.erf, lambda x: x.logsumexp(-1, keepdim=True) * x])
def test_an_exp_that_is_no_softmax_gets_no_note(middle):
    x = mg.ones(2, 8, 8, requires_grad=True)
    assert mg.compile(lambda: (middle(x @ x) @ x).sum().backward()).explain().rewrites == []


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_result_is_saved_for_backward_without_a_copy(by_hand):
    def layer(x):
        q, k, v = (each.view(B, T, H, D).transpose(1, 2) for each in (x.q, x.k, x.v))
        out = (q @ k.mT + x.additive).softmax(-1) @ v if by_hand else x.F.scaled_dot_product_attention(q, k, v)
        return out.transpose(1, 2).reshape(B * T, H * D) @ x.g[: H * D * D].view(H * D, D).mul(x.gain[0])

    report = check(layer, "cpu", "model")
    assert "fused copy" not in [kernel.name for kernel in (*report.kernels, *report.backward.kernels)]
