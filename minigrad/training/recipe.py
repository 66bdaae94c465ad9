"""The presets, the training step that the command line and the benchmark share, and the memory that it needs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig
from minigrad.nn import functional as F

WARMUP_STEPS = 100
# The largest sizes that the commands take. Tracing and compiling take time for each layer, and attention for each pair
# of tokens, however little memory a narrow model needs.
LIMITS = {"layers": 512, "context": 1 << 18} | dict.fromkeys(("width", "heads", "hidden", "batch"), 1 << 20)


@dataclass(frozen=True)
class Preset:
    layers: int
    width: int
    heads: int
    hidden: int
    context: int
    batch: int  # of each rank
    lr: float = 1e-3
    dropout: float = 0.0

    def config(self, vocabulary: int) -> TransformerConfig:
        shape = {x.name: getattr(self, x.name) for x in fields(Preset) if x.name not in ("batch", "lr")}
        return TransformerConfig(vocabulary=vocabulary, **shape)


def check_limits(given: Mapping[str, Any]) -> None:
    """For the options of a command. A stored run keeps its sizes, which its weights and its text bound."""
    for name, limit in LIMITS.items():
        if (given.get(name) or 0) > limit:
            raise ValueError(f"--{name} can be at most {limit:,}, got {given[name]:,}")


PRESETS = {
    "micro": Preset(layers=2, width=64, heads=4, hidden=192, context=32, batch=8),
    "nano": Preset(layers=4, width=128, heads=4, hidden=384, context=64, batch=12),
    "baby": Preset(layers=6, width=384, heads=6, hidden=1024, context=256, batch=64),
    "small": Preset(layers=12, width=768, heads=12, hidden=2048, context=1024, batch=16, lr=6e-4),
}
VOCABULARIES = {"micro": 65, "nano": 65, "baby": 65, "small": 32_000}  # where there is no text to take it from


def learning_rate(step: int, steps: int, peak: float) -> float:
    """For steps 1 to `steps`: a linear warm-up, then a cosine down to a tenth of the peak."""
    warmup = min(WARMUP_STEPS, steps // 10)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)
    return peak * (0.55 + 0.45 * math.cos(math.pi * progress))


def make_optimizer(model: Transformer, lr: float) -> mg.optim.AdamW:
    matrices = [p for p in model.parameters() if p.ndim == 2]
    gains = [p for p in model.parameters() if p.ndim != 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    return mg.optim.AdamW(groups, lr=lr, betas=(0.9, 0.99))


def loss_of(model: Transformer, ids: mg.Tensor, targets: mg.Tensor, half: bool, reduction: str = "mean") -> mg.Tensor:
    with mg.autocast(ids.device, mg.bfloat16, enabled=half):
        return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten(), reduction=reduction)


def make_step(
    model: Transformer, optimizer: mg.optim.Optimizer, half: bool, parallel: bool = False
) -> Callable[..., mg.Tensor]:
    """`half` runs matmuls in bfloat16. Weights, optimizer state and the residual stream stay float32.

    `parallel` averages the gradients over the ranks.
    """

    def step(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
        loss = loss_of(model, ids, targets, half)
        loss.backward()
        if parallel:
            mg.distributed.average_gradients(model.parameters())
        mg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def parameters(config: TransformerConfig) -> int:
    block = config.width * (4 * config.width + 3 * config.hidden + 2)
    return config.layers * block + (config.vocabulary + 1) * config.width


def needed_bytes(config: TransformerConfig, batch: int, device: mg.Device) -> int:
    """Weights and AdamW's two moments; then the gradients, or what backward keeps of each token if that is more.

    It errs on the low side, so that what fits is let in.
    """
    size = 2 if device.type == "cuda" else 4  # of an activation; the residual stream is always float32
    layer = (8 + 6 * size) * config.width + 3 * size * config.hidden
    kept = batch * config.context * (config.layers * layer + size * config.vocabulary)
    return 12 * parameters(config) + max(4 * parameters(config), kept)
