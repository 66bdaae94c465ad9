"""Pictures: what they show, that they change nothing, and the files that they make."""

import contextlib
import functools
import gc
import math
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ODD_NAMES, array, leaf, oddly_named, reference_step, required

import minigrad as mg
from minigrad import nn
from minigrad.cli import main
from minigrad.core.op import OPS
from minigrad.nn import functional as F
from minigrad.viz import graph
from minigrad.viz.details import rule_of
from minigrad.viz.scene import Card, Frame, plain, walk

SVG = "{http://www.w3.org/2000/svg}"


def line_of(picture, start):
    """The one card whose text starts so."""
    (found,) = [line for line in str(picture).splitlines() if re.match(rf"#\d+ +{re.escape(start)}( |$)", line)]
    return found


def frames(picture):
    return {plain(part.title): part for _, part in walk(picture._scene().children) if isinstance(part, Frame)}


def norm(x):
    return f"{np.linalg.norm(array(x)):.4g}"


@pytest.fixture(params=["dot", "pygraphviz"])
def engine(request, monkeypatch):
    if request.param == "pygraphviz":
        required("pygraphviz")
        monkeypatch.setenv("PATH", "")
    elif not shutil.which("dot"):
        assert not os.environ.get("MINIGRAD_REQUIRE_PEERS")
        pytest.skip("Graphviz's dot is not installed")


# What they show


@pytest.mark.parametrize("when", ["before", "after", "function"])
def test_scalars(device, when):
    def function(a, b):
        c = a * b
        d = c + a
        loss = c * d
        return c, d, loss

    a, b = leaf(2.0), leaf(-3.0)
    c, d, loss = function(a, b)
    if when == "after":
        loss.backward()
    picture = graph(lambda a, b: function(a, b)[2], a, b) if when == "function" else graph(loss)
    assert line_of(picture, "add") == f"#4   add → d float32[] {device} = {d.item():g} | from #3, #1"
    assert line_of(picture.backward, "a").endswith("= 2 | grad = 24 (sum of 2)")
    expected = f"mul → c = {c.item():g} grad = -10 (sum of 2) | saved a, b: 8 bytes | to #1 (30), #2 (-20)"
    assert expected in str(picture.backward)
    assert (a.grad is None) == (when != "after")


@pytest.mark.slow
def test_a_block_of_the_reference_model():
    step, _, *batch = reference_step("meta", "baby", half=True, dropout=0.1)
    picture = graph(step, *batch, device="cuda")
    block = frames(picture)["blocks.0–5 Block × 6 in a row"]
    names = [part.rows[0][0].text for _, part in walk(block.children) if isinstance(part, Card)]
    assert (
        " ".join(names)
        == "attention_norm qkv rope attention out dropout add mlp_norm gate silu up mul down dropout add"
    )
    assert "linear → bfloat16[64, 256, 1152] cuda | weight float32[1152, 384] | from" in line_of(picture, "qkv")
    assert "(v: split, permute [64, 6, 256, 64])" in line_of(picture, "attention")
    assert {"attention Attention", "mlp SwiGLU", "model Transformer"} < frames(picture).keys()
    assert "shapes alone" in str(picture) and "‖grad‖ =" not in str(picture.backward)
    # The normed input in bfloat16, and the weight's bfloat16 copy:
    assert f"saved x, weight: {(64 * 256 + 1152) * 384 * 2 / 1e6:.3g} MB" in line_of(picture.backward, "qkv")


@pytest.mark.parametrize("when", ["before", "after", "function"])
def test_gradient_norms_are_those_of_backward(device, when):
    _, model, ids, targets = reference_step(device, layers=1, batch=2)

    def loss_of():
        return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())

    loss = loss_of()
    picture = graph(loss_of) if when == "function" else graph(loss)
    assert all(p.grad is None for p in model.parameters())
    loss.backward()
    picture = (graph(loss) if when == "after" else picture).backward
    for name in ("qkv", "down", "mlp_norm"):
        (weight,) = [p for path, p in model.named_parameters() if path.endswith(f".{name}.weight")]
        assert f"weight ‖grad‖ = {norm(weight.grad)} " in line_of(picture, name)
    assert line_of(picture, "embedding.weight").endswith(f"‖grad‖ = {norm(model.embedding.weight.grad)} (sum of 2)")


def test_values_that_are_gone_are_not_guessed():
    w = mg.ones(2000, requires_grad=True)
    loss = (w * mg.rand(2000)).square().sum()
    loss.backward()
    w.data += 1
    text = str(graph(loss).backward)
    assert (
        "freed or overwritten" in text and f"‖.grad‖ = {norm(w.grad)}" in text and f"loss = {loss.item():.4g}" in text
    )


def test_a_small_leaf_is_drawn_as_the_forward_saw_it():
    w = leaf([1.0, 2.0])
    loss = (w * w).sum()
    loss.backward()
    w.data += 10
    assert line_of(graph(loss).backward, "w").endswith("= [1, 2] | grad = [2, 4] (sum of 2)")


def test_the_tape_keeps_no_large_input_and_no_module_alive():
    data, model = mg.ones(5000), nn.Linear(2, 1)
    model.last = loss = model(data[:2]).sum()
    loss.backward()
    references = weakref.ref(data._cell.value), weakref.ref(model)
    gc.disable()
    try:
        del data, model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert "Linear linear" in str(graph(loss))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.second.forward(self.first(x).relu())


class Outer(Pair):
    def __init__(self):
        super().__init__()
        self.inner = mg.compile(Pair())

    def forward(self, x):
        return self.inner.forward(super().forward(x))


def test_modules_are_named_also_when_forward_is_called_directly():
    net = Outer()
    picture = graph(net.forward, mg.ones(3))
    assert list(frames(picture)) == ["net Outer", "inner Pair"]
    assert re.findall(r"(\w+) linear", str(picture)) == ["first", "second"] * 2
    pair = Pair()
    assert list(frames(graph(pair.forward(mg.ones(3))))) == ["pair Pair"]


def test_names_on_a_tape():
    """The model is gone, the targets were flattened, and dropout and the loss have tensors of their own."""
    x, y = mg.ones(2, 3), mg.tensor([0, 1])
    loss = F.cross_entropy(F.dropout(Pair()(x)), y)
    gc.collect()
    picture = (lambda tensor: graph(tensor))(loss)
    assert [card.rows[0][0].text for card in picture._scene().cards()][:5] == ["x", "y", "first", "relu", "second"]
    assert "weight float32[3, 3], bias float32[3]" in line_of(picture, "second")


def test_an_update_by_hand():
    w = leaf([1.0, 2.0])

    def step():
        (w * w).sum().backward()
        w.data -= 0.25 * w.grad

    picture = graph(step)
    assert "(w.grad)" in line_of(picture, "mul(0.25, ·)") and "new w float32[2] cpu = [0.5, 1] | from #1, " in str(
        picture
    )


def test_repeats():
    stack = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(3, 3), nn.Tanh())))
    assert "0–9 × 5 in a row" in frames(graph(stack, mg.ones(3)))
    assert str(graph(stack, mg.ones(3), fold=False)).count("linear") == 5
    heads = nn.ModuleList(Pair() for _ in range(4))
    assert "0–3 Pair × 4 side by side" in frames(graph(lambda x: mg.cat([head(x) for head in heads]), mg.ones(3)))
    unlike = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    assert "×" not in str(graph(unlike, mg.ones(3)))


def test_ops_that_are_wired_differently_do_not_fold():
    def function(x):
        for i in range(13):
            y = x.exp()
            x = y + (y if i == 6 else x)
        return x

    assert "× 13" not in str(graph(function, mg.zeros(7), values=False))


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, a, b):
        return self.layer(a) - b


@pytest.mark.parametrize(
    ("function", "titles", "words"),
    [
        (lambda m, x: m[2](y := m[1](y := m[0](x, x), y), y), ["0–2 Mix × 3 in a row"], ""),
        (lambda m, x: m[2](m[1](a := m[0](x, x), a), a), ["0–1 Mix × 2 in a row", "2 Mix"], "from repeat 1 of 2"),
        (lambda m, x: m[2](x, m[1](m[0](x, x), x)), ["0–1 Mix × 2 in a row", "2 Mix"], ""),
        (lambda m, x: m[2](m[1](m[0](x, x), x).T, x), ["0–1 Mix × 2 in a row", "2 Mix"], ""),
        (lambda m, x: m[1](m[0](x, x), x) * m[2](x, x), ["0–1 Mix × 2 in a row", "2 Mix"], ""),
        (lambda m, x: mg.cat([a := m[0](x, x), m[2](a, x)]), ["0, 2 Mix × 2 in a row"], "from each repeat"),
    ],
)
def test_repeats_agree_in_their_wiring(function, titles, words):
    picture = graph(function, nn.ModuleList(Mix() for _ in range(3)), mg.ones(3, 3))
    assert list(frames(picture)) == titles and words in str(picture)


def test_repeats_agree_in_their_parameters():
    stack = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    stack(x := mg.randn(4, 8)).sum().backward()
    line = line_of(graph(stack, x).backward, "0")
    for name in ("weight", "bias"):
        norms = [np.linalg.norm(array(getattr(layer, name).grad)) for layer in stack]
        assert f"{name} ‖grad‖ = {min(norms):.3g} to {max(norms):.3g}" in line
    stack[2].requires_grad_(False)
    assert "×" not in str(graph(stack, x))
    stack[2].requires_grad_(True).weight = stack[0].weight
    assert "×" not in str(graph(stack, x)) and line_of(graph(stack, x), "0.weight")


def test_a_leaf_that_changes_or_is_made_anew():
    w = leaf([1.0, 2.0])
    a = w * w
    w.data += 10
    picture = graph((a + w * w).sum()).backward
    assert "a = [1, 4]" in str(picture) and "grad = [24, 28]" in line_of(picture, "w") and "written" in str(picture)

    def function(x):
        d = x.detach().requires_grad_()
        return (d * d).sum() + mg.where(x > 0, x, 0).sum()

    assert "= [11, 12] | grad = [1, 1]" in str(graph(function, w).backward)
    assert "from #1" in line_of(graph(function, w), "lt(0, ·)")


def test_several_passes():
    def penalty(x):
        (slope,) = mg.autograd.grad((x**3).sum(), x, create_graph=True)
        return (slope * slope).sum()

    x = leaf([1.0, 2.0])
    assert "grad = [36, 288]" in line_of(graph(penalty, x).backward, "x")
    assert "There are 2 passes" in str(graph(lambda: [(x * n).sum().backward() for n in (1, 5)]).backward)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_norms_do_not_overflow(size):
    assert f"‖grad‖ = {3 * size:.4g}" in str(graph(lambda x: (x * size).sum(), leaf([1.0] * 9, mg.float64)).backward)


@pytest.mark.parametrize("length", [2, 3])
def test_what_a_function_caches_stays_usable(length):
    table, x = functools.cache(lambda: mg.arange(2.0) + 1), mg.ones(length)
    with contextlib.suppress(ValueError):
        graph(lambda: table() * x, values=False)
    assert table.cache_info().currsize == 1 and table().tolist() == [1, 2]


@pytest.mark.slow
def test_depth_and_expand():
    step, _, *batch = reference_step("meta")
    assert list(frames(graph(step, *batch, depth=1))) == ["model Transformer"]
    opened = frames(graph(step, *batch, depth=0, expand=["mlp", "cross_entropy"]))
    assert [title.split()[0] for title in opened] == ["model", "blocks.0–1", "mlp", "cross_entropy"]


def test_first_non_finite_value(device):
    def forward_fault(x):
        return (x.masked_fill(x > 1, -math.inf).softmax(0) - 1).log().exp()

    def backward_fault(x):
        return x.sqrt().sum() * 2

    for function, words in ((forward_fault, "first NaN"), (backward_fault, "first inf in backward")):
        picture, line = graph(function, leaf([0.0, 1.0, 2.0])).backward, function.__code__.co_firstlineno + 1
        marked = line_of(picture, "log" if function is forward_fault else "sqrt")
        assert f"| {words} | test_viz.py:{line}  return " in marked and str(picture).count("| first ") == 1


def test_a_nan_in_one_repeat_is_marked_with_its_layer():
    step, model, *batch = reference_step("cpu", layers=3, batch=1)
    model.blocks[2].mlp.up.weight.data[0, 0] = math.nan
    picture = graph(step, *batch)
    assert "first NaN in model.blocks.2.mlp.up" in line_of(picture, "up")
    assert "its input blocks.2.mlp.up.weight already held one" in str(picture)


def test_fusion_shows_the_launches_that_run(device):
    def function(x, w):
        h = F.silu(x * 2)
        return (h @ w).softmax(-1)

    x, w = mg.ones(8, 16), mg.ones(16, 4, requires_grad=True)
    with mg.profile() as eager:
        function(x, w)
    with mg.profile() as compiled:
        mg.compile(function)(x, w)
    picture = graph(function, x, w).fusion
    counts = re.search(r"eager: (\d+) launches.*compiled: (\d+) launches", str(picture)).groups()
    assert counts == (str(eager.launches), str(compiled.launches)) and f"on {device}" in str(picture)
    replaced = 2 if device == "cuda" else 3  # where even a small silu is one kernel in eager mode
    assert f"| mul, silu [sigmoid, mul] | in place of {replaced} launches" in line_of(picture, "launch 1")
    assert "the matmul needs all of `h` first" in line_of(picture, "launch 1")


def test_a_matmul_shows_its_epilogue_and_a_table_that_it_runs_once():
    def function(x, w):
        wave = mg.arange(64).float().sin()
        y = x @ w
        return F.silu(y) * wave

    picture = graph(function, mg.ones(256, 32), mg.ones(32, 64), view="fusion")
    assert [card.style for card in picture._scene().cards()] == ["input", "input", "table", "epilogue"]
    assert "| matmul, + silu [sigmoid, mul], + mul | in place of 3 launches" in line_of(picture, "launch 1")
    assert "on each tile of `y`" in line_of(picture, "launch 1") and "(wave float32[64])" in line_of(
        picture, "launch 1"
    )
    assert "only when the plan is built" in line_of(picture, "launch T1") and "sin" in line_of(picture, "launch T1")


@pytest.mark.slow
def test_fusion_of_a_step_accounts_for_every_launch():
    step, _, *batch = reference_step("meta", layers=4, dropout=0.1)
    report, picture = mg.compile(step).explain(*batch), graph(step, *batch, view="fusion")
    phases = re.findall(r"(forward|backward|update) ([\d,]+) → (\d+) launches", str(picture))
    assert [name for name, *_ in phases] == ["forward", "backward", "update"]
    assert sum(int(after) for *_, after in phases) == report.launches
    assert sum(int(x.replace(",", "")) for _, x, _ in phases) == report.eager_launches
    assert "blocks.1–2 Block × 2 in a row" in frames(picture)  # the last one's epilogue has the final norm
    assert re.search(r"T1 \| rope \| once", str(picture)) and re.search(r"\| qkv \+ rope \| 2 → 1 ", str(picture))
    unfolded = str(graph(step, *batch, view="fusion", fold=False, depth=9))
    assert [*map(int, re.findall(r"^ +(\d+) \|", unfolded, re.MULTILINE))] == [*range(1, report.launches + 1)]


def test_an_eager_linear_counts_with_its_own_matmul():
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 64, bias=False), *(nn.LayerNorm(64),) * 2)
    model.extend(layer for _ in range(5) for layer in (nn.Linear(64, 64, bias=False), nn.Tanh()))
    with mg.no_grad():
        rows = str(graph(model, mg.ones(256, 128), view="fusion", fold=False)).splitlines()
    matmuls = [row for row in rows if "matmul" in row]
    assert len(matmuls) == 7 and not any("0 → 1" in row for row in matmuls)


# They change nothing


@pytest.mark.parametrize("compiled", [False, True])
def test_drawing_leaves_training_as_it_is(device, compiled):
    def run(draw):
        mg.manual_seed(3)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
        optimizer = mg.optim.Adam(model.parameters())

        def step(x):
            loss = (model(x) + mg.randn(4)).square().sum()
            loss.backward()  # gradients pile up
            optimizer.step()
            return loss.detach()

        step, x, losses = mg.compile(step) if compiled else step, mg.ones(4), []
        for _ in range(3):
            if draw:
                shown = line_of(graph(step, x), "sum").split(" = ")[1].split()[0]
            losses.append(step(x).item())
            assert not draw or float(shown) == pytest.approx(losses[-1], rel=1e-3)
        return losses, [(p.tolist(), p.grad.tolist()) for p in model.parameters()], mg.rand(2).tolist()

    assert run(draw=True) == run(draw=False)


def test_functions_that_pause():
    w, kept = leaf([1.0, -2.0]), []

    def step(x):
        loss = (w * x).sum()
        if loss < 0:
            loss = -loss
        loss.backward()
        w.data -= w.grad
        kept.append(loss)
        return loss.item()

    picture = graph(step, mg.ones(2))
    assert "= 1 |" in line_of(picture, "neg") and "grad = [-1, -1]" in line_of(picture.backward, "w")
    assert (w.tolist(), w.grad, kept[0].item()) == ([1, -2], None, 1)
    with pytest.raises(RuntimeError, match="already freed"):
        kept[0].backward()
    fusion, report = str(picture.fusion), mg.compile(step).explain(mg.ones(2))
    assert (
        re.search(r"pauses at test_viz.py:\d+: a branch", fusion) and f"compiled: {report.launches} launches" in fusion
    )
    with pytest.raises(mg.CompileError, match="shapes alone"):
        graph(step, mg.ones(2), values=False)


def test_second_derivatives_and_ops_without_a_rule(registries):
    x = leaf(0.5)
    (slope,) = mg.autograd.grad(x.tanh(), x, create_graph=True)
    assert "grad = -0.7269" in line_of(graph(slope).backward, "x")
    rounded = mg.register_op("rounded", infer_meta=lambda x: x, forward=lambda xp, x: xp.round(x))
    assert "stops early: rounded (at " in str(graph(lambda x: rounded(x) * 2, x).backward)
    assert "No gradient flows" in str(graph(mg.exp, mg.ones(2)).backward)


def test_a_rule_is_shown_as_its_formula():
    assert rule_of(OPS["tanh"]) == "lambda g, y: g * (1 - y * y)"
    assert rule_of(OPS["add"]) == "lambda ctx, g: (g, g)"
    assert rule_of(OPS["matmul"]).startswith("# da = g bᵀ; db = aᵀ g\ndef ")


# Files


def texts_of(path):
    return [text.text.replace("\xa0", " ").strip() for text in ElementTree.parse(path).iter(f"{SVG}text")]


def test_formats(engine, tmp_path):
    picture = graph(Pair(), mg.ones(3))
    starts = {"svg": b"<?xml", "PNG": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph", "html": b"<!DOCTYPE html>"}
    for suffix, start in starts.items():
        assert picture.save(tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    assert {"first", "relu", "weight float32[3, 3], bias float32[3]", "matrix product"} <= {
        *texts_of(tmp_path / "a.svg")
    }
    assert picture._repr_svg_() == (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert len(list(tmp_path.iterdir())) == len(starts)


@pytest.mark.parametrize("view", ["forward", "backward"])
def test_odd_names_are_drawn_as_typed(engine, view, tmp_path):
    texts = texts_of(getattr(oddly_named(), view).save(tmp_path / "a.svg"))
    assert {*ODD_NAMES, *(f"module {name}" for name in ODD_NAMES), "</script><b>"} <= set(texts)


def test_control_characters_stay_text(engine, tmp_path):
    x = leaf(1.0)
    picture = graph(x * 2, names={"a\x1b[2J\nb\0\ud800": x})
    assert r"a\x1b[2J\nb\x00\ud800" in texts_of(picture.save(tmp_path / "a.svg"))
    assert all(c.isprintable() or c == "\n" for view in (picture, picture.fusion) for c in str(view))
    assert picture.save(tmp_path / "a.html").stat().st_size


def test_without_a_layout_engine(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    picture, old = graph(leaf(1.0).exp()), tmp_path / "a.svg"
    old.write_text("old")
    assert "exp" in picture.save(tmp_path / "a.dot").read_text(encoding="utf-8") and "exp" in repr(picture)
    for path in (old, tmp_path / "a.html"):
        with pytest.raises(RuntimeError, match=r"pip install pygraphviz.*`dot` program"):
            picture.save(path)
    assert old.read_text() == "old" and picture._repr_svg_() is None and "pygraphviz" in capsys.readouterr().err


def test_an_engine_that_does_not_load(monkeypatch, tmp_path):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libgobject-2.0.so.0: no such file')")
    monkeypatch.setenv("PATH", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pygraphviz", raising=False)
    with pytest.raises(RuntimeError, match=r"does not load \(libgobject"):
        graph(leaf(1.0).exp()).save(tmp_path / "a.svg")


@pytest.mark.slow
def test_a_long_chain_is_folded_and_cut(tmp_path):
    required("pygraphviz")
    y = leaf(0.0)
    for _ in range(20_000):
        y = y + 1
    picture = graph(y)
    assert list(frames(picture)) == ["× 6,000 in a row"] and "its oldest 14,000 ops are left out" in str(picture)
    assert picture.save(tmp_path / "a.svg").stat().st_size < 10_000


def test_a_loop(engine, tmp_path):
    w = mg.randn(4, 4, requires_grad=True)

    def loop(x):
        for _ in range(12):
            x = (x @ w).tanh()
        return x.mean()

    picture = graph(loop, mg.randn(3, 4))
    assert "#4 (between repeats)" in line_of(picture, "matmul") and "float32[] cpu = " in line_of(picture, "mean")
    assert "repeat 12 of 12" in picture.save(tmp_path / "a.html").read_text(encoding="utf-8")


def test_what_does_not_repeat_is_cut_with_a_note():
    x = y = leaf(0.0)
    for i in range(500):
        y = y + i
    assert len(graph(y)._scene().cards()) == 62 and "440 more are not drawn" in str(graph(y))
    many = [leaf(1.0) for _ in range(300)]
    assert len(graph(mg.stack([x, *many]))._scene().cards()) <= 32


@pytest.mark.slow
def test_the_small_model(tmp_path):
    """It fits a screen with text of at least 11 pixels, and its page is small."""
    required("pygraphviz")
    step, _, *batch = reference_step("meta", "small", 32_000, half=True)
    picture = graph(step, *batch, device="cuda")
    for view in (picture, picture.backward, picture.fusion):
        svg = ElementTree.parse(view.save(tmp_path / "a.svg")).getroot()
        scale = min(1600 / float(svg.get("width")), 1200 / float(svg.get("height")))
        assert scale * min(float(text.get("font-size")) for text in svg.iter(f"{SVG}text")) >= 11
    assert picture.save(tmp_path / "a.html").stat().st_size < 5e6


def test_a_large_function_is_not_run():
    x, w = mg.ones(1, 1).expand(20_000, 8), mg.ones(8, 20_000, requires_grad=True)
    tracemalloc.start()
    try:
        text = str(graph(lambda x, w: (x @ w).tanh().sum(), x, w).backward)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert "values=True runs it" in text and "saved result: 1.6 GB" in text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: graph(mg.ones(2)), "does not require grad"),
        (lambda: graph(np.ones(2)), "expected a tensor, a function or a module, got ndarray"),
        (lambda: graph(leaf(1.0), leaf(2.0)), "takes no arguments"),
        (lambda: graph(lambda: None), "calls no op"),
        (lambda: graph(leaf(1.0), view="side"), "forward, backward, fusion"),
        (lambda: graph(leaf(1.0), depth=-1), "at least 0"),
        (lambda: graph(leaf(1.0), names={"a": 1}), "tensors or modules"),
        (lambda: graph(leaf(1.0), device="tpu"), "unknown device"),
        (lambda: graph(Pair(), mg.ones(3), expand="third"), r"\(Linear, Pair, first, second\), but got 'third'"),
        (lambda: graph(Pair(), mg.ones(4)), "linear: weight must be"),
        (lambda: graph(mg.exp, mg.ones(2, device="meta"), values=True), "meta device"),
        (lambda: mg.compile(graph)(leaf(1.0)), "outside the function"),
        (lambda: graph(leaf(1.0)).save("a.jpg"), r"\.svg, \.png"),
        (lambda: graph(leaf(1.0)).save("no/such/a.dot"), "no such folder"),
    ],
)
def test_misuse(call, words):
    with pytest.raises((TypeError, ValueError, RuntimeError, OSError), match=words):
        call()


def test_command_line(tmp_path, capsys):
    assert main(["graph", "--preset", "micro", "--device", "cpu", "--view", "backward"]) == 0
    assert re.search(r"qkv linear ‖grad‖ = [\d.]+ to [\d.]+", capsys.readouterr().out)
    assert main(["graph", "--preset", "baby", "--layers", "2", "--device", "cuda", "-o", str(tmp_path / "a.dot")]) == 0
    assert "bfloat16[64, 256, 1152] cuda" in (tmp_path / "a.dot").read_text(encoding="utf-8")
    assert main(["graph", "--preset", "micro", "-o", str(tmp_path / "a.gif")]) == 1
    assert ".svg, .png" in capsys.readouterr().err


def test_importing_minigrad_loads_nothing_for_pictures():
    code = "import sys, minigrad; print(*sys.modules); minigrad.viz; print(*sys.modules)"
    before, after = (
        set(x.split()) for x in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    )
    assert "minigrad.viz" in after - before and not after & {"pygraphviz", "matplotlib"}
