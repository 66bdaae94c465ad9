"""A module for each head, and cats of slices. Eager mode and PyTorch judge the values."""

import random

import numpy as np
import pytest
from helpers import required
from spellings import HOW, B, C, T, Tensors, assert_same, autocast, check, count, mixed, run

import minigrad as mg

HEADS, D = 3, 8
PLACES = np.arange(T)


def band(t, width):
    """A mask with which a query sees this many keys."""
    if (name := f"band {width}") not in t:
        t[name] = t.lib.tensor((PLACES[:, None] >= PLACES) & (PLACES[:, None] - width < PLACES), device=t.device)
    return t[name]


def heads(attend, join=lambda t, outs: t.lib.cat(outs, -1), order="kqv", bias=False):
    def spelling(t):
        outs = []
        for head in range(HEADS):
            parts = {name: t.linear(f"{name} {head}", t.x, D, bias) for name in order}
            outs.append(attend(t, head, *(parts[name] for name in "qkv")))
        return t.linear("out", join(t, outs))

    return spelling


def by_hand(t, head, q, k, v, dropout=0.0):
    scores = (q @ k.transpose(-2, -1) * D**-0.5).masked_fill(band(t, T - 9 * head) == 0, float("-inf"))
    return t.F.dropout(scores.softmax(-1), dropout) @ v


def fused(t, head, q, k, v, **options):
    return t.F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], **options)[:, 0]


def learned_bias(t, head, q, k, v):
    return (q @ k.mT / 3 + t(f"bias {head}", T, T)).softmax(-1) @ v


def normed(t, head, q, k, v):
    return fused(t, head, t.F.rms_norm(q, (D,)), t.F.rms_norm(k, (D,)), v)


def loop_over_packed(t):
    qkv = t.linear("qkv", t.x, 3 * HEADS * D).view(B, T, HEADS, 3 * D)
    return t.lib.cat([fused(t, head, *qkv[:, :, head].chunk(3, -1)) for head in range(HEADS)], -1)


def in_a_chain(t):
    """Each head's query is the result of the one before."""
    out, *rest = t.linear("all", t.x, 5 * D).chunk(5, -1)
    for k, v in rest[:2], rest[2:]:
        out = fused(t, 0, out, k, v)
    return out


def shared_values(t):
    k, v, *queries = t.each(t.x, "kvabc", width=D)
    return t.lib.cat([fused(t, 0, q, k, v) for q in queries], -1)


#: Each with its calls of attention and of attention_grad.
SPELLINGS = {
    "by hand": (heads(by_hand), 1, 1),
    "is_causal": (heads(lambda *x: fused(*x, is_causal=True), order="vqk", bias=True), 1, 1),
    "one mask": (heads(lambda t, *x: fused(t, *x, attn_mask=band(t, 5))), 1, 1),
    "a mask each": (heads(lambda t, head, *x: fused(t, head, *x, attn_mask=band(t, 2 + head))), 1, 1),
    "a learned bias each": (heads(learned_bias), 1, 1),
    "normed": (heads(normed), 1, 1),
    "stacked": (heads(by_hand, lambda t, outs: t.lib.stack(outs, 2).flatten(2)), 1, 1),
    "reversed": (heads(by_hand, lambda t, outs: t.lib.cat(outs[::-1], -1)), 1, 1),
    "summed": (heads(by_hand, lambda t, outs: sum(outs)), 1, 1),
    "one detached": (heads(fused, lambda t, outs: t.lib.cat([outs[0].detach(), *outs[1:]], -1)), 2, 1),
    "a loop over a packed layer": (loop_over_packed, 1, 1),
    "other scales": (heads(lambda t, head, *x: fused(t, head, *x, scale=0.5 if head else 0.25)), 2, 2),
    "in a chain": (in_a_chain, 2, 2),
    "shared values": (shared_values, 3, 3),
}


@pytest.mark.devices(slow=["cpu", "cuda", "kl3"])
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_eager_values_with_so_many_calls(name, how, device):
    spelling, *calls = SPELLINGS[name]
    report = check(spelling, device, how)
    if device != "xpu":  # which has no kernel for attention
        assert [count(report, "attention"), count(report, "attention_grad")] == calls


@pytest.mark.devices(slow=["cpu", "cuda"])
@pytest.mark.parametrize("how", HOW)
def test_under_autocast_too(how, device):
    report = check(autocast(heads(by_hand)), device, how, tolerance=4e-2)
    assert [count(report, op) for op in ("matmul", "attention", "attention_grad")] == [6, 1, 1]


@pytest.mark.devices(slow=["cpu", "cuda"])
@pytest.mark.parametrize("how", HOW)
def test_heads_with_dropout_keep_their_bits_and_share_their_matmuls(how, device):
    report = check(heads(lambda *x: by_hand(*x, dropout=0.3)), device, how)
    assert [count(report, op) for op in ("matmul", "attention")] == [6, HEADS]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_pytorch_agrees(name):
    spelling = SPELLINGS[name][0]
    assert_same(run(spelling, Tensors(mg), "model")[0], run(spelling, Tensors(required("torch")), "eager")[0])


def random_cats(seed):
    """Cats of slices that are neighbours or nearly so, with views and ops between that are alike or nearly so."""

    def program(t):
        pick, x, results = random.Random(seed), t("x", 8, 8, 8), []
        steps = [
            lambda y, i: y * 2,
            lambda y, i: y * (i // 2 + 1),
            lambda y, i: y.tanh() + y,
            lambda y, i: y + t(f"row {i} {y.shape[-1]}", y.shape[-1]),
            lambda y, i: y * t(f"shared {y.shape}", *y.shape[1:]),
            lambda y, i: y.transpose(0, -1),
            lambda y, i: y.reshape(2, 2, -1),
            lambda y, i: y[:, 1:].repeat(1, 4, 1),
            lambda y, i: y.flip(0),
            lambda y, i: y.double().float(),
        ]
        for _ in range(4):
            parts = list(x.split(pick.choice([1, 2, 4]), pick.randrange(3)))
            parts = pick.choice([parts, parts, parts[1:], parts[::-1], parts[::2], [*parts, parts[0]]])
            for step in pick.choices(steps, k=pick.randrange(4)):
                parts = [step(y, i) if y.shape[1] > 1 and y.numel() % 4 == 0 else y for i, y in enumerate(parts)]
            whole = t.lib.cat(parts, pick.randrange(3)).flatten()
            results.append(mixed(whole * t(f"weights {len(whole)}", len(whole), grad=False)) * len(whole))
        return t.lib.stack(results)

    return program


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("seed", range(8))
def test_random_cats_give_eager_values(seed, device):
    check(random_cats(seed), device, HOW[seed % 2], tolerance=2e-4)


def test_a_cat_of_neighbouring_slices_moves_nothing():
    x, w = mg.empty(8, 4 * C, device="meta"), mg.empty(3 * C, C, device="meta")
    report = mg.compile(lambda x, w: mg.cat(x.chunk(4, 1)[1:], 1) @ w).explain(x, w)
    assert [kernel.name for kernel in report.kernels] == ["matmul"]


UNPACKINGS = {
    "chunk": lambda y: [part.view(B, T, -1, D).transpose(1, 2) for part in y.chunk(3, -1)],
    "unbind": lambda y: [part.transpose(1, 2) for part in y.view(B, T, 3, -1, D).unbind(2)],
    "interleaved": lambda y: y.view(B, T, -1, 3 * D).transpose(1, 2).chunk(3, -1),
    "permute": lambda y: y.view(B, T, 3, -1, D).permute(2, 0, 3, 1, 4).unbind(0),
    "grouped": lambda y: y.view(B, T, -1, D).transpose(1, 2).split([4, 1, 1], 1),
    "last axis": lambda y: [part.transpose(1, 2) for part in y.view(B, T, -1, D, 3).unbind(-1)],
}


@pytest.mark.devices(slow=["cpu", "cuda"])
@pytest.mark.parametrize("name", UNPACKINGS)
def test_attention_stores_its_gradients_side_by_side(name, device):
    def spelling(t):
        q, k, v = UNPACKINGS[name](t.linear("qkv", t.x, 6 * D, bias=False))
        return t.F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    names = [kernel.name.split()[0] for kernel in check(autocast(spelling), device, "model", 4e-2).backward.kernels]
    copies = names.index("matmul") - names.index("attention_grad") - 1
    assert copies == 0 if name in ("chunk", "unbind") else copies <= 1  # on a GPU, the copy can be its epilogue


@pytest.mark.slow
def test_the_search_for_slices_gives_up_on_a_long_chain_of_views():
    def function(x, y):
        for _ in range(1200):
            x, y = x[1:], y[1:]
        return mg.cat([x, y])

    assert mg.compile(function)(mg.arange(1202), -mg.arange(1202)).tolist() == [1200, 1201, -1200, -1201]
