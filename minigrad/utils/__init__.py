"""`mg.utils.data` and `mg.utils.checkpoint`, under PyTorch's names."""

from typing import TYPE_CHECKING

from minigrad.core.missing import missing_in
from minigrad.utils import data, dlpack

__all__ = ["data", "dlpack"]


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
