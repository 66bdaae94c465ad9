"""The CPU's matmul against NumPy's in float64, at the sizes where its tiles, slabs and blocks end."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad.devices.common.arguments import filler
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import function_of
from minigrad.devices.kernels import matmul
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


def product(a, b, addend=None, threads=3):
    """The result lies between two guards, which must stay as they are."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    memory = np.full(np.prod(shape) + 128, np.nan, a.dtype)
    arrays, job = [a, b, memory[64:-64].reshape(shape), *[addend] * (addend is not None)], Job(known_device("cpu"))
    dtype = mg.float32 if a.dtype == np.float32 else mg.float64
    metas = [mg.Meta(x.shape, dtype, job.device) for x in arrays]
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
