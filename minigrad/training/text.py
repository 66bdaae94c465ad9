"""Text as training data: one token for each character, the first 90% to train on and the rest to validate."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

IGNORED = -100  # cross_entropy's default ignore_index


def read_text(path: Path | None) -> str:
    """A UTF-8 file, or the language reference that ships with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); convert it to UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is binary or UTF-16; give a UTF-8 text file")
    return text


def encode(text: str, alphabet: str) -> np.ndarray:
    """Each character's position in `alphabet`, which is sorted."""
    if unknown := sorted(set(text) - set(alphabet)):
        raise ValueError(f"the model has never seen the characters {''.join(unknown)!r}")
    known, given = (np.frombuffer(each.encode("utf-32-le"), np.uint32) for each in (alphabet, text))
    return np.searchsorted(known, given)


class Corpus:
    def __init__(self, text: str, context: int) -> None:
        split = len(text) * 9 // 10
        if split <= context or len(text) - split < 2:
            needed = max(11, -(-(context + 1) * 10 // 9))
            raise ValueError(
                f"the text has {len(text):,} characters, and a context of {context} needs at least {needed}"
            )
        self.alphabet, self.context = "".join(sorted(set(text))), context
        self.train, self.validation = np.split(encode(text, self.alphabet), [split])

    def random_starts(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Where training windows begin. Drawing many at once gives the same as drawing them a few at a time."""
        return random.integers(len(self.train) - self.context, size=shape)

    def validation_batches(self, size: int, at_most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Windows that do not overlap, and predict every character but the first once. The last batch is padded.

        Ids and targets are [batches, size, context]. `at_most` picks that many batches of windows, spread evenly.
        """
        padding = (0, -(len(self.validation) - 1) % (size * self.context))
        ids = np.pad(self.validation[:-1], padding).reshape(-1, self.context)
        targets = np.pad(self.validation[1:], padding, constant_values=IGNORED).reshape(-1, self.context)
        count = len(ids) if at_most is None else min(len(ids), at_most * size)
        rows = (np.arange(count) * len(ids) // count).reshape(-1, size)
        return ids[rows], targets[rows]
