"""Batches from datasets. A dataset gives samples by number, a sampler orders the numbers, and a loader joins them."""

from minigrad.utils.data.dataloader import DataLoader, default_collate, get_worker_info
from minigrad.utils.data.dataset import Dataset, IterableDataset, Subset, TensorDataset, random_split
from minigrad.utils.data.sampler import BatchSampler, DistributedSampler, RandomSampler, Sampler, SequentialSampler

__all__ = [
    "BatchSampler", "DataLoader", "Dataset", "DistributedSampler", "IterableDataset", "RandomSampler", "Sampler",
    "SequentialSampler", "Subset", "TensorDataset", "default_collate", "get_worker_info", "random_split",
]  # fmt: skip
