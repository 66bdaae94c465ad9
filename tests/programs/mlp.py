"""A first tutorial: a perceptron learns to tell noisy patterns apart, fed by a DataLoader."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = ["ring", "cross", "bar"]


class Patterns(Dataset):
    def __init__(self, count, seed):
        patterns, random = np.random.default_rng(0).normal(size=(len(CLASSES), 1, 4, 4)), np.random.default_rng(seed)
        self.labels = random.integers(len(CLASSES), size=count).tolist()
        self.images = patterns[self.labels] + random.normal(size=(count, 1, 4, 4))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]).float(), self.labels[index]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten = nn.Flatten()
        self.stack = nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, images):
        return self.stack(self.flatten(images))


def run(model, device="cpu"):
    model = model.to(device)
    training, held_out = DataLoader(Patterns(22, seed=1), batch_size=8), DataLoader(Patterns(9, seed=2), batch_size=4)
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    losses, accuracies = [], []
    for _ in range(3):
        model.train()
        for images, labels in training:
            loss = criterion(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        model.eval()
        right = 0
        with torch.no_grad():
            for images, labels in held_out:
                right += (model(images.to(device)).argmax(1) == labels.to(device)).type(torch.float).sum().item()
        accuracies.append(f"{100 * right / len(held_out.dataset):>0.1f}%")

    image, _ = held_out.dataset[0]
    return losses, [*accuracies, CLASSES[model(image.to(device))[0].argmax(0)]]
