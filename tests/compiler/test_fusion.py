"""What the compiler makes of a graph: launches, bytes, memory, and the report."""

import dataclasses

import formulas
import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, assert_close

import minigrad as mg
from minigrad.models import Transformer
from minigrad.nn import functional as F
from minigrad.training import recipe


def profiled(function, *args):
    compiled = mg.compile(function)
    report = compiled.explain(*args)
    with mg.profile() as p:
        result = compiled(*args)
    assert (report.launches, report.bytes_moved) == (p.launches, p.bytes_moved)
    return result, p


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16])
@NOT_ON_XPU
def test_norm_silu_clip_is_one_kernel(device, dtype):
    def function(x, w):
        return F.silu(F.rms_norm(x, (96,), w)).clip(-0.1, 0.8)

    x, w = mg.randn(4, 10, 96).to(dtype), mg.randn(96).to(dtype)
    y, p = profiled(function, x, w)
    assert_close(y, function(x, w))
    assert (p.launches, p.bytes_moved, p.fallbacks) == (1, (2 * x.numel() + 96) * dtype.itemsize, 0)


@pytest.mark.parametrize("shape", [(7, 65), (3, 2, 5000), (300, 3), (2, 2048)])
@NOT_ON_XPU
def test_softmax_is_one_kernel(device, shape):
    x = mg.randn(shape)
    y, p = profiled(lambda x: x.softmax(-1), x)
    assert_close(y, formulas.softmax(array(x)))
    assert (p.launches, p.bytes_moved) == (1, 2 * 4 * x.numel())


def test_layer_norm_and_its_input_gradient_are_one_kernel(device):
    def function(x, g):
        y = F.layer_norm(x + 1, (50,))
        return y.detach(), mg.autograd.grad(y, x, g)[0]

    inputs = mg.randn(9, 50, requires_grad=True), mg.randn(9, 50)
    results, p = profiled(function, *inputs)
    assert_close(mg.stack(results), mg.stack(function(*inputs)))
    assert p.launches == 1


@pytest.mark.parametrize("make", [mg.optim.AdamW, lambda params: mg.optim.SGD(params, momentum=0.9)])
@NOT_ON_XPU
def test_optimizer_launches_do_not_grow(device, make):
    def launches(count):
        params = [mg.ones([(5 + i,), (3, 7), (200, 128)][i % 3], requires_grad=True) for i in range(count)]
        optimizer = make(params)
        for p in params:
            p.grad = mg.ones_like(p)

        def step():
            mg.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        _, p = profiled(step)
        assert all(x.max().item() < 1 for x in params)
        return p.launches

    assert launches(6) == launches(45) <= 6


def test_dead_code_and_common_subexpressions():
    def function(x):
        x.tanh()
        return (x @ x) + (x @ x)

    report = mg.compile(function).explain(mg.ones(4, 4))
    assert (report.eager_launches, report.launches) == (4, 2)
    assert "tanh" not in report.graph()


def test_views_fuse(device):
    def function(x):
        return mg.cat([x.T[1:].exp(), x.T[:1]]).flip(1).reshape(3, 2, 4) * 2

    x = mg.randn(8, 3)
    y, p = profiled(function, x)
    assert_close(y, function(x))
    assert p.launches == 1


def test_arena_is_reused():
    def chain(x, length):
        for _ in range(length):
            x = (x @ x).tanh()
        return x

    sizes = [mg.compile(chain).explain(mg.ones(64, 64), length).arena_bytes for length in (2, 20)]
    assert sizes == [3 * 64 * 64 * 4] * 2  # the last matmul's operand, its product, and the result


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((1 << 20,), 0),
        ((100_003,), 0),
        ((3, 40_009), 1),
        ((1009, 70), 0),
        ((40, 64, 33), (0, 1)),
        ((300_000, 3), 0),
        ((30, 5, 700), (0, 2)),
    ],
)
def test_long_and_column_reductions(device, mode, shape, dims):
    x = mg.rand(shape) + 0.5
    total, largest = mode(lambda x: ((x * 2).sum(dims), (-x).amax(dims)))(x)
    assert_close(total, (array(x) * 2).sum(dims), 2e-6)
    assert_close(largest, (-array(x)).max(dims), 0)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16])
def test_matmul_layouts(device, dtype):
    random = np.random.default_rng(0)
    sizes = [(1, 1, 1), (7, 5, 3), (101, 300, 70), (50, 530, 300), (5, 64, 1100), (130, 33, 64)]
    jobs = []
    for m, k, n in sizes:
        a, b = (
            mg.tensor(random.normal(size=(2, 3, m, k)) / k**0.5, dtype),
            mg.tensor(random.normal(size=(2, 3, k, n)), dtype),
        )
        turned_a, turned_b = a.mT.clone().mT, b.mT.clone().mT
        jobs += [(x[0, 0], y[0, 0]) for x in (a, turned_a) for y in (b, turned_b)]
        jobs += [
            (turned_a.transpose(0, 1), b[0, :2]),
            (a[0, 0, :, ::2], b[1, :, ::2]),
            (a[0, 0, :1].expand(m, k), b[:, 1]),
        ]

    def products():
        return [a @ b for a, b in jobs]

    for compiled, eager, (a, b) in zip(mg.compile(products)(), products(), jobs, strict=True):
        assert_close(compiled, array(a) @ array(b))
        assert_close(eager, array(a) @ array(b))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.slow
def test_reference_step_is_one_segment_and_layers_share_kernels(target):
    def report(layers):
        with mg.device("meta"):
            model = Transformer(dataclasses.replace(recipe.PRESETS["nano"], layers=layers, dropout=0.1).config(65))
            step = recipe.make_step(model, recipe.make_optimizer(model, 1e-3), half=target == "cuda")
            return mg.compile(step).explain(*(mg.zeros(12, 64, dtype=mg.int64) for _ in range(2))).on(target)

    shallow, deep = report(3), report(6)
    assert deep.host_calls == 0
    assert deep.launches < deep.eager_launches / 2
    assert deep.source().count("// Launch") <= shallow.source().count("// Launch") + 4


def test_explain_runs_nothing_and_gives_reasons():
    w = mg.ones(4, 4)

    def function(x):
        w.add_(1)
        return (x.exp() @ w).softmax(-1)

    with mg.profile() as p:
        report = mg.compile(function).explain(mg.tensor(np.ones((4, 4), np.float32)))
    assert (list(p.kernels), w.max().item()) == (["constant"], 1)
    assert f"test_fusion.py:{function.__code__.co_firstlineno + 2}  softmax" in str(report)
    assert "the matmul needs all of the result of exp first" in str(report)
    assert "#pragma omp simd" in report.source()
    assert "__global__" in report.on("cuda").source()


def test_file_names_stay_text():
    scope = {}
    exec(compile("def f(x): return x + 1", "a\nint evil;\x1b[2J\\", "exec"), scope)
    report = mg.compile(scope["f"]).explain(mg.ones(2))
    assert "\x1b" not in str(report)
    assert [line[:2] for line in report.source().splitlines() if "evil" in line] == ["//"]


def test_eager_profile(device):
    x = mg.ones(10, 10)
    with mg.profile() as p:
        (x.T + x).exp()
    assert (p.launches, p.bytes_moved) == (2, 5 * 400)
    assert "exp" in str(p)
