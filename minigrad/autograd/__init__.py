"""Gradients as functions, rules of your own, and anomaly detection, under PyTorch's names."""

from typing import TYPE_CHECKING

from minigrad.autograd import function
from minigrad.autograd.anomaly import AnomalyError, detect_anomaly, set_detect_anomaly
from minigrad.autograd.function import Function
from minigrad.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from minigrad.autograd.gradcheck import GradcheckError, gradcheck
from minigrad.autograd.gradients import backward, grad
from minigrad.base.missing import missing_in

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
