"""The encoder and decoder of "Attention Is All You Need", with PyTorch's arguments and parameter names.

A layer is a chain of residual blocks: self attention, in a decoder cross attention, and an MLP. Each block's norm
comes after the sum, or with `norm_first` at the start of the branch. Masks are those of MultiheadAttention.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

from minigrad.base import DType
from minigrad.core import Tensor, modes
from minigrad.nn import init
from minigrad.nn.activations import GELU, ReLU, gelu, relu
from minigrad.nn.attention import MultiheadAttention, future
from minigrad.nn.containers import ModuleList
from minigrad.nn.layers import Dropout, Linear
from minigrad.nn.module import Module
from minigrad.nn.norms import LayerNorm
from minigrad.ops.common import positions, where
from minigrad.ops.functions import Where
from minigrad.plugins import get_device

Branch = Callable[[Tensor], Tensor]
Mask = Tensor | None


def _attending(attention: Module, memory: Tensor | None, mask: Mask, padding: Mask, is_causal: bool) -> Branch:
    """Attention to `memory`, or without one to the input itself."""

    def branch(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": padding}
        return attention(x, keys, keys, **masks, need_weights=False, is_causal=is_causal)[0]

    return branch


class _Layer(Module):
    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ValueError(f"{type(self).__name__}: expected 'relu', 'gelu' or a callable, got {activation!r}")
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, **place))
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        blocks = range(1, len(self._attentions) + 2)
        for i in blocks:
            self.add_module(f"norm{i}", LayerNorm(d_model, layer_norm_eps, bias=bias, **place))
        for i in blocks:
            self.add_module(f"dropout{i}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation: Branch = activation if callable(activation) else relu if activation == "relu" else gelu

    def _block(self, x: Tensor, branch: Branch, norm: Module, dropout: Module) -> Tensor:
        return x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))

    def _mlp(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self attention and then an MLP, each as a residual block with a layer norm."""

    _attentions = ("self_attn",)

    def forward(
        self, src: Tensor, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        to_itself = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._block(src, to_itself, self.norm1, self.dropout1)
        return self._block(x, self._mlp, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """Self attention, attention to the encoder's `memory`, and an MLP, each as a residual block with a layer norm."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        to_itself = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._block(tgt, to_itself, self.norm1, self.dropout1)
        x = self._block(x, to_memory, self.norm2, self.dropout2)
        return self._block(x, self._mlp, self.norm3, self.dropout3)


class _Stack(Module):
    """Copies of one layer, which all start from its weights, and then a norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        if num_layers < 0:
            raise ValueError(f"{type(self).__name__}: num_layers must not be negative, got {num_layers}")
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm


def _is_standard(layer: Module) -> bool:
    """Is it one of the layers that PyTorch's shortcut serves?"""
    if not isinstance(layer, TransformerEncoderLayer) or layer.norm_first:
        return False
    attention, activation = layer.self_attn, layer.activation
    return (
        isinstance(attention, MultiheadAttention)
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and (activation in (relu, gelu) or isinstance(activation, (ReLU, GELU)))
        and getattr(layer.norm1, "eps", None) == getattr(layer.norm2, "eps", None)
    )


class TransformerEncoder(_Stack):
    """A stack of encoder layers. The last two options decide whether inference gives zeros at padded positions."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and num_layers > 0 and _is_standard(encoder_layer)

    def forward(
        self, src: Tensor, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> Tensor:
        x, padding, dropped = src, src_key_padding_mask, None
        if mask is None and padding is not None and self._drops_padding(src, padding):
            lengths = (padding == 0).sum(1, True)
            dropped = positions(padding.shape, 1, padding.device) >= lengths
            hidden = where(dropped, -math.inf, 0.0).to(padding.dtype)
            if self.mask_check:  # nothing is dropped unless all the padding is at the ends
                at_ends = (dropped == padding.bool()).all()
                dropped, hidden = dropped & at_ends, where(at_ends, hidden, padding)
            padding = hidden
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
        if dropped is not None:
            x = where(dropped.unsqueeze(-1), 0, x)
        return x if self.norm is None else self.norm(x)

    def _drops_padding(self, src: Tensor, padding: Tensor) -> bool:
        """Would PyTorch take its shortcut for inference, which leaves the padding out and puts zeros in its place?"""
        if not self.use_nested_tensor or self.layers[0].training or "cuda" in dict(modes.autocast):
            return False
        if not isinstance(padding, Tensor) or src.ndim != 3 or padding.shape != src.shape[:2]:
            return False
        return not (modes.grad and any(x.requires_grad for x in (src, *self.layers[0].parameters())))


def _decoder_masks(*masks: Mask) -> dict[str, Mask]:
    """They are passed on by name, since a decoder or a layer of the user's may take them in another order."""
    return dict(zip(("tgt_mask", "memory_mask", "tgt_key_padding_mask", "memory_key_padding_mask"), masks, strict=True))


class TransformerDecoder(_Stack):
    """A stack of decoder layers."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x, masks = tgt, _decoder_masks(tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        for layer in self.layers:
            x = layer(x, memory, **masks, tgt_is_causal=bool(tgt_is_causal), memory_is_causal=memory_is_causal)
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """An encoder that reads `src`, and a decoder that reads `tgt` and attends to the encoder's output."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Where = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        settings = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias

        def parts(layer: type[_Layer], count: int) -> tuple[Module, int, Module]:
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            return layer(*settings, device, dtype), count, norm

        if custom_encoder is None:
            custom_encoder = TransformerEncoder(*parts(TransformerEncoderLayer, num_encoder_layers))
        if custom_decoder is None:
            custom_decoder = TransformerDecoder(*parts(TransformerDecoderLayer, num_decoder_layers))
        self.encoder, self.decoder = custom_encoder, custom_decoder
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        masks = _decoder_masks(tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return self.decoder(tgt, memory, **masks, tgt_is_causal=tgt_is_causal, memory_is_causal=memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Where = None, dtype: DType | None = None) -> Tensor:
        """The additive causal mask: -inf above the diagonal, and 0 elsewhere."""
        return where(future(sz, sz, get_device(device)), -math.inf, 0.0).to(dtype)
