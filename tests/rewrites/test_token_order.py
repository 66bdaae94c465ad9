"""RoPE written by hand after the heads are moved to the front. Eager mode and PyTorch judge the values."""

import pytest
from helpers import NOT_ON_XPU, required
from spellings import HOW, B, T, Tensors, assert_same, autocast, check, run

import minigrad as mg

HEADS, D = 4, 8


def halves(t, x):
    first, second = x.chunk(2, -1)
    return x * t("cos", T, D, grad=False) + t.lib.cat((-second, first), -1) * t("sin", T, D, grad=False)


def pairs(t, x):
    (a, b), cos, sin = x.reshape(*x.shape[:-1], -1, 2).unbind(-1), t("c", T, D // 2), t("s", T, D // 2)
    return t.lib.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def every_other(t, x):
    turned = t.lib.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * t("cos", T, D, grad=False) + turned * t("sin", T, D, grad=False)


def normed(t, x):
    return halves(t, t.F.rms_norm(x, (D,)))


def layer(turn, key_heads=HEADS, by_hand=False, keeps_keys=False):
    def spelling(t):
        widths = {"q": HEADS * D, "k": key_heads * D, "v": key_heads * D}
        q, k, v = (t.linear(name, t.x, n, bias=False).view(B, T, -1, D).transpose(1, 2) for name, n in widths.items())
        q, k = turn(t, q), (kept := turn(t, k))
        k, v = (x[:, :, None].expand(B, key_heads, HEADS // key_heads, T, D).reshape(B, HEADS, T, D) for x in (k, v))
        out = (q @ k.mT / 3).softmax(-1) @ v if by_hand else t.F.scaled_dot_product_attention(q, k, v, is_causal=True)
        out = t.linear("out", out.transpose(1, 2).reshape(B, T, -1))
        return out + kept.sum((1, 3))[..., None] if keeps_keys else out

    return spelling


FUSED = {
    "halves": layer(halves),
    "grouped heads": layer(halves, 2),
    "one key head": layer(halves, 1),
    "attention by hand": layer(halves, by_hand=True),
    "every other": layer(every_other),
}
LAYERS = FUSED | {"learned pairs": layer(pairs), "normed": layer(normed), "kept": layer(halves, keeps_keys=True)}


@NOT_ON_XPU
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", LAYERS)
def test_the_values_are_eager_modes(device, name, how):
    check(LAYERS[name], device, how)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", LAYERS)
def test_the_values_under_autocast(device, own_matmul, name, how):
    check(autocast(LAYERS[name]), device, how, tolerance=2e-2)


@pytest.mark.parametrize("name", LAYERS)
def test_the_values_are_pytorchs(name):
    expected, _ = run(LAYERS[name], Tensors(required("torch")), "eager")
    assert_same(run(LAYERS[name], Tensors(mg), "step")[0], expected)


def test_a_clone_after_the_transpose_is_still_dropped():
    def launches(turn):
        t, spelling = Tensors(mg), layer(turn)
        spelling(t)
        return [x.name for x in mg.compile(lambda: spelling(t)).explain().kernels]

    assert launches(lambda t, x: x.contiguous()) == launches(lambda t, x: x.clone()) == launches(lambda t, x: x)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", FUSED)
def test_it_runs_in_the_projection_and_attentions_result_is_not_copied(name, target):
    t, spelling = Tensors(mg), autocast(FUSED[name]) if target == "cuda" else FUSED[name]
    spelling(t)  # which makes the leaves
    names = [x.name for x in mg.compile(lambda: spelling(t)).explain().on(target).kernels]
    *_, projection, attention, output = names
    assert projection.startswith("matmul in linear + ") and "cat" in projection, names
    assert attention.startswith("attention") and output == "matmul in linear", names
