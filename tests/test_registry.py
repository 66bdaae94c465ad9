"""Ops, kernels and devices from outside go through the same calls as the built-in ones."""

import numpy as np
import pytest
from helpers import gradients, leaf

import minigrad as mg
from minigrad.core.device import DEVICES
from minigrad.core.registry import OPS


@pytest.fixture(autouse=True)
def restore_registries():
    before = dict(OPS), dict(DEVICES)
    yield
    for registry, entries in zip((OPS, DEVICES), before, strict=True):
        registry.clear()
        registry.update(entries)


def test_new_op(device, mode):
    cube = mg.register_op(
        "cube",
        infer_meta=lambda x: x,
        forward=lambda xp, x: x * x * x,
        backward=lambda ctx, g: 3 * g * ctx.inputs[0] ** 2,
    )
    y, dx = gradients(lambda x: cube(x + 1) * 2, [leaf([1.0, 2.0])], mg.tensor([1.0, -1.0]), mode)
    assert (y.tolist(), dx.tolist()) == ([16, 54], [24, -54])
    with pytest.raises(ValueError, match="already"):
        mg.register_op("cube", infer_meta=None, forward=None)


def test_wrong_infer_meta_is_caught():
    wrong = mg.register_op("wrong", infer_meta=lambda x: x, forward=lambda xp, x: x[1:])
    with pytest.raises(RuntimeError, match="infer_meta promised"):
        wrong(mg.ones(3))


def test_kernel_then_decomposition_then_fallback(mode):
    class Boxed(mg.Device):
        def from_numpy(self, array):
            return {"data": array.copy()}

        def to_numpy(self, array):
            return array["data"].copy()

    mg.register_device(box := Boxed(f"box{id(mode)}"))
    mg.register_kernel("mul", box, lambda a, b: {"data": a["data"] * b["data"]}, accepts=lambda a, b: a == b)
    x = mg.tensor([1.0, -2.0]).to(box)
    with pytest.warns(UserWarning, match="sigmoid") as caught, mg.profile() as p:
        results = [mode(mg.nn.functional.silu)(x) for _ in range(2)]
    assert (p.launches, p.fallbacks, len(caught)) == (4, 2, 1)
    np.testing.assert_allclose(results[1].numpy(), [0.731059, -0.238406], rtol=1e-5)


def test_kernel_replaces_a_composite(mode, monkeypatch):
    monkeypatch.setattr(mg.device("cpu"), "kernels", {})
    relu, x = mode(lambda x: x.relu() + 1), mg.tensor([-1.0, 2.0])
    assert relu(x).tolist() == [1, 3]
    mg.register_kernel("relu", "cpu", np.abs, accepts=lambda x: x.dtype is mg.float32)
    assert (relu(x).tolist(), relu(x.double()).tolist()) == ([2, 3], [1, 3])
