"""Runs one spelling of a layer in eager mode, compiled or in PyTorch, and compares the results and the gradients."""

import numpy as np

import minigrad as mg

B, T, C = 4, 32, 16
HOW = ["model", "step"]  # is backward() outside the compiled function, or inside?


class Tensors(dict):
    """Leaves for either library. Each is made at its first use, from a seed that its name gives."""

    def __init__(self, lib, device="cpu"):
        self.lib, self.F, self.device = lib, lib.nn.functional, device

    def __call__(self, name, *shape, grad=True):
        if name not in self:
            array = np.random.default_rng([*name.encode()]).standard_normal(shape, np.float32) / 4
            self[name] = self.lib.tensor(array, device=self.device).requires_grad_(grad)
        return self[name]

    @property
    def x(self):
        return self("x", B, T, C)

    def linear(self, name, x, width=C, bias=True, grad=True):
        weight = self(name, width, x.shape[-1], grad=grad)
        return self.F.linear(x, weight, self(f"{name} bias", width) if bias else None)

    def each(self, x, names="qkv", **options):
        return [self.linear(name, x, **options) for name in names]


def mixed(*parts):
    """A result that depends on each part in a way of its own."""
    return sum((part * (i + 1)).sin().float().mean(-1) for i, part in enumerate(parts))


def autocast(spelling):
    def wrapped(t):
        with t.lib.autocast(str(t.device).partition(":")[0], dtype=t.lib.bfloat16):
            return spelling(t)

    return wrapped


def run(spelling, t, how):
    """The result and the gradients, and the report if it was compiled."""

    def backward(out):
        (out.float() * t("g", *out.shape, grad=False)).sum().backward()
        return out.detach()

    def forward():
        return spelling(t)

    function = forward if how == "model" else lambda: backward(forward())
    if how != "eager":
        t("g", *forward().shape, grad=False)  # which also makes the leaves
        function = mg.compile(function)
    report = None if how == "eager" else function.explain()
    t.lib.manual_seed(0)
    out = backward(function()) if how == "model" else function()
    found = {"out": out} | {name: leaf.grad for name, leaf in t.items() if leaf.grad is not None}
    return {name: np.asarray(value.float().cpu().tolist()) for name, value in found.items()}, report


def assert_same(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        scale = np.abs(array[np.isfinite(array)]).max(initial=0.1)
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance * scale, err_msg=name)


def check(spelling, device, how, tolerance=2e-5):
    """Compare with eager mode, and return the report."""
    found, report = run(spelling, Tensors(mg, device), how)
    assert_same(found, run(spelling, Tensors(mg, device), "eager")[0], tolerance)
    return report


def count(report, op="matmul"):
    return sum(kernel.name.split()[0] == op for part in (report, report.backward) if part for kernel in part.kernels)
