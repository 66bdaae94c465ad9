"""An encoder classifier: sinusoidal positions, padded batches, nn.TransformerEncoder, and a mean over the tokens."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

VOCABULARY, WIDTH, CLASSES, PAD = 10, 8, 3, 0


class Positions(nn.Module):
    def __init__(self, longest: int = 16, dropout: float = 0.0):
        super().__init__()
        self.dropout = nn.Dropout(p=dropout)
        angles = torch.arange(longest).unsqueeze(1) * torch.exp(torch.arange(0, WIDTH, 2) * -math.log(1e4) / WIDTH)
        table = torch.zeros(longest, 1, WIDTH)
        table[:, 0, 0::2] = torch.sin(angles)
        table[:, 0, 1::2] = torch.cos(angles)
        self.register_buffer("table", table)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(x + self.table[: x.size(0)])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD), Positions()
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=2, dim_feedforward=12, dropout=0.0, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.classifier = nn.Linear(WIDTH, CLASSES)
        self.embedding.weight.data.uniform_(-0.5, 0.5)
        self.classifier.bias.data.zero_()
        for p in self.encoder.parameters():
            if p.dim() > 1:
                nn.init.xavier_uniform_(p)

    def forward(self, ids: Tensor) -> Tensor:
        """`ids` is [time, batch]."""
        x = self.positions(self.embedding(ids) * math.sqrt(WIDTH))
        x = self.encoder(x, src_key_padding_mask=(ids == PAD).t())
        real = ids.ne(PAD).unsqueeze(-1).to(x.dtype)
        return self.classifier((x * real).sum(0) / real.sum(0).clamp(min=1))


def collate(samples):
    sentences, labels = zip(*samples, strict=True)
    return pad_sequence([torch.tensor(ids) for ids in sentences], padding_value=PAD), torch.tensor(labels)


def run(model, device="cpu"):
    random = np.random.default_rng(0)
    sentences = [random.integers(1, VOCABULARY, size=length).tolist() for length in random.integers(2, 7, size=10)]
    loader = DataLoader([(ids, ids[0] % CLASSES) for ids in sentences], batch_size=4, collate_fn=collate)
    model.to(device)
    criterion = nn.CrossEntropyLoss(weight=torch.Tensor([1, 2, 0.5]), label_smoothing=0.1).to(device)
    optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-4)  # the keys' bias has a gradient of pure rounding
    scheduler, losses, best = StepLR(optimizer, step_size=1, gamma=0.5), [], None

    for _ in range(2):
        for ids, labels in loader:
            loss = criterion(model(ids.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
        best = best or copy.deepcopy(model.state_dict())

    model.load_state_dict(best)
    model.eval()
    with torch.no_grad():
        predicted = [torch.max(model(ids.to(device)).data, 1)[1] for ids, _ in loader]
    return losses, [torch.cat(predicted).cpu().numpy().tolist(), f"{scheduler.get_last_lr()[0]:.4f}"]
