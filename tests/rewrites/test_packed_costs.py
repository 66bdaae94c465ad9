"""Separate layers cost what packed ones do. The figures are counted by `explain`."""

import sys

import pytest
from spellings import count

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

WIDTH, HEADS, SHAPE = 64, 4, (64, 64, 64)


class Block(nn.Module):
    def __init__(self, form, bias):
        super().__init__()
        layers = {"packed": 1, "separate": 3, "each head": 3 * HEADS}[form]
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH // layers, bias) for _ in range(layers))
        self.up = nn.ModuleList(nn.Linear(WIDTH, 4 * WIDTH // min(layers, 2), bias) for _ in range(min(layers, 2)))
        self.norm, self.out, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def attend(self, x):
        parts = [layer(x) for layer in self.qkv]
        if len(parts) > 3:
            heads = ([part[:, None] for part in parts[i : i + 3]] for i in range(0, len(parts), 3))
            return mg.cat([F.scaled_dot_product_attention(*each, is_causal=True)[:, 0] for each in heads], -1)
        parts = parts[0].chunk(3, -1) if len(parts) == 1 else parts
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, x):
        x = x + self.out(self.attend(self.norm(x)))
        normed = F.rms_norm(x, (WIDTH,))
        gate, up = self.up[0](normed).chunk(2, -1) if len(self.up) == 1 else (layer(normed) for layer in self.up)
        return x + self.down(F.silu(gate) * up)


def explained(form, whole, half=False, bias=True, layers=2):
    """The report, and the bytes of the weights that are joined."""
    model = nn.Sequential(*(Block(form, bias) for _ in range(layers)))
    optimizer = mg.optim.AdamW(model.parameters())

    def forward(x):
        with mg.autocast("cpu", dtype=mg.bfloat16, enabled=half):
            return model(x).square().mean()

    def step(x):
        forward(x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    joined = 4 * sum(x.numel() for name, x in model.named_parameters() if "qkv" in name or "up" in name)
    return mg.compile(step if whole else forward).explain(mg.zeros(SHAPE)), joined


FORMS = ["separate", "each head"]


@pytest.fixture
def like_for_like(monkeypatch, bias):
    """With biases, two choices of the compiler differ between the forms, and would hide what merging costs.

    The gradient of a packed gate and up is then too wide to be an epilogue. And how long the biases' sums wait depends
    on the peak of memory.
    """
    if bias:
        monkeypatch.setattr("minigrad.compiler.fuse.Fusion._join_a_call", lambda *_: None)
        monkeypatch.setattr("minigrad.compiler.schedule.put_off_sums", lambda *_: {})


@pytest.mark.slow
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_under_autocast_costs_the_same(form, bias, like_for_like):
    found, packed = (explained(each, whole=True, half=True, bias=bias)[0].on("cuda") for each in (form, "packed"))
    assert found.launches == packed.launches and found.arena_bytes <= packed.arena_bytes
    assert found.bytes_moved == pytest.approx(packed.bytes_moved, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_in_float32_also_copies_the_weights_in_one_launch(form, bias, like_for_like):
    (found, joined), (packed, _) = (explained(each, whole=True, bias=bias) for each in (form, "packed"))
    assert found.launches == packed.launches + 1 and found.arena_bytes <= packed.arena_bytes + joined
    assert found.bytes_moved == pytest.approx(packed.bytes_moved + 2 * joined, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bias", [True])
def test_a_compiled_model_also_copies_their_gradients_out(form, bias, like_for_like):
    (found, joined), (packed, _) = (explained(each, whole=False, bias=bias) for each in (form, "packed"))
    assert found.saved_bytes <= packed.saved_bytes + joined
    for ours, theirs in (found, packed), (found.backward, packed.backward):
        assert ours.launches == theirs.launches + 1
        assert ours.bytes_moved == pytest.approx(theirs.bytes_moved + 2 * joined, rel=1e-3)


@pytest.mark.slow
def test_the_slices_of_a_joined_gradient_share_the_optimizers_code():
    sources = [explained(form, whole=True)[0].source() for form in ("each head", "packed")]
    assert sources[0].count("int kernel") <= sources[1].count("int kernel") + 8


@pytest.mark.slow
def test_the_work_of_the_rewrites_is_linear_in_the_layers():
    def calls_for(layers):
        calls = 0

        def counter(frame, event, _):
            nonlocal calls
            calls += "rewrites" in frame.f_code.co_filename

        sys.setprofile(counter)
        try:
            assert count(explained("each head", whole=True, layers=layers)[0], "attention") == layers
        finally:
            sys.setprofile(None)
        return calls

    assert calls_for(6) < 3.1 * calls_for(2)
