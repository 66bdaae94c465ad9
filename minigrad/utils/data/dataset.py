"""Datasets: anything with `__getitem__` and `__len__`, or a stream of samples."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from minigrad.core import Tensor
from minigrad.ops.functions import randperm
from minigrad.ops.random import Generator

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by number. Subclasses write `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")


class IterableDataset(Dataset[Sample]):
    """Samples that come in their own order, and cannot be asked for by number."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(x, Tensor) and x.ndim for x in tensors):
            raise TypeError("TensorDataset: expected one or more tensors, each with at least one axis")
        if len(set(map(len, tensors))) > 1:
            raise ValueError(f"TensorDataset: the first sizes must match, got {[x.shape for x in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of `dataset` at these indices."""

    def __init__(self, dataset: Dataset[Sample], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def is_table(dataset: Any) -> bool:
    """Does a list of indices give the whole batch at once? Not if a subclass has changed how samples are read."""
    read = getattr(type(dataset), "__getitem__", None)
    return read is TensorDataset.__getitem__ or (read is Subset.__getitem__ and is_table(dataset.dataset))


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset[Any]]:
    """Disjoint random parts. `lengths` are sizes, or fractions that add up to 1; the first parts get what is left."""
    total, sizes = len(dataset), list(lengths)
    if math.isclose(sum(sizes), 1) and min(sizes) >= 0:
        sizes = [math.floor(total * fraction) for fraction in sizes]
        for i in range(total - int(sum(sizes))):
            sizes[i % len(sizes)] += 1
    if sum(sizes) != total or any(size < 0 or size % 1 for size in sizes):
        wanted = f"add up to {total}, or be fractions that add up to 1"
        raise ValueError(f"random_split: lengths must {wanted}, got {lengths}")
    order = iter(randperm(total, generator=generator, device="cpu").tolist())
    return [Subset(dataset, list(itertools.islice(order, int(size)))) for size in sizes]
