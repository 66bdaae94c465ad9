import gc
import os
import tempfile
from pathlib import Path

import pytest
from helpers import TEXT
from kernel_choice import kernels_of

import minigrad as mg
from minigrad.cli import main
from minigrad.core.device import DEVICES
from minigrad.core.op import OPS
from minigrad.core.switches import modes
from minigrad.devices.cuda import nvrtc
from minigrad.plugins.devices import known_device


def pytest_addoption(parser):
    parser.addoption("--no-gpu-pool", action="store_true", help="allocate each GPU array by itself, for a sanitizer")


def pytest_configure(config):
    """Tests leave the user's kernel cache alone, and workers do not fight each other for the cores."""
    if "MINIGRAD_CACHE" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="minigrad-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["MINIGRAD_CACHE"] = cache.name
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OMP_NUM_THREADS", "3")  # odd, so that work rarely divides evenly
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    """The collector need not walk PyTorch's and the tests' own objects again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def gpu(request):
    if reason := known_device("cuda").why_unavailable():
        pytest.skip(f"needs a GPU: {reason}")
    if request.config.getoption("--no-gpu-pool"):
        mg.device("cuda").xp.cuda.set_allocator(None)
    return "cuda"


@pytest.fixture
def deterministic():
    mg.use_deterministic_algorithms(True)
    yield
    mg.use_deterministic_algorithms(False)


@pytest.fixture
def own_matmul(monkeypatch):
    """On a GPU, minigrad's own matmul wins each race against cuBLASLt, which is not even timed."""
    monkeypatch.setattr("minigrad.devices.cuda.launch.fastest", lambda problem, ways: ways[0]())
    monkeypatch.setattr("minigrad.devices.cuda.backend.fastest", lambda problem, ways: ways[-1]())


@pytest.fixture
def has_nvrtc():
    try:
        nvrtc.version()
    except RuntimeError as error:
        if os.environ.get("MINIGRAD_REQUIRE_PEERS"):
            raise
        pytest.skip(str(error))


def pytest_itemcollected(item):
    """So that `-k cuda` chooses every test that needs a GPU."""
    if "gpu" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("cuda")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("devices") or pytest.mark.devices("cpu", "cuda", "kl3")
        slow = [pytest.param(name, marks=pytest.mark.slow) for name in marker.kwargs.get("slow", ())]
        metafunc.parametrize("device", [*marker.args, *slow], indirect=True)


@pytest.fixture
def device(request):
    """Runs the test on each device, as the default device. The `devices` marker says which."""
    if request.param in ("kl2", "kl3"):
        with mg.xpu.configure(generation=request.param), mg.device("xpu") as chosen:
            yield chosen
    else:
        with mg.device(request.getfixturevalue("gpu") if request.param == "cuda" else "cpu") as chosen:
            yield chosen


@pytest.fixture
def registries():
    """The ops, kernels and devices that the test registers last only as long as it does."""
    tables = [OPS, DEVICES, *(device.kernels for device in DEVICES.values())]
    before = [*map(dict, tables)]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)
    modes.kernels_changed()


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """Wraps a function: as it is, or in mg.compile."""
    return mg.compile if request.param == "compiled" else lambda function: function


@pytest.fixture(params=["eager", "compiled-kernel", "compiled-fused"])
def way(request, device):
    """Like `mode`, for ops that a compiled step can either call as a kernel or fuse: it tries both."""
    if request.param == "eager":
        yield lambda function: function
    else:
        with kernels_of(device, in_compiled="always" if request.param == "compiled-kernel" else "never"):
            yield mg.compile


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder that holds text.txt. Gives its output, or its error if it should fail."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT, encoding="utf-8")

    def run(*argv, status=0):
        assert main([str(word) for word in argv]) == status
        out, errors = capsys.readouterr()
        return errors if status else out

    return run


@pytest.fixture(autouse=True)
def seed():
    mg.manual_seed(0)
