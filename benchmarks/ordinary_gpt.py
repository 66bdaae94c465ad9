"""A GPT and its training step, written the ways that people write them. The one source serves both libraries.

step = training_step(minigrad, FORMS["by-hand"], SIZES["cpu"], "cpu")
loss = step(*map(minigrad.tensor, batches(SIZES["cpu"])[0]))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

VOCABULARY, BATCHES, EXPERTS, CHOSEN = 65, 32, 8, 2


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    context: int
    batch: int


class Form(NamedTuple):
    """A way to write the script. On the GPU it runs under bfloat16 autocast, unless it allows TF32."""

    compiles: Literal["nothing", "model", "step"]
    attention: Literal["is_causal", "by hand", "window", "each head"] = "is_causal"
    experts: bool = False
    tf32: bool = False


SIZES = {"cpu": Sizes(3, 96, 4, 128, 6), "cuda": Sizes(6, 384, 6, 256, 64)}
FORMS = {
    "loop": Form("model"),
    "by-hand": Form("model", "by hand"),
    "window": Form("model", "window"),
    "tf32": Form("model", tf32=True),
    "step": Form("step"),
    "step-window": Form("step", "window"),
    "heads": Form("model", "each head", tf32=True),
    "step-heads": Form("step", "each head", tf32=True),
    "eager": Form("nothing"),
    "experts": Form("nothing", experts=True),
    "loop-experts": Form("model", experts=True),
}


def gpt(torch: Any, form: Form, sizes: Sizes) -> Any:
    """The model, built with `torch`, which is PyTorch or minigrad."""
    nn, F = torch.nn, torch.nn.functional
    layers, width, heads, context, _ = sizes

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            past = torch.tril(torch.ones(context, context))
            if form.attention == "by hand":
                self.register_buffer("bias", past.view(1, 1, context, context))
            elif form.attention == "window":
                self.register_buffer("window", torch.triu(past, 1 - context // 4).bool())

        def forward(self, x: Any) -> Any:
            B, T, C = x.shape
            q, k, v = (part.view(B, T, heads, C // heads).transpose(1, 2) for part in self.qkv(x).split(C, dim=2))
            if form.attention == "by hand":
                scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
                scores = scores.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf"))
                y = F.softmax(scores, dim=-1) @ v
            elif form.attention == "window":
                y = F.scaled_dot_product_attention(q, k, v, attn_mask=self.window[:T, :T])
            else:
                y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.proj(y.transpose(1, 2).contiguous().view(B, T, C))

    class Head(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.key, self.query, self.value = (nn.Linear(width, width // heads, bias=False) for _ in range(3))
            self.register_buffer("tril", torch.tril(torch.ones(context, context)))

        def forward(self, x: Any) -> Any:
            T, k, q = x.shape[1], self.key(x), self.query(x)
            scores = q @ k.transpose(-2, -1) * k.shape[-1] ** -0.5
            scores = scores.masked_fill(self.tril[:T, :T] == 0, float("-inf"))
            return F.softmax(scores, dim=-1) @ self.value(x)

    class Heads(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.heads, self.proj = nn.ModuleList(Head() for _ in range(heads)), nn.Linear(width, width)

        def forward(self, x: Any) -> Any:
            return self.proj(torch.cat([head(x) for head in self.heads], dim=-1))

    def mlp() -> Any:
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    class Experts(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router, self.experts = nn.Linear(width, EXPERTS), nn.ModuleList(mlp() for _ in range(EXPERTS))

        def forward(self, x: Any) -> Any:
            tokens = x.view(-1, width)
            weights, chosen = F.softmax(self.router(tokens), dim=-1).topk(CHOSEN, dim=-1)
            out = torch.zeros_like(tokens)
            for number, expert in enumerate(self.experts):
                rows, slots = (chosen == number).nonzero(as_tuple=True)
                out.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
            return out.view_as(x)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.attention = Heads() if form.attention == "each head" else Attention()
            self.mlp = Experts() if form.experts else mlp()

        def forward(self, x: Any) -> Any:
            x = x + self.attention(self.norm1(x))
            return x + self.mlp(self.norm2(x))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

        def forward(self, ids: Any, targets: Any) -> tuple[Any, Any]:
            x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
            logits = self.head(self.norm(self.blocks(x)))
            return logits, F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))

    model, random = GPT(), np.random.default_rng(0)
    # The same weights in both libraries. They are large enough that a wrong mask shows in the losses.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 or name.endswith("bias"):
                size = 0.02 if parameter.ndim == 1 else parameter.shape[1] ** -0.5
                parameter.copy_(torch.tensor(random.standard_normal(tuple(parameter.shape), np.float32) * size))
    return model


def training_step(torch: Any, form: Form, sizes: Sizes, device: str, **adam: Any) -> Callable[[Any, Any], Any]:
    """One step on a new model, which is compiled unless the form compiles nothing. The caller compiles a whole step."""
    torch.backends.cuda.matmul.allow_tf32 = form.tf32 and device == "cuda"
    model, half = gpt(torch, form, sizes).to(device), device == "cuda" and not form.tf32
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, **adam)
    if form.compiles == "model" or (form.compiles == "step" and torch.__name__ == "torch"):
        model = torch.compile(model)

    def step(ids: Any, targets: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            _, loss = model(ids, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def batches(sizes: Sizes) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each token is close to the one before, so there is something to learn."""
    jumps = np.random.default_rng(1).integers(1, 4, (BATCHES, sizes.batch, sizes.context + 1))
    return [(rows[:, :-1].copy(), rows[:, 1:].copy()) for rows in jumps.cumsum(2) % VOCABULARY]
