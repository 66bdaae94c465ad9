"""A Llama model's sizes, under the names of the hub's config.json.

A field that is not understood might change what the model computes. So it is an error, and never passed over.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

_FIXED = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
_ASSUMED = {"partial_rotary_factor": 1, "is_causal": True}  # fixed too, but not written
_ALSO = {"architectures": ["LLaMAForCausalLM"], "hidden_act": "swish"}  # other spellings of those
_NEVER_NULL = ("max_position_embeddings", "rms_norm_eps", "rope_theta")  # the weights could not show a wrong default
# These describe training, tools or tokens, and leave the logits alone.
_HARMLESS = {
    *("dtype", "torch_dtype", "initializer_range", "pretraining_tp", "use_cache", "gradient_checkpointing"),
    *("is_llama_config", "transformers.js_config", "unsloth_fixed", "tokenizer_class", "name_or_path", "model_name"),
    *("max_length", "max_sequence_length", "model_max_length", "return_dict", "id2label", "label2id"),
}
_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """A Llama model's sizes and settings, under the names that a config.json gives them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None  # as many as there are heads
    head_dim: int | None = None  # hidden_size / heads
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind, value = str(field.type), getattr(self, field.name)
            if value is None and kind.endswith("None"):
                continue
            if kind.startswith("int") and not (type(value) is int and value > 0):
                raise ValueError(f"{field.name} must be a whole number of at least 1, got {value!r}")
            if kind == "float" and not _is_number(value):
                raise ValueError(f"{field.name} must be a number that is not negative, got {value!r}")
            if kind == "bool" and type(value) is not bool:
                raise ValueError(f"{field.name} must be true or false, got {value!r}")
        if self.num_attention_heads % self.key_heads:
            raise ValueError(f"num_key_value_heads {self.key_heads} must divide {self.num_attention_heads} heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim must be even and positive, got {self.head_size}")
        if self.rope_theta < 1 or self.attention_dropout >= 1:
            raise ValueError("rope_theta must be at least 1, and attention_dropout below 1")
        if self.rope_scaling is not None:
            _check_scaling("rope_scaling", self.rope_scaling)

    @property
    def key_heads(self) -> int:
        """How many heads the keys and values have. Groups of query heads share one."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The features of one head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context(self) -> int:
        """How many positions a text may take. Linear scaling fits `factor` of them into each one of the original."""
        if self.rope_scaling is None or _kind(self.rope_scaling) != "linear":
            return self.max_position_embeddings
        return int(self.max_position_embeddings * Fraction(self.rope_scaling["factor"]))

    def scaled_frequencies(self) -> np.ndarray | None:
        """Radians for each position, for each pair of features. None if they are rope's own."""
        scaling = self.rope_scaling
        if scaling is None or _kind(scaling) == "default":
            return None
        plain = self.rope_theta ** (-np.arange(0, self.head_size, 2) / self.head_size)
        kept = 0.0
        if _kind(scaling) == "llama3":  # pairs that turned often in the original context keep their speed
            turns = plain * scaling["original_max_position_embeddings"] / math.tau
            kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
        return plain * (kept + (1 - kept) / scaling["factor"])

    @staticmethod
    def from_hub(fields: dict[str, Any]) -> LlamaConfig:
        """From the fields of a config.json."""
        fields, own = _with_one_rope(fields), {field.name: field for field in dataclasses.fields(LlamaConfig)}
        if not fields.get("is_causal", True):  # null means false here
            fields["is_causal"] = False
        for name, wanted in (_FIXED | _ASSUMED).items():
            if (value := fields.pop(name, None)) not in (None, wanted, _ALSO.get(name)):
                raise ValueError(f"{name} = {value!r:.80} is not supported; it must be {wanted!r}")
        for name, value in fields.items():
            harmless = name in _HARMLESS or name.startswith("_") or name.endswith(("_token_id", "_version"))
            if not (name in own or harmless or value is None or value is False):
                raise ValueError(f"the field {name} = {value!r:.80} is not supported")
        given = {name: x for name, x in fields.items() if name in own and (x is not None or name in _NEVER_NULL)}
        if missing := [name for name, x in own.items() if x.default is dataclasses.MISSING and name not in given]:
            raise ValueError(f"the field {missing[0]} is missing")
        return LlamaConfig(**given)

    def to_hub(self) -> dict[str, Any]:
        """The fields of a config.json."""
        return _FIXED | {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


def _with_one_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters` is the newer spelling of `rope_scaling` and `rope_theta`. Turn it into those two."""
    fields = dict(fields)
    newer, older = fields.pop("rope_parameters", None), fields.pop("rope_scaling", None)
    field, rope = ("rope_scaling", older) if older else ("rope_parameters", newer or {})
    if isinstance(rope, dict):
        rope = dict(rope)
        fields |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    _check_scaling(field, rope)
    # transformers drops all of rope_parameters beside a rope_scaling. Whoever added that did not mean to lose the base.
    theta = fields.get("rope_theta", LlamaConfig.rope_theta)
    if isinstance(newer, dict) and newer.get("rope_theta", theta) != theta:
        raise ValueError("rope_scaling hides the rope_theta in rope_parameters; move the scaling into rope_parameters")
    return fields | {"rope_scaling": None if _kind(rope) == "default" else rope}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _kind(scaling: dict[str, Any]) -> Any:
    return scaling.get("rope_type", scaling.get("type", "default"))


def _check_scaling(field: str, scaling: Any) -> None:
    if not isinstance(scaling, dict) or str(_kind(scaling)) not in _SCALINGS:
        raise ValueError(f"{field} = {scaling!r:.120} is not supported; the types are {', '.join(_SCALINGS)}")
    needed = _SCALINGS[_kind(scaling)]
    if unknown := [name for name in scaling if name not in ("rope_type", "type", *needed)]:
        raise ValueError(f"the field {field}.{unknown[0]} is not supported")
    for name in needed:
        if not (_is_number(scaling.get(name)) and scaling[name]):
            raise ValueError(f"{field}.{name} must be a number above 0, got {scaling.get(name)!r}")
    if scaling.get("factor", 1) < 1:
        raise ValueError(f"{field}.factor must be at least 1, got {scaling['factor']}")
    if scaling.get("high_freq_factor", 0) < scaling.get("low_freq_factor", 0):
        raise ValueError(f"{field}.high_freq_factor must not be below low_freq_factor")
