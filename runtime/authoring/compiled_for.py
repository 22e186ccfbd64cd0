"""The warning that a loaded program runs on a different model than it was compiled for."""

import logging
from collections.abc import Iterable
from typing import Any

import dspy

logger = logging.getLogger(__name__)


class CompiledFor:
    """Warns once for each different model. The roles of a loaded program share one instance."""

    def __init__(self, models: Iterable[str]) -> None:
        self._models = list(models)
        self._seen = set(map(_base_name, self._models))

    def check(self, role: dspy.Predict) -> None:
        lm = role.lm or dspy.settings.lm
        if isinstance(lm, dspy.BaseLM) and (name := _base_name(lm.model)) not in self._seen:
            self._seen.add(name)
            logger.warning(
                "This program was compiled for %s and now runs on %s, where its score may not "
                "hold. Evaluate it there, or compile it again.",
                *(", ".join(self._models), lm.model),
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Copy as None, since a copy may be tuned for another model."""


def _base_name(model: str) -> str:
    """Return the model's name without its provider or owner, which vary by endpoint."""
    return model.rpartition("/")[2].casefold()
