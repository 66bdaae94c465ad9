"""Sizes past the command line's limits are refused at once, from options and from files. Each has a memory cap."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import TINY, required

import minigrad as mg
from minigrad.training import checkpoint, recipe

pytestmark = pytest.mark.slow

PATHS = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
ENVIRONMENT = os.environ | {"PYTHONPATH": PATHS, "OMP_NUM_THREADS": "1"}
NARROW = "--width", 8, "--heads", 1, "--hidden", 8, "--context", 8, "--batch", 1, "--device", "cpu"
TRAIN = "train", "--data", "text.txt", *TINY, "--device", "cpu", "--steps", 1, "--eager", "--out", "out"


def start(*words, **more):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it

    command, pipe = [sys.executable, "-m", "minigrad", *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, env=ENVIRONMENT, preexec_fn=limit, text=True, stdout=pipe, stderr=pipe, **more)


def finish(job, status):
    try:
        out, errors = job.communicate(timeout=60)
    finally:
        job.kill()
    assert (job.returncode, errors.count("\n")) == (status, int(status > 0)), errors
    return errors if status else out


@pytest.mark.parametrize(
    ("command", "option", "size"),
    [
        ("graph", "--layers", 10**6),
        ("graph", "--vocabulary", 10**18),
        ("graph", "--hidden", 10**18),
        ("train", "--layers", 20_000),
        ("train", "--context", 300_000),
    ],
)
def test_a_size_past_its_limit(run, command, option, size):
    assert f"{option} can be at most" in finish(start(command, *NARROW, option, size), 1)


@pytest.mark.parametrize(
    "options",
    [
        ["--width", 20_000],
        ["--hidden", 1 << 20, "--context", 1024],
        ["--vocabulary", 1 << 24, "--context", 1024],
        ["--context", 1 << 17],
    ],
    ids=lambda options: options[0],
)
def test_a_step_that_is_large_in_any_way_is_drawn_from_shapes(run, options):
    assert "AdamW" in finish(start("graph", "--layers", 1, *NARROW, *options), 0)


def test_sizes_in_a_checkpoint(run):
    run(*TRAIN)
    generate = "generate", "--prompt", "the", "--max-new-tokens", 9, "--seed", 0, "--device", "cpu", "--model"
    good, wanted = mg.load("out/model.safetensors"), run(*generate, "out")
    os.remove("out/best.safetensors")
    refusals = {"context": "the text is too short", "layers": "needs at least", "batch": "needs at least"}
    for name, words in refusals.items():
        mg.save(good | {"settings": good["settings"] | {name: 10**9}}, "out/model.safetensors")
        assert words in finish(start("train", "--out", "out", "--resume"), 1)
        said = finish(start(*generate, "out/model.safetensors"), int(name == "layers"))
        assert "too few for" in said if name == "layers" else said == wanted


def test_a_run_that_is_past_a_limit_still_opens(run, monkeypatch):
    run(*TRAIN, "--steps", 2)
    monkeypatch.setitem(recipe.LIMITS, "context", 1)
    assert "can be at most 1," in run(*TRAIN, "--overwrite", status=1)
    run(*TRAIN, "--steps", 4, "--resume")
    assert run("generate", "--prompt", "the", "--model", "out").startswith("the")


def test_a_tokenizer_in_a_checkpoint_cannot_ask_for_padding(run):
    required("tokenizers")
    run(*TRAIN, "--tokenizer", "bpe", "--vocabulary", 270)
    good, padding = mg.load("out/best.safetensors"), {"strategy": {"Fixed": 1000}, "direction": "Right"}
    padding |= {"pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    definition = json.dumps(json.loads(good["tokenizer"]["definition"]) | {"padding": padding})
    mg.save(good | {"tokenizer": {"kind": "bpe", "definition": definition}}, "padded")
    found = [
        checkpoint.load_run(Path(name)).tokenizer.encode(b"the fox") for name in ("padded", "out/best.safetensors")
    ]
    assert found[0].tolist() == found[1].tolist()


def test_a_text_that_cannot_fit(run):
    os.truncate("text.txt", 1 << 40)
    assert "the text needs at least 1.0 TiB" in finish(start(*TRAIN), 1)
    with subprocess.Popen(["yes", "and so on"], stdout=subprocess.PIPE) as endless:
        job = start("train", "--data", "/dev/stdin", "--device", "cpu", stdin=endless.stdout)
        assert "the rest of the text" in finish(job, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_the_compiler(run, number):
    job = start("train", "--data", "text.txt", *NARROW, "--layers", 512, "--out", "out")
    assert [job.stdout.readline()[:5] for _ in range(2)] == ["Text:", "Model"]
    time.sleep(1)  # so that it is tracing
    job.send_signal(number)
    assert "Stopped and saved at step 0. To go on" in finish(job, 128 + number)
