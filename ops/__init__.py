"""The built-in ops, a file for each family. Importing this package registers them.

Start with unary.py, where one line defines an op, and then read matmul.py. define.py has what all of them are written
with. The public names of this package are the four gradient ops.
"""

# ruff: noqa: F401
# isort: off
# The ops
from minigrad.ops import elementwise, unary, activations, clip, complex, creation, reduction, views, indexing
from minigrad.ops import matmul, mixed, normalization, loss, attention, cache, quantize, random, update, collective

# Functions that are derived from the ops, and have none of their own
from minigrad.ops import arrange, distributions, functions, pointwise, products, selection, statistics

from minigrad.ops.clip import clip_grad
from minigrad.ops.partial_concat import partial_concat_grad
from minigrad.ops.rope import rope_grad
from minigrad.ops.topk import topk_grad

from minigrad.ops import row_counts  # last, since it goes through all the ops

__all__ = ["clip_grad", "partial_concat_grad", "rope_grad", "topk_grad"]
