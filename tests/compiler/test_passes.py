"""Column reductions, epilogues, overwriting, padded rows, 16-bit copies of the weights, and streams."""

import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, assert_close, reference_step, schedule_of

import minigrad as mg
from minigrad.compiler.backend import Batch
from minigrad.devices.cuda import streams, tuning
from minigrad.devices.kernels import matmul
from minigrad.jit.plans.costs import bytes_moved
from minigrad.nn import functional as F


def kernels_of(report):
    return schedule_of(report).kernels


@NOT_ON_XPU
@pytest.mark.parametrize(("rows", "width"), [(8192, 72), (4104, 67), (4096, 1400)])
def test_the_gradients_of_a_norm_take_one_pass(device, rows, width):
    rows = rows if device == "cuda" else rows // 16 * 2
    x, weight, bias = (mg.randn(*shape, requires_grad=True) for shape in ((rows, width), (width,), (width,)))
    g = mg.randn(rows, width)
    function = mg.compile(lambda g: mg.autograd.grad(F.layer_norm(x, (width,), weight, bias), (x, weight, bias), g))
    large = [kernel for kernel in kernels_of(function.explain(g)) if bytes_moved(Batch([kernel])) >= x.meta.nbytes]
    assert [kernel.program.combined_rows > 1 for kernel in large] == [True]
    centred, upstream = array(x) - array(x).mean(1, keepdims=True), array(g)
    scale = 1 / np.sqrt(centred.var(1, keepdims=True) + 1e-5)
    y, dy = centred * scale, upstream * array(weight)
    dx = scale * (dy - dy.mean(1, keepdims=True) - y * (dy * y).mean(1, keepdims=True))
    for got, wanted in zip(function(g), (dx, (upstream * y).sum(0), upstream.sum(0)), strict=True):
        assert_close(got, wanted, 3e-4)


@NOT_ON_XPU
def test_column_reductions_of_16_bit_floats_and_maxima(device):
    x = mg.randn(8, 1024 if device == "cuda" else 32, 80).bfloat16()
    total, highest = mg.compile(lambda x: (x.sum((0, 1)), x.amax((0, 1))))(x)
    assert_close(total, array(x).sum((0, 1)))
    assert_close(highest, array(x).max((0, 1)), 0)


@NOT_ON_XPU
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16])
def test_a_matmul_adds_its_bias(device, dtype):
    x, weight, bias = (mg.randn(*shape).to(dtype) for shape in ((3, 7, 24), (40, 24), (40,)))
    function = mg.compile(F.linear)
    assert_close(function(x, weight, bias), array(x) @ array(weight).T + array(bias))
    if device == "cuda" or dtype is mg.float32:
        assert function.explain(x, weight, bias).launches == 1


@NOT_ON_XPU
def test_a_matmul_adds_to_another(device):
    a, b, c = (mg.randn(16, 16) for _ in range(3))
    summed = mg.compile(lambda a, b, c: c + a @ b + b @ a)
    assert summed.explain(a, b, c).launches == 2
    assert_close(summed(a, b, c), array(c) + array(a) @ array(b) + array(b) @ array(a))

    def not_epilogues(a, b, c):
        product = a @ c
        return product, product + b, a @ b + c[:, :1], b @ a + c.T, (b @ c).T + a, (c @ c).view(-1, 8) + a[0, :8]

    for got, wanted in zip(mg.compile(not_epilogues)(a, b, c), not_epilogues(a, b, c), strict=True):
        assert_close(got, wanted)


@NOT_ON_XPU
@pytest.mark.parametrize("classes", [65, 1003, 20_001])
def test_the_loss_and_its_gradient_overwrite_the_logits(device, classes):
    dtype = mg.bfloat16 if device == "cuda" else mg.float32
    x, weight = (mg.randn(128, 8) / 3).to(dtype).requires_grad_(), mg.randn(classes, 8).to(dtype).requires_grad_()
    targets = mg.randint(classes, (128,)).masked_fill(mg.arange(128) % 5 == 0, -100)

    def step(targets):
        loss = F.cross_entropy(F.linear(x, weight).float(), targets)
        return loss.detach(), *mg.autograd.grad(loss, (x, weight))

    report, logits = mg.compile(step).explain(targets), 128 * classes * dtype.itemsize
    assert sum(bytes_moved(Batch([kernel])) >= logits for kernel in kernels_of(report)) == 1
    assert report.arena_bytes < 1.9 * logits
    for got, wanted in zip(mg.compile(step)(targets), step(targets), strict=True):
        assert_close(got, wanted, 2e-3 if device == "cuda" else None)


@NOT_ON_XPU
def test_a_value_that_is_read_at_other_places_is_not_overwritten(device):
    def function(a, b):
        products = [(a * scale) @ b for scale in (1, 2, 3)]
        return [(products[0] + products[0].T) @ b, (products[1] - products[1][0]) @ b, (products[2].flip(1) * 2) @ b]

    a, b = mg.randn(200, 200), mg.randn(200, 200) / 14
    for got, wanted in zip(mg.compile(function)(a, b), function(a, b), strict=True):
        assert_close(got, wanted, 2e-4)


@NOT_ON_XPU
def test_half_copies_follow_every_write(device):
    def losses(mode):
        weight = mg.arange(64.0).view(8, 8).div(64).requires_grad_()
        optimizer = mg.optim.SGD([weight], lr=0.01)

        def step(x):
            with mg.autocast(device, mg.bfloat16):
                loss = F.linear(x, weight).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        step, halve, x, found = mode(step), mode(lambda: weight.data.mul_(0.5)), mg.ones(4, 8), []
        writes = [
            halve,
            lambda: weight.data.add_(1),
            lambda: setattr(weight, "data", mg.ones(8, 8)),
            lambda: step(x[:2]),
        ]
        for write in writes:
            found += [step(x).item(), step(x).item()]
            write()
        return [*found, step(x).item()]

    np.testing.assert_allclose(losses(mg.compile), losses(lambda function: function), rtol=1e-5)


def test_the_optimizer_writes_the_half_copies():
    step, model, ids, targets = reference_step("meta", half=True)
    report = mg.compile(step).explain(ids, targets).on("cuda")
    assert sum(len(weights) for weights, _ in schedule_of(report).half_weights) == sum(
        p.ndim == 2 for p in model.parameters()
    )
    writers = [x for x in report.kernels if any(b.replaces and b.meta.dtype is mg.bfloat16 for b in x._launch.writes)]
    assert writers and all("AdamW" in x.ops for x in writers)


def test_streams_keep_conflicting_launches_in_order():
    random = np.random.default_rng(0)

    def spans(count):
        return [(first, first + length) for first, length in random.integers(1, (300, 12), (count, 2)).tolist()]

    def meet(first, second):
        return any(a < d and c < b for a, b in first for c, d in second)

    footprints = [streams.Footprint(spans(2), spans(1)) for _ in range(150)]
    turns, before = streams.assign_streams(footprints), []
    for i, (mine, turn) in enumerate(zip(footprints, turns, strict=True)):
        direct = [*turn.waits_for, *(j for j in range(i) if turns[j].stream == turn.stream)]
        before.append(set(direct).union(*(before[j] for j in direct)))
        for j, other in enumerate(footprints[:i]):
            if meet(mine.writes, other.reads + other.writes) or meet(mine.reads, other.writes):
                assert j in before[i]
    assert sum(i - 1 not in before[i] for i in range(1, 150)) > 75  # most need not wait for the one before


@NOT_ON_XPU
def test_a_seed_gives_the_same_weights_twice(device, deterministic, mode):
    def train():
        mg.manual_seed(3)
        step, model, ids, targets = reference_step(device, half=device == "cuda", layers=1, vocabulary=5, dropout=0.1)
        step = mode(step)
        return [step(ids, targets).item() for _ in range(3)], [p.numpy().tobytes() for p in model.parameters()]

    assert mg.are_deterministic_algorithms_enabled() and train() == train()


@NOT_ON_XPU
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16, mg.complex64])
def test_rows_are_added_in_order(device, deterministic, mode, dtype):
    table, ids = mg.zeros(9, 5, dtype=dtype, requires_grad=True), mg.randint(7, (4, 30))
    g = mg.randn(4, 30, 5).to(dtype)
    wanted = np.zeros((9, 5), np.complex64 if dtype.is_complex else np.float32)
    np.add.at(wanted, ids.numpy(), g.numpy().astype(wanted.dtype))  # one row after another
    assert_close(
        mode(lambda g: mg.autograd.grad(table[ids], table, g))(g)[0], wanted.astype(dtype.numpy).astype(wanted.dtype), 0
    )


def test_a_timing_is_remembered_and_the_switch_ignores_it(monkeypatch, tmp_path, request):
    races, works = [], [tuning.Work(print, size) for size in (0, 1, 2)]
    monkeypatch.setenv("MINIGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_machine", lambda: "a GPU")
    monkeypatch.setattr(tuning, "_race", lambda entered: races.append(entered) or 2)
    ways = [lambda work=work: work for work in works]
    assert [tuning.fastest("a problem", ways) for _ in range(2)] == [works[2]] * 2 and races == [works]
    request.getfixturevalue("deterministic")
    assert tuning.fastest("a problem", ways) is works[0]


def test_the_switch_takes_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        mg.use_deterministic_algorithms("no")


@pytest.mark.devices("cuda")
def test_more_matrices_than_a_grid_axis_holds(device, mode):
    a, b = mg.randn(70_000, 2, 3), mg.randn(70_000, 3, 2)
    assert_close(mode(mg.matmul)(a, b), array(a) @ array(b))


@pytest.mark.devices("cuda")
def test_large_products_of_odd_sizes(device):
    x, weight = (mg.randn(2048, 256) / 4).bfloat16().requires_grad_(), mg.randn(4099, 256).bfloat16().requires_grad_()
    g = mg.randn(2048, 4099).bfloat16()

    def both(g):
        y = F.linear(x, weight)
        return y.detach(), *mg.autograd.grad(y, (x, weight), g * 2)

    upstream = array(g) * 2
    expected = array(x) @ array(weight).T, upstream @ array(weight), upstream.T @ array(x)
    for got, wanted in zip(mg.compile(both)(g), expected, strict=True):
        assert np.abs(array(got) - wanted).max() < 2**-7 * np.abs(wanted).max()


def test_odd_products_are_cut_into_an_aligned_part_and_a_sliver():
    step, _, ids, targets = reference_step("meta", "baby", vocabulary=1003, half=True, layers=1)
    launches = schedule_of(mg.compile(step).explain(ids, targets).on("cuda")).launches
    cut = [
        matmul.pieces(*x.results, *x.inputs)
        for x in launches
        if not isinstance(x, Batch) and x.node.op.name == "matmul"
    ]
    sizes = [[(*out.meta.shape, a.meta.shape[1]) for out, a, *_ in each] for each in cut if len(each) > 1]
    assert sizes == [
        [(16384, 3, 384), (16384, 1000, 384)],
        [(3, 384, 16384), (1000, 384, 16384)],
        [(16384, 384, 3), (16384, 384, 1000)],
    ]
