"""A view of the user's signature, for a pattern's constructor and loop."""

from collections.abc import Iterable, Mapping
from typing import Any

import dspy

from stratagem.runtime.core.task import (
    SignatureLike,
    as_signature,
    checked_demo,
    description,
    own_instructions,
    signature_of,
    unused_name,
)
from stratagem.runtime.core.values import comparison_key
from stratagem.runtime.lm.adapter.fenced import mark_of
from stratagem.runtime.lm.adapter.prompt import task_in_words


class Task:
    """Reads a signature, given as a string or a class, or the signature of a module.

    Attributes:
        signature: The checked signature.
    """

    def __init__(self, given: SignatureLike | dspy.Module) -> None:
        self.signature = (
            signature_of(given) if isinstance(given, dspy.Module) else as_signature(given)
        )

    @property
    def is_fenced_code(self) -> bool:
        """True if the only output is code in a fenced block."""
        first, *others = self.signature.output_fields.values()
        return bool(mark_of(first)) and not others

    def with_instructions(self, *, before: str | None = None, after: str | None = None) -> Any:
        """Return the signature with these texts before and after its instructions."""
        if not (before or after):
            return self.signature
        parts = (before, own_instructions(self.signature), after)
        return self.signature.with_instructions("\n".join(filter(None, parts)))

    def in_words(self) -> str:
        """Describe the task and its fields, for a role that reviews or plans it."""
        inputs = {name: description(field) for name, field in self.signature.input_fields.items()}
        meanings = [f"Its {name}: {text}" for name, text in inputs.items() if text]
        return "\n".join([task_in_words(self.signature), *meanings])

    def demos(self, examples: Iterable[dspy.Example | Mapping[str, Any]]) -> list[dspy.Example]:
        """Return the examples with only the task's fields. Raise InputError if one is invalid."""
        numbered = enumerate(examples, 1)
        return [checked_demo(self.signature, each, f"Demo {number}") for number, each in numbered]

    def unused_name(self, name: str, also_taken: Iterable[str] = ()) -> str:
        """Return a name for an extra output, changed if the task already uses it."""
        return unused_name(name, {*self.signature.output_fields, *also_taken})

    def answer_key(self, reply: dspy.Prediction, names: Iterable[str]) -> str:
        """Return a key that is equal for replies whose named outputs are equivalent.

        They may differ in case and spacing, in how a number is written, and in the order of a list
        of closed labels.
        """
        kinds = {name: field.annotation for name, field in self.signature.output_fields.items()}
        return "\n".join(comparison_key(reply[name], kinds.get(name)) for name in names)
