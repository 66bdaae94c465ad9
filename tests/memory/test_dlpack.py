"""Exchanging arrays with NumPy, CuPy and PyTorch. Each side sees the other's later writes."""

import gc

import numpy as np
import pytest
from helpers import NOT_ON_XPU, required

import minigrad as mg
from minigrad.base import dtypes
from minigrad.utils.dlpack import to_dlpack

DATA = np.array([[0, 1, 2], [3, 0, 5]])


@NOT_ON_XPU
def test_the_devices_array_module(device):
    """NumPy on the CPU, and CuPy on a GPU."""
    for dtype in set(dtypes.ALL) - {mg.bfloat16}:
        ours, expected = mg.tensor(DATA, dtype), DATA.astype(dtype.numpy)
        theirs = device.xp.from_dlpack(ours.flip(1).T)
        assert (theirs.dtype, theirs.tolist()) == (dtype.numpy, expected[:, ::-1].T.tolist())
        source = device.xp.array(expected)
        back = mg.from_dlpack(source[:, ::2])
        assert (back.dtype, back.device, back.tolist()) == (dtype, device, expected[:, ::2].tolist())
        copied, source[...] = mg.from_dlpack(source, copy=True), 1
        back[0] = 0
        assert (back.tolist(), source.tolist()) == ([[0, 0], [1, 1]], [[0, 1, 0], [1, 1, 1]])
        assert copied.tolist() == expected.tolist()
    for shape in [(), (0, 2)]:
        assert mg.from_dlpack(device.xp.from_dlpack(mg.ones(shape))).shape == shape


@NOT_ON_XPU
def test_pytorch(device):
    torch = required("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    for dtype in dtypes.ALL:
        ours, expected = mg.tensor(DATA, dtype), torch.tensor(DATA).to(device.type, getattr(torch, dtype.name))
        for theirs in (torch.from_dlpack(ours), torch.from_dlpack(to_dlpack(ours))):
            assert (theirs.dtype, theirs.device) == (expected.dtype, expected.device)
            assert torch.equal(theirs, expected)
        back = [mg.from_dlpack(expected.T), mg.from_dlpack(torch.utils.dlpack.to_dlpack(expected.T))]
        assert [(x.meta, x.tolist()) for x in back] == [(ours.T.meta, ours.T.tolist())] * 2
        theirs.zero_(), expected.zero_()
        assert not any(x.bool().any() for x in (ours, *back))


@NOT_ON_XPU
def test_an_export_follows_compiled_writes_and_outlives_its_tensor(device):
    w = mg.ones(3)
    step = mg.compile(lambda: w.add_(1).sum())
    step()
    exported = device.xp.from_dlpack(w)
    step()
    w.data, step = mg.zeros(3), None
    gc.collect()
    assert exported.tolist() == [3, 3, 3]


@NOT_ON_XPU
def test_to_the_host_and_to_ourselves(device):
    x = mg.tensor(DATA, mg.bfloat16)
    assert (mg.from_dlpack(x).meta, mg.from_dlpack(x).tolist()) == (x.meta, DATA.tolist())
    on_host = mg.from_dlpack(x.__dlpack__(dl_device=(1, 0), max_version=(1, 0)))
    assert (on_host.device, on_host.tolist()) == ("cpu", DATA.tolist())
    assert mg.from_dlpack(DATA, device=device).device is device


@NOT_ON_XPU
def test_a_tensor_that_requires_grad_is_exported_as_a_copy(device):
    w = mg.ones(2, requires_grad=True)
    exported = device.xp.from_dlpack(w)
    w.data += 1
    assert exported.tolist() == [1, 1]


def test_refusals():
    x, used = mg.ones(2), to_dlpack(mg.ones(2))
    mg.from_dlpack(used)
    for error, words, call in [
        (BufferError, "without a copy", lambda: mg.nn.Parameter(x).__dlpack__(copy=False)),
        (BufferError, "no streams", lambda: x.__dlpack__(stream=1)),
        (BufferError, "move it first", lambda: x.__dlpack__(dl_device=(2, 0))),
        (BufferError, r"\.cpu\(\)", lambda: np.from_dlpack(x.to("xpu"))),
        (ValueError, "needs a copy", lambda: mg.from_dlpack(DATA, device="xpu", copy=False)),
        (TypeError, "unused capsule", lambda: mg.from_dlpack(used)),
        (TypeError, "__dlpack__", lambda: mg.from_dlpack([1])),
        (TypeError, "no uint16", lambda: mg.from_dlpack(DATA.astype(np.uint16))),
        (mg.CompileError, "DLPack needs", lambda: mg.compile(to_dlpack, fullgraph=True)(x)),
    ]:
        with pytest.raises(error, match=words):
            call()
