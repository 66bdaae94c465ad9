"""Gradients as functions, rules of your own, and anomaly detection, under PyTorch's names."""

from typing import TYPE_CHECKING

from minigrad.anomaly import AnomalyError, detect_anomaly, set_detect_anomaly
from minigrad.autograd import function
from minigrad.core.autograd import backward, grad
from minigrad.core.function import Function
from minigrad.core.gradcheck import GradcheckError, gradcheck
from minigrad.core.missing import missing_in
from minigrad.core.modes import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "AnomalyError",
    "Function",
    "GradcheckError",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "function",
    "grad",
    "gradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
