"""`mg.utils.data` and `mg.utils.checkpoint`, under PyTorch's names."""

from typing import TYPE_CHECKING

from minigrad.base.missing import missing_in
from minigrad.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
