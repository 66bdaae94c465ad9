"""A trained model in one safetensors file: float32 weights, with the configuration and alphabet as metadata."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

import safetensors
import safetensors.numpy

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig

FILE_NAME = "model.safetensors"
FORMAT, VERSION = "minigrad-character-model", 1


def save(model: Transformer, alphabet: str, folder: Path) -> None:
    """The file appears whole or not at all."""
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "config": json.dumps(dataclasses.asdict(model.config)),
        "alphabet": json.dumps(alphabet),
    }
    # numpy() gives row-major copies, which matters: safetensors writes an array's memory as it lies.
    content = safetensors.numpy.save({name: x.numpy() for name, x in model.state_dict().items()}, metadata)
    partial = folder / f".{FILE_NAME}.{os.getpid()}"
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / FILE_NAME)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, device: mg.Device) -> tuple[Transformer, str]:
    """The model in a run's folder (or the file itself), and its alphabet."""
    given, path = path, path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise ValueError(
            f"there is no model at {given}; give the --out folder of `minigrad train`, a folder with a config.json, "
            "or a hub name"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(
                    "`minigrad train` did not write it; for a pretrained model, give a folder with a config.json"
                )
            if int(metadata["version"]) > VERSION:
                raise ValueError(f"its format is version {metadata['version']}, which needs a newer minigrad")
            weights = {name: mg.tensor(file.get_tensor(name), device=device) for name in list(file.keys())}
        config, alphabet = TransformerConfig(**json.loads(metadata["config"])), json.loads(metadata["alphabet"])
        if not isinstance(alphabet, str) or len(alphabet) != config.vocabulary or config.layers > len(weights):
            raise ValueError("its metadata does not fit its weights")
        with mg.device("meta"):  # shapes are checked before anything is allocated for them
            model = Transformer(config)
        model.load_state_dict({name: x.float() for name, x in weights.items()}, assign=True)
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return model.eval(), alphabet
