"""A run in one file of `mg.save`'s format, with all that it needs to go on. docs/checkpoints.md lists the entries."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig
from minigrad.training import tokens
from minigrad.training.history import History, Validation
from minigrad.training.settings import FIXED, Settings
from minigrad.utils import serialization, tensorfile

FILE_NAME, BEST_NAME = "model.safetensors", "best.safetensors"  # the newest checkpoint, and the best
FORMAT, VERSION = "minigrad-run", 2
STATE = ("model", "optimizer", "random")


@dataclasses.dataclass
class Run:
    """All of a checkpoint but its `STATE`, which is large and is the trainer's."""

    settings: Settings
    tokenizer: tokens.Tokenizer
    text: dict[str, Any]  # see source.py
    ranks: int
    history: History = dataclasses.field(default_factory=History)
    paths: list[str] = dataclasses.field(default_factory=list)  # of the text's files; they are not saved
    folder: str = ""  # where a checkpoint of version 1 says that it was

    @property
    def config(self) -> TransformerConfig:
        return self.settings.config(len(self.tokenizer.pieces))


def save(run: Run, state: dict[str, Any], path: Path) -> None:
    history = {
        "losses": np.array(run.history.losses),
        "validations": [validation._asdict() for validation in run.history.validations.values()],
        "seconds": run.history.seconds,
        "best": run.history.best and run.history.best._asdict(),
    }
    described = {"settings": vars(run.settings), "tokenizer": run.tokenizer.state(), "text": run.text}
    mg.save({"format": FORMAT, "version": VERSION, **described, "ranks": run.ranks, "history": history, **state}, path)


@contextlib.contextmanager
def blamed(path: Path) -> Iterator[None]:
    """What goes wrong in this block is the file's fault."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (AttributeError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot load {path}: it is damaged ({type(error).__name__}: {error})") from None


def load_run(path: Path) -> Run:
    with blamed(path):
        return _run(_tree(path, skip=STATE))


def load_state(path: Path) -> dict[str, Any]:
    """Its tensors are on the CPU."""
    with blamed(path):
        tree = _tree(path, skip=("text", "history"))
        return {name: tree[name] for name in STATE}


def is_run(path: Path) -> bool:
    """Did `minigrad train` write this file, in whatever version?"""
    with contextlib.suppress(OSError, ValueError):
        return path.is_file() and bool(_tree(path, skip=(*STATE, "text", "history"), any_version=True))
    return False


def holds_run(folder: Path) -> bool:
    return is_run(folder / FILE_NAME) or is_run(folder / BEST_NAME)


def check_best(path: Path, best: Run, newest: Run) -> None:
    """Files get copied from one folder to another."""
    same_options = all(getattr(best.settings, name) == getattr(newest.settings, name) for name in FIXED)
    same_text = best.text["sha256"] == newest.text["sha256"] and best.tokenizer.pieces == newest.tokenizer.pieces
    if not (same_options and same_text):
        raise ValueError(f"{path} is from another run than the {FILE_NAME} beside it; move one of them away")


def load_model(path: Path) -> tuple[Run, Transformer]:
    """On the CPU. `path` is a checkpoint, or a run's folder, which stands for its best weights."""
    given = path
    if path.is_dir():
        path = given / (BEST_NAME if os.path.lexists(given / BEST_NAME) else FILE_NAME)
    if not path.is_file():
        wanted = "the --out folder of `minigrad train`, a folder with a config.json, or a hub name"
        raise ValueError(f"there is no model at {given}; give {wanted}")
    with blamed(path):
        run = _run(tree := _tree(path, skip=("optimizer",)))
        model = with_weights(run.config, tree["model"])
    if path == given / BEST_NAME and is_run(other := given / FILE_NAME):
        check_best(path, run, newest := load_run(other))
        if newest.history.losses != run.history.losses:
            elsewhere = f"those of step {newest.history.steps:,} are in {other}"
            warnings.warn(f"using the best weights, of step {run.history.steps:,}; {elsewhere}", stacklevel=1)
    return run, model.eval()


def with_weights(config: TransformerConfig, weights: dict[str, mg.Tensor]) -> Transformer:
    if config.layers > len(weights):
        raise ValueError(f"it has {len(weights)} tensors, too few for {config.layers} layers")
    with mg.device("meta"):  # shapes are checked before anything is allocated for them
        model = Transformer(config)
    model.load_state_dict({name: x.float() for name, x in weights.items()}, assign=True)
    return model


def short_names(paths: Sequence[str]) -> list[str]:
    """The paths from the deepest folder that holds them all, so that they do not tell where that is."""
    paths = [*map(os.path.abspath, paths)]
    top = os.path.commonpath([*map(os.path.dirname, paths)]) if paths else os.sep
    return [os.path.basename(path) if top == os.sep else os.path.relpath(path, top) for path in paths]


def _tree(path: Path, skip: Container[str], any_version: bool = False) -> dict[str, Any]:
    with tensorfile.reading(path) as file:
        tree = serialization.unpack(file, skip=skip) if file.metadata.get("format") == serialization.FORMAT else None
    if not isinstance(tree, dict) or not isinstance(kind := tree.get("format"), str) or kind != FORMAT:
        raise ValueError("`minigrad train` did not write it; for a pretrained model, give a folder with a config.json")
    if not any_version:
        serialization.check_version(tree["version"], VERSION)
    return tree


def _run(tree: dict[str, Any]) -> Run:
    past, text, folder, paths = tree["history"], tree["text"], "", list[str]()
    if tree["version"] == 1:  # it held the paths, and its text was read by other rules
        folder, *paths = map(os.fspath, (text.pop("folder"), *text.pop("files")))
        text |= {"names": short_names(paths), "version_1": True}
    history = History(past["losses"].astype(np.float32).tobytes(), float(past["seconds"]))
    history.validations = {found.step: found for found in map(_validation, past["validations"])}
    history.best = _validation(past["best"]) if past.get("best") else None
    if not all(isinstance(name, str) for name in (text["sha256"], *text["names"])):
        raise TypeError("the text's names must be strings")
    if not (text["names"] or isinstance(text["content"], np.ndarray)):
        raise TypeError("the text must be an array")
    settings, ranks = Settings(**tree["settings"]), int(tree["ranks"])
    if ranks < 1 or history.steps > settings.steps:
        raise ValueError(f"it is damaged: it has {ranks} ranks, and {history.steps:,} of {settings.steps:,} steps")
    return Run(settings, tokens.restore(tree["tokenizer"]), text, ranks, history, paths, folder)


def _validation(found: dict[str, Any]) -> Validation:
    return Validation(float(found["loss"]), int(found["step"]), float(found["seconds"]), bool(found["whole"]))
