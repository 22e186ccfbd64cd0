"""Tuned state other than demos and instructions."""

from typing import Any, Generic, TypeVar

import pydantic
from dspy.predict.parameter import Parameter

from stratagem.runtime.core.errors import InputError, explain

M = TypeVar("M", bound=pydantic.BaseModel)


class Tuned(Parameter, Generic[M]):
    """A pydantic model that is saved and loaded with its pattern, by DSPy's `save` and by ours.

    Args:
        what: What an error calls it, such as "The reasoning structure".

    Attributes:
        value: None until it is set.
    """

    def __init__(self, model: type[M], what: str) -> None:
        self.value: M | None = None
        self._model = model
        self._what = what

    def dump_state(self, json_mode: bool = True) -> dict[str, Any] | None:
        return None if self.value is None else self.value.model_dump(mode="json")

    def load_state(self, state: Any) -> None:
        """Set the value from a model, a dict of its fields, or None."""
        try:
            self.value = None if state is None else self._model.model_validate(state)
        except pydantic.ValidationError as error:
            raise InputError(f"{self._what} is not valid: {explain(error)}.") from None

    def reset(self) -> None:
        """An optimizer that starts afresh on demos keeps this."""
