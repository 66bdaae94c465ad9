"""Sequences of commands that must not lose a run's best weights, a finished run, or someone else's files."""

import contextlib
import json
import os
import random
import shutil
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import TEXT, TINY, metrics, room_for
from launchers import MPIS, finish, on_ranks
from runs import DATA, RESUME, TRAIN, at_step, interrupt, no_sample, saved, saved_step  # noqa: F401

import minigrad as mg
from minigrad.cli import main
from minigrad.training import checkpoint, loop
from minigrad.training.folder import RUN_FILES
from minigrad.training.trainer import Trainer

# ruff: noqa: F811
pytestmark = pytest.mark.slow

OUT = *TRAIN, "--out", "out"
OVERFIT = *OUT, "--dropout", 0, "--steps", 200, "--validate-every", 20
RUIN = *RESUME, "--lr", 3, "--steps"


@pytest.fixture
def noisy(run):
    """A short text of words in random order, which a model soon learns by heart."""
    words = random.Random(0).choices(["red", "green", "blue", "grey", "black", "rose"], k=60)
    Path("text.txt").write_text(" ".join(words))


def weights(path):
    """Of a checkpoint, or those that `generate` takes from a folder."""
    with warnings.catch_warnings(action="ignore"):
        model = checkpoint.load_model(Path(path))[1]
    return {name: x.numpy().tobytes() for name, x in model.state_dict().items()}


def best_step(folder="out"):
    return len(mg.load(Path(folder, "best.safetensors"), "cpu")["history"]["losses"])


def whole_loss(path):
    """Over the last tenth of text.txt, by the formula."""
    content, model = Path("text.txt").read_text(), checkpoint.load_model(Path(path))[1]
    ids, total = np.array([*map(sorted(set(content)).index, content[len(content) * 9 // 10 :])]), 0.0
    for start in range(0, len(ids) - 1, 16):
        window = ids[start : start + 17]
        logs = model(mg.tensor(window[None, :-1]))[0].log_softmax(-1).detach().numpy()
        total -= logs[range(len(window) - 1), window[1:]].sum()
    return total / (len(ids) - 1)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def generated(run, model, prompt="re"):
    return run("generate", "--model", model, "--prompt", prompt, "--max-new-tokens", 40, "--seed", 0, "--device", "cpu")


def test_a_run_that_overfits_keeps_and_uses_its_best(run, noisy, capsys, monkeypatch):
    monkeypatch.setattr("minigrad.cli.training.SAMPLE_TOKENS", 40)
    out = run(*OVERFIT)
    loss, step = min((line["val_loss"], line["step"]) for line in metrics("out") if "val_loss" in line)
    assert best_step() == step < 200
    assert whole_loss("out/best.safetensors") == pytest.approx(loss, abs=1e-5)
    assert whole_loss("out/model.safetensors") > loss + 0.05
    assert f"Best validation loss {loss:.4f}, at step {step} after" in out
    assert f"Best validation loss {loss:.4f}, at step {step} after" in run(*RESUME)

    prompt = Path("text.txt").read_text()[:12]
    best, newest = (generated(run, f"out/{name}.safetensors", prompt) for name in ("best", "model"))
    Path("out/config.json").write_text('{"note": "of my own"}')
    assert generated(run, "out", prompt) == best == out.partition("Sample:\n")[2] != newest
    main(["generate", "--model", "out", "--prompt", "r", "--max-new-tokens", "0"])
    assert f"best weights, of step {step}; those of step 200 are in out/model.safetensors" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [None, 7, 15], ids=["finished", "before any validation", "between two"])
def test_a_bad_resume_keeps_the_good_weights_and_can_be_undone(run, at_step, stop):
    run(*TRAIN, "--out", "unbroken")
    at_step(stop, interrupt)
    run(*OUT, status=130 if stop else 0)
    good = weights("out/model.safetensors")
    for steps in (30, 40):
        run(*RUIN, steps)
        assert weights("out") == good != weights("out/model.safetensors")
    assert whole_loss("out/model.safetensors") > whole_loss("out/best.safetensors") + 0.1
    run(*RESUME, "best")  # with the options that it had then
    assert (weights("out/model.safetensors"), metrics("out")) == (weights("unbroken"), metrics("unbroken"))
    assert sorted(os.listdir("out")) == sorted(RUN_FILES)


@pytest.mark.parametrize("which", [[], ["best"]])
def test_weights_that_were_saved_but_never_validated_survive(run, at_step, which):
    at_step(18, lambda trainer: bytes(1 << 62))
    run(*OUT, "--save-every", 8, status=1)
    good = weights("out/model.safetensors")
    assert (saved_step(), best_step()) == (16, 10)
    run(*RUIN, 30, "--resume", *which)
    assert weights("out") == good


def test_a_stopped_run_does_not_prefer_weights_that_it_has_left_behind(run, at_step):
    at_step(2, interrupt), at_step(18, lambda trainer: bytes(1 << 62)), at_step(19, interrupt)
    run(*OUT, "--validate-every", 100, "--save-every", 4, status=130)
    run(*RESUME, status=1)
    assert best_step() == saved_step() == 16
    run(*RESUME, status=130)
    assert best_step() == saved_step() == 19


def test_only_losses_over_the_same_tokens_are_compared(run, monkeypatch):
    """Each number of tokens gives its own offset, as an easier or a harder sample does."""
    offsets, validate = {}, Trainer.validation_loss

    def biased(self, tokens, *more):
        return validate(self, tokens, *more)[0] + offsets.get(tokens, 0), tokens == np.inf

    monkeypatch.setattr(Trainer, "validation_loss", biased)
    offsets[np.inf] = 5
    run(*OUT)
    assert best_step() == 24
    good, offsets[loop.SAMPLED_TOKENS], offsets[np.inf] = weights("out"), -50, -100
    run(*RUIN, 40, "--validate-every", 3, "--batch", 5)
    assert weights("out") == good


def test_comparing_changes_nothing_in_the_run(run, at_step, noisy):
    run(*OVERFIT, "--dropout", 0.1, "--out", "unbroken")
    at_step(187, interrupt)
    assert "which --resume best goes back to" in run(*OVERFIT, "--dropout", 0.1, status=130)
    run(*RESUME)
    for name in ("model.safetensors", "best.safetensors"):
        assert weights(f"out/{name}") == weights(f"unbroken/{name}")


def test_a_full_disk_keeps_the_best(run, at_step, monkeypatch):
    save = room_for(20_000)(checkpoint.save)
    with monkeypatch.context() as patch:
        at_step(12, lambda trainer: patch.setattr(checkpoint, "save", save))
        assert "out/best.safetensors: File too large" in run(*OUT, status=1)
    assert (best_step(), saved_step()) == (10, 0)
    good = weights("out")
    run(*RUIN, 24)  # from step 0
    assert weights("out") == good


def test_a_best_that_is_damaged_or_from_another_run_is_named(run):
    run(*OUT, "--steps", 2), run(*TRAIN, "--out", "other", "--steps", 2, "--seed", 1)
    shutil.copy("other/best.safetensors", "out")
    for words in ("is from another run", "is truncated"):
        before = contents("out")
        for command in ((*RESUME, "--steps", 3), ("generate", "--model", "out", "--prompt", "t")):
            errors = run(*command, status=1)
            assert ("out/best.safetensors" in errors, words in errors) == (True, True)
        assert contents("out") == before
        os.truncate("out/best.safetensors", 9000)
    os.remove("other/model.safetensors")
    assert "--resume best goes on" in run("train", "--out", "other", "--resume", status=1)
    run("train", "--out", "other", "--resume", "best", "--steps", 3)
    assert saved_step("other") == 3


def test_every_overwritten_run_waits_until_one_finishes(run, at_step):
    run(*OUT)
    earlier = [contents("out")]
    for step in (20, 2, 1):
        at_step(step, interrupt)
        errors = run(*OUT, "--overwrite", status=130)
        earlier.append(contents("out"))
    places = ["out/overwritten-run", "out/overwritten-run-2", "out/overwritten-run-3"]
    assert f"stays in {', '.join(places)} until" in errors
    at_step(1, lambda trainer: bytes(1 << 62))
    run(*OUT, "--overwrite", status=1)
    assert contents("out") == earlier[-1]
    for place, before in zip(places, earlier, strict=False):
        assert {name: content for name, content in contents(place).items() if name in RUN_FILES} == {
            name: content for name, content in before.items() if name in RUN_FILES
        }

    run("train", "--out", places[1], "--resume")  # so it is wanted
    Path(places[2], "notes.txt").write_text("mine")
    run(*RESUME)
    assert sorted(os.listdir("out")) == sorted([*RUN_FILES, "overwritten-run-2", "overwritten-run-3"])
    assert (saved_step(places[1]), os.listdir(places[2])) == (24, ["notes.txt"])


def test_a_waiting_run_is_not_removed_without_overwrite(run, at_step):
    run(*OUT, "--steps", 2)
    at_step(2, interrupt)
    run(*OUT, "--overwrite", status=130)
    for name in RUN_FILES:
        Path("out", name).unlink(missing_ok=True)
    assert "out/overwritten-run holds an earlier run" in run(*OUT, status=1)


def test_a_kill_between_any_two_files_of_an_overwrite(run, monkeypatch):
    class Killed(BaseException):
        pass

    run(*TRAIN, "--out", "first", "--steps", 2)
    wanted, replace = (
        {Path("first", name).read_bytes() for name in ("model.safetensors", "best.safetensors")},
        os.replace,
    )
    for count in range(8):
        shutil.copytree("first", out := f"out{count}")
        moves = iter(range(99))

        def dying(*paths, count=count, moves=moves):
            if next(moves) == count:
                raise Killed
            replace(*paths)

        for _ in range(2):
            with monkeypatch.context() as patch, contextlib.suppress(Killed):
                patch.setattr(os, "replace", dying)
                patch.setattr(Trainer, "start", lambda *args: signal.raise_signal(signal.SIGTERM))
                run(*TRAIN, "--out", out, "--overwrite", "--eager", status=143)
            assert wanted <= set(contents(out).values())
        assert next(moves) > count


@pytest.mark.parametrize(
    "names",
    [
        ["config.json", "model.safetensors"],
        ["config.json", "model-00001-of-00002.safetensors"],
        ["config.json", "pytorch_model.bin"],
        ["model.safetensors"],
        ["best.safetensors"],
        ["metrics.jsonl"],
        ["loss.svg"],
    ],
    ids=" ".join,
)
def test_a_foreign_folder_is_never_replaced(run, names):
    Path("out").mkdir()
    for name in names:
        safetensors.numpy.save_file({"weight": np.ones(3)}, f"out/{name}")
    before = contents("out")
    for options in ([], ["--overwrite"], ["--resume"], ["--resume", "best"]):
        errors = run(*OUT, *options, status=1)
        assert "--overwrite" not in errors
        assert "--resume" in options or "a run of `minigrad train`" in errors
    assert contents("out") == before


def test_a_folder_with_other_files_can_be_used(run):
    Path("out/overwritten-run").mkdir(parents=True)
    own = {"config.json": b"{}", "overwritten-run/metrics.jsonl": b"mine"}
    for name, content in own.items():
        Path("out", name).write_bytes(content)
    run(*OUT, "--steps", 1), run(*OUT, "--steps", 1, "--overwrite")
    assert {name: content for name, content in contents("out").items() if name not in RUN_FILES} == own


def test_no_checkpoint_tells_where_it_was_made(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    Path("private/books").mkdir(parents=True)
    Path("private/books/book.txt").write_text(TEXT)
    run("train", *TINY, "--device", "cpu", "--steps", 1, "--data", tmp_path / "private", "--out", tmp_path / "out")
    for name, content in contents("out").items():
        assert os.fsencode(tmp_path.parent) not in content
        assert name == "minigrad-paths.json" or b"private" not in content
    assert saved()["text"]["names"] == ["book.txt"]
    shutil.move("out", "moved")
    run("train", "--out", "moved", "--resume", "--steps", 2)


def test_a_moved_run_finds_its_text(run, tmp_path, monkeypatch):
    def resumes(folder):
        run("train", "--out", tmp_path / folder, "--resume", "--steps", (steps := saved_step(tmp_path / folder) + 1))
        assert saved_step(tmp_path / folder) == steps

    Path("project/data").mkdir(parents=True), Path("far/away").mkdir(parents=True), Path("gift").mkdir()
    Path("blob").write_text(json.dumps({"text": TEXT}))
    Path("project/data/book.jsonl").symlink_to(tmp_path / "blob")
    run("train", *TINY, "--device", "cpu", "--steps", 1, "--data", "project/data", "--out", "project/runs/one")
    monkeypatch.chdir("far")
    (tmp_path / "project").rename(tmp_path / "renamed")
    resumes("renamed/runs/one")
    (tmp_path / "renamed/runs/one").rename(tmp_path / "far/away/one")
    resumes("far/away/one")
    shutil.copy(tmp_path / "far/away/one/model.safetensors", tmp_path / "gift")
    assert "book.jsonl, is not in or near" in run("train", "--out", tmp_path / "gift", "--resume", status=1)
    shutil.copy(tmp_path / "blob", tmp_path / "book.jsonl")
    resumes("gift")
    (tmp_path / "gift/minigrad-paths.json").write_text("[")
    resumes("gift")


@pytest.mark.parametrize("options", [[], ["--data", "texts"]], ids=["found", "given"])
def test_version_1_on_a_guessed_encoding_resumes_and_is_as_safe(run, options):
    """It has finished its 60 steps, in /project/out. That version read JSON Lines as they are, but no metrics.jsonl."""
    Path("out").mkdir(), Path("texts").mkdir()
    shutil.copy(DATA / "run-v1-windows-1252.safetensors", "out/model.safetensors")
    Path("texts/a.jsonl").write_bytes(b'{"text": "vu"}\n')
    Path("texts/b.txt").write_bytes(("déjà vu\r\n" * 30).encode("cp1252"))
    Path("texts/c.txt").write_bytes(("déjà vu\n" * 30).encode())
    Path("texts/metrics.jsonl").write_bytes(b'{"text": "not read"}\n')
    good = weights("out")
    assert "at step 60 after" in run(*RESUME, *options)
    for steps in (70, 80):
        run(*RUIN, steps, *options)
        assert weights("out") == good != weights("out/model.safetensors")
    assert run("generate", "--model", "out", "--prompt", "d", "--max-new-tokens", 6, "--top-k", 1) == "déjà vu\n"
    assert not any(b"/project" in content for content in contents("out").values())


@pytest.mark.devices("cuda", "kl3")
def test_a_bad_resume_on_another_device(run, device):
    with mg.device("cpu"):
        run(*OUT, "--steps", 10)
        good = weights("out")
        run(*RUIN, 12, "--device", device)
        assert weights("out") == good != weights("out/model.safetensors")
        assert saved()["history"]["best"]["loss"] == pytest.approx(whole_loss("out/best.safetensors"), abs=2e-2)


@pytest.mark.parametrize("mpi", MPIS)
def test_a_bad_resume_on_two_ranks(run, mpi):
    run(*OUT, "--steps", 10, "--dropout", 0)
    good = weights("out")
    shutil.copytree("out", "alone")
    job = on_ranks(mpi, "-m", "minigrad", *RUIN, 12)
    run(*RUIN, 12, "--out", "alone")
    assert finish(job)[0] == 0
    assert weights("out") == good
    assert saved()["history"]["best"]["loss"] == pytest.approx(whole_loss("out/best.safetensors"), abs=1e-5)
    assert metrics("out")[-1] == pytest.approx(metrics("alone")[-1], rel=1e-2)


def test_ctrl_c_under_open_mpi_loses_only_seconds(run):
    """Its ranks are killed before they can save. The usual minute is made endless here, so it cannot be what saves."""
    code = "from minigrad.training import loop; loop.SAVE_SECONDS = 1e9; import minigrad.__main__"
    job = on_ranks("OpenMPI", "-c", code, *OUT, "--steps", 10**8, "--validate-every", 10**8)
    deadline = time.monotonic() + 150
    while job.poll() is None and not Path("out/loss.svg").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    job.send_signal(signal.SIGTERM)  # it treats Ctrl-C alike, which a job in the background would ignore
    finish(job)
    assert time.monotonic() < deadline
    run(*RESUME, "--steps", (steps := saved_step()) + 1)
    assert len(metrics("out")) == steps + 1 > 1
