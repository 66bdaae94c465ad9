"""Optimizers, schedules and GradScaler. The tests that take `torch` run the same program in both libraries."""

import inspect
import json
import math

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, leaf, required

import minigrad as mg
from minigrad.amp import GradScaler
from minigrad.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:Detected call")  # PyTorch's advice
GRADIENTS = np.random.default_rng(0).normal(size=(12, 2, 3)).astype(np.float32)


@pytest.fixture
def torch():
    return required("torch")


def weights(lib):
    return [lib.tensor([1.0, -2.0, 0.5], requires_grad=True), lib.tensor([0.25, 3.0, -1.0], requires_grad=True)]


def train(lib, optimizer, params, step, after=lambda: None, present=lambda i, k: True, steps=range(8)):
    for i in steps:
        for k, p in enumerate(params):
            p.grad = lib.tensor(GRADIENTS[i, k]) if present(i, k) else None
        step()
        after()
    return np.array([p.tolist() for p in params])


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)


# Optimizers


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"weight_decay": 0.5, "fused": False, "capturable": False}),
        ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
        ("SGD", {"momentum": 0.5, "dampening": 0.2}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.7, "weight_decay": 0.1, "maximize": True}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 0.5, "weight_decay": 0.1, "maximize": True}),
    ],
)
def test_a_parameter_without_a_gradient_is_skipped(torch, device, name, options):
    def run(lib):
        optimizer = getattr(lib.optim, name)(params := weights(lib), lr=0.1, **options)
        return train(lib, optimizer, params, optimizer.step, present=lambda i, k: (i + k) % 3, steps=range(5))

    assert_same(run(mg), run(torch))


@NOT_ON_XPU
def test_a_compiled_step_follows_which_parameters_have_gradients(torch, device):
    def run(lib, wrap):
        optimizer = lib.optim.AdamW(params := weights(lib), lr=0.1, weight_decay=0.5)
        return train(lib, optimizer, params, wrap(optimizer.step), present=lambda i, k: k == 0 or i % 3)

    assert_same(run(mg, mg.compile), run(torch, lambda step: step))


def test_signatures(torch):
    names = [f"optim.{name}" for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")]
    for path in names + [f"optim.lr_scheduler.{name}" for name in lr_scheduler.__all__]:
        ours, theirs = (inspect.signature(eval(f"lib.{path}", {"lib": lib})).parameters for lib in (mg, torch))
        assert [(x.name, x.default) for x in ours.values()] == [(x.name, x.default) for x in theirs.values()], path


def test_groups_names_ties_and_closures():
    a, b = leaf([1.0]), leaf([1.0])
    with pytest.warns(UserWarning, match="stepped once"):
        optimizer = mg.optim.SGD([("a", a), ("tied", a)], lr=0.25)
    for group, words in [({"params": [("a", a)]}, "more than one group"), ({"params": b}, "names")]:
        with pytest.raises(ValueError, match=words):
            optimizer.add_param_group(group)
    optimizer.add_param_group({"params": [("b", b)], "lr": 0.5})
    with mg.no_grad():
        assert optimizer.step(lambda: (a - 3 * b).sum().backward() or "loss") == "loss"
    assert (a.item(), b.item()) == (0.75, 2.5)
    assert [group["param_names"] for group in optimizer.state_dict()["param_groups"]] == [["a"], ["b"]]
    with pytest.raises(ValueError, match="differentiable"):
        mg.optim.AdamW([a], differentiable=True)


def sign_descent(lib, counts=False):
    """An optimizer in the style of those written for PyTorch."""

    class Sign(lib.optim.Optimizer):
        def __init__(self, params, lr=0.1, beta=0.5):
            super().__init__(params, {"lr": lr, "beta": beta})

        @lib.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    state = self.state[p]
                    if len(state) == 0:
                        state["mean"], state["step"] = lib.zeros_like(p), 0
                    if counts:
                        state["step"] += 1
                    state["mean"].mul_(group["beta"]).add_(p.grad, alpha=1 - group["beta"])
                    p.data.add_(state["mean"] / state["mean"].abs(), alpha=-group["lr"] / (1 + state["step"] // 4))

    return Sign


def test_a_subclass_written_for_pytorch_runs_and_resumes(torch, device):
    def run(lib):
        first = sign_descent(lib, counts=True)(params := weights(lib))
        train(lib, first, params, first.step, steps=range(3))
        second = sign_descent(lib, counts=True)(params, lr=5.0)
        second.load_state_dict(first.state_dict())
        return train(lib, second, params, second.step, steps=range(3, 6))

    assert_same(run(mg), run(torch))


@NOT_ON_XPU
@pytest.mark.parametrize("counts", [False, True])
def test_such_a_subclass_compiles(torch, device, counts):
    theirs = sign_descent(torch, counts)(their_params := weights(torch))
    optimizer = sign_descent(mg, counts)(params := weights(mg))
    step = mg.compile(optimizer.step)
    assert_same(train(mg, optimizer, params, step), train(torch, theirs, their_params, theirs.step))
    assert [optimizer.state[p]["step"] for p in params] == [theirs.state[p]["step"] for p in their_params]
    assert step.explain().mode == ("re-run" if counts else "replay")


# Schedules


def halving(module):
    class Halving(module._LRScheduler):
        def get_lr(self):
            return [base / 2 ** (self.last_epoch // 3) for base in self.base_lrs]

    return Halving


SIMPLE = {
    "lambda": lambda m, o, **k: m.LambdaLR(o, [lambda i: 1 - i / 20, lambda i: 0.9**i], **k),
    "multiplicative": lambda m, o, **k: m.MultiplicativeLR(o, lambda i: 0.5 + i / 40, **k),
    "step": lambda m, o, **k: m.StepLR(o, 4, 0.5, **k),
    "multistep": lambda m, o, **k: m.MultiStepLR(o, [9, 0, 3, 3, 8], 0.7, **k),
    "constant": lambda m, o, **k: m.ConstantLR(o, 0.25, 8, **k),
    "linear": lambda m, o, **k: m.LinearLR(o, 0.1, 0.8, 11, **k),
    "linear-to-zero": lambda m, o, **k: m.LinearLR(o, 1.0, 0.0, 10, **k),
    "exponential": lambda m, o, **k: m.ExponentialLR(o, 0.9, **k),
    "polynomial": lambda m, o, **k: m.PolynomialLR(o, 13, 2.0, **k),
    "cosine": lambda m, o, **k: m.CosineAnnealingLR(o, 6, 0.01, **k),
    "restarts": lambda m, o, **k: m.CosineAnnealingWarmRestarts(o, 5, 2, 0.01, **k),
    "cycle": lambda m, o, **k: m.OneCycleLR(o, [1.0, 2.0], epochs=4, steps_per_epoch=6, **k),
    "cycle-3": lambda m, o, **k: m.OneCycleLR(o, 1.0, 24, anneal_strategy="linear", three_phase=True, **k),
    "subclass": lambda m, o, **k: halving(m)(o, **k),
}
SCALING = ["constant", "cosine", "linear", "step", "exponential", "polynomial"]
SCHEDULES = SIMPLE | {
    **{
        f"warm-up-then-{name}": lambda m, o, make=make: m.SequentialLR(o, [SIMPLE["linear"](m, o), make(m, o)], [4])
        for name, make in SIMPLE.items()
    },
    "chained": lambda m, o: m.ChainedScheduler([SIMPLE[x](m, o) for x in SCALING]),
    "three": lambda m, o: m.SequentialLR(o, [SIMPLE[x](m, o) for x in ("constant", "exponential", "cosine")], [2, 11]),
    "nested": lambda m, o: m.ChainedScheduler([SCHEDULES["three"](m, o), m.ExponentialLR(o, 0.8)]),
    "sequence-first": lambda m, o: m.SequentialLR(o, [SCHEDULES["three"](m, o), m.ExponentialLR(o, 0.8)], [16]),
    "chain-first": lambda m, o: m.SequentialLR(o, [SCHEDULES["chained"](m, o), m.ExponentialLR(o, 0.8)], [6]),
}


def two_groups(lib):
    a, b = weights(lib)
    optimizer = lib.optim.SGD([{"params": [a]}, {"params": [b], "lr": 0.5}], lr=0.1, momentum=0.9)
    optimizer.step()
    return optimizer


def rates(scheduler, count, *args):
    seen = []
    for i in range(count):
        scheduler.step(*(arg[i] for arg in args))
        groups = scheduler.optimizer.param_groups
        seen.append([*scheduler.get_last_lr(), *(group[key] for group in groups for key in ("lr", "momentum"))])
    return seen


def assert_same_rates(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(torch, name):
    def run(lib):
        scheduler = SCHEDULES[name](lib.optim.lr_scheduler, optimizer := two_groups(lib))
        seen = [scheduler.get_last_lr() * 3, *rates(scheduler, 9)]
        optimizer.param_groups[0]["lr"] *= 1.5
        return seen + rates(scheduler, 15)

    assert_same_rates(run(mg), run(torch))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_from_plain_data(name):
    first, second = (SCHEDULES[name](lr_scheduler, two_groups(mg)) for _ in range(2))
    rates(first, 7)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (second.get_last_lr(), second.last_epoch) == (first.get_last_lr(), 7)
    assert rates(second, 10) == rates(first, 10)


@pytest.mark.parametrize("name", SIMPLE)
def test_last_epoch_and_jumps(torch, name):
    def run(lib):
        rates(SIMPLE[name](lib.optim.lr_scheduler, optimizer := two_groups(lib)), 7)
        resumed = SIMPLE[name](lib.optim.lr_scheduler, optimizer, last_epoch=7)
        return rates(resumed, 6) + rates(resumed, 4, [2, 17, 4.5 if name == "restarts" else 4, 15])

    assert_same_rates(run(mg), run(torch))


def test_a_combination_after_a_milestone_starts_afresh():
    for name in ("chained", "three"):
        alone = SCHEDULES[name](lr_scheduler, two_groups(mg))
        first = lr_scheduler.ExponentialLR(optimizer := two_groups(mg), 0.5)
        both = lr_scheduler.SequentialLR(optimizer, [first, SCHEDULES[name](lr_scheduler, optimizer)], [3])
        assert_same_rates(rates(both, 15)[3:], rates(alone, 12))


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1, "threshold": 0.1, "min_lr": [0.02, 0.0], "eps": 0.02},
        {"mode": "max", "patience": 0, "cooldown": 2, "threshold": 0.3, "threshold_mode": "abs"},
    ],
)
def test_plateau(torch, options):
    def run(lib):
        scheduler = lib.optim.lr_scheduler.ReduceLROnPlateau(two_groups(lib), factor=0.5, **options)
        return rates(scheduler, 24, lib.tensor([*(GRADIENTS[..., 0].ravel()[:23] + 3).tolist(), math.nan]))

    assert_same_rates(ours := run(mg), run(torch))
    assert ours[-1][1] < 0.1


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda m, o: m.StepLR([o], 1)),
        (KeyError, lambda m, o: m.StepLR(o, 1, last_epoch=3)),
        (ValueError, lambda m, o: m.LambdaLR(o, [abs])),
        (ValueError, lambda m, o: m.LinearLR(o, 0.0)),
        (ValueError, lambda m, o: m.OneCycleLR(o, 1.0, epochs=3)),
        (ValueError, lambda m, o: m.OneCycleLR(o, 1.0, 5, max_momentum=[0.9] * 3)),
        (ValueError, lambda m, o: m.SequentialLR(o, [m.StepLR(o, 1)], [3])),
        (ValueError, lambda m, o: m.ChainedScheduler([m.ReduceLROnPlateau(o)])),
        (ValueError, lambda m, o: m.ChainedScheduler([m.StepLR(o, 1), m.StepLR(two_groups(mg), 1)])),
        (ValueError, lambda m, o: m.StepLR(o, 1).load_state_dict(m.ExponentialLR(o, 0.5).state_dict())),
    ],
)
def test_schedule_misuse(error, call):
    with pytest.raises(error, match=r"LR|Scheduler|scheduler"):
        call(lr_scheduler, optimizer := two_groups(mg))
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5]


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@NOT_ON_XPU
def test_one_cycle_compiles_once(torch, device, mode, name):
    def run(lib, wrap):
        optimizer = getattr(lib.optim, name)(params := weights(lib))
        scheduler = lib.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 8, base_momentum=0.5)
        return train(lib, optimizer, params, step := wrap(optimizer.step), scheduler.step), step

    ours, step = run(mg, mode)
    assert_same(ours, run(torch, lambda step: step)[0])
    assert getattr(step, "compilations", 1) == 1


def test_betas_in_tensors_keep_their_digits(device):
    results = []
    for assigned in (False, True):
        optimizer = mg.optim.Adam(params := weights(mg), lr=1.0, betas=(0.0, 0.9999), amsgrad=True)
        if assigned:
            optimizer.param_groups[0]["betas"] = (0.0, 0.9999)
        results.append(train(mg, optimizer, params, optimizer.step, steps=range(2)))
    np.testing.assert_allclose(*results, atol=2e-6)


@pytest.mark.parametrize("name", ["step", "restarts", "three", "chained"])
def test_a_scheduler_steps_inside_a_compiled_function(name):
    def run(wrap):
        scheduler = SCHEDULES[name](lr_scheduler, optimizer := two_groups(mg))
        params = [p for group in optimizer.param_groups for p in group["params"]]

        @wrap
        def step():
            sum((p * p).sum() for p in params).backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()

        return [step() or scheduler.get_last_lr() for _ in range(12)], [p.tolist() for p in params], step

    (*got, step), (*wanted, _) = run(mg.compile), run(lambda function: function)
    assert got[0] == wanted[0] and step.compilations <= 3
    np.testing.assert_allclose(got[1], wanted[1], rtol=1e-5)


# GradScaler


def scaled_training(lib, scaler, wrap):
    """Two optimizers, two backward passes a step and clipping. Steps 0, 4 and 5 overflow for one optimizer each."""
    a, b = weights(lib)
    first, second = lib.optim.AdamW([a], lr=0.1), lib.optim.SGD([b], lr=0.1, momentum=0.9, dampening=0.5)

    @wrap
    def step(g):
        for share in (0.25, 0.75):
            scaler.scale((a * a * g[0] + b * g[1]).sum() * share).backward()
        scaler.unscale_(first)
        lib.nn.utils.clip_grad_norm_([a], 2.0)
        for optimizer in (first, second):
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

    gradients, seen = GRADIENTS[:10].copy(), []
    gradients[0, 1, 0], gradients[4, 0, 2], gradients[5, 1, 1] = math.inf, math.nan, -1e37
    for g in gradients:
        step(lib.tensor(g))
        state = [first.state[a][key].sum().item() for key in ("step", "exp_avg", "exp_avg_sq")]
        seen.append([*a.tolist(), *b.tolist(), *state, scaler.get_scale()])
    return seen, step


def test_scaler_skips_and_adapts(torch, device, mode):
    ours, theirs = GradScaler(device, 1024.0, growth_interval=3), torch.amp.GradScaler("cpu", 1024.0, growth_interval=3)
    seen, step = scaled_training(mg, ours, mode)
    assert_same(seen, scaled_training(torch, theirs, lambda step: step)[0])
    assert [row[-1] for row in seen] == [512, 512, 512, 1024, 512, 256, 256, 256, 512, 512]
    assert ours.state_dict() == theirs.state_dict()
    assert getattr(step, "compilations", 1) == 1


@pytest.mark.parametrize("enabled", [False, True])
def test_a_small_gradient_survives_only_with_scaling(device, enabled):
    w, x = leaf([[0.0], [0.0]]), mg.tensor([[1.0, -3.0]])
    optimizer, scaler = mg.optim.SGD([w], lr=1e8), GradScaler(device, enabled=enabled)
    with mg.autocast(device, mg.float16):
        y = x @ w
    scaler.scale(y.float().sum() * 1e-8).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_close(w, [[-1.0 * enabled], [3.0 * enabled]], 2e-3)


@NOT_ON_XPU
def test_scaler_across_the_edge_of_a_compiled_function(device):
    """A half parameter and an optimizer of the user's own, with `update` outside."""
    a, b = leaf([1.0, 2.0], mg.bfloat16), leaf([1.0, 2.0])
    own, users = mg.optim.SGD([a], lr=0.25), sign_descent(mg)([b], lr=0.25)
    b.grad, scaler = mg.ones(2), GradScaler(device, 4.0)
    users.step()
    step = mg.compile(lambda: (scaler.step(own), scaler.step(users)))
    for first, scale in [(4.0, 4), (math.inf, 2), (math.nan, 1), (1.0, 1)]:
        b.grad = mg.tensor([first, -scaler.get_scale()])
        a.grad = b.grad.bfloat16()
        step()
        scaler.update()
        assert scaler.get_scale() == scale
    assert (a.tolist(), b.tolist(), users.state[b]["mean"].tolist()) == ([0.5, 2.5], [0.25, 2.25], [0.875, -0.625])
    assert step.compilations == 2  # before the pause at which the user's step is skipped or not, and after it


def test_scaler_misuse_and_state():
    w, scaler = leaf([1.0]), GradScaler("cpu", 8.0, growth_interval=2)
    optimizer = mg.optim.SGD([w], lr=1.0)
    assert [x.item() for x in scaler.scale((w, w * 2))] == [8, 16]
    scaler.scale(w.sum()).backward()
    for call, words in [(scaler.update, "needs a step"), (lambda: scaler.step(optimizer, closure=abs), "closure")]:
        with pytest.raises(RuntimeError, match=words):
            call()
    for call in (scaler.unscale_, scaler.step):
        call(optimizer)
        with pytest.raises(RuntimeError, match="already been called"):
            call(optimizer)
    with pytest.raises(RuntimeError, match="after step"):
        scaler.unscale_(optimizer)
    scaler.update()
    (resumed := GradScaler("cpu")).load_state_dict(scaler.state_dict())
    resumed.step(optimizer), resumed.update()
    assert (w.item(), resumed.get_scale()) == (-0.125, 16)
    for new_scale in (3.0, mg.tensor([5.0])):
        resumed.update(new_scale)
        assert resumed.get_scale() == float(new_scale)
    with pytest.raises(RuntimeError, match="disabled"):
        resumed.load_state_dict(GradScaler("cpu", enabled=False).state_dict())
    with pytest.raises(ValueError, match="growth_factor"):
        GradScaler("cpu", growth_factor=1.0)
    (half := leaf([1.0], mg.float16)).sum().backward()
    with pytest.raises(ValueError, match="float16"):
        resumed.step(mg.optim.SGD([w, half]))
    assert w.grad.item() == 0.125


def test_a_parameter_list_is_parameters_and_another_module_is_not():
    held = mg.nn.ParameterList([mg.nn.Parameter(mg.ones(1))])
    assert mg.optim.SGD(held).param_groups[0]["params"][0] is held[0]
    for mistake in (mg.nn.Linear(1, 1), held.parameters):
        with pytest.raises(TypeError, match=r"model\.parameters\(\)"):
            mg.optim.SGD(mistake)
