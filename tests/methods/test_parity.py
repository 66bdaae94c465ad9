"""The same programs in minigrad and PyTorch. Skipped where PyTorch is not installed."""

import itertools

import numpy as np
import pytest
from helpers import assert_close, required

import minigrad as mg
from minigrad.base import dtypes

torch = required("torch")


def test_promotion():
    def operands(lib):
        tensors = [lib.ones(shape, dtype=getattr(lib, dtype.name)) for dtype in dtypes.ALL for shape in [(2,), ()]]
        return [*tensors, True, 2, 2.5, 1j]

    for (a, x), (b, y) in itertools.product(zip(operands(mg), operands(torch), strict=True), repeat=2):
        if isinstance(a, mg.Tensor) and (expected := torch.result_type(x, y)) not in (torch.complex32, torch.int16):
            assert f"torch.{(a * b).dtype}" == f"torch.{(b + a).dtype}" == str(expected), (x, y)


def compare(program, *shapes, mode=lambda function: function):
    """`program(lib, *inputs)` gives the same result and gradients in both libraries."""
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) for shape in shapes]

    def run(lib, *inputs):
        y = program(lib, *inputs)
        upstream = (lib.arange(y.numel()) % 7 - 2.5).reshape(y.shape).to(y.dtype)
        return y.detach(), *lib.autograd.grad(y, inputs, upstream)

    ours = mode(run)(mg, *(mg.tensor(x, requires_grad=True) for x in arrays))
    for got, expected in zip(ours, run(torch, *(torch.tensor(x, requires_grad=True) for x in arrays)), strict=True):
        assert_close(got, expected.numpy(), 1e-7)


KEYS = [
    np.s_[1],
    np.s_[..., -1],
    np.s_[None, :, 1:, None, ::3],
    np.s_[[2, 0]],
    np.s_[:, [3, 0], [1, -2]],
    np.s_[[0, 2], :, [4, 1]],
    np.s_[1, :, [4, 1]],
    np.s_[[[0], [2]], [1, 3, 0]],
    np.s_[..., None, [0, 3]],
    np.s_[:, [True, False, True, True]],
    np.s_[np.arange(12).reshape(3, 4) % 5 > 1],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_indexing_and_assignment(device, key):
    def assign(lib, x, v):
        y = x * 1
        y[key] = x[key].flip(0) * v
        y[key] += 1
        return y

    compare(lambda lib, x: x[key], (3, 4, 5))
    compare(assign, (3, 4, 5), ())


def functional(lib):
    return lib.nn.functional


PROGRAMS = {
    "max along": (lambda lib, x: x.max(1).values + x.min(0, keepdim=True)[1].sum(), (3, 4)),
    "split": (lambda lib, x: lib.cat([*x.split(2, 1)[::-1], *x.chunk(2, 1), x.unbind(1)[2][:, None]], 1), (2, 5)),
    "masked_fill": (lambda lib, x: x.masked_fill(x > 0.3, -1.0) ** 2 + (x < 0).any(1, True) + (x < 9).all(), (3, 4)),
    "powers": (lambda lib, x, y: x.abs() ** y + 2**x + x.abs() ** -0.5, (3,), (2, 3)),
    "crossed clip bounds": (lambda lib, x, low, high: lib.clip(x, low, high), (9, 4), (9, 1), (4,)),
    "vectors in matmul": (lambda lib, a, v: v @ a @ v, (2, 3, 3), (3,)),
    "padding_idx": (lambda lib, w: functional(lib).embedding(lib.tensor([1, 2, 1]), w, 1), (3, 2)),
    "mse": (lambda lib, x, y: functional(lib).mse_loss(x, y), (3, 2), (3, 2)),
    "soft targets": (
        lambda lib, x, t: functional(lib).cross_entropy(x, t.softmax(1), label_smoothing=0.2),
        (3, 4),
        (3, 4),
    ),
    "weighted, smoothed, three axes": (
        lambda lib, x: functional(lib).cross_entropy(
            x, lib.tensor([[0, 2], [1, 3]]), lib.arange(1, 5).double(), ignore_index=1, label_smoothing=0.1
        ),
        (2, 4, 2),
    ),
    "grouped causal attention": (
        lambda lib, *qkv: functional(lib).scaled_dot_product_attention(
            *qkv, is_causal=True, scale=0.3, enable_gqa=True
        ),
        (2, 4, 3, 8),
        (2, 2, 5, 8),
        (2, 2, 5, 6),
    ),
    "broadcast attention": (
        lambda lib, *inputs: functional(lib).scaled_dot_product_attention(*inputs),
        (2, 3, 3, 4),
        (1, 1, 5, 4),
        (1, 1, 5, 4),
        (3, 1, 5),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(device, mode, name):
    compare(*PROGRAMS[name], mode=mode)


@pytest.mark.parametrize(
    ("name", "options", "norm_type"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, 2),
        ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}, 1),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}, np.inf),
        ("AdamW", {"betas": (0.0, 0.9), "eps": 1e-3}, 2),
    ],
)
def test_layers_and_optimizers(device, mode, name, options, norm_type):
    def build(lib):
        nn = lib.nn
        layers = (
            nn.Embedding(5, 6),
            nn.LayerNorm(6),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(12, 6),
            nn.RMSNorm(6),
            nn.SiLU(),
        )
        model = nn.Sequential(*layers, nn.Linear(6, 3)).double()
        params = list(model.parameters())
        optimizer = getattr(lib.optim, name)(
            [{"params": params[:2], "lr": 0.05}, {"params": params[2:]}], 0.01, **options
        )

        def step():
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(lib.tensor([[0, 4], [2, 2]])), lib.tensor([1, 2])).backward()
            norm = nn.utils.clip_grad_norm_(params, 0.5, norm_type)
            optimizer.step()
            return norm

        return model, step

    (ours, our_step), (theirs, their_step) = build(mg), build(torch)
    ours.load_state_dict({key: mg.tensor(x.numpy()) for key, x in theirs.state_dict().items()})
    our_step = mode(our_step)
    for _ in range(4):
        assert_close(our_step(), their_step().numpy(), 1e-8)
    for (our_key, x), (their_key, y) in zip(ours.state_dict().items(), theirs.state_dict().items(), strict=True):
        assert our_key == their_key
        assert_close(x, y.numpy(), 1e-8)
