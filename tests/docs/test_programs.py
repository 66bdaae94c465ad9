"""Whole PyTorch programs, run as they are and then with only their imports changed.

Each file in programs/ has a `Model`, and a `run` that trains it and returns the losses and what it then predicts.
"""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, required

import minigrad as mg

torch = required("torch")

SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].glob("programs/*.py"))}


def with_minigrad(source):
    source = re.sub(r"^import torch$", "import minigrad as torch", source, flags=re.MULTILINE)
    return re.sub(r"^(import|from) torch\b", r"\1 minigrad", source, flags=re.MULTILINE)


def load(name, source):
    names = {"__name__": __name__}
    exec(compile(source, f"programs/{name}.py", "exec"), names)
    return names["Model"](), names["run"]


def weights_of(model):
    return {key: x.numpy().copy() for key, x in model.state_dict().items()}


@functools.cache
def in_pytorch(name):
    torch.manual_seed(0)
    model, run = load(name, SOURCES[name])
    return weights_of(model), *run(model), weights_of(model)


def in_minigrad(name, device, **options):
    with mg.device("cpu"):  # a script moves things to the device by itself
        model, run = load(name, with_minigrad(SOURCES[name]))
        model.load_state_dict({key: mg.from_numpy(x) for key, x in in_pytorch(name)[0].items()})
        results = run(model, device.type, **options)
    assert all(p.device is device for p in model.parameters())
    return *results, weights_of(model)


def check(name, device, **options):
    losses, predictions, weights = in_minigrad(name, device, **options)
    _, wanted_losses, wanted_predictions, wanted_weights = in_pytorch(name)
    assert_close(np.array(losses), wanted_losses, 2e-5)
    assert predictions == wanted_predictions
    assert list(weights) == list(wanted_weights)
    for key, wanted in wanted_weights.items():
        assert_close(weights[key], wanted, 2e-4, note=key)


@pytest.mark.parametrize("name", SOURCES)
@NOT_ON_XPU
def test_change_the_import_and_it_gives_the_same_numbers(device, name):
    check(name, device)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@NOT_ON_XPU
def test_with_the_model_compiled(device, name, monkeypatch):
    compiled, compile = [], mg.compile
    monkeypatch.setattr(mg, "compile", lambda model: compiled.append(compile(model)) or compiled[-1])
    check(name, device, compile=True)
    assert [model.compilations for model in compiled] == [2]  # one forward and one backward serve every step


@NOT_ON_XPU
def test_float16_with_a_scaler_stays_near_float32(device):
    losses, wanted = in_minigrad("gpt2", device, dtype=mg.float16)[0], in_pytorch("gpt2")[1]
    assert 1e-5 < np.abs(np.subtract(losses, wanted)).max() < 2e-2
