"""Modules, optimizers' bookkeeping, autocast, random numbers, and the meta device."""

import copy

import numpy as np
import pytest
from helpers import array, assert_close, leaf

import minigrad as mg
from minigrad import nn
from minigrad.models import Transformer, generate
from minigrad.nn import functional as F
from minigrad.training import recipe


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3)})
        self.parts["head"].weight = self.parts["embed"].weight
        self.extra = nn.ParameterList([mg.ones(1)])
        self.register_buffer("count", mg.tensor(0))
        self.register_buffer("scratch", mg.ones(2), persistent=False)


def test_tree():
    model = Tied()
    assert list(dict(model.named_parameters())) == ["parts.embed.weight", "parts.head.bias", "extra.0"]
    assert list(model.state_dict()) == [
        "count",
        "parts.embed.weight",
        "parts.head.weight",
        "parts.head.bias",
        "extra.0",
    ]
    assert not any(module.training for module in model.eval().modules())
    assert "(head): Linear(in_features=2, out_features=3, bias=True)" in repr(model)


def test_moving_keeps_ties_gradients_and_integers(device):
    with mg.device("cpu"):
        model = Tied()
        model.extra[0].grad = mg.ones(1)
    model.to(device, mg.float64)
    assert model.parts["head"].weight is model.parts["embed"].weight
    assert (model.count.dtype, model.scratch.dtype) == (mg.int64, mg.float64)
    assert model.extra[0].grad.meta == model.extra[0].meta == mg.Meta((1,), mg.float64, device)


def test_deep_copy_is_independent_and_tied():
    model = Tied()
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.extra[0])
    assert (twin.extra[0].item(), type(twin.extra[0]), twin.extra[0].requires_grad) == (1, nn.Parameter, True)
    assert twin.parts["head"].weight is twin.parts["embed"].weight


def test_state_dict_follows_and_writes_through():
    model = nn.Linear(1, 1)
    state = model.state_dict()
    nn.init.constant_(model.weight, 3)
    state["bias"].fill_(4)
    assert (state["weight"].item(), model.bias.item(), state["weight"].requires_grad) == (3, 4, False)


@pytest.mark.parametrize(
    ("entries", "words"),
    [({}, "missing"), ({"bias": mg.ones(2), "other": mg.ones(1)}, "unexpected"), ({"bias": mg.ones(1)}, "shape")],
)
def test_bad_state_dict_changes_nothing(entries, words):
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict({"weight": mg.zeros(2, 2), **entries})
    assert model.weight.tolist() == before


def test_sequential_slices_keep_their_names():
    model = nn.Sequential(nn.ReLU(), nn.Linear(1, 1, bias=False))
    model.gain = nn.Parameter(mg.ones(1))
    assert (len(model), list(model[1:].append(nn.Linear(1, 1, bias=False)).state_dict())) == (
        2,
        ["1.weight", "2.weight"],
    )


def test_module_misuse():
    with pytest.raises(TypeError, match="is a parameter"):
        nn.Linear(1, 1).weight = mg.ones(1, 1)
    with pytest.raises(AttributeError, match="__init__"):
        nn.Module.__new__(nn.Module).layer = nn.ReLU()
    with pytest.raises(TypeError, match="expected a Module"):
        nn.Sequential(mg.relu)


def test_optimizer_state_round_trip_and_unused_parameters():
    def make(value):
        w, unused = leaf([value]), leaf([1.0])
        return w, unused, mg.optim.AdamW([w, unused], lr=0.1)

    def step(w, optimizer):
        optimizer.zero_grad(set_to_none=False)
        (w * w).sum().backward()
        optimizer.step()

    w, unused, optimizer = make(1.0)
    step(w, optimizer)
    optimizer.param_groups[0].update(lr=0.3)
    w2, _, resumed = make(w.item())
    resumed.load_state_dict(optimizer.state_dict())
    step(w, optimizer), step(w2, resumed)
    assert (w2.item(), unused.item(), unused in optimizer.state) == (w.item(), 1, False)
    for state, words in [(mg.optim.SGD([w, unused]).state_dict(), "another optimizer"), ({"version": 2}, "newer")]:
        with pytest.raises(ValueError, match=words):
            resumed.load_state_dict(state)


@pytest.mark.parametrize(
    "call",
    [
        lambda w: mg.optim.SGD([]),
        lambda w: mg.optim.SGD([{"params": [w]}, {"params": [w]}]),
        lambda w: mg.optim.SGD([w * 2]),
        lambda w: mg.optim.SGD([w], lr=-1),
        lambda w: mg.optim.SGD([w], nesterov=True),
        lambda w: mg.optim.Adam([w], betas=(0.9, 1.0)),
    ],
)
def test_optimizer_misuse(call):
    with pytest.raises((ValueError, TypeError), match=r"SGD|Adam|lr"):
        call(leaf([1.0]))


def test_autocast(device, mode):
    layer, x = nn.Linear(8, 8), mg.randn(4, 8)

    def run(x, enabled):
        with mg.autocast(device, mg.bfloat16, enabled):
            hidden = layer(x)
            with mg.autocast(device, enabled=False):
                plain = layer(x)
            y = hidden.softmax(-1)
            (gradient,) = mg.autograd.grad(y[:, 0].sum(), layer.weight)
            return hidden.detach(), plain.detach(), y.detach(), (x.double() @ x.double().T), gradient

    results = mode(run)(x, True)
    assert [y.dtype for y in results] == [mg.bfloat16, mg.float32, mg.float32, mg.float64, mg.float32]
    for got, exact in zip(results, run(x, False), strict=True):
        assert_close(got, exact, 2e-2)


def test_random_numbers_are_the_same_everywhere(device, mode):
    def draw(where):
        return mg.rand(3, 50, device=where), mg.randint(1000, (50,), device=where), F.dropout(mg.ones(50, device=where))

    expected = [y.tolist() for y in draw("cpu")]
    mg.manual_seed(0)
    assert [y.tolist() for y in mode(draw)(device)] == expected
    mg.manual_seed(1)
    assert draw(device)[0].tolist() != expected[0]


def test_distributions():
    count = 100_000
    first, second, normal = array(mg.rand(count)), array(mg.rand(count)), array(mg.randn(count))
    limit = 4 / count**0.5
    assert np.abs(np.sort(first) - np.arange(count) / count).max() < limit / 2
    assert max(abs(np.corrcoef(a, b)[0, 1]) for a, b in [(first, second), (first[1:], first[:-1])]) < limit
    assert max(abs(normal.mean()), abs(normal.std() - 1), abs((normal > 1).mean() - 0.1587)) < limit
    assert set(mg.randint(-2, 3, (500,)).tolist()) == {-2, -1, 0, 1, 2}
    assert mg.rand(5000, dtype=mg.bfloat16).max().item() < 1


def test_meta_device_runs_a_large_step_on_shapes(mode):
    with mg.device("meta"):
        model = Transformer(recipe.PRESETS["small"].config(32_000))
        ids = mg.zeros(16, 1024, dtype=mg.int64)
    loss = mode(recipe.make_step(model, recipe.make_optimizer(model, 1e-3), half=True))(ids, ids)
    assert (loss.shape, loss.dtype, sum(p.numel() for p in model.parameters())) == ((), mg.float32, 109_529_856)
    with pytest.raises(RuntimeError, match="no data"):
        loss.item()


def test_greedy_sampling_equals_a_plain_loop(device):
    model, expected = Transformer(recipe.PRESETS["micro"].config(11)), [1, 2, 3] * 9
    for p in model.parameters():
        nn.init.normal_(p, std=0.5)
    sampled = list(generate(model, expected, 10, temperature=0))
    assert sampled == list(generate(model, expected, 10, top_k=1, eager=True))
    for _ in range(10):
        expected.append(model(mg.tensor([expected[-32:]]))[0, -1].argmax().item())
    assert sampled == expected[-10:]
    assert len(set(sampled)) > 1
