"""The reference transformer, and sampling from it."""

from minigrad.models.sampling import generate
from minigrad.models.transformer import Transformer, TransformerConfig

__all__ = ["Transformer", "TransformerConfig", "generate"]
