"""The labels of a task, and which of them an example has."""

import enum
import re
import types
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import dspy

from stratagem.authoring import InputError, fold, readable


@dataclass(frozen=True)
class Output:
    """The task's one output.

    Attributes:
        declared: The labels that its type lists. Empty if they are to come from the examples.
        container: `list` or `set` if an answer holds several labels.
        label_type: The type of one label.
    """

    name: str
    declared: tuple[Any, ...]
    container: Any
    label_type: Any

    @classmethod
    def of(cls, task: type[dspy.Signature]) -> "Output":
        (name, field), *others = task.output_fields.items()
        container = get_origin(field.annotation)
        container = container if container in (list, set) else None
        label_type = get_args(field.annotation)[0] if container else field.annotation
        declared = _declared_labels(label_type)
        if others or declared is None:
            raise InputError(
                "A Classifier gives one output: a Literal, an Enum, a bool, a str or an int, or a "
                f"list of these. Use FewShot for {task.signature!r}."
            )
        return cls(name, declared, container, label_type)

    def labels_in(self, example: Any) -> list[Any]:
        value = example.get(self.name)
        if not self.container:
            return [value]
        return list(value) if isinstance(value, list | tuple | set) else [value]


class Labels:
    """The labels in a fixed order. Other code refers to a label by its index here.

    Attributes:
        names: Each label's text, as in prompts and artifacts.
    """

    def __init__(self, output: Output, examples: Iterable[Any]) -> None:
        self.output = output
        self.values: Sequence[Any] = output.declared or _observed_labels(output, examples)
        self.names = [readable(value) for value in self.values]
        self._positions = {fold(name): at for at, name in enumerate(self.names)}
        self._positions |= {name: at for at, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_multilabel(self) -> bool:
        """True if an answer is a list of labels."""
        return self.output.container is not None

    def position(self, label: Any) -> int | None:
        name = readable(label)
        return self._positions.get(name, self._positions.get(fold(name)))

    def positions_in(self, example: Any) -> tuple[int, ...]:
        found = set()
        for label in self.output.labels_in(example):
            if (position := self.position(label)) is None:
                raise InputError(
                    f"An example has the {self.output.name} {readable(label, 80)!r}, which is not "
                    "among the labels. Correct it, or add it to the output's type."
                )
            found.add(position)
        return tuple(sorted(found))

    def answer(self, positions: Sequence[int]) -> Any:
        """Return the output value for these label indices."""
        values = [self.values[at] for at in positions]
        return self.output.container(values) if self.is_multilabel else values[0]

    def narrowed_type(self, positions: Sequence[int]) -> Any:
        """Return the output's type, restricted to these labels."""
        values = [self.values[at] for at in positions]
        plain = tuple(value.value if isinstance(value, enum.Enum) else value for value in values)
        one: Any = Literal[plain]
        return list[one] if self.is_multilabel else one


def _declared_labels(annotation: Any) -> tuple[Any, ...] | None:
    """Return a type's labels: empty for an open type such as `str`, None if it is unsupported."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    if get_origin(annotation) in (typing.Union, types.UnionType):
        parts = [_declared_labels(part) for part in get_args(annotation)]
        if None in parts:
            return None
        return tuple(label for part in parts for label in part or ()) if all(parts) else ()
    if isinstance(annotation, enum.EnumType):
        return tuple(annotation)
    return {bool: (False, True), types.NoneType: (None,), str: (), int: ()}.get(annotation)


def _observed_labels(output: Output, examples: Iterable[Any]) -> list[Any]:
    """Return the examples' labels. Of variants in case and spacing, the first is kept."""
    found: dict[str, Any] = {}
    for example in examples:
        for label in output.labels_in(example):
            found.setdefault(fold(readable(label)), label)
    return [_typed(output, found[key]) for key in sorted(found)]


def _typed(output: Output, label: Any) -> Any:
    """Convert a label to the output's type, since a file may hold a number as text."""
    if output.label_type is str:
        return readable(label)
    if output.label_type is not int:
        return label
    if not re.fullmatch(r"0|-?[1-9]\d*", readable(label)):
        raise InputError(
            f"An example has the {output.name} {readable(label, 80)!r}, which is no plain int. "
            "Correct it, or make the output a str."
        )
    return int(label)
