"""What NVIDIA's libraries ask of their callers, and what a user with an old one is told."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import array

import minigrad as mg
from minigrad.base.window import Window
from minigrad.devices.cuda import cublas, cudnn, driver, nvrtc
from minigrad.devices.kernels import partial_concat


def why_unavailable(monkeypatch, capability="90", runtime=13000, numpy="2.1.2", count=lambda: 1):
    cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(compute_capability=capability),
        runtime=SimpleNamespace(getDeviceCount=count, runtimeGetVersion=lambda: runtime),
    )
    monkeypatch.setattr(driver, "cupy", lambda: SimpleNamespace(__version__="14.0.0", cuda=cuda))
    monkeypatch.setattr(np, "__version__", numpy)
    return driver.why_unavailable.__wrapped__()


def old_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("setup", "cause", "cure"),
    [
        ({"capability": "61", "runtime": 12090}, "capability 6.1", "Volta"),
        ({"capability": "70"}, "CUDA 13 needs 7.5", "cuda12 extra"),
        ({"numpy": "2.1.1"}, "bfloat16", "numpy>=2.1.2"),
        ({"count": old_driver}, "InsufficientDriver", "580"),
    ],
)
def test_what_is_too_old_is_named_with_its_cure(setup, cause, cure, monkeypatch):
    reason = why_unavailable(monkeypatch, **setup)
    assert cause in reason and cure in reason


@pytest.mark.parametrize(("capability", "runtime"), [("70", 12000), ("75", 13000), ("120", 13000)])
def test_what_is_new_enough_is_available(capability, runtime, monkeypatch):
    assert why_unavailable(monkeypatch, capability, runtime) is None


@pytest.mark.parametrize(
    ("compiler", "supported", "most"), [("12.0", 13000, 120), ("12.9", 12000, 120), ("12.1", 12010, 1000)]
)
def test_large_kernel_parameters_need_both_nvrtc_and_the_driver(compiler, supported, most, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    monkeypatch.setattr(driver, "version", lambda: supported)
    assert partial_concat._part_limits()[-1] == most


def test_a_gpu_that_nvrtc_does_not_know():
    try:
        version = nvrtc.version()
    except RuntimeError as error:
        pytest.skip(str(error))
    with pytest.raises(RuntimeError, match=rf"NVRTC {version} cannot compile for this GPU .*sm_990.*newer CUDA"):
        nvrtc.compile_kernels("", "sm_990")


@pytest.mark.parametrize("version", ["1.12.1", "1.13.0"])
def test_an_old_cudnn_frontend_is_left_out(version, monkeypatch, recwarn):
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(__version__=version, create_handle=object))
    if version == "1.13.0":
        assert cudnn._library.__wrapped__() and not recwarn
    else:
        with pytest.warns(UserWarning, match=r"built-in kernels.*1\.12\.1 is older than 1\.13.*cudnn extra"):
            assert cudnn._library.__wrapped__() is None


class FakeCublasLt:
    """Notes the preferences that it is given, and offers an algorithm for each of `states`."""

    def __init__(self):
        self.status, self.states, self.splits, self.preferences = 0, [0], 1, {}

    def __getitem__(self, name):
        return self.prefer if name == "cublasLtMatmulPreferenceSetAttribute" else lambda *args: 0

    def prefer(self, description, attribute, value, size):
        self.preferences[attribute] = value._obj.value
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *args):
        found, number = args[-2:]
        words = (ctypes.c_int32 * 24 * len(found)).from_buffer(found)  # cublasLtMatmulHeuristicResult_t
        for i, state in enumerate(self.states):
            words[i][16], words[i][18] = i, state  # workspaceSize and state
        number._obj.value = len(self.states)
        return self.status

    def cublasLtMatmulAlgoConfigGetAttribute(self, algorithm, attribute, value, size, written):
        value._obj.value = self.splits if self.preferences[1] else 1  # a split needs a workspace
        return 0

    def cublasLtGetVersion(self):
        return 130000


@pytest.fixture
def library(monkeypatch):
    fake = FakeCublasLt()
    monkeypatch.setattr(cublas, "_library", lambda: (fake, None))
    return fake


def product(dtype, depth=8):
    rows = cublas.Matrices(False, 8, 0)
    return cublas.Product(cublas.Problem(rows, rows, (8, 8), depth, 8, dtype, dtype, (16, 16)))


def test_an_algorithm_that_cublas_marks_as_failed_is_not_used(library):
    library.states = [15, 0, 7, 0]
    assert [each.workspace for each in product(mg.float32).algorithms(4)] == [1, 3]


@pytest.mark.parametrize("splits", [1, 9, 20, 70])
def test_an_algorithm_whose_parts_would_not_cover_the_sum_is_not_used(splits, library):
    library.states, library.splits = [0], splits
    refused = 0
    for depth in range(64 * splits, 64 * splits + 200):
        assert product(mg.bfloat16, depth).algorithms(1)
        is_split, covered = library.preferences[1] > 0, splits * -(-(depth // splits) // 64) * 64
        assert not (is_split and covered < depth)
        refused += not is_split
    assert splits - 1 <= refused <= 7 * (splits - 1)


@pytest.mark.parametrize(("status", "states"), [(15, []), (0, []), (0, [15])])
def test_a_product_without_an_algorithm(status, states, library, monkeypatch):
    library.status, library.states = status, states
    monkeypatch.setattr(driver, "capability", lambda: 75)
    with pytest.raises(RuntimeError, match=r"bfloat16 needs an Ampere.*use float16"):
        product(mg.bfloat16).algorithms(1)
    with pytest.raises(RuntimeError, match="cuBLASLt 130000 has no algorithm"):
        product(mg.float16).algorithms(1)


@pytest.mark.parametrize(("offset", "alignment"), [(0, 256), (8, 16)])
def test_cublas_is_told_the_alignment_of_all_four_matrices(offset, alignment, library):
    out, a, b = (Window(None, (8, 8), mg.float16, (16, 1), first) for first in (offset, 1, 2))
    cublas.Product(cublas.Problem.of(out, a, b)).algorithms(1)
    assert [library.preferences[attribute] for attribute in (5, 6, 7, 8)] == [4, 2, alignment, alignment]


def test_a_sliver_that_starts_16_bytes_past_a_multiple_of_256(gpu):
    x, weight = (mg.randn(rows, 256, device=gpu).bfloat16() / 4 for rows in (2048, 4096 + 8 + 3))
    wanted = array(x) @ array(weight).T
    assert np.abs(array(mg.compile(lambda x: x @ weight.T)(x)) - wanted).max() < 2**-7 * np.abs(wanted).max()


def test_the_driver_says_which_cuda_it_supports(gpu):
    assert driver.version() // 1000 >= int(nvrtc.version().partition(".")[0]) >= 12
