"""What an artifact holds of a program besides its roles: patterns, tuned state and settings."""

import enum
import inspect
import math
import re
from typing import Any

import dspy
from dspy.predict.parameter import Parameter

from stratagem.artifact.format import ModuleSpec
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.media import is_lossless
from stratagem.runtime.core.parts import may_be_part, parts_of
from stratagem.runtime.core.text import digest, is_data, jsonable, text_of
from stratagem.runtime.core.values import is_record
from stratagem.runtime.run.role import Role

# Credentials and locations differ between machines, and even their hashes stay out of a file.
_DEPLOYMENT = re.compile(
    r"(^|_)(key|token|secret|password|auth|headers|url|uri|dsn|host|port|path|dir|folder|file)s?$",
    re.IGNORECASE,
)
_PREDICTOR_ATTRIBUTES = frozenset(vars(dspy.Predict("a -> b")))


def patterns_of(program: dspy.Module) -> dict[str, Pattern]:
    return parts_of(program, Pattern)


def state_of(program: dspy.Module) -> dict[str, Any]:
    """Return the tuned state other than predictors, such as each `Tunable`."""
    found = parts_of(program, Parameter)
    return {path: part for path, part in found.items() if not isinstance(part, dspy.Predict)}


def plain_modules(program: dspy.Module) -> dict[str, dspy.Module]:
    """Return the modules that are neither patterns nor stock predictors."""
    return {
        path: part
        for path, part in parts_of(program, dspy.Module).items()
        if not isinstance(part, Pattern | Role) and type(part) is not dspy.Predict
    }


def check_no_patched_methods(program: dspy.Module) -> None:
    """Raise InputError if a module's behaviour is a function that was assigned to the instance."""
    for path, part in parts_of(program, dspy.Module).items():
        if vars(part).keys() & {"forward", "aforward"}:
            raise InputError(
                f"Can't save {path}: its forward was replaced at run time, as dspy.KNNFewShot "
                "does, and a file holds no code. Define forward in a class. For nearest demos, "
                "use stratagem.FewShot(task, demos=..., nearest=k)."
            )


def module_spec(module: dspy.Module) -> ModuleSpec:
    """Describe a plain module's attributes. Text and collections may be private, so are hashed.

    A collection that the constructor doesn't take is assumed to be run state, such as a log.
    """
    spec, options = ModuleSpec(name=type(module).__name__), constructor_options(module)
    for name, value in vars(module).items():
        is_stock = isinstance(module, dspy.Predict) and name in _PREDICTOR_ATTRIBUTES
        if name.startswith("_") or is_stock or not may_be_part(name, value):
            continue
        if value is None or (type(value) in (bool, int, float) and math.isfinite(value)):
            if not _DEPLOYMENT.search(name) or name.endswith("tokens"):
                spec.settings[name] = value
        elif _is_users(module) and not _DEPLOYMENT.search(name):
            is_option = name in options and (
                is_data(value) or (is_record(value) and is_lossless(value))
            )
            is_scalar = isinstance(value, str | float | enum.Enum)
            if (is_scalar or is_option) and not re.match(r"[\w+]+://", text_of(value)):
                spec.hashes[name] = digest(jsonable(value))[:8]
    return spec


def constructor_options(module: dspy.Module) -> set[str]:
    """Return the parameters of a user's constructor, which may have built other parts from them."""
    return set(inspect.signature(type(module).__init__).parameters) if _is_users(module) else set()


def _is_users(module: dspy.Module) -> bool:
    return not type(module).__module__.startswith("dspy.")
