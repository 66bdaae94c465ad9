"""Gradients as functions, under PyTorch's names."""

from minigrad.core.autograd import backward, grad
from minigrad.core.gradcheck import GradcheckError, gradcheck

__all__ = ["GradcheckError", "backward", "grad", "gradcheck"]
