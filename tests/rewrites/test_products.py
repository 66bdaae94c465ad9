"""Matmuls that share an operand, in many spellings, and near misses. Eager mode and PyTorch are the judges."""

import random

import numpy as np
import pytest
from helpers import required
from spellings import HOW, B, C, T, Tensors, assert_same, autocast, check, count, mixed, run

import minigrad as mg


def residual(t):
    x = t.x.tanh()
    q = t.linear("q", x)
    other = x.cos()  # its gradient comes between the products' in the sum
    return mixed(q, other, t.linear("k", x), t.linear("v", x), x)


def swiglu(t):
    gate, up = t.each(t.x, ["gate", "up"], width=2 * C, bias=False)
    return t.linear("down", t.F.silu(gate) * up)


def recurrent(t):
    state = t.x
    for _ in range(3):
        gate, new = t.each(state, "zh")
        state = gate.sigmoid() * new.tanh()
    return state


def two_memories(t):
    """Each layer reads the same memory, and its keys and values are merged without those of the other layers."""
    y = t("y", B, T, C)
    for layer in "ab":
        k, v = t.each(t.x, [f"{layer} k", f"{layer} v"])
        y = t.linear(layer, (y * k).tanh() * v)
    return y


def shared_weight(t):
    return mixed(*(t.F.linear(t(name, 8, 64), t("w", 64, 64), t("b", 64)).T for name in "xyz"))


#: Each with the matmuls that remain, forward and backward together.
SPELLINGS = {
    "linear": (lambda t: mixed(*t.each(t.x)), 3),
    "no bias": (lambda t: mixed(*t.each(t.x, bias=False)), 3),
    "some biases": (lambda t: mixed(*(t.linear(name, t.x, bias=name != "k") for name in "qkv")), 3),
    "other widths": (lambda t: mixed(t.linear("q", t.x, 32), *t.each(t.x, "kv", width=8)), 3),
    "odd widths": (lambda t: mixed(t.linear("q", t.x, 5), t.linear("k", t.x, 3), t.linear("v", t.x, 1)), 3),
    "two groups in one sum": (lambda t: mixed(*(t.linear(n, t.x, 8 if n in "qv" else 3) for n in "qkvu")), 6),
    "x @ W": (lambda t: mixed(*(t.x @ t(name, C, C) for name in "qkv")), 3),
    "x @ W + b": (lambda t: mixed(*(t.x @ t(name, C, C) + t(name * 2, C) for name in "qkv")), 3),
    "x @ W.T": (lambda t: mixed(*(t.x @ t(name, C, C).T for name in "qkv")), 3),
    "W @ x": (lambda t: mixed(*(t(name, C, C) @ t("x", C, B * T) for name in "qkv")), 3),
    "addmm": (lambda t: mixed(*(t.lib.addmm(t(n * 2, C), t.x.view(-1, C), t(n, C, C)) for n in "qkv")), 3),
    "slices of a weight": (lambda t: mixed(*(t.F.linear(t.x, w) for w in t("w", 3 * C, C).chunk(3))), 3),
    "a transposed x": (lambda t: mixed(*t.each(t.x.transpose(0, 1))), 3),
    "x without a gradient": (lambda t: mixed(*t.each(t("x", B, T, C, grad=False))), 2),
    "frozen weights": (lambda t: mixed(*t.each(t.x, grad=False)), 2),
    "one frozen weight": (lambda t: mixed(*(t.linear(name, t.x, grad=name != "k") for name in "qkv")), 4),
    "residual": (residual, 3),
    "swiglu": (swiglu, 6),
    "recurrent": (recurrent, 9),
    "two memories": (two_memories, 12),
    "shared weight": (shared_weight, 3),
}
NEAR_MISSES = {
    "other inputs": (lambda t: mixed(t.linear("q", t.x), t.linear("k", t.x * 2)), 6),
    "one after the other": (lambda t: t.linear("q", t.linear("q", t.x)), 6),
    "tied": (lambda t: t.linear("q", t.x, bias=False).tanh() @ t["q"], 6),
    "a weight from the sibling": (lambda t: t.x @ (t.x @ t("q", C, C))[0, :C], 6),
    "a bias from the sibling": (lambda t: t.F.linear(t.x, t("k", C, C), t.linear("q", t.x)[0, 0]), 6),
    "other rows": (lambda t: mixed(t.linear("q", t.x[:2]), t.linear("k", t.x[2:])), 6),
    "one token": (lambda t: mixed(*t.each(t("x", 1, 64), width=64)), 9),
    "the same weight twice": (lambda t: mixed(*t.each(t.x, "qq")), 5),
}


@pytest.mark.devices(slow=["cpu", "cuda", "kl3"])
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", SPELLINGS | NEAR_MISSES)
def test_a_spelling_gives_eager_values_with_so_many_matmuls(name, how, device):
    spelling, matmuls = (SPELLINGS | NEAR_MISSES)[name]
    assert count(check(spelling, device, how)) == matmuls


@pytest.mark.devices(slow=["cpu", "cuda"])
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("name", ["linear", "some biases", "odd widths", "x @ W + b", "x @ W.T", "residual", "swiglu"])
def test_under_autocast_too(name, how, device):
    spelling, matmuls = SPELLINGS[name]
    assert count(check(autocast(spelling), device, how, tolerance=3e-2)) == matmuls


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_pytorch_agrees(name):
    spelling = SPELLINGS[name][0]
    assert_same(run(spelling, Tensors(mg), "model")[0], run(spelling, Tensors(required("torch")), "eager")[0])


def random_program(seed):
    """Products that share operands, results, biases and weights at random, with sums and views between them."""

    def program(t):
        pick, values = random.Random(seed), [t("x", 32, 8), t("y", 32, 8, grad=seed % 2 == 0)]

        def weight():
            if pick.random() < 0.1:
                return pick.choice(values)[:8] / 4
            return t(f"w{(number := pick.randrange(20))}", 8, 8, grad=number > 0)

        def bias():
            return pick.choice([None, t(f"b{pick.randrange(3)}", 8), t("b3", 8), pick.choice(values).sum(0) / 32])

        def product(x, form):
            w, b = weight(), bias()
            y = t.F.linear(x, w, b) if form == 0 else x @ w if form == 1 else (w @ x.T).T
            return y + b if form and b is not None else y

        for _ in range(pick.randrange(2, 6)):
            x, forms = pick.choice(values[-3:]), pick.choices(range(3), k=pick.randrange(1, 3))
            parts = [product(x, pick.choice(forms)) for _ in range(pick.randrange(1, 7))]
            parts = [pick.choice([y.tanh(), y.sin(), y * 0.5, y - y.mean(0), y.double().cos().float()]) for y in parts]
            values += parts[: pick.randrange(2)]
            values.append(pick.choice([sum(parts), parts[0] * parts[-1] + x, mixed(*parts)[:, None] * x]))
        return [values[-1] + pick.choice(values).cos(), *(y.sin() for y in pick.choices(values + parts, k=2))]

    return program


@pytest.mark.slow
@pytest.mark.devices("cpu", "cuda", "kl3")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_eager_values(seed, device):
    check(lambda t: sum(random_program(seed)(t)), device, HOW[seed % 2], tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.devices("kl3")
@pytest.mark.parametrize("seed", range(12))
def test_so_it_does_if_only_some_results_get_a_gradient(seed, device):
    def gradients(wrap):
        t, program = Tensors(mg, device), random_program(seed)
        program(t)
        results = wrap(lambda: program(t))()
        used = random.Random(seed).sample(results, 1 + seed % 2)
        sum((y.sum() for y in used), t["x"].sum()).backward()
        return {name: x.grad.cpu().numpy() for name, x in t.items() if x.grad is not None}

    assert_same(gradients(mg.compile), gradients(lambda function: function), 2e-4)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.devices("kl3", slow=["cpu", "cuda"])
@pytest.mark.parametrize("how", HOW)
def test_inf_and_nan_stay_in_their_branch(how, device):
    def spelling(t):
        x = t("x", B, T, C, grad=False)
        q, v = t.each(x, "qv")
        k = t.F.linear(x, t("k", C, C) * float("inf"), t("k bias", C))
        return t.lib.stack([q.sin(), k.sin(), v.sin()])

    found, report = run(spelling, Tensors(mg, device), how)
    assert count(report) == 2 and np.isnan(found["k"]).all() and np.isnan(found["out"][1]).all()
    assert all(np.isfinite(x).all() for x in (found["out"][::2], found["q"], found["v"], found["q bias"]))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.devices("kl3", slow=["cpu", "cuda"])
@pytest.mark.parametrize("used", [(0,), (2,), (0, 2)])
def test_a_result_without_a_gradient_adds_nothing_to_the_others(used, device):
    def gradients(wrap):
        t = Tensors(mg, device)
        t.each(t.x, "qkuv")
        t["k"].data.fill_(float("inf"))

        def function():
            q, k, u, v = t.each(t.x, "qkuv")
            return q.sin() * v.cos(), k.sin(), u.sin()

        results = (function := wrap(function))()
        sum(results[i].sum() for i in used).backward()
        return {name: x.grad.cpu().numpy() for name, x in t.items() if x.grad is not None}, function

    found, function = gradients(mg.compile)
    assert_same(found, gradients(lambda function: function)[0])
    assert np.isfinite(found["x"]).all() and sum(x.name.startswith("matmul") for x in function.explain().kernels) == 1


@pytest.mark.devices("kl3", slow=["cpu", "cuda"])
def test_each_gradient_is_a_tensor_of_its_own(device):
    t = Tensors(mg, device)
    t.each(t.x)
    function = mg.compile(lambda: mixed(*t.each(t.x)).sum())
    function().backward()
    kept, expected = t["k"].grad, t["k"].grad.cpu().numpy().copy()
    t["q"].grad.zero_()
    t["k"].grad = None
    (function() * 3).backward()
    assert kept.is_contiguous() and np.array_equal(kept.cpu().numpy(), expected)
    np.testing.assert_allclose(t["k"].grad.cpu().numpy(), 3 * expected, atol=1e-5)


@pytest.mark.devices(slow=["cpu", "cuda"])
@pytest.mark.parametrize("name", ["linear", "x @ W", "recurrent"])
def test_the_joined_16_bit_copy_follows_the_updates_and_outside_writes(name, device):
    def losses(wrap):
        t, spelling = Tensors(mg, device), autocast(SPELLINGS[name][0])
        spelling(t)
        weights = [x for x in t.values() if x is not t.x]
        optimizer = mg.optim.SGD(weights, lr=0.3)

        @wrap
        def step():
            (loss := (spelling(t).float() - 1).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            t.x.grad = None
            return loss.detach()

        found = []
        for i in range(8):
            if i in (3, 6):
                with mg.no_grad():
                    weights[i // 3].mul_(-3)
            found.append(step().item())
        return found

    np.testing.assert_allclose(losses(mg.compile), losses(lambda step: step), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [[C], [3 * C], [C, 3 * C]])
def test_a_users_kernel_gets_the_calls_that_it_gets_in_eager_mode(widths, registries):
    calls = []

    def matmul(a, b, wide=False):
        calls.append((a.shape, b.shape))
        return a @ b

    mg.register_kernel("matmul", "cpu", matmul, accepts=lambda a, b, wide=False: b.shape[1] in widths)
    expected, _ = run(SPELLINGS["linear"][0], Tensors(mg), "eager")
    in_eager = set(calls)
    assert_same(run(SPELLINGS["linear"][0], Tensors(mg), "step")[0], expected)
    assert set(calls) == in_eager


def explained(function, *shapes):
    return mg.compile(function).explain(*(mg.empty(shape, device="meta") for shape in shapes))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("rows", "width", "columns", "matmuls"),
    [(4096, 256, 256, 1), (1, 256, 256, 3), (32, 256, 256, 3), (65536, 2048, 2048, 3), (4096, 64, 1024, 3)],
    ids=["many rows", "one token", "few rows", "large weights", "wide results"],
)
def test_products_are_merged_only_where_that_pays(rows, width, columns, matmuls, target):
    report = explained(lambda x, *weights: mixed(*(x @ w for w in weights)), (rows, width), *[(width, columns)] * 3)
    assert count(report.on(target)) == matmuls


@pytest.mark.parametrize(("width", "hidden", "matmuls"), [(32, 96, [1, 1]), (384, 1024, [2, 1]), (768, 2048, [2, 2])])
def test_a_wide_gate_and_up_stay_apart_since_arithmetic_bounds_them(width, hidden, matmuls):
    report = explained(lambda x, gate, up: (x @ gate).sigmoid() * (x @ up), (65536, width), *[(width, hidden)] * 2)
    assert [count(report.on(target)) for target in ("cpu", "cuda")] == matmuls


def test_results_that_would_have_to_be_copied_out_are_not_merged():
    assert count(explained(lambda x, *weights: [x @ w for w in weights], (8192, 64), *[(64, 64)] * 3)) == 3


def test_the_report_names_the_line_of_each_merged_product():
    def function(x, a, b):
        gate = x @ a
        up = x @ b
        return gate.sigmoid() * up

    report = explained(function, (4096, 64), (64, 64), (64, 64))
    (matmul,) = [kernel for kernel in report.kernels if kernel.name.startswith("matmul")]
    assert ["gate = x @ a" in matmul.lines[0], "up = x @ b" in matmul.lines[1]] == [True, True]
