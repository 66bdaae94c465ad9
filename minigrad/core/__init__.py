"""Tensors, the op registry, devices and the tape: all of autograd, and no op or device.

A reading order: `value`, `registry`, `dispatch`, `tape`, `autograd`, `aliasing`, `tensor`. `spellings` can be skipped.
"""

# Tensor and dispatch call each other. Loading Tensor first lets each find the other.
from minigrad.core import tensor as tensor
