"""Fused kernels that run inside a matmul: their values, that they do join it, and what must not."""

import os
import random

import formulas
import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, assert_close, schedule_of

import minigrad as mg
from minigrad.compiler import ExternCall
from minigrad.compiler.fuse import Fusion
from minigrad.nn import functional as F

ON_CPU, ON_KL3 = pytest.mark.devices("cpu"), pytest.mark.devices("kl3")
COUNT = int(os.environ.get("MINIGRAD_RANDOM_GRAPHS", "60"))


@pytest.fixture
def dtype(device, own_matmul):
    """On a GPU, only products of 16-bit floats carry an epilogue."""
    return mg.float16 if device.type == "cuda" else mg.float32


def normal(*shapes, dtype=mg.float32, grad=False):
    rng = np.random.default_rng(0)
    return [mg.tensor(rng.standard_normal(shape) / 2, dtype=dtype, requires_grad=grad) for shape in shapes]


def assert_near(found, expected, dtype):
    """Relative to the largest element, since a weight's gradient is a long sum."""
    tolerance = {mg.float16: 6e-3, mg.bfloat16: 4e-2}.get(dtype, 2e-5)
    for x, y in zip(found, expected, strict=True):
        scale = max(1, abs(array(y)).max())
        assert_close(array(x) / scale, array(y) / scale, tolerance)


def carried(function, *inputs):
    """The names of the ops in all the epilogues. A GPU that has no matmul of minigrad's own skips the test."""
    launches = schedule_of(mg.compile(function).explain(*inputs)).launches
    kernels = [kernel for launch in launches if isinstance(launch, ExternCall) for kernel in launch.kernels]
    if inputs[0].device.type == "cuda" and inputs[0].device.xp.cuda.Device().compute_capability != "90":
        pytest.skip("only Hopper runs epilogues")
    return {origin.name for kernel in kernels for origin in kernel.origins}


def apart(function, *inputs):
    """The results and the profile of a compiled call without epilogues."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fusion, "_join_a_call", lambda *_: None)
        return together(function, *inputs)


def together(function, *inputs):
    compiled = mg.compile(lambda *inputs: function(*inputs))
    compiled(*inputs)
    with mg.strict(), mg.profile() as profile:
        return compiled(*inputs), profile


# ---- The layers of a transformer. Each takes x [batch, tokens, depth], two weights, a vector and a residual. ----


def heads(y):
    return y.reshape(*y.shape[:2], -1, 16)


def swiglu(x, w, v, gain, residual):
    return F.silu(x @ w) * (x @ v)


def merged_swiglu(x, w, v, gain, residual):
    gate, up = (x @ mg.cat([w, v], 1)).chunk(2, -1)
    return F.silu(gate) * up


def rope_by_hand(x, w, v, gain, residual):
    y, angle = heads(x @ w), heads(residual)
    return y * angle.cos() + mg.cat([-y[..., 8:], y[..., :8]], -1) * angle.sin()


def rotated(y, angle):
    return y * np.cos(angle) + np.concatenate([-y[..., 8:], y[..., :8]], -1) * np.sin(angle)


LAYERS = {  # the function, its formula, and an op that must be in an epilogue
    "swiglu": (swiglu, lambda x, w, v, *_: formulas.silu(x @ w) * (x @ v), "mul"),
    "merged swiglu": (merged_swiglu, lambda x, w, v, *_: formulas.silu(x @ w) * (x @ v), "silu"),
    "gelu": (
        lambda x, w, v, bias, _: F.gelu(F.linear(x, w.T, bias)),
        lambda x, w, v, bias, _: formulas.gelu(x @ w + bias),
        "gelu",
    ),
    "rope of neighbours": (
        lambda x, w, *_: mg.rope(heads(x @ w) * 2),
        lambda x, w, *_: formulas.rope(heads(x @ w) * 2),
        "rope",
    ),
    "rope of halves": (
        lambda x, w, *_: mg.rope(heads(x @ w) * 2, pairing="half"),
        lambda x, w, *_: formulas.rope(heads(x @ w) * 2, pairing="half"),
        "rope",
    ),
    "rope by hand": (rope_by_hand, lambda x, w, v, _, angle: rotated(heads(x @ w), heads(angle)), "cat"),
    "rms_norm": (
        lambda x, w, v, gain, residual: F.rms_norm(x @ w + residual, gain.shape, gain, 1e-3),
        lambda x, w, v, gain, residual: formulas.norm(x @ w + residual, gain, centre=False),
        "rms_norm",
    ),
    "layer_norm": (
        lambda x, w, v, gain, residual: F.layer_norm(x @ w + residual, gain.shape, gain, gain, 1e-3),
        lambda x, w, v, gain, residual: formulas.norm(x @ w + residual, gain, gain, centre=True),
        "layer_norm",
    ),
}
SIZES = {"even": (4, 64, 32, 64), "odd": (3, 67, 24, 48)}  # batch, tokens, depth, columns
EACH_SIZE = pytest.mark.parametrize("sizes", ["even", pytest.param("odd", marks=pytest.mark.slow)])


def layer_inputs(sizes, dtype, grad=False):
    batch, tokens, depth, columns = SIZES[sizes]
    shapes = (batch, tokens, depth), (depth, columns), (depth, columns), (columns,), (batch, tokens, columns)
    return normal(*shapes, dtype=dtype, grad=grad)


def with_gradients(layer):
    """The layer feeds a second matmul, whose gradient is the product that the layer's backward pass can join."""

    def both(*inputs):
        x, w = inputs[:2]
        y = layer(*inputs).reshape(*x.shape[:2], -1) @ w.detach().T
        grads = mg.autograd.grad(y, inputs, x.detach(), allow_unused=True)
        return [y.detach(), *(grad for grad in grads if grad is not None)]

    return both


def exactly(function, inputs):
    """In eager mode and float64, on the CPU."""
    with mg.device("cpu"):
        return function(*(mg.tensor(array(x), dtype=mg.float64, requires_grad=x.requires_grad) for x in inputs))


@EACH_SIZE
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_in_its_matmul(device, dtype, name, sizes):
    (layer, formula, op), inputs = LAYERS[name], layer_inputs(sizes, dtype)
    assert_near([mg.compile(layer)(*inputs)], [formula(*map(array, inputs))], dtype)
    assert op in carried(layer, *inputs)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_a_layers_gradients(device, dtype, name, sizes):
    both, inputs = with_gradients(LAYERS[name][0]), layer_inputs(sizes, dtype, grad=True)
    assert_near(mg.compile(both)(*inputs), exactly(both, inputs), dtype)
    assert any(op.endswith("_backward") for op in carried(both, *inputs))


@EACH_SIZE
def test_dropout_draws_what_eager_mode_draws(device, dtype, sizes):
    both, inputs = with_gradients(lambda x, w, *_: F.dropout(x @ w, 0.3)), layer_inputs(sizes, dtype, grad=True)
    results = []
    for function in (both, mg.compile(both)):
        mg.manual_seed(1)
        results.append(function(*inputs))
    assert_near(*results, dtype)
    assert {"dropout", "dropout_backward"} <= carried(both, *inputs)


@pytest.mark.devices("cpu", "kl3")
@pytest.mark.parametrize("half", [mg.bfloat16, mg.float16])
def test_a_16_bit_product_is_rounded_before_its_epilogue(device, half):
    def function(x, w):
        return (x @ w).float() * 3

    inputs = normal((1301, 9), (9, 37), dtype=half)
    assert carried(function, *inputs)
    np.testing.assert_array_equal(array(together(function, *inputs)[0]), array(apart(function, *inputs)[0]))


# ---- What is saved ----


@pytest.mark.devices("cpu", "kl3")
@pytest.mark.parametrize("kept", [0, 16, 64])
def test_only_the_columns_that_others_read_reach_memory(device, kept):
    def function(x, w, v):
        y = x @ w
        return [y.relu(), *([y[:, :kept] @ v[:kept]] if kept else [])]

    inputs = normal((128, 32), (32, 64), (64, 8))
    (found, fused), (_, plain) = together(function, *inputs), apart(function, *inputs)
    assert_near(found, exactly(function, inputs), mg.float32)
    assert plain.launches - fused.launches == 1
    assert plain.bytes_moved - fused.bytes_moved == 4 * 128 * (64 + 64 - kept)


@ON_KL3
@pytest.mark.parametrize("name", LAYERS)
def test_the_xpu_counts_fewer_launches_and_bytes(device, name):
    inputs = layer_inputs("even", mg.float32)
    (_, fused), (_, plain) = together(LAYERS[name][0], *inputs), apart(LAYERS[name][0], *inputs)
    assert fused.launches < plain.launches
    assert fused.bytes_by_level["global"] < plain.bytes_by_level["global"] and fused.bytes_moved < plain.bytes_moved


@ON_KL3
@pytest.mark.parametrize(("depth", "columns", "joins"), [(32, 64, True), (512, 64, False), (1, 512, False)])
def test_the_xpu_takes_whole_rows_only_if_they_fit_and_pay(device, depth, columns, joins):
    assert bool(carried(lambda x, w: (x @ w).softmax(1), *normal((128, depth), (depth, columns)))) == joins


@ON_KL3
def test_an_epilogue_that_overflows_local_memory_runs_after_the_matmul(device):
    def function(x, w, *terms):
        return sum(terms, x @ w)

    inputs = normal((40, 8), (8, 40), *[(40, 40)] * 12)
    for local_bytes, launches in ((8192, 1), (512, 2)):
        with mg.xpu.configure(local_bytes=local_bytes):
            found, profile = together(function, *inputs)
        assert_close(found, exactly(function, inputs), 2e-5)
        assert profile.launches == launches


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_epilogue_stores_over_its_product(target):
    x, w = (mg.empty(shape, dtype=mg.bfloat16, device="meta") for shape in ((16384, 64), (64, 1024)))
    report = mg.compile(lambda x, w: F.gelu(x @ w) @ w.T).explain(x, w).on(target)
    assert report.launches == 2 and report.arena_bytes < 1.1 * 16384 * 1024 * 2


def test_sums_that_wait_do_not_raise_the_peak():
    def means(x, w, depth):
        return [(x := (x @ w).tanh()).mean(0) for _ in range(depth)], (x @ w.repeat(1, 8)).exp() @ w.repeat(8, 1)

    x, w = mg.empty(16384, 128, device="meta"), mg.empty(128, 128, device="meta")
    shallow, deep = (mg.compile(means).explain(x, w, depth).on("cuda").arena_bytes for depth in (4, 40))
    assert deep < 1.1 * shallow


# ---- The CPU's threads and bands ----


@ON_CPU
@pytest.mark.parametrize("dtype", [mg.float32, mg.float64, mg.bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(272, 400, 70), (195, 7, 17), (867, 33, 130)])
@pytest.mark.slow
def test_the_cpu_gives_the_same_bits_with_any_threads(device, monkeypatch, dtype, rows, depth, columns):
    def function(x, w, gain, residual, across):
        y = F.rms_norm(x @ w + residual, (columns,), gain)
        grads = mg.autograd.grad(y, (gain, residual), x.detach() @ across[:depth])
        return y.detach(), *grads, ((x @ w * 2).detach() * across[:rows] * across.reshape(columns, -1).T[:rows]).sum(1)

    shapes = (rows, depth), (depth, columns), (columns,), (rows, columns)
    inputs = *normal(*shapes, dtype=dtype, grad=True), *normal((900, columns), dtype=dtype)
    assert {"rms_norm", "rms_norm_backward"} <= carried(function, *inputs)
    expected, _ = apart(function, *inputs)
    for threads in (1, 2, 5, 40):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        for x, y in zip(together(function, *inputs)[0], expected, strict=True):
            np.testing.assert_array_equal(array(x), array(y))


@ON_CPU
@pytest.mark.parametrize("shapes", [((8, 64), (64, 64)), ((256, 512), (512, 512))], ids=["few rows", "a large b"])
def test_the_cpu_declines_where_whole_rows_are_slow(device, shapes):
    assert not carried(lambda x, w: (x @ w).relu(), *normal(*shapes))


# ---- What must not join ----

OTHER_ROWS = {
    "flipped": lambda y: y.flip(0) * 2,
    "transposed": lambda y: y.T * 2 + y,
    "shifted": lambda y: y[1:] - y[:-1],
    "rolled": lambda y: mg.cat([y[1:], y[:1]]) * 2,
    "one row for all": lambda y: y - y[:1],
    "rows in pairs": lambda y: y.reshape(64, 256).softmax(1),
}


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_a_kernel_that_reads_other_rows_stays_apart(device, dtype, name):
    def function(x, w):
        return [OTHER_ROWS[name](x @ w)]

    inputs = normal((128, 16), (16, 128), dtype=dtype)
    assert_near(mg.compile(function)(*inputs), exactly(function, inputs), dtype)
    assert not carried(function, *inputs)


def test_an_update_of_state_stays_apart(device, dtype):
    state, w = normal((128, 32), (32, 32), dtype=dtype)
    expected = array(state) + np.tanh(array(state) @ array(w))

    def step(w):
        state.add_((state @ w).tanh())

    mg.compile(step)(w)
    assert_near([state], [expected], dtype)
    assert "add_" not in (ops := carried(step, w)) and "add" not in ops


@NOT_ON_XPU
def test_a_check_of_indices_stays_apart_and_still_fails(device, dtype):
    def loss(x, w, targets):
        return F.cross_entropy(x @ w, targets)

    inputs, targets, compiled = normal((128, 16), (16, 32), dtype=dtype), mg.arange(128) % 32, mg.compile(loss)
    assert_near([compiled(*inputs, targets)], [loss(*inputs, targets)], dtype)
    launches = schedule_of(compiled.explain(*inputs, targets)).launches
    assert not any(kernel.program.can_fault for x in launches if isinstance(x, ExternCall) for kernel in x.kernels)
    with pytest.raises(IndexError):
        compiled(*inputs, targets + 1).item()


# ---- Random programs ----


def random_step(rng, y, others):
    """A view of y [rows, columns], or an op on it, that again has two axes."""
    rows, columns = y.shape
    size = rng.choice([n for n in range(1, columns + 1) if columns % n == 0])
    cut, groups, other = rng.randrange(columns), y.reshape(rows, -1, size), rng.choice(others)
    half, pieces = columns // 2 or 1, y.split(max(size, columns // 4), 1)
    steps = [
        lambda: y.tanh(),
        lambda: y * mg.arange(columns).to(y.dtype).cos() + mg.arange(rows).to(y.dtype).sin()[:, None],
        lambda: y[:, cut:],
        lambda: mg.cat([y, y.tanh()], 1),
        lambda: y[:, : cut + 1],
        lambda: y[:, cut % 2 :: 2],
        lambda: rng.choice(pieces),
        lambda: pieces[0][:, : pieces[-1].shape[1]] * pieces[-1],
        lambda: y[:, :half] * y[:, -half:].sigmoid(),
        lambda: y.flip(1) + y,
        lambda: groups.flip(rng.choice([1, 2])).reshape(rows, -1) - y,
        lambda: groups.transpose(1, 2).reshape(rows, -1),
        lambda: groups[:, :, rng.randrange(size) :].reshape(rows, -1),
        lambda: (groups * groups[:, :, :1]).reshape(rows, -1),
        lambda: (groups + groups[:, -1:]).reshape(rows, -1),
        lambda: mg.cat([-groups[..., size // 2 :], groups[..., : size // 2]], 2).reshape(rows, -1) + y,
        lambda: mg.cat([y[:, cut:], y[:, :cut] * 2], 1),
        lambda: mg.cat([y[: rows // 2], y[rows // 2 :] * 2]),
        lambda: y - y.mean(1, keepdim=True),
        lambda: y.softmax(1),
        lambda: groups.mean(rng.choice([1, 2])),
        lambda: y - y.mean(0),
        lambda: y.flip(0),
        lambda: y.reshape(2, -1, columns).transpose(0, 1).reshape(rows, -1),
        lambda: y[:, : other.shape[1]] + other[:, :columns],
        lambda: y[:, -other.shape[1] :] * other[:, -columns:],
        lambda: y @ y.new_ones(columns, 32).tril() / columns,
    ]
    return rng.choice(steps)()


@pytest.mark.parametrize("number", range(COUNT))
@pytest.mark.devices("kl3", slow=("cpu", "cuda"))
def test_views_and_ops_after_a_matmul_equal_eager_mode(device, dtype, number):
    def function(x, w):
        rng, values = random.Random(number), [x @ w]
        for _ in range(rng.randint(1, 6)):
            y = random_step(rng, rng.choice([values[0], values[-1], values[-1]]), values)
            values.append(y if y.shape[1] else values[0])
        return [values[-1] * 2, *(y + 1 for y in values[1:-1] if rng.random() < 0.5), *values[: rng.random() < 0.2]]

    rng = random.Random(-number)
    columns = rng.choice([32, 48, 64, 96, 192] if device.type == "cuda" else [18, 32, 45, 48, 64, 96, 192])
    inputs = normal((rng.choice([128, 202, 320]), 8), (8, columns), dtype=dtype)
    assert_near(mg.compile(function)(*inputs), exactly(function, inputs), dtype)
