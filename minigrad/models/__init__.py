"""The reference transformer, pretrained Llama models, and writing text with either."""

from minigrad.models.generation import Decoder, generate
from minigrad.models.llama import KVCache, Llama
from minigrad.models.llama_config import LlamaConfig
from minigrad.models.pretrained import load_llama, save_llama
from minigrad.models.tokenizer import Tokenizer
from minigrad.models.transformer import Transformer, TransformerConfig

__all__ = [
    "Decoder", "KVCache", "Llama", "LlamaConfig", "Tokenizer", "Transformer", "TransformerConfig", "generate",
    "load_llama", "save_llama",
]  # fmt: skip
