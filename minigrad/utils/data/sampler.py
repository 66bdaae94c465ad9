"""Samplers: the order in which a loader asks for samples. Random orders are drawn on the CPU, at each new pass."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from minigrad.distributed import get_rank, get_world_size
from minigrad.nn.init import Rng
from minigrad.ops.functions import randint, randperm
from minigrad.ops.random import Generator

Index = TypeVar("Index", covariant=True)
DRAWS = 1024  # at a time with replacement, where `num_samples` is often as good as endless


class Sampler(Generic[Index]):
    """An order in which to read samples. Subclasses write `__iter__`."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """0, 1, 2, and so on."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new random order at each pass. Without replacement, every sample comes once before any comes again."""

    def __init__(
        self, data_source: Sized, replacement: bool = False, num_samples: int | None = None, generator: Rng = None
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"RandomSampler: replacement must be True or False, got {replacement!r}")
        if not len(data_source):
            raise ValueError("RandomSampler: the dataset is empty")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else _positive("RandomSampler: num_samples", num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices one pass gives."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        size, left = len(self.data_source), self.num_samples
        while left > 0 and size:
            if self.replacement:
                drawn = randint(0, size, (DRAWS,), generator=self.generator, device="cpu")
            else:
                drawn = randperm(size, generator=self.generator, device="cpu")
            yield from drawn[:left].tolist()
            left -= len(drawn)

    def __len__(self) -> int:
        return self.num_samples


class DistributedSampler(Sampler[int]):
    """This rank's share of the samples. Shares are equal: a few samples come twice, or with `drop_last` not at all."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else _positive("num_replicas", num_replicas)
        self.rank = get_rank() if rank is None else rank
        if self.rank not in range(self.num_replicas):
            raise ValueError(f"DistributedSampler: rank must be from 0 to {self.num_replicas - 1}, got {rank!r}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0

    def set_epoch(self, epoch: int) -> None:
        """The order depends on `seed + epoch` alone, so that the ranks agree on it."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        order = randperm(size, generator=generator, device="cpu").numpy() if self.shuffle else np.arange(size)
        return iter(np.resize(order, len(self) * self.num_replicas)[self.rank :: self.num_replicas].tolist())

    def __len__(self) -> int:
        return (len(self.dataset) + (0 if self.drop_last else self.num_replicas - 1)) // self.num_replicas


class BatchSampler(Sampler[list[Any]]):
    """What another sampler gives, in lists of `batch_size`."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size, self.drop_last = _positive("batch_size", batch_size), drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        items = (item for item in self.sampler)  # islice calls iter(), which would restart some iterators
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size


def _positive(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, (int, np.integer)) or count <= 0:
        raise ValueError(f"{name} must be a positive integer, got {count!r}")
    return int(count)
