"""Making one batch of sequences that differ in length."""

from collections.abc import Iterable

from minigrad.core import Tensor
from minigrad.ops.functions import pad, stack

__all__ = ["pad_sequence"]


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """B tensors [T, ...], each with its own T, as [longest T, B, ...], or with `batch_first` as [B, longest T, ...]."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', got {padding_side!r}")
    rows = list(sequences)
    if not rows or not all(isinstance(row, Tensor) and row.ndim for row in rows):
        raise ValueError("pad_sequence: expected one or more tensors, each with at least one axis")
    if len(shapes := {row.shape[1:] for row in rows}) > 1:
        raise ValueError(f"pad_sequence: shapes must match after the first axis, got {sorted(shapes)}")
    longest = max(map(len, rows))

    def padded(row: Tensor) -> Tensor:
        ends = (0, longest - len(row)) if padding_side == "right" else (longest - len(row), 0)
        return pad(row, (0, 0) * (row.ndim - 1) + ends, value=padding_value)

    return stack([*map(padded, rows)], 0 if batch_first else 1)
