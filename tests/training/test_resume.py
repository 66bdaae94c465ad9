"""A run that is stopped, in whatever way, goes on as if it had not been."""

import fcntl
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import TEXT, TINY, metrics, required, room_for
from runs import DATA, ENVIRONMENT, RESUME, TRAIN, at_step, interrupt, no_sample, saved, saved_step  # noqa: F401

import minigrad as mg
from minigrad.base import files
from minigrad.training import checkpoint, loop, recipe
from minigrad.training.folder import RUN_FILES

# ruff: noqa: F811


def bits(folder):
    found = saved(folder)
    tensors = [*found["model"].values(), *(x for state in found["optimizer"]["state"].values() for x in state.values())]
    written = [Path(folder, name).read_bytes() for name in ("metrics.jsonl", "loss.svg")]
    return [x.numpy().tobytes() for x in tensors], found["random"], found["tokenizer"], written


@pytest.mark.parametrize("options", [[], ["--eager", "--tokenizer", "bpe", "--vocabulary", 270]], ids=["char", "bpe"])
def test_signals_lose_nothing(run, at_step, options):
    if options:
        required("tokenizers")
    run(*TRAIN, *options, "--out", "unbroken")
    at_step(3, interrupt)
    run(*TRAIN, *options, "--out", "out", status=130)
    assert saved_step() == len(metrics("out")) == 3
    for step, number in (10, signal.SIGTERM), (24, signal.SIGINT):  # each cuts a validation short
        at_step(step, lambda trainer, number=number: signal.raise_signal(number))
        run(*RESUME, status=128 + number)
        assert (saved_step(), "val_loss" in metrics("out")[-1]) == (step, False)
    assert "Resumed at step 24 of 24" in run(*TRAIN, *options, *RESUME[1:])
    assert bits("out") == bits("unbroken")
    assert "has finished" in run(*RESUME)
    assert bits("out") == bits("unbroken")


@pytest.mark.slow
def test_a_killed_process_loses_only_the_steps_since_its_last_save(run):
    options = *TRAIN, "--steps", 600, "--validate-every", 200, "--save-every", 7
    run(*options, "--out", "unbroken")
    command = [sys.executable, "-m", "minigrad", *map(str, options), "--out", "out"]
    log = Path("out/metrics.jsonl")
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 30):
            time.sleep(0.001)
        process.kill()
    logged = log.read_text().count("\n")
    assert logged - 7 <= saved_step() < 600
    log.write_text(log.read_text() + '{"step": 9')
    run(*RESUME, "--save-every", 1000)
    assert bits("out") == bits("unbroken")
    assert sorted(os.listdir("out")) == sorted(RUN_FILES)


def test_a_full_disk_keeps_the_last_checkpoint(run, at_step, monkeypatch):
    run(*TRAIN, "--out", "unbroken")
    save = room_for(20_000)(checkpoint.save)
    with monkeypatch.context() as patch:
        at_step(12, lambda trainer: patch.setattr(checkpoint, "save", save))
        errors = run(*TRAIN, "--out", "out", "--save-every", 5, status=1)
    assert errors.startswith("minigrad: out/model.safetensors: File too large. The checkpoint of step 10 is intact")
    assert (saved_step(), sorted(os.listdir("out"))) == (10, sorted(RUN_FILES))
    run(*RESUME)
    assert bits("out") == bits("unbroken")


def test_without_save_every_the_clock_decides(run, at_step, monkeypatch):
    seen = []
    at_step(5, lambda trainer: (seen.append(saved_step()), monkeypatch.setattr(loop, "SAVE_SECONDS", 0)))
    at_step(7, lambda trainer: seen.append(saved_step()))
    run(*TRAIN, "--out", "out")
    assert seen == [0, 6]


@pytest.mark.parametrize(
    ("step", "rate", "words"),
    [
        (7, math.inf, "the loss stopped being finite at step 8"),
        (8, math.inf, "the loss stopped being finite after step 8"),
        (10, math.inf, "validation loss stopped being finite after step 10"),
        (8, 1e25, "a weight rose to"),
        (8, 1000, "the loss rose to"),
    ],
)
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(run, monkeypatch, step, words, rate):
    schedule = recipe.learning_rate
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "learning_rate", lambda at, *more: rate if at == step else schedule(at, *more))
        errors = run(*TRAIN, "--out", "out", "--save-every", 4, status=1)
    assert words in errors
    assert f"step {(step - 1) // 4 * 4} is intact. To go on: minigrad train --out out --resume --lr 0.001" in errors
    assert all(np.isfinite(x.numpy()).all() for x in saved()["model"].values())
    assert all(math.isfinite(line["loss"]) for line in metrics("out"))


def test_output_that_cannot_be_written_saves_the_run(run, monkeypatch):
    def read_three(lines, *more):
        next(lines), next(lines), next(lines)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    monkeypatch.setattr("minigrad.cli.training.show_progress", read_three)
    assert "checkpoint of step 4 is intact" in run(*TRAIN, "--out", "out", status=1)


@pytest.mark.slow
def test_a_reader_that_goes_away_saves_the_run(run):
    command = [sys.executable, "-m", "minigrad", *map(str, TRAIN), "--steps", "1000000", "--out", "out"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        job.stdout.close()
        errors = job.stderr.read()
    assert (job.returncode, errors.partition(".")[0]) == (141, f"Stopped and saved at step {saved_step()}")


def test_a_run_follows_its_folder(run, at_step):
    at_step(3, lambda trainer: (os.rename("out", "moved"), os.mkdir("out")))
    run(*TRAIN, "--out", "out")
    assert (saved_step("moved"), len(metrics("moved")), os.listdir("out")) == (24, 24, [])
    at_step(3, lambda trainer: shutil.rmtree("out"))
    assert run(*TRAIN, "--out", "out", status=1) == "minigrad: the run's folder out is gone\n"


def test_a_copied_project_uses_its_own_text(run):
    run(*TRAIN, "--out", "out", "--steps", 1)
    shutil.copytree("out", "copy/out"), shutil.copytree("out", "other/out"), shutil.copy("text.txt", "copy")
    Path("other/text.txt").write_text("another text")
    run("train", "--out", "other/out", "--resume", "--steps", 2)
    Path("text.txt").write_text("changed since")
    run("train", "--out", "copy/out", "--resume", "--steps", 2)
    assert bits("copy/out") == bits("other/out")


def test_an_earlier_run_is_kept(run, at_step):
    run(*TRAIN, "--out", "out")
    before = bits("out")
    assert "--resume to go on with it, or --overwrite" in run(*TRAIN, "--out", "out", status=1)
    at_step(1, lambda trainer: bytes(1 << 62))
    assert "out of memory" in run(*TRAIN, "--out", "out", "--overwrite", status=1)
    with files.opened(Path("out")) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        assert "another process" in run(*RESUME, status=1)
        assert "another process" in run(*TRAIN, "--out", "out", "--overwrite", status=1)
    assert bits("out") == before
    at_step(2, interrupt)
    assert "out/overwritten-run" in run(*TRAIN, "--out", "out", "--overwrite", "--steps", 2, status=130)
    assert bits("out/overwritten-run") == before
    run(*RESUME)
    assert (len(metrics("out")), saved_step(), len(os.listdir("out"))) == (2, 2, len(RUN_FILES))


def test_what_may_change_on_resuming(run):
    run(*TRAIN, "--out", "out", "--steps", 4)
    before, other = bits("out"), Path("other.txt")
    other.write_text(TEXT[::-1])
    refused = {
        ("--width", 64): "--width cannot change when a run is resumed, and this one has --width 32",
        ("--tokenizer", "byte"): "has --tokenizer char",
        ("--steps", 3): "at step 4 already",
        ("--data", other): "other.txt is not the text",
        ("--overwrite",): "no --overwrite",
    }
    for options, words in refused.items():
        assert words in run(*RESUME, *options, status=1)
    Path("text.txt").rename("moved.txt")
    assert "no longer at" in run(*RESUME, status=1)
    assert bits("out") == before
    run(*RESUME, "--data", "moved.txt", "--steps", 6, "--lr", 0, "--batch", 2)
    run(*RESUME, "--steps", 7)
    assert (len(metrics("out")), bits("out")[0][0]) == (7, before[0][0])


def test_a_bad_checkpoint_is_named_and_left_alone(run):
    run(*TRAIN, "--out", "out", "--steps", 2)
    good, path = saved(), Path("out", checkpoint.FILE_NAME)
    spoiled = {
        "newer minigrad": {"version": checkpoint.VERSION + 1},
        "did not write": {"format": "another"},
        "'norm.weight' must be": {"model": good["model"] | {"norm.weight": mg.ones(3)}},
        "damaged": {"random": {}},
        "steps cannot be": {"settings": good["settings"] | {"steps": "many"}},
    }
    for words, change in spoiled.items():
        mg.save(good | change, path)
        assert words in run(*RESUME, status=1)
    os.truncate(path, 9000)
    assert "truncated" in run(*RESUME, status=1)
    assert (path.stat().st_size, len(metrics("out"))) == (9000, 2)


@pytest.mark.slow
@pytest.mark.devices("cuda", "kl3")
def test_a_run_moves_between_devices(run, at_step, device):
    with mg.device("cpu"):
        options = *TRAIN, "--steps", 6, "--dropout", 0
        run(*options, "--out", "unbroken")
        at_step(2, interrupt), at_step(4, interrupt)
        run(*options, "--out", "out", status=130)
        run(*RESUME, "--device", device, status=130)
        assert saved()["settings"]["device"] == device
        run(*RESUME, "--device", "cpu")
    found, wanted = ([line["loss"] for line in metrics(name)] for name in ("out", "unbroken"))
    assert found == pytest.approx(wanted, abs=2e-2 if device == "cuda" else 1e-4)


def test_a_deterministic_run_on_a_gpu_resumes_with_the_same_bits(run, at_step, gpu):
    options = *TRAIN, "--device", gpu, "--deterministic"
    try:
        run(*options, "--out", "unbroken")
        at_step(7, interrupt)
        run(*options, "--out", "out", status=130), run(*RESUME)
    finally:
        mg.use_deterministic_algorithms(False)
    assert bits("out") == bits("unbroken")


def test_the_default_text_travels_with_the_run(run, monkeypatch):
    run("train", *TINY, "--device", "cpu", "--steps", 1, "--out", "out")
    monkeypatch.setattr("minigrad.training.text.topics", {"another": "Python"})
    run(*RESUME, "--steps", 2)
    assert len(metrics("out")) == 2


def test_version_1_resumes_where_its_text_has_moved_with_it(run):
    """It was stopped at step 30 of 60. Its settings name a GPU, which need not be here."""
    Path("out").mkdir()
    shutil.copy(DATA / "run-v1.safetensors", Path("out", checkpoint.FILE_NAME))
    Path("text.txt").write_text("abcd" * 50)
    run(*RESUME)
    lines = metrics("out")
    assert (len(lines), [line["step"] for line in lines if "val_loss" in line]) == (60, [20, 40, 60])
    assert lines[0]["loss"] > 1 > lines[29]["loss"] > lines[30]["loss"] > lines[59]["loss"]
    assert run("generate", "--model", "out", "--prompt", "c", "--max-new-tokens", 4, "--top-k", 1) == "cdabc\n"
