"""Training the `micro` preset on any device, to compare its losses with the CPU's."""

import functools

import numpy as np

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe


def measured(function, *args):
    with mg.profile() as p:
        result = function(*args)
    return result, p


def micro(device, mode, steps):
    """The losses, and the profile of the last step."""
    mg.manual_seed(0)
    with mg.device("cpu"):
        model = Transformer(recipe.PRESETS["micro"].config(65)).to(device)
    step = mode(recipe.make_step(model, recipe.make_optimizer(model, 1e-3), half=False))
    losses = []
    for ids in np.random.default_rng(0).integers(20, size=(steps, 8, 33)):
        loss, p = measured(step, mg.tensor(ids[:, :-1], device=device), mg.tensor(ids[:, 1:], device=device))
        losses.append(loss.item())
    return losses, p


@functools.cache
def cpu_losses():
    return micro("cpu", lambda step: step, 10)[0]
