"""Where PyTorch programs look for `once_differentiable`. The code is in core/function.py."""

from typing import TYPE_CHECKING

from minigrad.core.function import Function, FunctionCtx, once_differentiable
from minigrad.core.missing import missing_in

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
