"""cached_attention: new queries against a cache of keys and values, of which each sees those up to its position.

q is [B, T, H, D], k and v are [B, S, G, D], and positions is [B, T]. The formula is attention under a mask. It is an op
because a kernel can stop at the position: the shapes stay the same from token to token, and the work does not.
"""

import math

from minigrad.ops.common import positions as counted
from minigrad.ops.common import require_floating, require_ids, require_same_dtype, where
from minigrad.ops.define import IDS, Meta, Sample, Tensor, apply, composite
from minigrad.ops.matmul import matmul


@composite("cached_attention", samples=[Sample(*[(2, 2, 1, 4)] * 3, IDS, scale=0.5)])
class CachedAttention:
    def infer_meta(q: Meta, k: Meta, v: Meta, positions: Meta, *, scale: float) -> Meta:
        require_floating("cached_attention", q=q, k=k, v=v)
        require_same_dtype("cached_attention", q, k, v)
        require_ids("cached_attention", positions=positions)
        fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
        if not (fits and k.shape[2] and q.shape[2] % k.shape[2] == 0 and positions.shape == q.shape[:2]):
            shapes = "q [B, T, H, D], k and v [B, S, G, D] where G divides H, and positions [B, T]"
            got = f"{q.shape}, {k.shape}, {v.shape} and {positions.shape}"
            raise ValueError(f"cached_attention: expected {shapes}, got {got}")
        return q

    def forward(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, *, scale: float) -> Tensor:
        seen = counted(k.shape[1:2], 0, q.device) <= positions[:, :, None]  # [B, T, S]
        # A hidden row has the weight 0, but 0 times NaN is NaN. So attend with zeros for whatever is not finite, and
        # then put NaN in the results of just those queries that see it.
        good_keys, good_values = k.isfinite().all(-1, True), v.isfinite()
        heads = (x.transpose(1, 2) for x in (q, where(good_keys, k, 0), where(good_values, v, 0)))
        mixed = apply("attention", *heads, seen.unsqueeze(1), None, causal=False, scale=scale, dropout=0.0)[0]
        spoiled = matmul(seen.to(q.dtype), (~(good_keys & good_values)).to(q.dtype).flatten(2)) > 0
        (batch, count, _, size), groups = q.shape, k.shape[2]
        grouped = mixed.transpose(1, 2).reshape(batch, count, groups, q.shape[2] // groups, size)
        return where(spoiled.reshape(batch, count, groups, 1, size), math.nan, grouped).reshape(q.shape)
