"""The built-in op triples. Importing this package registers them. Its public names are the four gradient ops.

Six files hold no op, but functions derived from the ops: arrange, distributions, pointwise, products, selection and
statistics. functions.py has the constructors. methods/publish.py says how a definition gets its public names.
"""

from minigrad.ops import (  # noqa: F401
    activations,
    arrange,
    attention,
    cache,
    collective,
    complex,
    creation,
    distributions,
    elementwise,
    indexing,
    loss,
    matmul,
    normalization,
    pointwise,
    products,
    quantize,
    random,
    reduction,
    selection,
    statistics,
    unary,
    update,
    views,
)
from minigrad.ops.clip import clip_grad
from minigrad.ops.partial_concat import partial_concat_grad
from minigrad.ops.rope import rope_grad
from minigrad.ops.topk import topk_grad

__all__ = ["clip_grad", "partial_concat_grad", "rope_grad", "topk_grad"]
