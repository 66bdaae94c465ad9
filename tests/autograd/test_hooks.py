"""Tensor hooks, `retain_grad`, `autograd.Function` and the grad modes. Most programs run in PyTorch too."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, leaf, required

import minigrad as mg
from minigrad.autograd.function import once_differentiable

X, G = [0.5, -2.0, 3.0], [1.5, -0.25, 2.0]


def same_as_pytorch(program):
    """`program(library)` gives a list of tensors, Nones and plain values."""
    for got, wanted in zip(program(mg), program(required("torch")), strict=True):
        if isinstance(got, mg.Tensor):
            assert_close(got, wanted.detach().numpy())
        else:
            assert got == wanted


def hooks_in_order(lib):
    x, seen = lib.tensor(X, requires_grad=True), []
    h = x * x
    h.retain_grad()
    h.register_hook(lambda g: g * 2)
    h.register_hook(seen.append)
    h.register_hook(lambda g: g + 100).remove()
    x.register_hook(lambda g: g.clamp(-4, 4))
    x.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    y = h.sin() + h * x
    for _ in range(2):
        y.backward(lib.tensor(G), retain_graph=True)
    return [*seen, x.grad, h.grad, h.retains_grad, x.retains_grad, y.retains_grad]


def hooks_under_grad(lib):
    x, w, seen = lib.tensor(X, requires_grad=True), lib.tensor(G, requires_grad=True), []
    h = x * w
    for tensor in (x, h):
        tensor.register_hook(lambda g: g * g)
    w.register_hook(seen.append)
    found = [lib.autograd.grad(h.sin().sum() + x.sum(), each, create_graph=True)[0] for each in (x, h)]
    return [*found, x.grad, len(seen), *lib.autograd.grad(found[0].sum(), w)]


def hook_outlives_its_tensor_and_a_freeze(lib):
    w = lib.tensor(X, requires_grad=True)
    w.register_hook(lambda g: -g)
    w.requires_grad_(False).requires_grad_(True)
    h = w * 3
    h.register_hook(lambda g: g * 5)
    y = h.tanh()
    del h
    y.backward(lib.tensor(G))
    return [w.grad]


def only_some_inputs(lib):
    x, w, unused = (lib.tensor(values, requires_grad=True) for values in (X, G, X))
    h = x * w
    (h * h).sum().backward(inputs=[w, h])
    return [x.grad, w.grad, h.grad, *lib.autograd.grad(x.sum(), [unused], materialize_grads=True)]


def function_of_many_parts(lib):
    notes = []

    class Parts(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, w):
            y, sign = (x * scale).exp(), (x > 0).float()
            ctx.save_for_backward(y, None, x, w)
            ctx.mark_non_differentiable(sign)
            ctx.scale = scale
            notes.append((ctx.needs_input_grad, lib.is_grad_enabled()))
            return y, "text", sign, x * w, x.argmax(), x

        @staticmethod
        def backward(ctx, gy, text, gsign, gproduct, gindex, gx):
            y, nothing, x, w = ctx.saved_tensors
            notes.extend([text, nothing, gsign, gproduct])
            return gy * y * ctx.scale + gproduct * w + gx * x, None, None

    x = lib.tensor(X, requires_grad=True)
    y, text, sign, _, index, same = Parts.apply(x, 0.5, lib.tensor(G))
    (slope,) = lib.autograd.grad((y * lib.tensor(G) + same).sum(), x, create_graph=True)
    first = notes[:]
    (slope * slope).sum().backward()
    return [*first, y, text, sign.requires_grad, index, same is x, x.is_leaf, slope, x.grad]


def function_with_setup_context(lib):
    notes = []

    class Pair(lib.autograd.Function):
        @staticmethod
        def forward(x, power=3):
            return x**power, x * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])
            ctx.power = inputs[1]
            ctx.set_materialize_grads(False)

        @staticmethod
        def backward(ctx, g, unused):
            notes.append(unused)
            return g * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1), None

    x = lib.tensor(X, requires_grad=True)
    squared = Pair.apply(x, power=2) if lib is mg else Pair.apply(x, 2)  # older PyTorch takes no keyword
    (Pair.apply(x)[0] + squared[0]).backward(lib.tensor(G))
    with lib.no_grad():
        return [x.grad, *notes, Pair.apply(x)[0].requires_grad]


def function_that_writes(lib):
    class Double(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, g):
            return g * 7

    x = lib.tensor(X, requires_grad=True)
    h = x * x
    same = Double.apply(h) is h
    Double.apply(h[1:])
    h.backward(lib.tensor(G))
    return [same, h, x.grad]


def grad_modes(lib):
    def now():
        return lib.is_grad_enabled(), lib.is_inference_mode_enabled()

    def stream():
        try:
            yield (yield now()), now()
        finally:
            seen.append(now())

    seen = [lib.inference_mode(now)(), lib.inference_mode()(now)(), lib.set_grad_enabled(False)(now)(), now()]
    with lib.inference_mode():
        seen += [lib.inference_mode(mode=False)(now)(), (lib.ones(1, requires_grad=True) * 2).requires_grad]
    lib.set_grad_enabled(False)
    with lib.set_grad_enabled(True):
        seen.append(now())
    seen.append(now())
    lib.set_grad_enabled(True)
    running = lib.no_grad()(stream)()
    seen += [next(running), now(), running.send("sent"), now()]
    running.close()
    with lib.autocast("cpu", cache_enabled=False):
        seen += [lib.is_autocast_enabled("cpu"), lib.is_autocast_enabled()]
    return [*seen, now(), lib.is_autocast_enabled("cpu")]


PROGRAMS = [hooks_in_order, hooks_under_grad, hook_outlives_its_tensor_and_a_freeze, only_some_inputs]
PROGRAMS += [function_of_many_parts, function_with_setup_context, function_that_writes]


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_in_pytorch(device, program):
    same_as_pytorch(program)


def test_grad_modes():
    same_as_pytorch(grad_modes)


def rule(backward, forward=lambda ctx, x, *rest: x * 2):
    return type("Mine", (mg.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def saving(ctx, x):
    ctx.save_for_backward(y := x.exp())
    return y


Exp = rule(lambda ctx, g: g * ctx.saved_tensors[0], saving)


def test_writing_a_gradient_in_place_reaches_no_other_branch():
    a, b, c = leaf(X), leaf(X), leaf(X)
    b.register_hook(lambda g: g.mul_(3))
    (a + b + rule(lambda ctx, g: g.mul_(5)).apply(c)).backward(upstream := mg.tensor(G))
    for got, factor in [(upstream, 1), (a.grad, 1), (b.grad, 3), (c.grad, 5)]:
        assert_close(got, np.multiply(G, factor))


def test_the_gradient_given_to_backward_may_be_one_that_it_adds_to():
    a, b = leaf([1.0, 2.0]), leaf([3.0, 4.0])
    a.grad = mg.tensor([5.0, -7.0])
    (a + b).backward(a.grad)
    assert (a.grad.tolist(), b.grad.tolist()) == ([10, -14], [5, -7])


def test_threads_that_add_to_one_gradient_lose_nothing():
    w = leaf(np.zeros(100_000))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda step: w.backward(mg.full(w.shape, step % 3 + 1.0)), range(150)))
    assert (w.grad == 300).all()


def test_a_function_through_numpy(device):
    def forward(ctx, x):
        ctx.array = x.numpy()
        return mg.tensor(np.sinh(ctx.array))

    sinh = rule(once_differentiable(lambda ctx, g: mg.tensor(g.numpy() * np.cosh(ctx.array))), forward).apply
    x = leaf(X)
    (slope,) = mg.autograd.grad(sinh(x), x, mg.tensor(G), create_graph=True)
    assert_close(slope, np.cosh(X) * G)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        (slope + x).sum().backward()
    compiled = mg.compile(lambda x: sinh(x * 2).square())
    for _ in range(3):
        assert_close(mg.autograd.grad(compiled(x), x, mg.tensor(G))[0], 2 * np.sinh(np.multiply(X, 4)) * G, 1e-4)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g, "each of the 2 arguments of apply, got 1"),
        (lambda ctx, g: (g, None, g), "each of the 2 arguments of apply, got 3"),
        (lambda ctx, g: (g, g), "None for argument 1, which is not a tensor"),
        (lambda ctx, g: (g[:2], None), r"Mine: backward gave a gradient of shape \(2,\)"),
        (lambda ctx, g: (g.numpy(), None), "must give tensors or None"),
        (lambda ctx, g: (g.to("meta"), None), "gradient on meta"),
    ],
)
def test_a_wrong_backward(backward, message):
    x = leaf(X)
    with pytest.raises((RuntimeError, TypeError), match=message):
        rule(backward).apply(x, 3).sum().backward()
    assert x.grad is None


def test_misuse():
    x = leaf(X)
    y = Exp.apply(x).sum()
    y.backward()
    for call, message in [
        (y.backward, "Mine .* retain_graph=True"),
        (lambda: Exp()(x), r"Mine.apply"),
        (lambda: rule(None, lambda ctx, x: ctx.save_for_backward(3)).apply(x), "attribute of ctx"),
        (lambda: rule(None, lambda ctx, x: ctx.mark_dirty(x)).apply(x), "and be returned"),
        (lambda: mg.ones(2).register_hook(print), "does not require grad"),
        (mg.ones(2).retain_grad, "does not require grad"),
        (lambda: y.register_post_accumulate_grad_hook(print), "only a leaf"),
        (lambda: x.sum().backward(inputs=[]), "cannot be empty"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            call()
    with x.register_hook(lambda g: g[:1]), pytest.raises(RuntimeError, match=r"test_hooks.py:\d+ must return None or"):
        x.sum().backward()
    assert_close(x.grad, np.exp(X))


def test_nothing_waits_for_the_collector():
    gc.disable()
    try:
        y = Exp.apply(leaf(X))
        y.retain_grad()
        y.register_hook(lambda g: g * 2)
        y.sum().backward(retain_graph=True)
        watched = [weakref.ref(y._cell.value), weakref.ref(y.grad._cell.value), weakref.ref(y.grad_fn.ctx)]
        del y
        assert [each() for each in watched] == [None] * 3
    finally:
        gc.enable()


@NOT_ON_XPU
def test_a_compiled_step_follows_the_hooks_of_a_parameter(device):
    w = leaf(X)

    @mg.compile
    def step(upstream):
        w.grad = None
        h = Exp.apply(w)
        h.register_hook(lambda g: g * 2)
        h.retain_grad()
        h.backward(upstream)
        return h.grad

    def check(expected):
        for _ in range(3):
            assert_close(step(mg.tensor(G)), np.multiply(G, 2))
            assert_close(w.grad, expected)

    check(plain := 2 * np.exp(X) * G)
    with w.register_hook(lambda g: g.clamp(max=1)):
        check(np.minimum(plain, 1))
    check(plain)
    assert step.compilations == 2
    seen = []
    for hook in (lambda g: seen.append(None), lambda g: seen.append(g.sum().item())):
        with w.register_hook(hook):
            check(plain)
    assert seen == [None] * 3 + [pytest.approx(plain.sum(), rel=1e-5)] * 3
    doubling = mg.compile(lambda: w.register_hook(lambda g: g * 2) and None)
    for _ in range(3):
        doubling()
    check(plain * 8)


def test_anomaly_detection_names_a_function():
    with mg.autograd.detect_anomaly():
        with pytest.raises(mg.autograd.AnomalyError, match=r"test_hooks.py:\d+: Mine gave inf"):
            Exp.apply(leaf([1000.0]))
        with pytest.raises(mg.autograd.AnomalyError, match=r"test_hooks.py:\d+: the backward of Mine gave inf"):
            rule(lambda ctx, g: g / 0).apply(leaf(X)).sum().backward()
