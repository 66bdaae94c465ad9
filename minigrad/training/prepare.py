"""From options to a run that is ready for its next step. What can be refused is refused before anything is written."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.base import ranks
from minigrad.models.memory import require_memory
from minigrad.training import checkpoint, recipe, source, text, tokens
from minigrad.training.checkpoint import Run
from minigrad.training.corpus import Corpus
from minigrad.training.settings import FIXED, Settings
from minigrad.training.trainer import Trainer


def new(settings: Settings, data: Sequence[Path] | None, device: mg.Device) -> Trainer:
    if settings.vocabulary and settings.tokenizer != "bpe":
        raise ValueError(f"--vocabulary is for --tokenizer bpe; with {settings.tokenizer}, the text decides")
    if settings.encoding and not data:
        raise ValueError("--encoding is for the files of --data, and none were given")
    found = source.read(data, settings.encoding) if data else text.language_reference()
    recorded, world = source.record(found), ranks.world
    learned = tokens.learn(settings.tokenizer, found.content, settings.vocabulary).state() if world.rank == 0 else None
    heard = world.gather((learned, recorded["sha256"]))
    if len({digest for _, digest in heard}) > 1:
        raise ValueError("the ranks have read different texts; give --data files that all of them see alike")
    run = Run(settings, tokens.restore(heard[0][0]), recorded, world.size, paths=source.paths(found))
    return Trainer(run, _corpus(run, found, device), device, None)


def resumed(run: Run, data: Sequence[Path] | None, path: Path, device: mg.Device) -> Trainer:
    """`path` is the checkpoint that `run` is from."""
    found = source.find(run, path.parent, data)
    run.text.update(source.record(found))
    run.paths = source.paths(found)
    corpus, state = _corpus(run, found, device), checkpoint.load_state(path)
    with checkpoint.blamed(path):
        model = checkpoint.with_weights(run.config, state.pop("model"))
    trainer = Trainer(run, corpus, device, model)
    with checkpoint.blamed(path):
        trainer.restore(state)
    return trainer


def with_settings(run: Run, given: Mapping[str, Any]) -> Run:
    """Those given beside --resume. If the number of ranks is another, their batches still add up to the same."""
    old, size = run.settings, ranks.world.size
    if size != run.ranks and "batch" not in given:
        if (total := old.batch * run.ranks) % size:
            raise ValueError(f"the run's batch of {total} cannot be shared among {size} ranks; give --batch")
        given = {**given, "batch": total // size}
    changed = {name: value for name, value in given.items() if value != getattr(old, name)}
    recipe.check_limits(changed)
    if name := next((name for name in FIXED if name in changed), None):
        had = f"no --{name}" if getattr(old, name) is None else f"--{name} {getattr(old, name)}"
        raise ValueError(f"--{name} cannot change when a run is resumed, and this one has {had}")
    if changed.get("steps", old.steps) < run.history.steps:
        raise ValueError(f"the run is at step {run.history.steps:,} already, which is past --steps {given['steps']}")
    changed_run = dataclasses.replace(run, settings=dataclasses.replace(old, **changed), ranks=size)
    for name in ("steps", "lr", "dropout", "batch"):
        if name in changed:
            warnings.warn(f"--{name} was {getattr(old, name)}, and is now {changed[name]}", stacklevel=1)
    return changed_run


def _corpus(run: Run, found: text.Text, device: mg.Device) -> Corpus:
    """Also see that training will fit. Each rank makes the weights on the host, and a checkpoint passes through it."""
    corpus = Corpus(run.tokenizer.encode(found.content), run.settings.context, run.tokenizer.unit)
    count, needed = recipe.parameters(run.config), recipe.needed_bytes(run.config, run.settings.batch, device)
    what = f"training {count:,} parameters on batches of {run.settings.batch * run.settings.context:,} tokens"
    if device == "cpu":
        together = ranks.world.local_size
        require_memory(f"{what} in {together} ranks" if together > 1 else what, needed * together)
    else:
        require_memory(what, needed, device)
        require_memory(f"saving {count:,} parameters and their optimizer's state", 12 * count)
    ranks.world.meet("the check of memory")  # before any rank allocates
    return corpus
