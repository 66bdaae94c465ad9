"""What decides a run. The names are those of `minigrad train`'s options."""

from __future__ import annotations

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

from minigrad.training.recipe import PRESETS, Preset, check_limits

VALIDATIONS = 10
# A resumed run keeps these, since they shaped its weights and its vocabulary.
FIXED = ("preset", "layers", "width", "heads", "hidden", "context", "seed", "tokenizer", "vocabulary")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Preset):
    preset: str
    lr: float = dataclasses.field()  # a checkpoint must have these two, so they lose their defaults
    dropout: float = dataclasses.field()
    steps: int = 1000
    seed: int = 0
    tokenizer: str = "char"
    vocabulary: int | None = None  # what was asked of BPE
    encoding: str | None = None
    validate_every: int | None = None
    save_every: int | None = None
    device: str | None = None  # None if the user chose none
    eager: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        """They may come from a file."""
        for name, kind in typing.get_type_hints(Settings).items():
            value, lowest = getattr(self, name), 0 if name in ("seed", "lr", "dropout") else 1
            if not isinstance(value, kind) or (type(value) in (int, float) and not lowest <= value < math.inf):
                raise ValueError(f"the setting {name} cannot be {value!r:.40}")
        self.config(vocabulary=1)  # it checks the sizes

    @classmethod
    def new(cls, given: Mapping[str, Any]) -> Settings:
        check_limits(given)
        preset = given.get("preset", "nano")
        return cls(**{"preset": preset, **vars(PRESETS[preset]), **given})

    @property
    def validation_interval(self) -> int:
        return self.validate_every or max(self.steps // VALIDATIONS, 20)


NAMES = [field.name for field in dataclasses.fields(Settings)]
