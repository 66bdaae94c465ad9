"""The built-in op triples. Importing this package registers them. Its public names are the four gradient ops."""

from minigrad.ops import (  # noqa: F401
    activations,
    attention,
    creation,
    elementwise,
    indexing,
    loss,
    matmul,
    normalization,
    random,
    reduction,
    update,
    views,
)
from minigrad.ops.clip import clip_grad
from minigrad.ops.partial_concat import partial_concat_grad
from minigrad.ops.rope import rope_grad
from minigrad.ops.topk import topk_grad

__all__ = ["clip_grad", "partial_concat_grad", "rope_grad", "topk_grad"]
