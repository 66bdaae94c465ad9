"""The command line, from text to checkpoint to sample."""

import gc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.numpy
from helpers import NOT_ON_XPU, TEXT, TINY, array, metrics

import minigrad as mg
from minigrad.cli import main
from minigrad.models import Transformer, TransformerConfig
from minigrad.training import checkpoint, loop, recipe

VERSION_1 = Path(__file__).parents[1] / "data" / "run-v1.safetensors"


@NOT_ON_XPU
def test_train_then_generate(run, device):
    out = run("train", "--data", "text.txt", *TINY, "--steps", 150, "--out", "a run", "--device", device)
    assert all(words in out for words in ("tokens/s", "left", "Sample:\nthe quick br", "'a run'"))
    assert "\x1b" not in out
    lines = metrics("a run")
    assert [line["step"] for line in lines] == list(range(1, 151))
    assert lines[-1]["val_loss"] < 0.3 < 3 < lines[0]["loss"]
    assert len(ElementTree.parse("a run/loss.svg").findall("{*}circle")) == sum("val_loss" in line for line in lines)

    # The last line's loss is over every character of the last tenth.
    model, alphabet = checkpoint.load_model(Path("a run/model.safetensors"))[1].to(device), sorted(set(TEXT))
    ids, total = np.array([*map(alphabet.index, TEXT[len(TEXT) * 9 // 10 :])]), 0.0
    for start in range(0, len(ids) - 1, 16):
        window = ids[start : start + 17]
        total -= array(model(mg.tensor(window[None, :-1]))[0].log_softmax(-1))[range(len(window) - 1), window[1:]].sum()
    assert lines[-1]["val_loss"] == pytest.approx(total / (len(ids) - 1), abs=1e-5 if device == "cpu" else 5e-3)

    generate = "generate", "--model", "a run", "--device", device, "--prompt", "quick b", "--max-new-tokens", 16
    assert run(*generate, "--temperature", 0) == run(*generate, "--top-k", 1) == "quick brown fox [/bold]\n"
    hot = [run(*generate, "--temperature", 5, "--seed", seed) for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]


@pytest.mark.slow
def test_default_text_and_folder_eager_and_seed(run):
    for options in ([], ["--eager"], ["--seed", 1]):
        assert "language reference" in run("train", *TINY, "--steps", 3, "--dropout", 0.1, "--device", "cpu", *options)
    compiled, eager, reseeded = ([line["loss"] for line in metrics(f"runs/micro-{n}")] for n in (1, 2, 3))
    assert compiled == pytest.approx(eager, abs=1e-5)
    assert compiled != pytest.approx(reseeded, abs=1e-3)


@NOT_ON_XPU
@pytest.mark.parametrize("chunk_seconds", [0, 1e9], ids=["one step at a time", "many"])
def test_the_loop_trains_like_a_plain_one(device, run, monkeypatch, chunk_seconds):
    monkeypatch.setattr(loop, "CHUNK_SECONDS", chunk_seconds)
    preset = recipe.Preset(layers=1, width=32, heads=4, hidden=48, context=16, batch=3, lr=0.01)
    options = "--batch", 3, "--seed", 5, "--steps", 12, "--validate-every", 7, "--device", device
    with mg.device("cpu"):  # where weights are drawn
        run("train", "--data", "text.txt", *TINY, *options, "--out", "out")
        mg.manual_seed(5)
        model = Transformer(preset.config(len(alphabet := sorted(set(TEXT))))).to(device)
    tokens, random = [*map(alphabet.index, TEXT[: len(TEXT) * 9 // 10])], np.random.default_rng(5)

    optimizer, expected = recipe.make_optimizer(model, preset.lr), []
    step = recipe.make_step(model, optimizer, half=device == "cuda")
    for number in range(1, 13):
        for group in optimizer.param_groups:
            group["lr"] = recipe.learning_rate(number, 12, preset.lr)
        windows = np.array([tokens[at : at + 17] for at in random.integers(len(tokens) - 16, size=3)])
        expected.append(step(mg.tensor(windows[:, :-1]), mg.tensor(windows[:, 1:])).item())
    assert [line["loss"] for line in metrics("out")] == pytest.approx(expected, abs=1e-4 if device == "cpu" else 3e-2)


def test_progress_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    out = run("train", "--data", "text.txt", *TINY, "--steps", 30, "--device", "cpu")
    assert all(words in out for words in ("━", "30/30  loss", "tokens/s", "0:00 left"))


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (None, [], "No such file"),
        (b"", [], "given is empty"),
        (b"\xef\xbb\xbf", [], "given is empty"),
        (b"brief", [], "too short: it has 5 characters, and a --context of 16 needs at least 19"),
        (b"brief", ["--tokenizer", "bpe"], "too short: it has 5 tokens"),
        (bytes(range(256)) * 9, [], "given is binary"),
        (TEXT.encode(), ["--vocabulary", 300], "is for --tokenizer bpe"),
        (TEXT.encode(), ["--width", 2**20], "TiB on cpu"),
        (TEXT.encode(), ["--batch", 2**20, "--layers", 500], "needs at least"),
        (TEXT.encode(), ["--resume"], "takes the run's folder as --out"),
        (TEXT.encode(), ["--resume", "--out", "runs"], "no checkpoint in runs"),
        (TEXT.encode(), ["--heads", 5], "multiple of heads"),
        (TEXT.encode(), ["--dropout", 1], "dropout"),
        (TEXT.encode(), ["--device", "tpu"], "unknown device"),
        (TEXT.encode(), ["--device", "meta"], "no data"),
        (TEXT.encode(), ["--out", "text.txt"], "is a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_training_input(run, content, options, words):
    if content is not None:
        Path("given").write_bytes(content)
    errors = run("train", "--data", "given", *TINY, "--device", "cpu", *options, status=1)
    assert words in errors
    assert (errors.count("\n"), Path("runs").exists()) == (1, False)


@pytest.mark.parametrize(
    "options",
    [
        ["--steps", "0"],
        ["--steps", "1e3"],
        ["--lr", "nan"],
        ["--out", ""],
        ["--preset", "huge"],
        ["--encoding", "rot13"],
        ["--batch", "9" * 400],
    ],
)
def test_bad_options(options, capsys):
    with pytest.raises(SystemExit):
        main(["train", *options])
    assert options[0] in capsys.readouterr().err.splitlines()[-1]


def test_version_1_checkpoint_loads(run):
    assert (
        run("generate", "--model", VERSION_1, "--prompt", "ab", "--max-new-tokens", 6, "--temperature", 0)
        == "abcdabcd\n"
    )


def test_bad_generation_input(run):
    good = mg.load(VERSION_1, "cpu")
    safetensors.numpy.save_file({name: x.numpy() for name, x in good["model"].items()}, "foreign")
    mg.save(good | {"version": checkpoint.VERSION + 1}, "newer")
    mg.save(good | {"model": good["model"] | {"norm.weight": mg.ones(3)}}, "misshapen")
    Path("cut").write_bytes(VERSION_1.read_bytes()[:-10])
    cases = [
        ("absent", "a", "no model"),
        ("foreign", "a", "did not write"),
        ("newer", "a", "newer"),
        ("cut", "a", "cannot load"),
    ]
    cases += [
        ("misshapen", "a", "norm.weight"),
        (VERSION_1, "a?", "'?'"),
        (VERSION_1, "", "at least one"),
        (VERSION_1, "a\udcff", "not text"),
    ]
    for model, prompt, words in cases:
        assert words in run("generate", "--model", model, "--prompt", prompt, status=1)


def test_deterministic_runs_repeat_on_a_gpu(run, gpu):
    train = "train", "--data", "text.txt", *TINY, "--steps", 30, "--dropout", 0.1, "--device", gpu, "--deterministic"
    try:
        run(*train, "--out", "a"), run(*train, "--out", "b")
    finally:
        mg.use_deterministic_algorithms(False)
    assert Path("a/metrics.jsonl").read_text() == Path("b/metrics.jsonl").read_text()


def test_strict_training_on_the_xpu(run):
    train = "train", "--data", "text.txt", *TINY, "--steps", 3, "--device", "xpu", "--strict"
    assert "compiled on xpu" in run(*train, "--out", "out")
    with mg.disable_kernels("matmul"):
        assert "strict mode forbids falling back" in run(*train, status=1)
    gc.collect()
    with mg.xpu.configure(global_bytes=mg.xpu.memory_allocated() + 10_000):
        assert "on xpu, which has 9.8 KiB free" in run(*train, status=1)
    assert not any(Path("runs").iterdir())


def test_the_memory_that_is_asked_for_is_really_needed(run):
    train = "train", "--data", "text.txt", *TINY, "--width", 256, "--hidden", 512, "--steps", 1, "--device", "xpu"
    config = TransformerConfig(vocabulary=len(set(TEXT)), layers=1, width=256, heads=4, hidden=512, context=16)
    assert recipe.parameters(config) == sum(p.numel() for p in Transformer(config).parameters())
    gc.collect()
    with mg.xpu.configure(global_bytes=mg.xpu.memory_allocated() + recipe.needed_bytes(config, 8, mg.device("xpu"))):
        assert "out of global memory" in run(*train, "--out", "out", status=1)
    assert not Path("out").exists()  # so the mended command will not be refused


def test_devices(run):
    lines = run("devices").splitlines()
    assert lines[0].startswith("cpu   available: NumPy")
    assert lines[1].startswith("cuda  available" if mg.cuda.is_available() else "cuda  not available: ")


def test_schedule():
    rates = [recipe.learning_rate(step, 2000, 1e-3) for step in (1, 100, 101, 1050, 2000)]
    assert rates == pytest.approx([1e-5, 1e-3, 1e-3, 5.5e-4, 1e-4], rel=1e-3)
