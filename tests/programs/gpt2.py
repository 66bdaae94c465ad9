"""GPT-2 style: learned positions, a tied head, decay on the matrices only, accumulation, and a warm-up."""

import inspect
import math
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn as nn
from torch.nn import functional as F

TOKENS = (np.arange(200) ** 2 // 3 % 13).astype(np.uint16)
STEPS, WARM_UP, MICRO_BATCHES, PEAK_RATE = 5, 2, 2, 0.01


@dataclass
class Config:
    context: int = 8
    vocabulary: int = 13
    layers: int = 2
    heads: int = 2
    width: int = 12
    dropout: float = 0.0


class Attention(nn.Module):
    def __init__(self, config: Config, flash: bool):
        super().__init__()
        self.qkv, self.out = nn.Linear(config.width, 3 * config.width, bias=False), nn.Linear(*[config.width] * 2)
        self.drop, self.heads = nn.Dropout(config.dropout), config.heads
        self.flash = flash and hasattr(F, "scaled_dot_product_attention")
        self.register_buffer("visible", torch.tril(torch.ones(config.context, config.context))[None, None])

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (part.view(B, T, self.heads, -1).transpose(1, 2) for part in self.qkv(x).split(C, dim=2))
        if self.flash:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p if self.training else 0, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            scores = scores.masked_fill(self.visible[:, :, :T, :T] == 0, float("-inf"))
            y = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.out(y.transpose(1, 2).contiguous().view(B, T, C))


class Block(nn.Module):
    def __init__(self, config: Config, flash: bool):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.attention = Attention(config, flash)
        self.up, self.out = nn.Linear(config.width, 4 * config.width), nn.Linear(4 * config.width, config.width)
        self.activation = nn.GELU(approximate="tanh")

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.out(self.activation(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = config = Config()
        self.body = nn.ModuleDict(
            {
                "tokens": nn.Embedding(config.vocabulary, config.width),
                "places": nn.Embedding(config.context, config.width),
                "blocks": nn.ModuleList([Block(config, flash=i % 2 == 0) for i in range(config.layers)]),
                "norm": nn.LayerNorm(config.width),
            }
        )
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.body.tokens.weight = self.head.weight
        self.apply(self.initialise)
        for name, p in self.named_parameters():
            if name.endswith("out.weight"):
                torch.nn.init.normal_(p, mean=0.0, std=0.3 / math.sqrt(2 * config.layers))

    def initialise(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            torch.nn.init.normal_(module.weight, mean=0.0, std=0.3)
        if isinstance(module, nn.Linear) and module.bias is not None:
            torch.nn.init.zeros_(module.bias)

    def forward(self, ids, targets=None):
        x = self.body.tokens(ids) + self.body.places(torch.arange(ids.size(1), dtype=torch.long, device=ids.device))
        for block in self.body.blocks:
            x = block(x)
        x = self.body.norm(x)
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    def shorten(self, context):
        self.config.context = context
        self.body.places.weight = nn.Parameter(self.body.places.weight[:context])
        for block in self.body.blocks:
            block.attention.visible = block.attention.visible[:, :, :context, :context]

    def make_optimizer(self, device):
        trained = [p for p in self.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() >= 2], "weight_decay": 0.1},
            {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
        ]
        fused = "fused" in inspect.signature(torch.optim.AdamW).parameters and device == "cuda"
        return torch.optim.AdamW(groups, lr=PEAK_RATE, betas=(0.9, 0.95), fused=fused)

    @torch.no_grad()
    def generate(self, ids, count, temperature, top_k):
        for _ in range(count):
            logits = self(ids[:, -self.config.context :])[0][:, -1, :] / temperature
            best, _ = torch.topk(logits, min(top_k, logits.size(-1)))
            logits[logits < best[:, [-1]]] = -float("inf")
            ids = torch.cat((ids, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)
        return ids


def batch(random, context, device):
    starts = torch.tensor(random.integers(len(TOKENS) - context - 1, size=3))
    rows = torch.stack([torch.from_numpy(TOKENS[i : i + context + 1].astype(np.int64)) for i in starts])
    x, y = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    if device == "cuda":
        return x.pin_memory().to(device, non_blocking=True), y.pin_memory().to(device, non_blocking=True)
    return x, y


def rate(step):
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / WARM_UP
    return PEAK_RATE * (0.55 + 0.45 * math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP)))


def run(model, device="cpu", compile=False, dtype=torch.float32):
    model.shorten(6)
    model.to(device)
    precision = nullcontext() if dtype == torch.float32 else torch.amp.autocast(device_type=device, dtype=dtype)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    optimizer, random, losses = model.make_optimizer(device), np.random.default_rng(0), []
    if compile:
        model = torch.compile(model)

    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        for _ in range(MICRO_BATCHES):
            with precision:
                _, loss = model(*batch(random, model.config.context, device))
                loss = loss / MICRO_BATCHES
            scaler.scale(loss).backward()
            losses.append(loss.item() * MICRO_BATCHES)
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)

    model.eval()
    prompt = torch.tensor([3, 5, 8], dtype=torch.long, device=device)[None, ...]
    return losses, [sum(p.numel() for p in model.parameters()), model.generate(prompt, 6, 0.8, top_k=1).tolist()]
