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


def layer_report(rows=256, columns=8):  # too few columns for an epilogue on the CPU
    with mg.device("meta"):
        return mg.compile(layer).explain(mg.ones(rows, 64), mg.ones(64, columns), mg.ones(64)).on("cpu")


def test_each_kernel_has_its_ops_lines_costs_and_reasons():
    line, (first, product, last) = layer.__code__.co_firstlineno, layer_report().kernels
    assert [kernel.ops for kernel in (first, product, last)] == [["rms_norm", "tanh"], ["matmul"], ["softmax"]]
    assert first.lines[1] == f"test_explain.py:{line + 2}  tanh  `h = normed.tanh()`"
    assert first.reasons == [f"line {line + 3}: the matmul needs all of `h` first"]
    obstacle = "its reader, softmax, is not an epilogue here, since it follows a product of under 64 rows or 16 columns"
    assert product.reasons == [f"line {line + 3}: `scores` goes to memory; {obstacle}"] and product.inside == []
    # x², its sum, two products and tanh for each element; a division, an addition and rsqrt for each row.
    assert (first.bytes_moved, first.flops) == (4 * (2 * 256 * 64 + 64), 256 * (5 * 64 + 3))
    assert (product.bytes_moved, product.flops) == (4 * (256 * 64 + 64 * 8 + 256 * 8), 2 * 256 * 64 * 8)
    assert all(str(kernel) in str(layer_report()) for kernel in (first, product, last))


@pytest.mark.parametrize(
    ("target", "sizes", "bounds"),
    [
        ("cpu", (2, 2), ["launch cost"] * 3),
        ("cpu", (4096, 512), ["memory", "arithmetic"]),
        ("cpu", (4096, 2048), ["memory", "arithmetic", "memory"]),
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
        (lambda x: x.sum(0) + x.sum(1).amax(), "works on other rows"),
        (lambda x: x.add_(1).sum(), "`x` is wanted after the call"),
    ],
)
def test_reasons_between_fused_kernels(function, words):
    assert words in str(mg.compile(function).explain(mg.ones(8, 8)))


@pytest.mark.slow
def test_every_boundary_of_a_step_has_a_line_and_a_reason():
    step, _, *batch = reference_step("meta", dropout=0.1)
    reasons = [kernel.reasons for kernel in mg.compile(step).explain(*batch).kernels]
    assert all(reasons) and len(reasons) > 40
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


def swiglu(x, w):
    both = x @ w
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def report_on(target, function, *shapes, dtype=mg.float32):
    return mg.compile(function).explain(*(mg.ones(x, dtype=dtype, device="meta") for x in shapes)).on(target)


@pytest.mark.parametrize("target", ["cpu", "xpu", "cuda"])
def test_an_epilogue_whose_product_is_never_stored(target):
    dtype = mg.bfloat16 if target == "cuda" else mg.float32
    report = report_on(target, swiglu, (1024, 64), (64, 256), dtype=dtype)
    (kernel,), line = report.kernels, swiglu.__code__.co_firstlineno
    assert kernel.name == "matmul + silu, mul" and kernel.ops == ["matmul", "silu", "mul"]
    assert kernel.inside == ["epilogue: silu, mul, on each tile of `both`, which never reaches memory"]
    assert kernel.reasons == [f"line {line + 3}: the result of mul is wanted after the call"]
    assert kernel.bytes_moved == dtype.itemsize * (1024 * 64 + 64 * 256 + 1024 * 128) and kernel.inside[0] in str(
        report
    )
    assert "the matmul runs this on each tile" in report.source() and re.search(r"\bboth_\d+ = ", kernel.source())
    assert re.match(r"both@2: .* = call matmul.*\n    epilogue of both@2 over 131072:\n {8}mul@3", report.graph("fuse"))
    assert report.graph("schedule") == "1. mul@3 = matmul + silu, mul of w@1, x@0"


def test_for_whom_a_product_is_still_stored():
    def split(x, w):
        both = x @ w
        left = both[:, :64].tanh()
        return left.T @ both[:, 64:]

    first = report_on("cpu", split, (256, 32), (32, 96)).kernels[0]
    assert first.inside == [
        "epilogue: tanh, on each tile of `both`, whose columns 64:96 must still reach memory, for launch 2"
    ]
    needs = [why.partition("needs all of ")[2] for why in first.reasons]
    assert needs == ["columns 64:96 of `both` first", "`left` first"]
    (only,) = report_on("cpu", lambda x, w: (y := x @ w, y.tanh()), (256, 32), (32, 96)).kernels
    assert only.inside == ["epilogue: tanh, on each tile of `y`, which must still reach memory, for the caller"]
    assert "`y` is wanted after the call" in only.reasons[0]


def test_what_only_an_epilogue_reads_is_not_blamed_on_the_matmul():
    def function(x, w):
        first, total = x @ w, w.sum(0)
        return first.tanh() * (x @ w.exp()) * total

    reasons = "\n".join(why for x in report_on("cpu", function, (256, 32), (32, 96)).kernels for why in x.reasons)
    assert re.search(r"the epilogue of launch \d reads `first` from memory", reasons)
    assert "`total` is a reduction" in reasons and reasons.count("needs all of") == 1


@pytest.mark.parametrize(
    ("follow", "obstacle"),
    [
        (lambda y: y.flip(0).exp(), "does not follow"),
        (lambda y: y.view(256, 4, 64).softmax(2), "reduces parts of a row"),
        (lambda y: y.exp().sum(), "reduces across the product's rows"),
        (lambda y: y.view(128, 2, 4, 64).exp().sum((1, 3)), "reduces across the product's rows"),
        (lambda y: F.cross_entropy(y, mg.zeros(256, dtype=mg.int64, device="meta")), "checks indices"),
    ],
)
def test_why_a_reader_is_no_epilogue(follow, obstacle):
    assert f"not an epilogue here, since it {obstacle}" in str(report_on("cpu", lambda x: follow(x @ x), (256, 256)))


def test_short_sums_down_the_columns_are_not_called_parts_of_a_row():
    report = report_on("cuda", lambda x, w: (x @ w).exp().sum(0), (512, 128), (128, 128), dtype=mg.bfloat16)
    assert "since it reduces across the product's rows" in str(report)


def test_deterministic_algorithms_show_no_epilogue_on_a_gpu(deterministic):
    report = report_on("cuda", swiglu, (1024, 64), (64, 256), dtype=mg.bfloat16)
    assert [x.name for x in report.kernels] == ["matmul", "fused silu, mul"] and "deterministic" in str(report)


def test_a_value_that_is_stored_by_tokens_keeps_its_ops_name():
    def function(x, w):
        heads = (x @ w).view(8, 64, 4, 32).transpose(1, 2)
        return F.scaled_dot_product_attention(heads.cos() + 1, heads.sin() + 1, heads.tanh() + 1)

    report = report_on("cpu", function, (512, 128), (128, 128))
    assert "needs all of the result of add first" in str(report) and "mul in add" not in str(report)


def test_an_addend_is_not_called_an_epilogue():
    (kernel,) = report_on("cpu", lambda x, w: x + x @ w, (256, 64), (64, 64)).kernels
    assert kernel.inside == ["addend: the matmul adds `x` to its product"] and not kernel.source()


def test_tables_are_reported_apart_from_the_launches(device):
    def function(x):
        wave = mg.arange(64).float().sin()
        return x * wave

    compiled, x = mg.compile(function), mg.ones(32, 64)
    report = compiled.explain(x)
    compiled(x)
    with mg.profile() as p:
        compiled(x)
    (table,), (kernel,) = report.tables, report.kernels
    assert (table.label, table.ops[-1], kernel.ops) == ("T1", "sin", ["mul"])
    assert [x.name for x in p.events if not x.name.startswith("copy")] == ["fused mul"]
    assert "`wave` is the same in every run" in table.reasons[0] and "// Launch T1" in report.source()
    assert "tables:   1 more launch, run only once" in str(report) and str(table) in str(report)
    assert report.graph("fuse").startswith("table over 64:") and report.graph("schedule").startswith("once: wave@")


def test_a_joint_launch_counts_its_products():
    def gradients(a, b, c, d):
        return a.T @ b, c.T @ d

    report = report_on("cuda", gradients, *[(16384, 768), (16384, 1280)] * 2, dtype=mg.bfloat16)
    assert [(x.name, x.inside) for x in report.kernels] == [("matmul (2 products)", [])]
    assert report.flops == 2 * 2 * 16384 * 768 * 1280


def test_kernel_values_carry_the_users_names():
    for target in ("cpu", "cuda", "xpu"):
        source = layer_report(columns=32).on(target).source()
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
    launches = [*report.tables, *report.kernels]  # this call builds the plan
    with mg.profile() as p:
        step(*batch)
    events = [event for event in p.events if event.name not in ("copy", "copy from host")]
    assert [(x.name, x.row.flops) for x in events] == [(kernel.name, kernel.flops) for kernel in launches]
    pairs = [(kernel, event.row.bytes_moved) for kernel, event in zip(launches, events, strict=True)]
    assert all(kernel.bytes_moved <= counted for kernel, counted in pairs)
    exact = {kernel.name for kernel, counted in pairs if kernel.bytes_moved == counted}
    assert {"fused attention", "fused attention_backward", "fused cross_entropy, sum, div"} <= exact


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
    x, function = mg.randn(64, 32), mode(lambda x: (x @ x.T).T.tanh())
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


@pytest.mark.parametrize(
    ("target", "dtype", "shapes", "reason"),
    [
        ("cuda", mg.float32, [(128, 64), (64, 64)], "only products of bfloat16 or float16"),
        ("cuda", mg.bfloat16, [(128, 64), (64, 768)], "at most 384 columns"),
        ("cuda", mg.bfloat16, [(2, 128, 64), (2, 64, 64)], "a batch of products"),
        ("cuda", mg.bfloat16, [(128, 4096), (4096, 64)], "over 2,048 terms"),
        ("cpu", mg.float32, [(128, 512), (512, 512)], "over 384 KiB"),
    ],
)
def test_it_names_what_keeps_a_reader_out_of_its_matmul(target, dtype, shapes, reason):
    inputs = (mg.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    assert reason in mg.compile(lambda x, w: (x @ w).softmax(-1)).explain(*inputs).on(target).kernels[0].reasons[0]


def test_it_names_the_obstacle_also_where_a_call_reads_the_product():
    def attend(x, w):
        q, k, v = (x @ w).view(2, 64, 3, 4, -1).unbind(2)
        return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (*mg.rope(q * 2, k), v)))

    (reason,) = mg.compile(attend).explain(mg.ones(128, 256), mg.ones(256, 768)).kernels[0].reasons
    assert "the attention needs all" in reason and "over 384 KiB" in reason


def test_it_blames_the_op_that_checks_indices():
    def step(x, w, targets):
        return (loss := F.cross_entropy(x @ w, targets)), mg.autograd.grad(loss, w)

    report = mg.compile(step).explain(mg.ones(128, 32), mg.ones(32, 64).requires_grad_(), mg.zeros(128).long())
    assert "its reader, cross_entropy, is not an epilogue here, since it checks indices" in str(report)


def test_only_a_gpus_report_says_that_an_epilogue_may_run_apart():
    report = mg.compile(lambda x: (x @ x).relu()).explain(mg.ones(128, 128).bfloat16())
    assert "run apart" in str(report.on("cuda")) and "run apart" not in str(report)
