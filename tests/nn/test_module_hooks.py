"""Hooks on modules, eager and compiled."""

import copy
import warnings

import pytest
from helpers import leaf, required

import minigrad as mg
from minigrad import nn


def plain(x):
    if isinstance(x, (tuple, list)):
        return [*map(plain, x)]
    return x.tolist() if hasattr(x, "tolist") else x


def seen_by_hooks(lib):
    """What hooks of every kind see and change, in the order that they run."""

    class Pair(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = lib.nn.Parameter(lib.tensor([2.0, -3.0]))

        def forward(self, x, constant, note, *, shift=0.0):
            return x * self.gain + shift, x * x, constant * 2, note

    log, pair = [], Pair()

    def logging(name, change=lambda *seen: None):
        def hook(module, *seen):
            log.append((name, module is pair, copy.deepcopy(plain(seen))))
            return change(*seen)

        return hook

    def doubled(gradients, *others):
        return tuple(g if g is None else g * 2 for g in gradients)

    handles = [
        pair.register_forward_pre_hook(logging("pre", lambda args: (args[0] + 1, *args[1:]))),
        pair.register_forward_pre_hook(logging("kwargs", lambda a, k: (a, {"shift": 5.0})), with_kwargs=True),
        pair.register_forward_pre_hook(logging("first"), prepend=True),
        pair.register_forward_hook(logging("post", lambda args, y: (y[0] * 3, *y[1:]))),
        pair.register_forward_hook(logging("post first"), with_kwargs=True, prepend=True),
        pair.register_full_backward_pre_hook(logging("backward pre", doubled)),
        pair.register_full_backward_hook(logging("backward")),
        pair.register_full_backward_hook(logging("backward first", doubled), prepend=True),
    ]
    once = pair.register_forward_hook(logging("once", lambda args, y: once.remove()))
    for handle in [None, *handles]:
        if handle is not None:
            handle.remove()
            handle.remove()
        x = lib.tensor([1.0, 4.0], requires_grad=True)
        y = pair(x, lib.ones(1), "note", shift=1.0)
        y[0].backward(lib.tensor([0.5, -2.0]))
        log.append(plain((y, x.grad, pair.gain.grad)))
    with pair.register_full_backward_hook(logging("no input wants one")), warnings.catch_warnings(action="ignore"):
        pair(lib.ones(2), lib.ones(1), None)[0].sum().backward()
    pair.register_forward_hook(logging("skipped"))
    pair.register_forward_hook(logging("always"), always_call=True)
    with pytest.raises(TypeError):
        pair(lib.ones(2))
    return log


def test_hooks_see_what_pytorchs_do():
    assert seen_by_hooks(mg) == seen_by_hooks(required("torch"))


def test_a_copy_has_hooks_of_its_own():
    module = nn.Identity()
    handle = module.register_forward_hook(lambda module, args, y: y + 1)
    twin = copy.deepcopy(module)
    handle.remove()
    assert (module(0), twin(0), twin.forward(0)) == (0, 1, 0)


def test_a_backward_hook_keeps_second_derivatives():
    module, x = nn.Tanh(), leaf(0.5)
    module.register_full_backward_hook(lambda module, grad_input, grad_output: None)
    (slope,) = mg.autograd.grad(module(x), x, create_graph=True)
    assert mg.autograd.grad(slope, x)[0].item() == pytest.approx(-0.7269, abs=1e-4)


def test_bad_hooks():
    module = nn.ReLU()
    with pytest.raises(TypeError, match="must be a function"):
        module.register_forward_hook(None)
    with (
        module.register_forward_pre_hook(lambda *seen: 1, with_kwargs=True),
        pytest.raises(RuntimeError, match="kwargs"),
    ):
        module(mg.ones(1))
    with module.register_full_backward_hook(lambda *seen: ()), pytest.raises(RuntimeError, match="tuple of 1"):
        module(leaf(1.0)).backward()


def test_a_compiled_step_notices_hooks_come_and_go():
    model, kept = nn.Sequential(nn.Identity()), mg.zeros(())

    @mg.compile
    def step(x):
        y = model(x)
        return y.detach(), *mg.autograd.grad(y, x)

    def results():
        return {tuple(plain(step(leaf(2.0)))) for _ in range(3)}

    def keep(module, args, y):
        kept.copy_(y.detach())

    assert results() == {(2, 1)}
    with (
        model[0].register_forward_pre_hook(lambda module, args: args[0] * 3),
        model[0].register_forward_hook(keep),
        model.register_full_backward_hook(lambda module, grad_input, grad_output: (-grad_input[0],)),
    ):
        assert (results(), kept.item()) == ({(6, -3)}, 6)
    assert (results(), step.compilations) == ({(2, 1)}, 2)


def test_a_hook_that_only_looks_runs_at_each_call():
    model, seen = mg.compile(nn.Sequential(nn.Identity())), []
    outer = mg.compile(lambda x: model(x))
    outer(mg.tensor(0))
    with model.register_forward_hook(lambda module, args, y: seen.append(y.item()) or y + 1):
        assert ([model(mg.tensor(i)).item() for i in range(4)], seen) == ([1, 2, 3, 4], [0, 1, 2, 3])
        assert (outer(mg.tensor(7)).item(), seen[4:]) == (8, [7])
    next(model.children()).register_forward_hook(lambda module, args, y: seen.append("called"))
    assert ([model(mg.tensor(i)).item() for i in range(4)], seen[5:]) == ([0, 1, 2, 3], ["called"] * 4)
