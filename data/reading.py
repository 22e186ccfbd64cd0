"""Labelled files as typed examples."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, get_args

import dspy
import pydantic
from pydantic.fields import FieldInfo

from stratagem.data.tables import read_rows
from stratagem.runtime.errors import InputError, explain
from stratagem.runtime.task import (
    SignatureLike,
    as_signature,
    check_text,
    is_optional,
    label_set,
    validator,
)


def read_examples(path: str | os.PathLike[str], signature: SignatureLike) -> list[dspy.Example]:
    """Read a CSV or JSON Lines file with a column for each of the signature's fields.

    Text stays as it was typed. Other values are converted to their field's type; in a CSV cell,
    lists and objects are written as JSON.
    """
    task = as_signature(signature)
    fields, inputs = task.fields, list(task.input_fields)
    required = [name for name, field in fields.items() if not is_optional(field)]
    examples = []
    for where, cells in read_rows(Path(path), list(fields), required):
        values = {
            name: typed(cells.get(name), field, f"{where}, column {name!r},")
            for name, field in fields.items()
        }
        examples.append(dspy.Example(values).with_inputs(*inputs))
    if not examples:
        raise InputError(f"{path} holds no examples. Add a row for each, below the header.")
    return examples


def typed(cell: Any, field: FieldInfo, where: str) -> Any:
    """A cell, or an argument on the command line, as a value of the field's type."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        if not is_optional(field):
            raise InputError(f"{where} is empty. Fill it in.")
        return None if field.is_required() else field.get_default(call_default_factory=True)
    check_text(where, cell)
    problems = []
    for reading in _readings(cell, field):
        try:
            return validator(field).validate_python(reading)
        except pydantic.ValidationError as error:
            problems.append(explain(error))
    raise InputError(f"{where} holds {str(cell)[:60]!r}, which doesn't fit: {problems[-1]}.")


def _readings(cell: Any, field: FieldInfo) -> list[Any]:
    """What the cell may mean, the most literal first."""
    if not isinstance(cell, str):
        wants_text = str in (field.annotation, *get_args(field.annotation)) or label_set(field)
        return [cell, json.dumps(cell, ensure_ascii=False)] if wants_text else [cell]
    readings = [cell, cell.strip()]
    with contextlib.suppress(ValueError, RecursionError):
        readings.append(json.loads(cell))
    return readings
