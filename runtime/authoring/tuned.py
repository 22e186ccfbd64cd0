"""Tuned state other than demos and instructions: a setting to search, and a fitted model."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import dspy
import pydantic
from dspy.predict.parameter import Parameter

from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.text import is_data, jsonable

M = TypeVar("M", bound=pydantic.BaseModel)
T = TypeVar("T")


class Tunable(Parameter, Generic[T]):
    """A setting that `Optimizer` searches, and that is saved and loaded with its module.

        self.k = Tunable([3, 1, 6])  # In `__init__`. `forward` reads `self.k.value`.

    Args:
        choices: The values to try. The first is the default. JSON data is saved as it is, and
            anything else, such as a function, by its position.
    """

    def __init__(self, choices: Iterable[T]) -> None:
        is_list = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping | set)
        self.choices = tuple(choices) if is_list else ()
        if not self.choices:
            raise InputError(
                f"Tunable takes a list of choices, such as [3, 1, 6], not {choices!r}."
            )
        if any(isinstance(each, dspy.Module | dspy.BaseLM) for each in self.choices):
            raise InputError(
                "A module or a model can't be a choice. Keep them in a dict, and tune its key."
            )
        self.value = self.choices[0]

    def __repr__(self) -> str:
        return f"Tunable({list(self.choices)!r}, value={self.value!r})"

    def __bool__(self) -> bool:
        raise InputError("A Tunable is neither true nor false. Read its value as `.value`.")

    def __index__(self) -> int:
        raise TypeError("A Tunable is no number. Read its value as `.value`.")

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tunable[T]":
        """A copy has a value of its own, and shares the choices."""
        copied = Tunable(self.choices)
        copied.value = self.value
        return copied

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        if is_data(self.value):
            return {"value": jsonable(self.value)}
        if positions := [at for at, each in enumerate(self.choices) if each is self.value]:
            return {"choice": positions[0]}
        raise InputError(f"{self.value!r} is neither JSON data nor one of the Tunable's choices.")

    def load_state(self, state: Any) -> None:
        match state:
            case {"value": value}:
                same = (c for c in self.choices if is_data(c) and repr(jsonable(c)) == repr(value))
                self.value = next(same, value)  # JSON has made a list of a tuple.
            case {"choice": int(position)} if 0 <= position < len(self.choices):
                self.value = self.choices[position]
            case _:
                raise InputError(f"The saved setting {state!r} doesn't fit {self!r}.")

    def reset(self) -> None:
        """Keep the value when a DSPy optimizer resets the demos."""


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
        """Keep the value when a DSPy optimizer resets the demos."""
