"""Norms, under the names that `torch.linalg` gives them. There are no decompositions or solvers."""

from minigrad.ops.statistics import linalg_norm as norm
from minigrad.ops.statistics import vector_norm

__all__ = ["norm", "vector_norm"]
