"""Tokens as training data: random windows of most of them to train on, and the last tenth to validate."""

import numpy as np

from minigrad.base import plural

IGNORED = -100  # cross_entropy's default ignore_index
VALIDATION_TOKENS = 500_000  # at most; a tenth of a large text would take longer to validate than to train on


class Corpus:
    def __init__(self, tokens: np.ndarray, context: int, unit: str = "token") -> None:
        split = max(len(tokens) * 9 // 10, len(tokens) - VALIDATION_TOKENS)
        if split <= context or len(tokens) - split < 2:
            needed = max(11, min(-(-(context + 1) * 10 // 9), context + 1 + VALIDATION_TOKENS))
            has, needs = f"it has {plural(len(tokens), unit)}", f"a --context of {context:,} needs at least {needed:,}"
            raise ValueError(f"the text is too short: {has}, and {needs}")
        self.context, (self.train, self.validation) = context, np.split(tokens, [split])

    def validation_batches(self, size: int, at_most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Windows that do not overlap, and predict every token but the first once. The last batch is padded.

        Ids and targets are [batches, size, context]. `at_most` picks that many batches of windows, spread evenly.
        """
        tokens, padding = self.validation.astype(np.int64), (0, -(len(self.validation) - 1) % (size * self.context))
        ids = np.pad(tokens[:-1], padding).reshape(-1, self.context)
        targets = np.pad(tokens[1:], padding, constant_values=IGNORED).reshape(-1, self.context)
        count = len(ids) if at_most is None else min(len(ids), at_most * size)
        rows = (np.arange(count) * len(ids) // count).reshape(-1, size)
        return ids[rows], targets[rows]
