"""`minigrad graph` and `minigrad devices`."""

import argparse
import dataclasses
import warnings

import minigrad as mg
from minigrad import models
from minigrad.cli.terminal import choose_device, say
from minigrad.explain import which_kernel as routes
from minigrad.plugins import known_device
from minigrad.plugins.devices import device_names
from minigrad.training import recipe
from minigrad.training.recipe import PRESETS

# `graph` runs a step only up to so many elements in its layers, attention scores, and bytes in all.
RUN_ACTIVATIONS, RUN_SCORES, RUN_BYTES = 1 << 20, 1 << 26, 1 << 29
LARGEST_VOCABULARY = 1 << 24
QUICK_LAYERS = 48  # with more, `graph` says that it is at work


def graph(args: argparse.Namespace) -> None:
    """Draw a preset's training step: forward, backward and fusion."""
    given = {name: value for name in vars(PRESETS[args.preset]) if (value := getattr(args, name, None)) is not None}
    recipe.check_limits(given)
    preset = dataclasses.replace(PRESETS[args.preset], **given)
    device = choose_device(None) if args.device is None else known_device(args.device)
    vocabulary = args.vocabulary or recipe.VOCABULARIES[args.preset]
    if vocabulary > LARGEST_VOCABULARY:
        raise ValueError(f"--vocabulary can be at most {LARGEST_VOCABULARY:,}, got {vocabulary:,}")
    config, rows = preset.config(vocabulary), preset.batch * preset.context * preset.layers
    runs = (
        rows * preset.width <= RUN_ACTIVATIONS
        and rows * preset.heads * preset.context <= RUN_SCORES
        and recipe.needed_bytes(config, preset.batch, device) <= RUN_BYTES
        and device.why_unavailable() is None
    )
    if preset.layers > QUICK_LAYERS:
        warnings.warn(f"tracing {preset.layers} layers, which takes a while", stacklevel=1)
    mg.manual_seed(0)
    with device if runs else mg.device("meta"):
        model = models.Transformer(config)
        ids, targets = (mg.randint(vocabulary, (preset.batch, preset.context)) for _ in range(2))
    step = recipe.make_step(model, recipe.make_optimizer(model, preset.lr), half=device.type == "cuda")
    step.__name__ = f"{args.preset} step"
    picture = mg.viz.graph(step, ids, targets, view=args.view, depth=args.depth, device=device)
    say(str(picture) if args.out is None else f"Saved {picture.save(args.out)}")


def devices(args: argparse.Namespace) -> None:
    """Say which devices are available, and why not."""
    if args.check is not None:
        say(str(mg.check_device(args.check)))
        if not args.ops:
            return
    names, loaded = device_names(), []
    for name in names:
        try:
            loaded.append(device := known_device(name))
            reason = device.why_unavailable()
            state = f"not available: {reason}" if reason else f"available: {device.describe()}"
        except Exception as error:  # a plug-in's own code; the other devices are still worth listing
            state = f"not available: {error}"
        say(f"{name:{max(5, *map(len, names))}} {state}")
    if args.ops:
        say("\n" + routes.table([device for device in loaded if device.holds_data]))
