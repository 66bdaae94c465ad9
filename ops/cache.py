"""cached_attention: new queries against a cache of keys and values, of which each sees those up to its position.

q is [B, T, H, D], k and v are [B, S, G, D], and positions is [B, T]. The formula is attention under a mask. It is an op
because a kernel can stop at the position: the shapes stay the same from token to token, and the work does not.
"""

from __future__ import annotations

from minigrad.core import dtypes
from minigrad.core.dispatch import apply
from minigrad.core.meta import Meta
from minigrad.core.registry import register_op
from minigrad.core.tensor import Tensor
from minigrad.ops.common import positions as counted
from minigrad.ops.common import require_floating, require_ids, require_same_dtype


def _infer_meta(q: Meta, k: Meta, v: Meta, positions: Meta, *, scale: float) -> Meta:
    require_floating("cached_attention", q=q, k=k, v=v)
    require_same_dtype("cached_attention", q, k, v)
    require_ids("cached_attention", positions=positions)
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not (fits and k.shape[2] and q.shape[2] % k.shape[2] == 0 and positions.shape == q.shape[:2]):
        raise ValueError(
            "cached_attention: expected q [B, T, H, D], k and v [B, S, G, D] where G divides H, and positions [B, T], "
            f"got {q.shape}, {k.shape}, {v.shape} and {positions.shape}"
        )
    return q


def _forward(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, *, scale: float) -> Tensor:
    seen = counted(k.shape[1:2], 0, q.device) <= positions[:, None, :, None]
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return apply("attention", *heads, seen, None, causal=False, scale=scale, dropout=0.0)[0].transpose(1, 2)


register_op("cached_attention", composite=True, infer_meta=_infer_meta, forward=_forward, dtypes=dtypes.FLOATS)
