"""Tables that keep only their newest entries, so that a long run does not fill the memory."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any


def remember(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> None:
    """Put the entry last in the table, and drop the first if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
