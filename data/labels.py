"""Telling a classification task by its examples."""

from collections import Counter
from collections.abc import Sequence

_MOST_LABELS = 100
_MOST_SEEN_ONCE = 0.1


def closed_set(values: Sequence[str]) -> list[str] | None:
    """The distinct values, if they are few and a new row is unlikely to bring another.

    The share of rows whose value occurs once estimates that chance (Good and Turing).
    """
    counts = Counter(values)
    seen_once = sum(count == 1 for count in counts.values())
    if 2 <= len(counts) <= _MOST_LABELS and seen_once <= _MOST_SEEN_ONCE * len(values):
        return sorted(counts)
    return None
