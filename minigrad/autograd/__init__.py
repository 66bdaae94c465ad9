"""Gradients as functions, rules of your own, and anomaly detection, under PyTorch's names."""

from minigrad.autograd import function
from minigrad.autograd.anomaly import AnomalyError, detect_anomaly, set_detect_anomaly
from minigrad.autograd.function import Function
from minigrad.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from minigrad.autograd.gradcheck import GradcheckError, gradcheck
from minigrad.autograd.gradients import backward, grad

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
