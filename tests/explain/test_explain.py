"""The fusion report, and what is made from a profile: the roofline plot and the Chrome trace."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from helpers import NOT_ON_XPU, ON_XPU, awkwardly_named, reference_step

import minigrad as mg
from minigrad.devices.cpu import runtime
from minigrad.nn import functional as F


def layer(x, w, gain):
    normed = F.rms_norm(x, (64,), gain)
    h = normed.tanh()
    scores = h @ w
    return scores.softmax(-1)


def layer_report(rows=256, columns=32):
    with mg.device("meta"):
        return mg.compile(layer).explain(mg.ones(rows, 64), mg.ones(64, columns), mg.ones(64)).on("cpu")


def test_each_kernel_has_its_ops_lines_costs_and_reasons():
    line, (first, product, last) = layer.__code__.co_firstlineno, layer_report().kernels
    assert [kernel.ops for kernel in (first, product, last)] == [["rms_norm", "tanh"], ["matmul"], ["softmax"]]
    assert first.lines[1] == f"test_explain.py:{line + 2}  tanh  `h = normed.tanh()`"
    assert first.reasons == [f"line {line + 3}: the matmul needs all of `h` first"]
    assert "`scores` goes to memory" in product.reasons[0]
    # x², its sum, two products and tanh for each element; a division, an addition and rsqrt for each row.
    assert (first.bytes_moved, first.flops) == (4 * (2 * 256 * 64 + 64), 256 * (5 * 64 + 3))
    assert (product.bytes_moved, product.flops) == (4 * (256 * 64 + 64 * 32 + 256 * 32), 2 * 256 * 64 * 32)
    assert all(str(kernel) in str(layer_report()) for kernel in (first, product, last))


@pytest.mark.parametrize(
    ("target", "sizes", "bounds"),
    [
        ("cpu", (2, 2), ["launch cost"] * 3),
        ("cpu", (4096, 512), ["memory", "arithmetic", "memory"]),
        ("cuda", (256, 32), ["launch cost"] * 3),
        ("cuda", (1 << 16, 512), ["memory", "arithmetic", "memory"]),
        ("xpu", (1 << 16, 512), ["memory"] * 3),
    ],
    ids=str,
)
def test_bounds(target, sizes, bounds):
    assert [kernel.bound for kernel in layer_report(*sizes).on(target).kernels] == bounds


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: (total := x.sum(0), x / total)[1], "`total` is a reduction"),
        (lambda x: (y := x.exp() + x.T.sin(), y * y.T)[1], "mul, reads it at other positions"),
        (lambda x: x.sum(0) + x.sum(1).amax(), "works on other rows and columns"),
        (lambda x: x.add_(1).sum(), "`x` is wanted after the call"),
    ],
)
def test_reasons_between_fused_kernels(function, words):
    assert words in str(mg.compile(function).explain(mg.ones(8, 8)))


@pytest.mark.slow
def test_every_boundary_of_a_step_has_a_line_and_a_reason():
    step, _, *batch = reference_step("meta", dropout=0.1)
    reasons = [kernel.reasons for kernel in mg.compile(step).explain(*batch).kernels]
    assert all(reasons) and len(reasons) > 60
    assert [why for each in reasons for why in each if not re.fullmatch(r"line \d+( of \S+)?: [^{}]{15,}", why)] == []


def test_the_graph_after_each_pass():
    def function(x):
        x.cos()
        h = x.exp()
        return (h + x.exp()).sum(1) @ x

    report = mg.compile(function).explain(mg.ones(4, 4))
    texts = [report.graph(after=name) for name in ("trace", "simplify", "lower", "fuse", "schedule")]
    assert [(text.count("exp("), text.count("cos(")) for text in texts[:2]] == [(2, 1), (1, 0)]
    assert re.search(r"= row sum\(add\(exp\(x@0\), exp\(x@0\)\)\)\n.* = call matmul\(sum@1, x@0\)", texts[2])
    assert texts[3].startswith("kernel over 4 rows of 4:")
    assert texts[4].splitlines() == ["1. sum@1 = fused exp, add, sum of x@0", "2. matmul@2 = matmul of sum@1, x@0"]
    with pytest.raises(ValueError, match=r"trace, .*, open_composites, .*, simplify, lower, fuse, schedule"):
        report.graph(after="fusion")


def test_kernel_values_carry_the_users_names():
    for target in ("cpu", "cuda", "xpu"):
        source = layer_report().on(target).source()
        assert all(re.search(rf"\b{name}_\d+ = ", source) for name in ("x", "gain", "normed", "h", "scores", "exp|e"))
    assert runtime.load(awkwardly_named().source()).kernel0


def test_names_do_not_reach_the_compiler(monkeypatch):
    loaded, load = [], runtime.load
    monkeypatch.setattr(runtime, "load", lambda source: loaded.append(source) or load(source))
    mg.compile(lambda secret: secret.exp() + 0.125)(mg.ones(3))
    assert "0.125" in "".join(loaded) and "secret" not in "".join(loaded)


@pytest.mark.slow
@ON_XPU
def test_bytes_against_the_counters_of_the_xpu(device):
    """A core reads again what is broadcast or multiplied. Where nothing is, the report is exact."""
    step, _, *batch = reference_step(device, vocabulary=1000)
    step = mg.compile(step)
    report = step.explain(*batch)
    with mg.profile() as p:
        step(*batch)
    events = [event for event in p.events if event.name not in ("copy", "copy from host")]
    assert [(x.name, x.row.flops) for x in events] == [(kernel.name, kernel.flops) for kernel in report.kernels]
    pairs = [(kernel, event.row.bytes_moved) for kernel, event in zip(report.kernels, events, strict=True)]
    assert all(kernel.bytes_moved <= counted for kernel, counted in pairs)
    exact = {kernel.name for kernel, counted in pairs if kernel.bytes_moved == counted}
    assert {"fused silu, mul", "fused attention", "fused silu, mul_backward, linear_backward, silu_backward"} <= exact


@ON_XPU
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x + 1).tanh().half(),
        lambda x: x.softmax(-1),
        lambda x: x.T[::2].exp().sum(1),
        lambda x: x[mg.arange(3) * 2] * 2,
    ],
)
def test_bytes_equal_the_counters_of_the_xpu(device, function):
    x, compiled = mg.randn(64, 128), mg.compile(function)
    with mg.profile() as p:
        compiled(x)
    assert (compiled.explain(x).launches, compiled.explain(x).bytes_moved) == (p.launches, p.bytes_moved)


def profiled(mode):
    x, function = mg.randn(64, 32), mode(lambda x: (x @ x.T).tanh())
    function(x)
    with mg.profile() as p:
        function(x)
    return p


def test_chrome_trace(device, mode, tmp_path):
    p = profiled(mode)
    p.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    track, product, tanh = trace["traceEvents"]
    assert (trace["otherData"]["version"], track["args"]["name"], product["name"]) == (1, device.type, "matmul")
    assert [(x["ph"], x["args"]["flops"]) for x in (product, tanh)] == [("X", 2 * 64 * 64 * 32), ("X", 64 * 64)]
    assert product["args"]["bytes"] + tanh["args"]["bytes"] == p.bytes_moved
    assert 0 == product["ts"] < product["dur"] <= tanh["ts"] + 1e-3
    assert product["dur"] + tanh["dur"] == pytest.approx(p.seconds * 1e6)


def test_roofline(device, tmp_path):
    p = profiled(mg.compile)
    p.kernels.clear()
    mg.manual_seed(5)
    plot = mg.viz.roofline(p)
    drawn = mg.rand(2).tolist()
    mg.manual_seed(5)
    assert drawn == mg.rand(2).tolist() and 1e8 < plot.bytes_a_second < 1e13 and plot.flops_a_second > 1e8
    assert re.search(r"\s0\.125\s.*fused tanh", str(plot))  # one operation for 8 bytes
    assert ("cost model" in str(plot)) == (device == "xpu")


@pytest.mark.slow
@NOT_ON_XPU
def test_roofline_files(device, tmp_path):
    pytest.importorskip("matplotlib")
    plot = mg.viz.roofline(profiled(mg.compile), bytes_a_second=2e9, flops_a_second=5e10)
    svg = plot.save(tmp_path / "a.svg").read_text()
    assert ElementTree.fromstring(svg) is not None and all(x in svg for x in ("2 GB/s", "50 GFLOP/s", "fused tanh"))
    assert plot.save(tmp_path / "a.png").read_bytes()[:4] == b"\x89PNG"


def test_roofline_errors(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="holds none"):
        mg.viz.roofline(mg.profile())
    with pytest.raises(TypeError, match=r"mg\.profile"):
        mg.viz.roofline(layer_report())
    with pytest.raises(ValueError, match="positive"):
        mg.viz.roofline(profiled(mg.compile), bytes_a_second=0)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(RuntimeError, match="pip install matplotlib"):
        mg.viz.roofline(profiled(mg.compile), bytes_a_second=1, flops_a_second=1).save(tmp_path / "a.png")
