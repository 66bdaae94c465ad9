"""A sparse mixture of experts, with both usual ways to route tokens, and the router's auxiliary losses."""

import numpy as np
import torch
import torch.nn as nn
from torch.nn import functional as F

VOCABULARY, WIDTH, EXPERTS, CHOSEN = 9, 8, 5, 2


class Mixture(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.router, self.spread, self.noise = nn.Linear(WIDTH, EXPERTS), nn.Linear(WIDTH, EXPERTS), noise
        self.experts = nn.ModuleList(
            [nn.Sequential(nn.Linear(WIDTH, 12), nn.SiLU(), nn.Linear(12, WIDTH)) for _ in range(EXPERTS)]
        )
        self.router.bias.data[-1] = -20  # an expert that is never chosen gets no gradient


class ByMask(Mixture):
    def forward(self, x):
        logits = self.router(x)
        noisy = logits + self.noise * torch.randn_like(logits) * F.softplus(self.spread(x))
        best, chosen = noisy.topk(CHOSEN, dim=-1)
        gates = F.softmax(torch.full_like(noisy, float("-inf")).scatter(-1, chosen, best), dim=-1)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            mine = (chosen == number).any(dim=-1)
            if mine.any():
                rows = mine.view(-1)
                gate = gates.view(-1, EXPERTS)[rows, number].unsqueeze(1)
                result[mine] += expert(x.view(-1, x.size(-1))[rows]) * gate
        return result, logits.view(-1, EXPERTS)


class ByIndex(Mixture):
    def forward(self, x):
        rows = x.view(-1, WIDTH)
        logits = self.router(rows)
        gates, chosen = torch.topk(F.softmax(logits, dim=1, dtype=torch.float), CHOSEN, dim=-1)
        gates /= gates.sum(dim=-1, keepdim=True)
        result = torch.zeros(rows.shape, dtype=x.dtype, device=x.device)
        routes = F.one_hot(chosen, num_classes=EXPERTS).permute(2, 1, 0)
        for number in torch.greater(routes.sum(dim=(-1, -2)), 0).nonzero():
            rank, row = torch.where(routes[number].squeeze(0))
            output = self.experts[number](rows[None, row].reshape(-1, WIDTH)) * gates[row, rank, None]
            result.index_add_(0, row, output.to(x.dtype))
        return result.reshape_as(x), logits


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.norm, self.mixtures = nn.RMSNorm(WIDTH, eps=1e-6), nn.ModuleList([ByMask(), ByIndex()])
        nn.init.kaiming_normal_(self.head.weight)

    def forward(self, ids):
        x = self.embedding(ids)
        scores = torch.einsum("btc,bsc->bts", self.query(x), self.key(x)) * WIDTH**-0.5
        future = torch.ones(scores.shape[1:], dtype=torch.bool, device=ids.device).triu(1)
        x = x + torch.bmm(scores.masked_fill(future, torch.finfo(x.dtype).min).softmax(-1), self.value(x))
        routing = ()
        for mixture in self.mixtures:
            y, logits = mixture(self.norm(x))
            x, routing = x + y, (*routing, logits)
        return self.head(x), torch.cat(routing, dim=0)


def router_loss(logits):
    """The first term evens out the experts' loads, and the second keeps the logits small."""
    probabilities = logits.softmax(dim=-1)
    loads = torch.mean(F.one_hot(torch.argmax(probabilities, dim=-1), EXPERTS).float(), dim=0)
    size = torch.sum(torch.logsumexp(logits, dim=-1) ** 2) / logits.shape[:-1].numel()
    return EXPERTS * torch.sum(loads * probabilities.mean(dim=0)) + 0.1 * size


def run(model, device="cpu"):
    model = model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)
    random, losses = np.random.default_rng(0), torch.zeros(5)
    for step in range(len(losses)):
        text = torch.LongTensor((random.integers(9, size=(3, 1)) + 2 * np.arange(6)) % VOCABULARY).to(device)
        logits, routing = model(text[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), text[:, 1:].reshape(-1)) + 0.05 * router_loss(routing)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        losses[step] = loss.item()

    ids = torch.zeros((1, 1), dtype=torch.long, device=device)
    with torch.no_grad():
        for _ in range(5):
            ids = torch.cat((ids, model(ids)[0][:, -1].argmax(dim=-1, keepdim=True)), dim=1)
    return losses.tolist(), [ids[0].tolist(), [name for name, p in model.named_parameters() if p.grad is None]]
