"""Llama style: RMS norms, rotary positions as complex numbers, grouped heads, a gated MLP, and a KV cache."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, LAYERS, LONGEST, PAD = 11, 16, 4, 2, 4, 24, 1, 9, -1


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def rotate(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    assert turns.shape == (pairs.shape[1], pairs.shape[-1])
    return torch.view_as_real(pairs * turns[None, :, None, :]).flatten(3).type_as(x)


def share_heads(x: torch.Tensor) -> torch.Tensor:
    B, T, _, _ = x.shape
    return x[:, :, :, None, :].expand(B, T, KV_HEADS, HEADS // KV_HEADS, HEAD).reshape(B, T, HEADS, HEAD)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.norm1, self.norm2 = RMSNorm(), RMSNorm()
        self.register_buffer("cache", torch.zeros(2, 2, LONGEST, KV_HEADS, HEAD), persistent=False)

    def attend(self, x, turns, mask, start: int | None):
        B, T, _ = x.shape
        q, k, v = (project(x).view(B, T, -1, HEAD) for project in (self.q, self.k, self.v))
        q, k = rotate(q, turns), rotate(k, turns)
        if start is not None:
            self.cache = self.cache.to(q)
            self.cache[0, :B, start : start + T] = k
            self.cache[1, :B, start : start + T] = v
            k, v = self.cache[:, :B, : start + T]
        q, k, v = q.transpose(1, 2), share_heads(k).transpose(1, 2), share_heads(v).transpose(1, 2)
        scores = torch.matmul(q, k.transpose(2, 3)) * HEAD**-0.5 + mask
        mixed = torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).type_as(q), v)
        return self.o(mixed.transpose(1, 2).contiguous().view(B, T, -1))

    def forward(self, x, *where):
        x = x + self.attend(self.norm1(x), *where)
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList()
        for _ in range(LAYERS):
            self.layers.append(Block())
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, VOCABULARY, bias=False)
        angles = torch.outer(torch.arange(LONGEST), 1.0 / 100.0 ** (torch.arange(0, HEAD, 2).float() / HEAD))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)
        self.last_loss = None

    def forward(self, tokens: torch.LongTensor, targets: torch.Tensor | None = None, start: int | None = None):
        x, T, past = self.embedding(tokens), tokens.shape[1], start or 0
        mask = torch.triu(torch.full((T, T), float("-inf"), device=x.device), diagonal=1)
        mask = torch.hstack([torch.zeros((T, past), device=x.device), mask]).type_as(x)
        for layer in self.layers:
            x = layer(x, self.turns[past : past + T], mask, start)
        logits = self.head(self.norm(x)).float()
        if targets is not None:
            self.last_loss = F.cross_entropy(input=logits.transpose(1, 2), target=targets, ignore_index=PAD)
        return logits


def nucleus(probabilities, p):
    ordered, order = torch.sort(probabilities, dim=-1, descending=True)
    ordered[torch.cumsum(ordered, dim=-1) - ordered > p] = 0.0
    ordered.div_(ordered.sum(dim=-1, keepdim=True))
    return torch.gather(order, -1, torch.multinomial(ordered, num_samples=1))


@torch.inference_mode()
def complete(model, prompts, stops, device):
    tokens = torch.full((len(prompts), LONGEST), PAD, dtype=torch.long, device=device)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = torch.tensor(prompt, dtype=torch.long, device=device)
    given, done, start = tokens != PAD, torch.tensor([False] * len(prompts), device=device), 0
    for end in range(min(map(len, prompts)), LONGEST):
        logits = model.forward(tokens[:, start:end], start=start)
        chosen = nucleus(torch.softmax(logits[:, -1] / 0.7, dim=-1), p=0.01).reshape(-1)  # so small a p is greedy
        tokens[:, end] = torch.where(given[:, end], tokens[:, end], chosen)
        done |= ~given[:, end] & torch.isin(chosen, torch.tensor(stops, device=device))
        start = end
        if all(done):
            break
    return tokens.tolist()


def run(model, device="cpu", compile=False):
    original = model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
    if compile:
        model = torch.compile(model)

    random, losses = np.random.default_rng(0), []
    for _ in range(6):
        text = torch.as_tensor((random.integers(9, size=(3, 1)) + np.arange(7)) % VOCABULARY, device=device)
        targets = text[:, 1:].clone()
        targets[0, -2:] = PAD
        model(text[:, :-1], targets)
        loss = original.last_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses, complete(original.eval(), [[1, 2], [4, 5, 6, 7]], [0], device)
