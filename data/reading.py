"""Labelled files as typed examples."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy
from pydantic.fields import FieldInfo

from stratagem.data.cells import decimal_mark, typed
from stratagem.data.labels import merge_spellings, report_doubts
from stratagem.data.tables import Row, Wanted, read_table
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.task import SignatureLike, as_signature, is_optional


def read_examples(
    path: str | os.PathLike[str],
    signature: SignatureLike,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[dspy.Example]:
    """Read a CSV, TSV, xlsx, JSON or JSON Lines file with a column for each field.

    Text stays as it was typed. Other values are converted to their field's type; in a cell, lists
    and objects are written as JSON. Doubts about the labels are logged as warnings.

    Args:
        columns: The title of the column for a field, where that isn't the field's name.
        encoding: Of a text file. By default it is detected.
    """
    task = as_signature(signature)
    places, examples = [], []
    for where, values in read_rows(Path(path), task.fields, task.output_fields, columns, encoding):
        if isinstance(values, InputError):
            raise values
        places.append(where.removeprefix(f"{Path(path)}, "))
        examples.append(values)
    if not examples:
        raise InputError(f"{path} holds no examples. Add a row for each, below the header.")
    report_doubts(str(path), places, examples, task)
    return [dspy.Example(values).with_inputs(*task.input_fields) for values in examples]


def read_rows(
    path: Path,
    fields: Mapping[str, FieldInfo],
    labelled: Mapping[str, FieldInfo],
    columns: Mapping[str, str] | None,
    encoding: str | None,
) -> list[Row]:
    """Each row's values, or what is wrong with it."""
    if unknown := [name for name in columns or () if name not in fields]:
        raise InputError(
            f"There is no field {unknown[0]!r} to map a column to. Name the field first, and then "
            f"the column's title. The fields are: {', '.join(fields)}."
        )
    titles = {name: (columns or {}).get(name, name) for name in fields}
    required = [n for n, field in fields.items() if not is_optional(field) or n in (columns or ())]
    rows, separator = read_table(path, Wanted(titles, required), encoding)
    readable = [row.cells for row in rows if isinstance(row.cells, dict)]
    for name, field in labelled.items():
        merge_spellings(str(path), readable, name, field)
    marks = {
        name: decimal_mark((cells.get(name) for cells in readable), field, separator)
        for name, field in fields.items()
    }

    def values(where: str, cells: dict[str, Any] | InputError) -> dict[str, Any] | InputError:
        if isinstance(cells, InputError):
            return cells
        try:
            return {
                name: typed(
                    cells.get(name), field, f"{where}, column {titles[name]!r},", marks[name]
                )
                for name, field in fields.items()
            }
        except InputError as error:
            return error

    return [Row(where, values(where, cells)) for where, cells in rows]
