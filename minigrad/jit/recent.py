"""Tables that keep only their newest entries, so that a long run does not fill the memory."""

from collections.abc import Callable, Hashable
from typing import Any


def remember(table: dict[Any, Any], key: Hashable, value: Any, limit: int) -> None:
    """Put the entry last in the table, and drop the first if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


def without(table: dict[Hashable, list[Any]], is_unwanted: Callable[[Any], bool]) -> dict[Hashable, list[Any]]:
    """A table of lists, without some of their items. A list that is left empty goes too."""
    return {key: kept for key, items in table.items() if (kept := [x for x in items if not is_unwanted(x)])}
