"""`index_add_` on tensors that are large enough for its kernel."""

import pytest

import minigrad as mg


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("dtype", [mg.bool, mg.uint8, mg.int32])
def test_it_takes_dtypes_that_the_kernel_does_not(dtype, device):
    table = mg.zeros(8, 1024, dtype=dtype).index_add_(0, mg.tensor([0, 2, 2]), mg.ones(3, 1024, dtype=dtype))
    assert table[:4, 5].tolist() == [1, 0, 1 if dtype is mg.bool else 2, 0]
