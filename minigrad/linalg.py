"""Norms, under the names that `torch.linalg` gives them. There are no decompositions or solvers."""

from typing import TYPE_CHECKING

from minigrad.base.missing import missing_in
from minigrad.ops.statistics import linalg_norm as norm
from minigrad.ops.statistics import vector_norm

__all__ = ["norm", "vector_norm"]

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
