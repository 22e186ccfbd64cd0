"""Noticing that a loaded program runs on another model than it was compiled for."""

import logging
from collections.abc import Iterable
from typing import Any

import dspy

logger = logging.getLogger(__name__)


class CompiledFor:
    """The roles of one loaded program share this, so each other model is named once."""

    def __init__(self, models: Iterable[str]) -> None:
        self._models = list(models)
        self._seen = set(map(_bare, self._models))

    def check(self, role: dspy.Predict) -> None:
        lm = role.lm or dspy.settings.lm
        if isinstance(lm, dspy.BaseLM) and (name := _bare(lm.model)) not in self._seen:
            self._seen.add(name)
            logger.warning(
                "This program was compiled for %s and now runs on %s, where its score may not "
                "hold. Evaluate it there, or compile it again.",
                *(", ".join(self._models), lm.model),
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy is made to be tuned further, maybe for another model."""


def _bare(model: str) -> str:
    """Without a provider or an owner, which differ by the way that a model is reached."""
    return model.rpartition("/")[2].casefold()
