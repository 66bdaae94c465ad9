"""The memory that training will need, from the sizes alone. It errs on the low side, so that what fits is let in."""

from __future__ import annotations

import minigrad as mg
from minigrad.base import ranks
from minigrad.models import TransformerConfig
from minigrad.models.memory import require_memory


def parameters(config: TransformerConfig) -> int:
    block = config.width * (4 * config.width + 3 * config.hidden + 2)
    return config.layers * block + (config.vocabulary + 1) * config.width


def needed_bytes(config: TransformerConfig, batch: int, device: mg.Device) -> int:
    """Weights and AdamW's two moments; then the gradients, or what backward keeps of each token if that is more."""
    size = 2 if device.type == "cuda" else 4  # of an activation; the residual stream is always float32
    layer = (8 + 6 * size) * config.width + 3 * size * config.hidden
    kept = batch * config.context * (config.layers * layer + size * config.vocabulary)
    return 12 * parameters(config) + max(4 * parameters(config), kept)


def check(config: TransformerConfig, batch: int, device: mg.Device) -> None:
    """Every rank makes the weights in the host's memory, and a checkpoint passes through it."""
    count, together = parameters(config), ranks.world.local_size
    what = f"training {count:,} parameters on batches of {batch * config.context:,} tokens"
    if device == "cpu":
        what = f"{what} in {together} ranks" if together > 1 else what
        require_memory(what, needed_bytes(config, batch, device) * together)
    else:
        require_memory(what, needed_bytes(config, batch, device), device)
        require_memory(f"saving {count:,} parameters and their optimizer's state", 12 * count)
