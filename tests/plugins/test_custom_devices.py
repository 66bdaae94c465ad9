"""`mg.register_device`, entry points, the conformance check, and the example device."""

import ast
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from micro_training import cpu_losses, micro

import minigrad as mg
from minigrad.base import dtypes
from minigrad.checks import samples
from minigrad.cli import main
from minigrad.core.op import OPS
from minigrad.explain.which_kernel import watching
from minigrad.plugins import fallback

pytestmark = pytest.mark.usefixtures("registries")
EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGE = EXAMPLES / "custom_device"


class Boxed(mg.Device):
    def from_numpy(self, array):
        return {"data": array.copy()}

    def to_numpy(self, array):
        return array["data"].copy()


def test_kernel_then_decomposition_then_fallback(mode, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    mg.register_device(box := Boxed("box"))
    mg.register_kernel("mul", box, lambda a, b: {"data": a["data"] * b["data"]}, accepts=lambda a, b: a == b)
    x, silu = mg.tensor([1.0, -2.0], device="box"), mode(mg.nn.functional.silu)
    with pytest.warns(UserWarning, match="sigmoid") as caught, mg.profile() as p:
        results = [silu(x) for _ in range(2)]
    assert (p.launches, p.fallbacks, len(caught)) == (4, 2, 1)
    np.testing.assert_allclose(results[1].numpy(), [0.731059, -0.238406], rtol=1e-5)


def test_without_a_backend_a_step_runs_op_by_op():
    mg.register_device(Boxed("box"))
    runs, x = [], mg.ones(1, device="box")
    step = mg.compile(lambda x: runs.append(1) or x + 1)
    assert ([step(x).item() for _ in range(3)], len(runs), step.compilations) == ([2, 2, 2], 3, 0)


def test_bad_devices():
    for exception, words, device in [
        (TypeError, "instance of mg.Device", Boxed),
        (ValueError, "already is a device", Boxed("cpu")),
        (ValueError, "ASCII identifier", Boxed("box:1")),
        (TypeError, "must define from_numpy", mg.Device("bare")),
    ]:
        with pytest.raises(exception, match=words):
            mg.register_device(device)


def install(folder, name, entry_points, code=None):
    """What pip leaves behind. CI also installs the example with pip itself."""
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[minigrad.devices]\n{entry_points}\n")
    if code is not None:
        (folder / f"{name}.py").write_text(code)


@pytest.fixture
def bytebox(tmp_path, monkeypatch):
    project = tomllib.loads((PACKAGE / "pyproject.toml").read_text())["project"]
    install(tmp_path, "example", "bytebox = " + project["entry-points"]["minigrad.devices"]["bytebox"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return "bytebox"


@pytest.mark.slow
def test_the_example_passes_the_conformance_check(bytebox, capsys):
    assert main(["devices", "--check", bytebox]) == 0
    verdict, *fallbacks = capsys.readouterr().out.splitlines()
    assert verdict.startswith("bytebox passed")
    assert "erf" in dict(line.split(": ") for line in fallbacks)["fell back to the CPU in float32"].split(", ")


@pytest.mark.slow
def test_the_example_trains_micro_in_strict_mode(bytebox):
    with mg.strict():
        losses, _ = micro(bytebox, mg.compile, 4)
    np.testing.assert_allclose(losses, cpu_losses()[:4], rtol=0, atol=1e-4)


def test_the_examples_use_public_names_only_and_the_package_is_small():
    files = [*PACKAGE.glob("*.py"), *PACKAGE.glob("*.toml")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150
    for path in (PACKAGE / "bytebox.py", EXAMPLES / "custom_op.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)) and "minigrad" in ast.unparse(node):
                assert ast.unparse(node) == "import minigrad as mg"
            if isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_")
                owner = {"mg": mg, "mg.xpu": mg.xpu, "mg.nn": mg.nn, "mg.optim": mg.optim}.get(ast.unparse(node.value))
                assert owner is None or node.attr in owner.__all__


@pytest.mark.devices("kl3")
def test_the_custom_op_example_on_the_xpu(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["custom_op.py", "xpu"])
    runpy.run_path(str(EXAMPLES / "custom_op.py"), run_name="__main__")
    assert "takes the kernel 'softcap_on_cores'" in capsys.readouterr().out


BROKEN = {
    "raises": ("raise OSError('no driver')", "OSError: no driver"),
    "exits": ("import sys; sys.exit(3)", "SystemExit: 3"),
    "syntax": ("def (", "SyntaxError"),
    "missing": (None, "No module named 'missing'"),
    "forgets": ("def register(): pass", "registered no device named 'forgets'"),
    "halfway": (
        "import minigrad as mg\nclass D(mg.Device): holds_data = False\n"
        "def register(): mg.register_device(D('halfway')); 1 / 0",
        "ZeroDivisionError",
    ),
}


@pytest.mark.slow
def test_broken_plug_ins_break_only_themselves(tmp_path, bytebox, capsys):
    for name, (code, _) in BROKEN.items():
        install(tmp_path, name, f"{name} = {name}:register", code)
    install(tmp_path, "damaged", "no equals sign")
    install(tmp_path, "impostor", "cpu = impostor:register", "raise SystemExit")
    program = "import sys, minigrad as mg; assert 'bytebox' not in sys.modules; print(mg.ones(1).to('bytebox'))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("tensor([1.], device='bytebox')\n", "")
    assert main(["devices"]) == 0
    listed = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert listed["bytebox"].startswith("available") and listed["cpu"].startswith("available")
    for name, (_, words) in BROKEN.items():
        assert listed[name].startswith("not available") and words in listed[name]
        with pytest.raises(RuntimeError, match=f"the {name} device's plug-in, {name}:register, does not load"):
            mg.ones(1).to(name)
    with pytest.raises(ValueError, match=r"unknown device 'bitebox'.* bytebox"):
        mg.device("bitebox")


def test_the_table_comes_from_the_registry(bytebox, capsys):
    op = mg.register_op("mine", infer_meta=lambda x: x, forward=lambda x: x, dtypes=[mg.float32, mg.float64])
    mg.register_kernel(op, "cuda", abs, dtypes=[mg.float32])
    mg.register_kernel(op, "cpu", abs, accepts=lambda x: x.ndim == 2)
    with mg.xpu.configure(generation="kl2"):
        assert main(["devices", "--ops"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    head = next(line for line in lines if line[:2] == ["op", "device"])
    rows = {
        tuple(line[:2]): dict(zip(head[2:], line[2:], strict=True)) for line in lines if line[:1] and line[0] in OPS
    }
    assert set(rows) == {(name, device) for name in OPS for device in ("cpu", "cuda", "xpu", "bytebox")}

    def cells(name, device):
        return [rows[name, device][dtype] for dtype in ("i32", "bf16", "f32", "f64")]

    assert [cells("mine", device) for device in ("cpu", "cuda", "xpu")] == [
        [".", ".", "Ka", "Ka"],
        [".", ".", "K", "F"],
        [".", ".", "F", "F"],
    ]
    assert (cells("clip_grad", "xpu"), cells("silu", "xpu")) == (["K", "F", "K", "F"], [".", "d", "d", "d"])
    assert cells("exp", "bytebox") == [".", "F", "K", "F"]


def test_the_conformance_samples_reach_every_op():
    with watching() as seen, mg.device("meta"):
        for dtype in (mg.float32, mg.int64, mg.complex64):
            for op, function, arrays in samples.calls(dtype):
                inputs = [mg.tensor(a) for a in arrays]
                start, results = len(seen), function(*(x.requires_grad_(x.dtype is mg.float32) for x in inputs))
                assert op in {choice.op for choice, _ in seen[start:]}
                for y in results if isinstance(results, (list, tuple)) else [results]:
                    if y.requires_grad and y.dtype is mg.float32:
                        y.sum().backward(retain_graph=True)
    assert {choice.op for choice, _ in seen} == set(OPS) - {"transfer"}
    assert all(any(samples.calls(dtype)) for dtype in dtypes.ALL)


@pytest.mark.devices("cuda", "kl3")
@pytest.mark.slow
def test_built_in_devices_conform(device):
    with mg.strict():
        report = mg.check_device(device, [mg.bfloat16] if device == "xpu" else [mg.float32, mg.bool])
    assert (report.calls > 80, report.fallbacks) == (True, {})


def test_the_conformance_check_catches_a_wrong_device():
    class Aliasing(Boxed):
        def from_numpy(self, array):
            return {"data": array}

    class Flattening(Boxed):
        def from_numpy(self, array):
            return {"data": np.ascontiguousarray(array).copy()}

    for device, words in ((Aliasing("a"), "must copy"), (Flattening("f"), r"bool\[\] came back as bool\[1\]")):
        mg.register_device(device)
        with pytest.raises(mg.OpcheckError, match=f"fails the memory check: .*{words}"):
            mg.check_device(device)
    mg.register_device(box := Boxed("box"))
    with pytest.raises(mg.OpcheckError, match="strict mode forbids"), mg.strict():
        mg.check_device(box)
    mg.register_kernel(
        "sub", box, lambda a, b: {"data": b["data"] - a["data"]}, accepts=lambda a, b: type(a) is type(b)
    )
    with pytest.raises(mg.OpcheckError, match="sub fails the kernel check"):
        mg.check_device("box")


@pytest.mark.parametrize(
    ("op", "wrong", "words"),
    [
        ("floor", lambda x: np.floor(x).astype(np.float64), r"floor: infer_meta promised float32.* gave float64"),
        ("maximum", np.fmax, "maximum fails the kernel check.* but nan"),
        ("softmax", lambda x, dim: np.exp(x) / np.exp(x).sum(dim, keepdims=True), "softmax fails the kernel check"),
        ("check_index", lambda ids, low, high: ids, "fails the index check: row -1"),
        ("expm1", np.exp, "fails the training check"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_conformance_check_catches_a_wrong_kernel(op, wrong, words, monkeypatch):
    every_call = samples.calls
    monkeypatch.setattr(samples, "calls", lambda dtype: (x for x in every_call(dtype) if x[0] == op != "expm1"))

    def kernel(*inputs, **attrs):
        return {"data": np.asarray(wrong(*(x["data"] if type(x) is dict else x for x in inputs), **attrs))}

    mg.register_device(box := Boxed("box"))
    mg.register_kernel(op, box, kernel)
    with pytest.raises(mg.OpcheckError, match=words):
        mg.check_device(box, [mg.float32])
