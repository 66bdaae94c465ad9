"""`mg.utils.data` and `mg.utils.checkpoint`, under PyTorch's names."""

from minigrad.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
