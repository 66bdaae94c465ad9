"""`nn.parallel`: training one model on several ranks."""

from typing import TYPE_CHECKING

from minigrad.base.missing import missing_in
from minigrad.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
