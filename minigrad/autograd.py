"""Gradients as functions, and anomaly detection, under PyTorch's names."""

from minigrad.anomaly import AnomalyError, detect_anomaly, set_detect_anomaly
from minigrad.core.autograd import backward, grad
from minigrad.core.gradcheck import GradcheckError, gradcheck

__all__ = ["AnomalyError", "GradcheckError", "backward", "detect_anomaly", "grad", "gradcheck", "set_detect_anomaly"]
