"""Python state beside a module's own attributes: its config, and the host's random numbers."""

import argparse
import dataclasses
import random
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


@dataclasses.dataclass
class Settings:
    scale: float


class Defaults:
    scale = 1.0


class Scaled(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return x * self.config.scale


@pytest.mark.parametrize(
    "make",
    [lambda: Settings(1.0), lambda: types.SimpleNamespace(scale=1.0), lambda: argparse.Namespace(scale=1.0), Defaults],
)
def test_a_change_to_a_modules_config_shows(make):
    config = make()
    model = mg.compile(Scaled(config))
    assert [model(mg.ones(())).item() for _ in range(3)] == [1, 1, 1]
    for scale in (5.0, 5.0, 5.0, 2.0, 5.0):
        config.scale = scale
        assert model(mg.ones(())).item() == scale
    assert model.compilations == 3


def test_a_config_that_forward_changes():
    class Growing(Scaled):
        def forward(self, x):
            self.config.scale += 1
            return super().forward(x)

    model = mg.compile(Growing(Settings(0.0)))
    assert [model(mg.ones(())).item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_branch_on_a_host_random_number_warns(draw):
    with pytest.warns(UserWarning, match=r"test_compile_settings.py:\d+: a compiled function drew"):
        mg.compile(lambda x: x if draw() < 0 else x * 2)(mg.ones(1))


@pytest.mark.filterwarnings("error")
def test_drawing_between_calls_is_no_concern():
    double = mg.compile(lambda x: x * 2)
    for x in (draw() for draw in (random.random, np.random.rand) * 2):
        assert double(mg.tensor(x, mg.float64)).item() == 2 * x
