"""Comparing candidates that have run on different numbers of the same examples.

A score is taken to be the example's ease plus the candidate's strength, so that a candidate is
neither praised for an easy stretch nor blamed for a hard one.
"""

from collections.abc import Sequence
from typing import NamedTuple

_DOUBT = 8  # Each candidate counts as average on so many more examples, which tempers early luck.
_SWEEPS = 3


class Standing(NamedTuple):
    """`error` is the standard error of `strength`, as far as the examples left can change it."""

    strength: float
    error: float


def standings(scores: Sequence[Sequence[float | None]], examples: int) -> list[Standing]:
    """For each row of scores on the leading examples. None is an example left unmeasured."""
    import numpy as np

    table = np.array([[*row, *[None] * (examples - len(row))] for row in scores], dtype=float)
    known = ~np.isnan(table)
    weight, strength = known.sum(axis=1) + _DOUBT, np.zeros(len(table))
    for _ in range(_SWEEPS):
        ease = np.nansum(table - strength[:, None], axis=0) / np.maximum(known.sum(axis=0), 1)
        strength = np.nansum(table - ease, axis=1) / weight
    variance = np.nansum((table - ease - strength[:, None]) ** 2) / max(known.sum(), 1)
    left = np.array([1 - len(row) / examples for row in scores])
    return list(map(Standing, strength.tolist(), np.sqrt(variance * left / weight).tolist()))
