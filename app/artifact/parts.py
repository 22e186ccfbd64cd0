"""Finding what a program is made of, by path. Frozen (`_compiled`) modules are included."""

from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.runtime.pattern import Pattern

ROOT = "self"


def patterns_of(program: dspy.Module) -> dict[str, Pattern]:
    return _modules(program, Pattern)


def roles_of(program: dspy.Module) -> dict[str, dspy.Predict]:
    return _modules(program, dspy.Predict)


def state_of(program: dspy.Module) -> dict[str, Any]:
    """Tuned state other than predictors."""
    found = _modules(program, Parameter)
    return {path: part for path, part in found.items() if not isinstance(part, dspy.Predict)}


def _modules(program: dspy.Module, kind: type) -> dict[str, Any]:
    return {
        path.removeprefix(f"{ROOT}."): part for path, part in program.named_sub_modules(type_=kind)
    }
