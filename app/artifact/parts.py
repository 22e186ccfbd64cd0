"""The parts of a program that an artifact holds, besides its roles."""

from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.parts import parts_of


def patterns_of(program: dspy.Module) -> dict[str, Pattern]:
    return parts_of(program, Pattern)


def state_of(program: dspy.Module) -> dict[str, Any]:
    """Tuned state other than predictors."""
    found = parts_of(program, Parameter)
    return {path: part for path, part in found.items() if not isinstance(part, dspy.Predict)}
