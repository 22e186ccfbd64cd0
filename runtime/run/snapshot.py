"""Copying the fields that a run records."""

import copy
from typing import Any

from stratagem.signatures.turns import Turn


def snapshot(values: dict[str, Any]) -> dict[str, Any]:
    """Copies, so that a recorded input can't come to show what happened after it.

    Turns are never changed, so a loop's history is not copied again for each request.
    """
    lists = (value for value in values.values() if isinstance(value, list))
    turns = {id(item): item for items in lists for item in items if isinstance(item, Turn)}
    return {name: copy.deepcopy(value, dict(turns)) for name, value in values.items()}
