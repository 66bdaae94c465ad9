"""The loader, which reads samples and joins them into batches. It does so in this process, when a batch is wanted."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from minigrad.base import dtypes
from minigrad.core import Tensor
from minigrad.ops.functions import as_tensor, stack, tensor
from minigrad.ops.random import Generator
from minigrad.utils.data.dataset import IterableDataset, Sample, is_table
from minigrad.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Dicts and tuples are joined field by field; strings stay as they are."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, (np.ndarray, np.generic)):
        return tensor(np.stack(batch))
    if isinstance(first, (int, float)):
        return tensor(list(batch), dtype=dtypes.float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"default_collate: cannot join samples of type {type(first).__name__}; pass a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"default_collate: the samples must be of equal length, got {sorted(lengths)}")
    return _like(first, map(default_collate, zip(*batch, strict=True)))


def _convert(sample: Any) -> Any:
    """Without batching, only NumPy's numbers become tensors."""
    if isinstance(sample, (np.ndarray, np.generic)) and sample.dtype.kind not in "OUS":
        return as_tensor(sample)
    if isinstance(sample, dict):
        return {key: _convert(item) for key, item in sample.items()}
    return _like(sample, map(_convert, sample)) if isinstance(sample, (list, tuple)) else sample


def _like(sample: Any, fields: Iterable[Any]) -> Any:
    """A named tuple keeps its type. Any other sequence becomes a list, as in PyTorch."""
    return type(sample)(*fields) if hasattr(sample, "_fields") else list(fields)


def get_worker_info() -> None:
    """None means that this is the main process, where all loading happens."""


class DataLoader(Generic[Sample]):
    """A dataset in batches; `batch_size=None` gives single samples. The options about workers and pinning are hints."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        streams, ordered = isinstance(dataset, IterableDataset), bool(shuffle) or sampler is not None
        for wrong, complaint in (
            (num_workers < 0, "num_workers must not be negative"),
            (timeout or (worker_init_fn and num_workers), "timeout and worker_init_fn need workers; there are none"),
            (streams and (ordered or batch_sampler is not None), "an IterableDataset takes no shuffle and no sampler"),
            (shuffle and sampler is not None, "give shuffle or sampler, not both"),
            (
                batch_sampler is not None and (batch_size != 1 or ordered or drop_last),
                "batch_sampler takes the place of batch_size, shuffle, sampler and drop_last",
            ),
            (batch_size is None and drop_last, "drop_last needs a batch_size"),
        ):
            if wrong:
                raise ValueError(f"DataLoader: {complaint}")
        if sampler is None and not streams:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(dataset if sampler is None else sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.collate_fn: Callable[[Any], Any] = collate_fn or (_convert if batch_sampler is None else default_collate)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler") and name in vars(self):
            raise ValueError(f"DataLoader: {name} cannot be changed; make a new loader")
        super().__setattr__(name, value)

    def _source(self) -> Any:
        """It gives lists if there are batches. From a stream it gives samples, and otherwise indices."""
        return next(x for x in (self.batch_sampler, self.sampler, self.dataset) if x is not None)

    def __iter__(self) -> Iterator[Any]:
        return map(self.collate_fn if isinstance(self.dataset, IterableDataset) else self._fetch, self._source())

    def _fetch(self, index: Any) -> Any:
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[index])
        index = list(index)
        if self.collate_fn is default_collate and is_table(self.dataset) and isinstance(index[0], (int, np.integer)):
            return list(self.dataset[index])
        if hasattr(self.dataset, "__getitems__"):  # a dataset's own way to read several samples
            return self.collate_fn(self.dataset.__getitems__(index))
        return self.collate_fn([self.dataset[i] for i in index])

    def __len__(self) -> int:
        return len(self._source())
