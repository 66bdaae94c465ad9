"""The built-in op triples. Importing this package registers them."""

from minigrad.ops import (
    activations,
    attention,
    clip,
    creation,
    elementwise,
    indexing,
    loss,
    matmul,
    normalization,
    partial_concat,
    random,
    reduction,
    rope,
    topk,
    views,
)

__all__ = [
    "activations",
    "attention",
    "clip",
    "creation",
    "elementwise",
    "indexing",
    "loss",
    "matmul",
    "normalization",
    "partial_concat",
    "random",
    "reduction",
    "rope",
    "topk",
    "views",
]
