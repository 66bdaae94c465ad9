"""For tests of `minigrad train`: a small run, and making things happen in the middle of it."""

import os
import signal
from pathlib import Path

import pytest
from helpers import TINY

import minigrad as mg
from minigrad.training import checkpoint, loop
from minigrad.training.trainer import Trainer

DATA = Path(__file__).parents[1] / "data"
TRAIN = "train", "--data", "text.txt", *TINY, "--device", "cpu", "--dropout", 0.1, "--steps", 24, "--validate-every", 10
ENVIRONMENT = os.environ | {"PYTHONPATH": str(DATA.parents[1])}
RESUME = "train", "--out", "out", "--resume"


@pytest.fixture(autouse=True)
def no_sample(monkeypatch):
    monkeypatch.setattr("minigrad.cli.training.SAMPLE_TOKENS", 0)


@pytest.fixture
def at_step(monkeypatch):
    """Arranges for something to happen, once, while that step runs."""
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    events, start = {}, Trainer.start

    def eventful(self, steps):
        start(self, steps)
        events.pop(steps[0], lambda trainer: None)(self)

    monkeypatch.setattr(Trainer, "start", eventful)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    yield events.__setitem__
    signal.signal(signal.SIGINT, before)


def interrupt(trainer):
    signal.raise_signal(signal.SIGINT)


def saved(folder="out"):
    return mg.load(Path(folder, checkpoint.FILE_NAME), "cpu")


def saved_step(folder="out"):
    return len(saved(folder)["history"]["losses"])
