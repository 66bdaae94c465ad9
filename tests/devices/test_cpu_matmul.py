"""The CPU's matmul against NumPy's in float64, at the sizes where its tiles, slabs and blocks end."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import minigrad as mg
from minigrad.base import dtypes
from minigrad.devices.common.arguments import filler
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import function_of
from minigrad.devices.kernels import matmul
from minigrad.nn import functional as F
from minigrad.plugins.devices import known_device

SHAPES = [
    *itertools.product((1, 5, 6, 20), (1, 3, 15, 16, 17, 48, 65, 130), (1, 17, 70)),
    (3, 200, 300),  # dot products, or one small tile for each panel
    (1, 2100, 400),  # a sum of rows
    (50, 1, 300),
    (37, 40, 800),  # several slabs
    (30, 450, 400),  # a is gathered
    (1300, 20, 260),  # several blocks
]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2),
    "spread": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "backwards": lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
}


def product(a, b, addend=None, threads=3, wide=False):
    """The result lies between two guards, which must stay as they are."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    memory = np.full(np.prod(shape) + 128, np.nan, np.float32 if wide else a.dtype)
    arrays, job = [a, b, memory[64:-64].reshape(shape), *[addend] * (addend is not None)], Job(known_device("cpu"))
    metas = [mg.Meta(x.shape, dtypes.from_numpy(x.dtype), job.device) for x in arrays]
    a, b, out, *rest = (
        job.window(m, tuple(s // x.itemsize for s in x.strides)) for m, x in zip(metas, arrays, strict=True)
    )
    job.inputs, job.outputs = [a, b, *rest], [out]
    (launch,) = matmul.plan_cpu(job)
    words = filler(launch.words)([x.ctypes.data for x in arrays])
    task = np.array([function_of(launch), words.buffer_info()[0], 0])
    runtime.runner(threads)(task.ctypes.data, 1)
    assert np.isnan(memory[:64]).all() and np.isnan(memory[-64:]).all()
    return arrays[2]


def assert_product(found, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert (abs(found - a @ b) <= 8 * np.finfo(found.dtype).eps * (abs(a) @ abs(b))).all(), (a.shape, b.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("first", "second"),
    [*itertools.product(("rows", "columns"), repeat=2), ("spread", "backwards"), ("backwards", "spread")],
)
def test_every_edge_in_every_layout(dtype, first, second):
    rng = np.random.default_rng(0)
    for m, n, k in SHAPES:
        a = LAYOUTS[first](rng.standard_normal((m, k), dtype))
        b = LAYOUTS[second](rng.standard_normal((k, n), dtype))
        found = product(a, b, threads=1)
        assert_product(found, a, b)
        bias, residual = np.broadcast_to(rng.standard_normal(n, dtype), (m, n)), rng.standard_normal((m, n), dtype)
        for addend, threads in ((bias, 3), (residual, 4)):  # the same bits, on any number of threads
            assert np.array_equal(product(a, b, addend, threads), found + addend), (m, n, k)


@pytest.mark.parametrize("batches", [((3,), (3,)), ((2, 1), (5,)), ((), (2,)), ((25,), ())])
def test_batches_broadcast(batches):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((*batches[0], 9, 20), np.float32), rng.standard_normal((*batches[1], 20, 33), np.float32)
    assert_product(product(a, b), a, b)


def test_an_infinity_stays_in_its_row_and_column():
    a, b = np.ones((7, 5), np.float32), np.ones((5, 19), np.float32)
    a[5, 4] = b[0, 15] = np.inf
    for rows, columns in ((slice(None), slice(None)), (slice(4, 7), slice(12, 19))):
        assert np.array_equal(product(a[rows], b[:, columns]), (a[:, :, None] * b).sum(1)[rows, columns])


def test_eager_and_compiled_run_the_same_kernel():
    x, weight = mg.randn(3, 70, 90), mg.randn(50, 90)
    found = mg.matmul(x, weight.T).numpy()
    assert_product(found, x.numpy(), weight.numpy().T)
    assert np.array_equal(found, product(x.numpy(), weight.numpy().T))
    assert np.array_equal(found, mg.compile(lambda x, weight: x @ weight.T)(x, weight).numpy())


HALVES = [pytest.param(ml_dtypes.bfloat16, id="bfloat16"), pytest.param(np.float16, marks=pytest.mark.slow)]
# Without the first macro there is no AMX, and without the others the vectors are those of older processors.
PROCESSORS = [
    pytest.param([], id="this"),
    *(
        pytest.param(macros, id=f"no{macros[-1]}", marks=pytest.mark.slow)
        for macros in (["__AMX_BF16__"], ["__AMX_BF16__", "__AVX512F__"], ["__AMX_BF16__", "__F16C__", "__AVX2__"])
    ),
]


@pytest.fixture(params=PROCESSORS)
def processor(request, monkeypatch):
    tile_types, hidden = matmul.tile_types, [f"#undef {macro}" for macro in request.param]
    monkeypatch.setattr(matmul, "tile_types", lambda *types: (*hidden, *tile_types(*types)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("first", "second"), [*itertools.product(("rows", "columns"), repeat=2), ("spread", "backwards")]
)
def test_16_bit_floats_add_up_in_float32_and_round_once(processor, dtype, first, second):
    rng = np.random.default_rng(0)
    for m, n, k in [*SHAPES, (400, 70, 530), (40, 530, 33)]:  # several blocks each way
        a, b, bias, residual = (rng.standard_normal(s).astype(dtype) for s in ((m, k), (k, n), n, (m, n)))
        a, b = LAYOUTS[first](a), LAYOUTS[second](b)
        found = product(a, b, threads=1, wide=True)
        assert_product(found, a, b)
        assert np.array_equal(product(a, b, threads=2), found.astype(dtype)), (m, n, k)
        for addend, threads in ((np.broadcast_to(bias, (m, n)), 3), (residual, 4)):
            assert np.array_equal(product(a, b, addend, threads), (found + addend).astype(dtype)), (m, n, k)


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_infinities_nans_and_subnormals(processor, dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    a, b = (rng.uniform(0.5, 1, shape).astype(dtype) for shape in ((2, 70, 40), (40, 99)))
    a[0, 5, 39], a[1, 69, 0], b[7, 98] = np.inf, np.nan, -np.inf
    a[0, 40], b[:, 50] = 3 * info.smallest_subnormal, 5 * info.smallest_subnormal
    a[1, 3], b[:, 3] = info.max / 64, info.max / 64
    with np.errstate(all="ignore"):
        expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
        found = product(a, b, threads=1, wide=True)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-43)
        for threads in (3, 4):
            rounded = product(a, b, threads=threads).astype(np.float32)
            np.testing.assert_array_equal(rounded, found.astype(dtype).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_linear_layer_is_one_launch_and_agrees_with_pytorch(dtype):
    torch = pytest.importorskip("torch")
    ours = [mg.randn(shape).to(getattr(mg, dtype)) for shape in ((3, 70, 90), (50, 90), (50,))]
    expected = torch.nn.functional.linear(*(torch.tensor(x.float().numpy()).to(getattr(torch, dtype)) for x in ours))
    compiled = mg.compile(F.linear)
    assert compiled.explain(*ours).launches == 1
    assert np.array_equal(compiled(*ours).numpy(), F.linear(*ours).numpy())
    np.testing.assert_allclose(compiled(*ours).float().numpy(), expected.float(), rtol=2**-7, atol=1e-5)
