"""What a run has measured so far, and its lines in metrics.jsonl."""

import array
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

METRICS_VERSION = 1


class Validation(NamedTuple):
    loss: float
    step: int
    seconds: float  # of training before it, compiling included
    whole: bool  # did it cover all of the split?


class History:
    def __init__(self, losses: bytes = b"", seconds: float = 0.0) -> None:
        self.losses, self.seconds = array.array("f", losses), seconds
        self.validations: dict[int, Validation] = {}  # by step
        self.best: Validation | None = None  # of the best weights, as they were last measured

    @property
    def steps(self) -> int:
        return len(self.losses)

    def line(self, step: int) -> dict[str, Any]:
        validated = {"val_loss": self.validations[step].loss} if step in self.validations else {}
        return {"step": step, "loss": self.losses[step - 1], **validated}

    def text(self, steps: range) -> Iterator[str]:
        for step in steps:
            yield json.dumps(self.line(step) | ({"version": METRICS_VERSION} if step == 1 else {})) + "\n"
