"""The task and the program that `stratagem compile` starts from."""

import ast
import inspect
import json
from collections.abc import Iterable
from typing import Any, Literal

import dspy

from stratagem.cli.output import tell
from stratagem.data.labels import closed_set, label_key
from stratagem.runtime.common.errors import InputError

_LABELS_NAMED = 12


def settings_from(pairs: list[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"Can't use --set {pair[:40]!r}. Write it as in --set max_steps=4.")
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = text
    return settings


def options_of(pattern: Any) -> list[str]:
    parameters = inspect.signature(pattern.__init__).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def make_student(pattern: Any, task: type[dspy.Signature], given: dict[str, Any]) -> Any:
    taken, open_ended = options_of(pattern), inspect.getfullargspec(pattern.__init__).varkw
    if (unknown := given.keys() - set(taken)) and not open_ended:
        raise InputError(
            f"{pattern.pattern_name} takes no {min(unknown)}. Leave that out, or choose another "
            f"--pattern. Its options are: {', '.join(taken)}."
        )
    try:
        return pattern(task, **given)
    except TypeError as error:
        raise InputError(f"Can't make {pattern.pattern_name}: {error}. Check --set.") from None


def _untyped_outputs(signature: str) -> list[str]:
    """DSPy reads `label` and `label: str` alike, so look at what was written."""
    try:
        _, _, outputs = signature.partition("->")
        function: Any = ast.parse(f"def f({outputs}): pass").body[0]
    except SyntaxError:
        return []
    return [argument.arg for argument in function.args.args if argument.annotation is None]


def with_label_sets(
    task: type[dspy.Signature], written: str, rows: Iterable[dspy.Example]
) -> type[dspy.Signature]:
    untyped = _untyped_outputs(written)
    examples = list(rows) if untyped else []
    for name in untyped:
        # Each file has its spellings merged, but two files may still differ.
        forms = {label_key(each[name]): each[name].strip() for each in reversed(examples)}
        if labels := closed_set([forms[label_key(each[name])] for each in examples]):
            task = task.with_updated_fields(name, type_=Literal[tuple(labels)])
            listed = ", ".join(labels[:_LABELS_NAMED]) + (
                ", ..." if len(labels) > _LABELS_NAMED else ""
            )
            tell(
                f"Treating {name!r} as a closed set of {len(labels)} labels: {listed}. "
                f"For free text, write '{name}: str'."
            )
    return task
