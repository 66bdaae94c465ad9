"""What only the CPU's attention kernels take, against the decomposition in float64: any two head sizes."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F


def attend(arrays, dtype, causal):
    *inputs, g = (mg.tensor(x, dtype, requires_grad=True) for x in arrays)
    with mg.profile() as p:
        out = F.scaled_dot_product_attention(*inputs, is_causal=causal)
        out.backward(g.detach())
    assert ("matmul" in p.kernels) == (dtype is mg.float64)
    return [x.detach().numpy() for x in (out, *(x.grad for x in inputs))]


def drawn(queries, keys, width, value_width):
    shapes = (queries, width), (keys, width), (keys, value_width), (queries, value_width)
    rng = np.random.default_rng(0)
    return [rng.standard_normal((2, 2, *shape)) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(33, 70, 20, 7), (70, 67, 16, 48), (3, 5, 1, 3), (40, 9, 256, 100)])
def test_any_head_sizes(sizes, causal):
    arrays = drawn(*sizes)
    for found, expected in zip(attend(arrays, mg.float32, causal), attend(arrays, mg.float64, causal), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_a_nan_stays_with_its_query_and_hopeless_keys_weigh_nothing():
    q, k, v, g = drawn(40, 130, 8, 8)
    q = abs(q)
    k[..., :70, :], q[0, 0, 5, 0] = -np.inf, np.nan  # more than one block of keys
    found, expected = (attend((q, k, v, g), dtype, False)[0] for dtype in (mg.float32, mg.float64))
    assert np.isnan(found).sum() == 8
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)
