"""Eager mode's generated kernels, and what dispatch remembers.

The reference is the decomposition in float64, which test_ops.py checks against formulas and finite differences.
"""

import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import NOT_ON_XPU, TOLERANCE, array, assert_close, reference_step

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.launch import CudaKernel
from minigrad.devices.kernels.generated import _in_cuda, register
from minigrad.explain.which_kernel import watching
from minigrad.nn import functional as F

ROWS, WIDTH = 515, 68  # enough elements for the CPU to generate code


def generated(seen):
    return {x.op for x, _ in seen if x.kernel is not None and x.kernel.name.startswith("generated")}


def with_gradients(function, inputs, g):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    return [y, *mg.autograd.grad(y, leaves, (g if y.ndim == 2 else g[:, 0]).to(y.dtype))]


def loss(x):
    target = mg.arange(len(x)) % (WIDTH + 1)
    return F.cross_entropy(x, target, ignore_index=WIDTH, reduction="none")


def norm(x, w, eps=1e-3):
    return F.rms_norm(x, (WIDTH,), w, eps)


@NOT_ON_XPU
@pytest.mark.parametrize(
    ("ops", "function", "vectors", "dtype"),
    [
        ("silu silu_grad", F.silu, 0, mg.bfloat16),
        ("gelu gelu_grad", F.gelu, 0, mg.float32),
        ("rms_norm norm_grad", norm, 1, mg.float32),
        ("layer_norm norm_grad", lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b), 2, mg.float64),
        ("cross_entropy cross_entropy_grad", loss, 0, mg.float32),
        ("dropout", lambda x: apply("dropout", x, mg.tensor(7), p=0.3), 0, mg.float32),
        ("mul add", lambda x: x * x, 0, mg.float16),
    ],
)
def test_results_and_gradients(ops, function, vectors, dtype, device):
    g, *inputs = (mg.randn(shape).to(dtype) for shape in [(ROWS, WIDTH)] * 2 + [(WIDTH,)] * vectors)
    with watching() as seen:
        found = with_gradients(function, inputs, g)
    assert generated(seen) >= set(ops.split())
    with mg.disable_kernels():
        expected = with_gradients(function, [x.double() for x in inputs], g)
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype is dtype
        assert_close(got, wanted, TOLERANCE.get(dtype, 1e-10) * (10 if got.shape == (WIDTH,) else 1))


@NOT_ON_XPU
def test_casts_round_as_numpy_does(device):
    bits = np.random.default_rng(0).integers(2**32, size=ROWS * WIDTH).astype(np.uint32)
    bits[:4] = 0x7F800000, 0x80000000, 0x3F808000, 0x3F818000  # infinity, -0 and two ties
    with watching() as seen, np.errstate(invalid="ignore"):
        found = mg.tensor(bits.view(np.float32)).bfloat16()
        np.testing.assert_array_equal(array(found), bits.view(np.float32).astype(mg.bfloat16.numpy).astype(float))
    assert generated(seen) == {"cast"}


@NOT_ON_XPU
def test_strides_and_alignment_change_no_bit(device):
    x, w = mg.randn(ROWS, WIDTH), mg.randn(WIDTH)
    shifted = mg.cat([mg.zeros(1), x.flatten()])[1:].view(x.shape)
    for same in (shifted, x.T.clone().T):
        np.testing.assert_array_equal(norm(same, w).numpy(), norm(x, w).numpy())


@NOT_ON_XPU
def test_new_rows_and_numbers_compile_nothing(device, monkeypatch):
    kind, sources = type(device.kernels["rms_norm"][0]), set()

    def load(kernel, job, original=kind.load):
        sources.update(x.source for x in job.launches if kernel.op == "rms_norm")
        return original(kernel, job)

    monkeypatch.setattr(kind, "load", load)
    for rows, eps in ((601, 0.25), (1024, 0.25), (777, 0.5)):
        x, w = mg.randn(rows, WIDTH), mg.randn(WIDTH)
        assert_close(norm(x, w, eps), array(x) / np.sqrt((array(x) ** 2).mean(1, keepdims=True) + eps) * array(w))
    assert len(sources) == 1


@NOT_ON_XPU
def test_clipping_and_adam(device):
    shapes = [(ROWS, WIDTH), (3,), (), (5, 1), (3,)]
    start, gradients = ([mg.randn(shape) for shape in shapes] for _ in range(2))

    def train(dtype):
        weights = [mg.nn.Parameter(x.to(dtype).clone()) for x in start]
        optimizer, norms = mg.optim.AdamW(weights, lr=0.1, eps=1e-3, amsgrad=True), []
        for scale in (1.0, -0.001):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.to(dtype) * scale
            norms.append(mg.nn.utils.clip_grad_norm_(weights, 1.0))
            optimizer.step()
        return weights + norms

    with watching() as seen:
        found = train(mg.float32)
    assert generated(seen) == {"adam"}
    with mg.disable_kernels():
        for got, wanted in zip(found, train(mg.float64), strict=True):
            assert_close(got, wanted)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64])
@pytest.mark.parametrize(("shape", "peaks"), [((5, 7), 0), ((), 1), ((0,), 0), ((9,), 1)])
@pytest.mark.parametrize(
    ("betas", "decay", "decoupled"),
    [((0.9, 0.999), 0.1, True), ((0, np.float64(0.5)), 0.3, False), ((0.5, 0.9), 0, True)],
)
def test_adam_on_a_small_weight_gives_the_decompositions_bits(dtype, shape, peaks, betas, decay, decoupled):
    w, g, mean, *squares = (mg.randn(shape, dtype=dtype) for _ in range(4 + peaks))
    inputs = w, g, mg.tensor(0.01, dtype), mg.tensor(6, dtype), mean, *(x.abs() for x in squares)

    def update():
        return apply("adam", *inputs, betas=betas, eps=1e-8, decay=decay, decoupled=decoupled, maximize=bool(peaks))

    assert mg.which_kernel(update).kernel.name == "NumPy"
    with mg.disable_kernels():
        expected = update()
    assert [x.numpy().tobytes() for x in update()] == [x.numpy().tobytes() for x in expected]


@NOT_ON_XPU
def test_a_step_can_call_a_generated_kernel(device, monkeypatch):
    """It does once a Tensor method has been replaced, since the decomposition would then differ from eager mode."""
    x, exp = mg.randn(ROWS, WIDTH), mg.Tensor.exp
    monkeypatch.setattr(mg.Tensor, "exp", lambda self: exp(self))
    step = mg.compile(lambda x: (F.silu(x), loss(x)))
    assert {"silu", "cross_entropy"} <= {kernel.name for kernel in step.explain(x).kernels}
    for found, expected in zip(step(x), (F.silu(x), loss(x)), strict=True):
        np.testing.assert_array_equal(found.numpy(), expected.numpy())


@NOT_ON_XPU
def test_a_bad_target_is_named_at_once(device):
    x, target = mg.randn(ROWS, WIDTH), mg.zeros(ROWS, dtype=mg.int64)
    target[400] = 99
    with pytest.raises(IndexError, match=r"index 99 is out of range: it must be in \[0, 67\]"):
        F.cross_entropy(x, target, ignore_index=WIDTH)
    assert loss(x).isfinite().all()


@NOT_ON_XPU
def test_second_derivatives_are_taped_op_by_op(device):
    x = mg.randn(ROWS, WIDTH, requires_grad=True)
    (first,) = mg.autograd.grad(F.silu(x).sum(), x, create_graph=True)
    s = 1 / (1 + np.exp(-array(x)))
    assert_close(mg.autograd.grad(first.sum(), x)[0], s * (1 - s) * (2 + array(x) * (1 - 2 * s)))


def test_a_steps_kernels_compile_for_a_gpu(registries, monkeypatch):
    """Plans a step's calls as a GPU would, and compiles what they would launch."""
    try:
        nvrtc.version()
    except RuntimeError as error:
        pytest.skip(str(error))
    sources = set()

    class Planned(CudaKernel):
        device_type = "cpu"

        def load(self, job):
            sources.update(launch.source for launch in job.launches)
            return lambda addresses: None

    step, _, *batch = reference_step("cpu", half=True, layers=1, width=8, hidden=8, vocabulary=8, heads=2, dropout=0.1)
    monkeypatch.setattr(driver, "fault_address", lambda: 0)
    register(Planned, _in_cuda)
    with watching() as seen:
        step(*batch)
    assert generated(seen) > {"cast", "mul", "norm_grad", "dropout", "cross_entropy_grad", "adam"}
    text = "\n".join(f"namespace n{i} {{ {x.text.replace('fused', f'fused{i}')} }}" for i, x in enumerate(sources))
    assert f"fused{len(sources) - 1}".encode() in nvrtc.compile_kernels(text, "sm_90").read_bytes()


def test_small_calls_compile_nothing():
    assert mg.which_kernel(F.silu, mg.ones(8, WIDTH)).route == "decomposition"
    assert mg.which_kernel(F.silu, mg.ones(ROWS, WIDTH)).route == "kernel"


def test_a_users_kernel_is_still_called_inside_a_composite(registries):
    x = mg.ones(ROWS, WIDTH)
    assert F.silu(x).all()
    mg.register_kernel("sigmoid", "cpu", np.zeros_like)
    assert not F.silu(x).any()


def test_a_users_accepts_is_asked_at_every_call(registries):
    answers = [True, False, True]
    mg.register_kernel("exp", "cpu", np.zeros_like, accepts=lambda x: answers[0])
    for answer in [*answers]:
        assert mg.zeros(()).exp().item() == (not answer)
        answers.pop(0)


def test_remembered_checks_tell_numbers_apart_and_keep_no_tensor():
    assert [mg.full((), value).dtype for value in (1, 1.0, True)] == [mg.int64, mg.float32, mg.bool]
    assert [np.signbit(mg.full((), value).item()) for value in (0.0, -0.0)] == [False, True]
    index = mg.tensor(1)
    value = weakref.ref(index._cell.value)
    apply("pick", mg.ones(3), dim=0, index=index)
    del index
    assert value() is None


def test_the_pieces_of_a_split_have_one_gradient_and_still_alias():
    x = mg.ones(4, 2, requires_grad=True)
    y = x * 1
    a, _, _, d = y.unbind()
    with mg.profile() as profile:
        assert mg.autograd.grad([a, d], y, [mg.ones(2)] * 2)[0][:, 0].tolist() == [1, 0, 0, 1]
    assert profile.kernels["cat"].launches == 1 and "add" not in profile.kernels
    a.mul_(3)
    y.mul_(2)
    assert d.tolist() == [2, 2]
    assert mg.autograd.grad((a + d).sum(), x)[0][:, 0].tolist() == [6, 0, 0, 2]


def test_large_calls_need_little_stack():
    code = """
import threading, minigrad as mg
x = mg.ones(1, 1, 200, 256, requires_grad=True)
def work():
    (mg.nn.functional.scaled_dot_product_attention(x, x, x)[0, 0] @ mg.ones(256, 200)).sum().backward()
work()
threading.stack_size(64 << 10)
thread = threading.Thread(target=work)
thread.start(), thread.join()
assert abs(x.grad.mean().item() - 400) < 0.1
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_list_inside_a_tuple_is_guarded():
    layer = mg.nn.Module()
    layer.factors = ([2.0],)
    scaled, x = mg.compile(lambda x: x * layer.factors[0][0]), mg.ones(1)
    scaled(x)
    layer.factors = ([2.0],)
    assert scaled(x).item() == 2
    layer.factors[0][0] = 5.0
    assert scaled(x).item() == 5
