"""Scaled dot-product attention: softmax(q kᵀ scale + mask) v.

q is [..., H, T, D]; k and v are [..., G, S, D] and [..., G, S, E], where each of the G key heads serves H / G
query heads. The op also returns each row's log-sum-exp, from which `attention_grad` rebuilds the
probabilities, so the tape keeps nothing of size T x S. A row with no visible key gives zeros.

A float mask may push a whole row down, as -1e9 does to the rows of left padding. In float32, -1e9 + log(S) is -1e9,
so a log-sum-exp of such scores could not give the probabilities back. Each row's largest finite mask value, its
*shift*, is therefore subtracted again after the mask is added. That leaves the softmax as it is.

The op never gives a log-sum-exp of -inf. The compiler passes that to `attention_grad`, with a float mask, for a row
that hand-written code has wholly filled with -inf. As after `masked_fill`, such a row sends no gradient to q and k.
"""

import math
from typing import Any

from minigrad.base import Shape, broadcast_shapes, dtypes
from minigrad.ops.common import positions, require_floating, require_same_dtype, require_tensors, where, wide, zeros
from minigrad.ops.define import Context, Meta, Sample, Tensor, apply, composite
from minigrad.ops.matmul import matmul
from minigrad.ops.random import check_probability, drop


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[..., H, T, X] as [..., G, H / G * T, X]: heads that share a key head become more rows."""
    *batch, heads, length, width = x.shape
    return x.reshape(*batch, k.shape[-3], heads // k.shape[-3] * length, width)


def _product(x: Tensor, keyed: Tensor, *, wide: bool = False) -> Tensor:
    """Each head of `x` times its key head of `keyed`."""
    return matmul(_grouped(x, keyed), keyed, wide=wide).reshape(*x.shape[:-1], keyed.shape[-1])


def _hide_future(x: Tensor, shape: Shape) -> Tensor:
    """`x`, which broadcasts to scores of this shape, with -inf where the key comes after the query."""
    row, column = (positions(shape[-2:], dim, x.device, dtypes.int32) for dim in (0, 1))
    return where(column <= row, x, -math.inf)


def _peak(x: Tensor) -> Tensor:
    """Each row's largest element, or 0 if the row is empty or all -inf."""
    peak = x.amax(-1, True) if x.numel() else x.sum(-1, True)
    return where(peak == -math.inf, 0, peak)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = _product(q, k.mT, wide=True) * scale
    if mask is not None and mask.dtype is dtypes.bool_:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        mask = mask.to(scores.dtype)
        finite = where(mask < math.inf, mask.detach(), -math.inf)
        scores = scores + mask - _peak(_hide_future(finite, scores.shape) if causal else finite)
    return _hide_future(scores, scores.shape) if causal else scores


@composite("attention", saves="both", skips_unused=True, autocast="lower", multiplies_matrices=True)
class Attention:
    def infer_meta(
        q: Meta, k: Meta, v: Meta, mask: Meta | None, key: Meta | None, *, causal: bool, scale: float, dropout: float
    ) -> tuple[Meta, Meta]:
        require_floating("attention", q=q, k=k, v=v)
        require_same_dtype("attention", q, k, v)
        check_probability("attention", dropout)
        got = f"got q {q.shape}, k {k.shape} and v {v.shape}"
        if not 3 <= q.ndim == k.ndim or q.shape[:-3] != k.shape[:-3] or k.shape[:-1] != v.shape[:-1]:
            raise ValueError(f"attention: expected q [..., H, T, D], k [..., G, S, D] and v [..., G, S, E], {got}")
        if q.shape[-1] != k.shape[-1]:
            raise ValueError(f"attention: q and k must have the same head size, {got}")
        if not k.shape[-3] or q.shape[-3] % k.shape[-3]:
            raise ValueError(f"attention: the key heads must divide the query heads, {got}")
        if mask is not None:
            require_tensors("attention", mask=mask)
            scores = (*q.shape[:-1], k.shape[-2])
            if mask.dtype is not dtypes.bool_ and not mask.dtype.is_floating_point:
                raise TypeError(f"attention: the mask must be bool or floating-point, got {mask}")
            if broadcast_shapes("attention", mask.shape, scores) != scores:
                raise ValueError(f"attention: a mask of shape {mask.shape} does not fit scores of shape {scores}")
        return q.with_shape((*q.shape[:-1], v.shape[-1])), Meta(q.shape[:-1], dtypes.widened(q.dtype), q.device)

    def forward(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, key: Any, *, causal: bool, scale: float, dropout: float
    ) -> tuple[Tensor, Tensor]:
        scores = _scores(q, k, mask, causal, scale)
        peak = _peak(scores)
        weights = (scores - peak).exp()
        total = weights.sum(-1, True)
        p = weights * where(total == 0, 0, 1 / total)
        # A hidden row reports 0 for -inf, so that exp(score - log_total) is 0 in backward and not NaN.
        log_total = where(total == 0, 0, peak + total.log())
        return _product((drop(p, key, dropout) if dropout else p).to(v.dtype), v), log_total.squeeze(-1)

    def backward(ctx: Context, g: Tensor | None, g_log_total: Tensor | None) -> tuple[Tensor, ...]:
        """With the probabilities p rebuilt, and ds = p (g vᵀ - Σ g out) scale: dq = ds k; dk = dsᵀ q; dv = pᵀ g"""
        g = zeros(ctx.outputs[0].meta) if g is None else g
        return apply("attention_grad", g, g_log_total, *ctx.outputs, *ctx.inputs, **ctx.attrs, mask_grad=ctx.needs[3])

    def flops(q: Meta, k: Meta, v: Meta, *others: Any, causal: bool, **attrs: Any) -> int:
        """Those of the two products, over the scores that the causal mask leaves."""
        queries, keys = q.shape[-2], k.shape[-2]
        corner = min(queries, keys)
        seen = corner * (corner + 1) // 2 + (queries - corner) * keys if causal else queries * keys
        return 2 * math.prod(q.shape[:-2]) * seen * (q.shape[-1] + v.shape[-1])

    _output = lambda *inputs, **attrs: apply("attention", *inputs, **attrs)[0]
    samples = [Sample(*[(1, 3, 2)] * 3, None, None, call=_output, causal=True, scale=0.5**0.5, dropout=0.0)]


@composite("attention_grad", multiplies_matrices=True)
class AttentionGrad:
    def infer_meta(*metas: Any, mask_grad: bool, **attrs: Any) -> tuple[Meta, ...]:
        g, _, out, log_total, *inputs = metas
        if (g, log_total) != Attention.infer_meta(*inputs, **attrs) or out != g:
            raise ValueError(f"attention_grad: g {g} and the saved outputs do not belong to these inputs")
        q, k, v = inputs[:3]
        return (q, k, v, log_total.with_shape((*log_total.shape, k.shape[-2]))) if mask_grad else (q, k, v)

    def forward(*inputs: Any, causal: bool, scale: float, dropout: float, mask_grad: bool) -> tuple[Tensor, ...]:
        """dq, dk, dv and, if asked, the gradient of the scores, which is an additive mask's."""
        g, g_log_total, out, log_total, q, k, v, mask, key = inputs
        p = (_scores(q, k, mask, causal, scale) - log_total.unsqueeze(-1)).exp()
        kept, dp = p, _product(g, v.mT, wide=True)
        if dropout:
            kept, dp = drop(p, key, dropout), drop(dp, key, dropout)
        mean_dp = (wide(g) * out).sum(-1, True)  # equals sum(p * dp), over E elements instead of S
        if g_log_total is not None:
            mean_dp = mean_dp - g_log_total.unsqueeze(-1)
        d_scores = p * (dp - mean_dp)
        d_product = (d_scores * scale).to(q.dtype)
        if mask is not None and mask.dtype.is_floating_point:
            d_product = where(log_total.unsqueeze(-1) == -math.inf, 0, d_product)
        dq = _product(d_product, k)
        dk = matmul(_grouped(d_product, k).mT, _grouped(q, k))
        dv = matmul(_grouped(kept.to(v.dtype), k).mT, _grouped(g, k))
        return (dq, dk, dv, d_scores) if mask_grad else (dq, dk, dv)

    # It has five products, where the forward has two.
    flops = lambda *inputs, **attrs: Attention.flops(*inputs[4:], **attrs) * 5 // 2
