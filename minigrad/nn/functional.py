"""Layers and losses as functions, with PyTorch's names and arguments. Each is defined beside its module."""

from minigrad.nn.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from minigrad.nn.attention import fused_rotary_position_embedding, scaled_dot_product_attention
from minigrad.nn.layers import dropout, embedding, linear
from minigrad.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from minigrad.nn.norms import (
    batch_norm,
    cosine_similarity,
    fused_layer_norm,
    group_norm,
    layer_norm,
    normalize,
    rms_norm,
)
from minigrad.nn.quantized import weight_only_linear, weight_quantize
from minigrad.ops.functions import one_hot, pad

__all__ = [
    "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_similarity", "cross_entropy",
    "dropout", "elu", "embedding", "fused_layer_norm", "fused_rotary_position_embedding", "gelu", "glu", "group_norm",
    "hardsigmoid", "hardswish", "hardtanh", "huber_loss", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear",
    "log_softmax", "logsigmoid", "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "prelu", "relu",
    "relu6", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu", "smooth_l1_loss", "softmax",
    "softplus", "tanh", "weight_only_linear", "weight_quantize",
]  # fmt: skip
