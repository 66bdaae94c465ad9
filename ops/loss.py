"""cross_entropy: for each row of logits [N, C], -log softmax(row)[target], or 0 if the target is ignored.

The target's entry is picked by comparing with the column number. Unlike a gather, that fuses with the
softmax into one kernel.
"""

from minigrad.base import dtypes
from minigrad.ops.common import checked_ids, positions, require_floating, require_ids, reshaped, where, wide
from minigrad.ops.define import IDS, Context, Meta, Sample, Tensor, apply, composite


def _targets(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which rows count, [N, 1], and where each row's target is, [N, C]."""
    target = reshaped(target.long(), (len(target), 1))
    counts = target != ignore_index
    column = checked_ids(where(counts, target, 0), logits.shape[1]).int()
    return counts, positions(logits.shape, 1, logits.device, dtypes.int32) == column


@composite("cross_entropy", autocast="float32", samples=[Sample((2, 3), IDS[0], ignore_index=-100)])
class CrossEntropy:
    short_exp = lambda *metas: True  # in exp(x - max), its error is large only for terms too small to count

    def infer_meta(logits: Meta, target: Meta, *, ignore_index: int) -> Meta:
        require_floating("cross_entropy", logits=logits)
        require_ids("cross_entropy", target=target)
        if logits.ndim != 2 or target.shape != logits.shape[:1]:
            raise ValueError(f"cross_entropy: logits [N, C] need targets [N], got {logits.shape} and {target.shape}")
        return logits.with_shape(target.shape)

    def forward(logits: Tensor, target: Tensor, *, ignore_index: int) -> Tensor:
        counts, is_target = _targets(logits, target, ignore_index)
        x = wide(logits)
        x = x - x.amax(1, True) if x.numel() else x
        losses = x.exp().sum(1, True).log() - where(is_target, x, 0).sum(1, True)  # both sums in one pass
        return reshaped(where(counts, losses, 0), (len(target),)).to(logits.dtype)

    def backward(ctx: Context, g: Tensor) -> Tensor:
        """dlogits = g (softmax(logits) - one_hot(target))"""
        return apply("cross_entropy_grad", g, *ctx.inputs, **ctx.attrs)


@composite("cross_entropy_grad")
class CrossEntropyGrad:
    short_exp = lambda *metas: True

    def infer_meta(g: Meta, logits: Meta, target: Meta, *, ignore_index: int) -> Meta:
        if g != CrossEntropy.infer_meta(logits, target, ignore_index=ignore_index):
            raise ValueError(f"cross_entropy_grad: g must hold a number for each row of {logits}, got {g}")
        return logits

    def forward(g: Tensor, logits: Tensor, target: Tensor, *, ignore_index: int) -> Tensor:
        counts, is_target = _targets(logits, target, ignore_index)
        p = wide(logits).softmax(1)
        return where(counts, where(is_target, p - 1, p) * reshaped(g, (len(g), 1)), 0).to(logits.dtype)
