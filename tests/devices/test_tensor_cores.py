"""matmul.cu in each of its shapes, and the epilogues of attention.cu. Without a GPU, they are only compiled."""

import numpy as np
import pytest
from helpers import array, schedule_of

import minigrad as mg
from minigrad.compiler import ExternCall
from minigrad.devices.cuda import driver, nvrtc, tensor_cores
from minigrad.devices.cuda.tensor_cores import OwnMatmul
from minigrad.nn import functional as F

pytestmark = pytest.mark.slow


def swiglu(x, w, rest):
    gate, up = (x @ w).chunk(2, -1)
    return F.silu(gate) * up, gate


def rope(x, w, rest):
    q, k, v = (x @ w).reshape(1, len(x), 3, -1, 8).unbind(2)
    return *mg.rope(q * 2, k * 2, pairing="half"), v.reshape(len(x), -1) @ w[:, : w.shape[1] // 3].T


def norm(x, w, rest):
    y = x @ w + rest.float()
    return y, F.layer_norm(y, y.shape[1:], rest[0].float())


def column_sums(x, w, rest):
    y = (x @ w).float() * rest
    return y.tanh(), y.sum(0)


def norm_and_column_sums(x, w, rest):
    y = F.rms_norm((x @ w).float() + rest, w.shape[1:])
    return y, (y * y).sum(0)


def gelu(x, w, rest):
    return (F.gelu(F.linear(x, w.T, rest[0])),)


def in_place(x, w, rest):
    return (F.gelu(x @ w) @ w.T,)


def plain(x, w, rest):
    return (x @ w @ w.T,)


def sums_down_the_rows(x, w, rest):
    return (x.T @ rest,)


SMALL, LARGE = tensor_cores.SMALL, tensor_cores.LARGE
CASES = [  # a function, its rows, depth and columns, and the tile that it gets
    (swiglu, 67, 24, 80, SMALL[1]),
    (swiglu, 3001, 72, 1040, LARGE[0]),
    (swiglu, 2177, 520, 1200, LARGE[0]._replace(cluster=2)),
    (rope, 130, 40, 72, SMALL[0]),
    (rope, 2500, 136, 600, LARGE[0]),
    (norm, 65, 8, 104, SMALL[1]),
    (norm, 333, 200, 200, SMALL[2]),
    (norm, 200, 72, 384, SMALL[3]),
    (norm, 9001, 72, 128, LARGE[0]),
    (norm, 9001, 264, 248, LARGE[1]),
    (norm, 17_001, 328, 376, LARGE[2]),
    (column_sums, 8200, 72, 264, LARGE[0]),
    (norm_and_column_sums, 16_392, 136, 320, LARGE[2]),
    (gelu, 99, 16, 40, SMALL[0]),
    (gelu, 1301, 584, 1000, LARGE[0]._replace(cluster=2)),
    (in_place, 3001, 72, 520, LARGE[0]),
    (plain, 77, 72, 136, tensor_cores.SMALL_PLAIN),
    (plain, 20_011, 200, 136, tensor_cores.PLAIN),
    (sums_down_the_rows, 333, 72, 200, tensor_cores.SMALL_PLAIN),
]
EACH_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}-{case[3]}")


@pytest.fixture
def hopper(gpu, own_matmul):
    if driver.capability() != 90:
        pytest.skip("matmul.cu needs Hopper")
    return gpu


def normal(shapes, dtype, device):
    rng = np.random.default_rng(0)
    return [mg.tensor(rng.standard_normal(x, np.float32) * scale, dtype=dtype, device=device) for x, scale in shapes]


def inputs_of(case, dtype, device, by_columns=False):
    _, rows, depth, columns, _ = case
    shapes = (
        ((rows, depth), 1),
        ((columns, depth) if by_columns else (depth, columns), depth**-0.5),
        ((rows, columns), 1),
    )
    return normal(shapes, dtype, device)


def calls_of(function, inputs):
    launches = schedule_of(mg.compile(function).explain(*inputs).on("cuda")).launches
    return [launch for launch in launches if isinstance(launch, ExternCall)]


def assert_agrees_with_float64(function, inputs, roundings=3):
    """Each element is within a few roundings of the largest one, so that a single wrong element shows."""
    compiled, step = mg.compile(function), 2.0 ** (-8 if inputs[0].dtype is mg.bfloat16 else -11)
    compiled(*(x * 2 for x in inputs))  # what this leaves in the arena must not pass for a result
    for found, exact in zip(compiled(*inputs), function(*(x.cpu().double() for x in inputs)), strict=True):
        np.testing.assert_allclose(array(found), array(exact), rtol=0, atol=roundings * step * abs(array(exact)).max())


@EACH_CASE
def test_a_case_gets_its_tile_and_compiles(has_nvrtc, case):
    call = calls_of(case[0], inputs_of(case, mg.bfloat16, "meta"))[0]
    matmul = OwnMatmul.of(call, with_epilogue=bool(call.epilogue))
    assert matmul.shape == case[-1] and bool(call.epilogue) == (case[0] not in (plain, sums_down_the_rows))
    assert b"named_so" in nvrtc.compile_kernels(matmul.source("named_so"), "sm_90a").read_bytes()


@EACH_CASE
@pytest.mark.parametrize(("dtype", "by_columns"), [(mg.float16, False), (mg.bfloat16, True)])
def test_own_matmul(hopper, case, dtype, by_columns):
    function = (lambda x, w, rest: case[0](x, w.T, rest)) if by_columns else case[0]
    assert_agrees_with_float64(
        function, inputs_of(case, dtype, hopper, by_columns), 12 if case[0] is column_sums else 3
    )


@pytest.mark.parametrize("case", [CASES[1], CASES[4], CASES[12]], ids=lambda case: case[0].__name__)
def test_an_epilogue_that_loses_its_race_runs_apart(gpu, monkeypatch, case):
    monkeypatch.setattr("minigrad.devices.cuda.backend.fastest", lambda problem, ways: ways[0]())
    assert_agrees_with_float64(case[0], inputs_of(case, mg.float16, gpu))


def test_rows_of_an_odd_length_are_padded_for_it(hopper):
    def function(x, w):
        return ((x @ w.T).tanh() @ w,)

    inputs = normal([((200, 72), 1), ((65, 72), 0.1)], mg.float16, hopper)
    assert all(OwnMatmul.of(call, with_epilogue=False) for call in calls_of(function, inputs))
    assert_agrees_with_float64(function, inputs)


# ---- Weight gradients in one launch ----


def weight_gradients(x, *gradients):
    return [g.T @ x for g in gradients]


GRADIENTS = [((2311, width), 0.02) for width in (520, 1000, 392, 1160)]


def test_long_sums_share_a_launch_if_they_fill_the_gpu_together(has_nvrtc):
    inputs = normal(GRADIENTS, mg.bfloat16, "meta")
    (call,) = calls_of(weight_gradients, inputs)
    assert len(call.parts) == 3 and nvrtc.compile_kernels(OwnMatmul.of(call, False).source("all"), "sm_90a").exists()
    assert not any(call.parts for call in calls_of(weight_gradients, inputs[:3]))
    many = normal([((4096, 128), 1)] * 120, mg.bfloat16, "meta")  # their parameters would not fit in one launch
    assert not any(call.parts for call in calls_of(weight_gradients, many))


def test_a_kernel_of_one_column_stays_apart():
    (call,) = calls_of(lambda x, w, _: (x @ w)[:, 0] * 2, inputs_of(CASES[0], mg.bfloat16, "meta"))
    assert not call.epilogue


@pytest.mark.parametrize("winner", [0, -1], ids=["cuBLASLt", "own"])
def test_weight_gradients_in_one_launch(hopper, monkeypatch, winner):
    monkeypatch.setattr("minigrad.devices.cuda.backend.fastest", lambda problem, ways: ways[winner]())
    assert_agrees_with_float64(weight_gradients, normal(GRADIENTS, mg.float16, hopper))


# ---- Attention's gradient ----


def rotated_attention(q, k, v, g):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    parts = mg.rope(q * 2, pairing="half"), mg.rope(k * 2), v.tanh()
    heads = (x.transpose(1, 2) for x in parts)
    mixed = F.scaled_dot_product_attention(*heads, is_causal=q.shape == k.shape, enable_gqa=True)
    return mg.autograd.grad(mixed, (q, k, v), g.transpose(1, 2))


def normed_attention(q, k, v, g):
    q, k, v = (x.transpose(1, 2).contiguous().detach().requires_grad_() for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(*(F.rms_norm(x, x.shape[-1:]) for x in (q, k)), v, enable_gqa=True)
    return mg.autograd.grad(mixed, (q, k, v), g.transpose(1, 2))


def attention_inputs(sizes, device):
    batch, queries, keys, heads, key_heads, width = sizes
    shapes = (batch, queries, heads, width), (batch, keys, key_heads, width)
    return normal([(shapes[i], 0.5) for i in (0, 1, 1, 0)], mg.float16, device)


EACH_ATTENTION = pytest.mark.parametrize("function", [rotated_attention, normed_attention])
ATTENTION_SIZES = [(2, 128, 128, 4, 4, 64), (3, 67, 67, 3, 3, 40), (2, 33, 150, 4, 2, 32), (1, 70, 70, 2, 1, 128)]


@EACH_ATTENTION
@pytest.mark.parametrize("sizes", ATTENTION_SIZES, ids=str)
def test_attentions_gradient_carries_epilogues(gpu, monkeypatch, function, sizes):
    monkeypatch.setenv("MINIGRAD_CUDNN", "0")
    inputs = attention_inputs(sizes, gpu)
    assert len(calls_of(function, inputs)[-1].epilogues) >= 2
    assert_agrees_with_float64(function, inputs, roundings=8)
