"""Labelled files as typed examples."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy
from pydantic.fields import FieldInfo

from stratagem.data.cells import habits_of, typed
from stratagem.data.columns import Row, Wanted
from stratagem.data.formats import TEST_SPLITS
from stratagem.data.labels import merge_spellings, report_doubts, some_of
from stratagem.data.tables import read_table
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.history import is_history
from stratagem.runtime.common.task import SignatureLike, as_signature, is_optional

logger = logging.getLogger(__name__)


def read_examples(
    path: str | os.PathLike[str],
    signature: SignatureLike,
    *,
    columns: Mapping[str, str | int] | None = None,
    encoding: str | None = None,
    split: str = "train",
    skip_unlabelled: bool = False,
) -> list[dspy.Example]:
    """Read a CSV, TSV, xlsx, Parquet, JSON or JSON Lines file with a column for each field.

    Text stays as it was typed. Other values are converted to their field's type. Doubts
    about the labels are logged as warnings.

    Args:
        columns: The title of the column for a field, where that isn't the field's name. In a
            file with no header, its position from 1.
        encoding: Of a text file. By default it is detected.
        split: The rows to read from a JSON file like `{"train": [...], "test": [...]}`.
        skip_unlabelled: Whether a row that lacks an output is named in a warning and left out.
    """
    task = as_signature(signature)
    rows = read_rows(Path(path), task.fields, task.output_fields, columns, encoding, split)
    places, examples, skipped = [], [], {}
    for where, values in rows:
        place = where.removeprefix(f"{Path(path)}, ")
        if not isinstance(values, InputError):
            places.append(place)
            examples.append(values)
        elif skip_unlabelled and getattr(values, "field", None) in task.output_fields:
            skipped[place] = values
        else:
            raise values
    if skipped and not examples:
        raise next(iter(skipped.values()))
    if skipped:
        logger.warning("%s: skipping what has no label, on %s.", path, some_of(list(skipped)))
    if not examples:
        raise InputError(f"{path} holds no examples. Add a row for each, below the header.")
    report_doubts(str(path), places, examples, task)
    return [dspy.Example(values).with_inputs(*task.input_fields) for values in examples]


def read_rows(
    path: Path,
    fields: Mapping[str, FieldInfo],
    labelled: Mapping[str, FieldInfo],
    columns: Mapping[str, str | int] | None,
    encoding: str | None,
    split: str,
) -> list[Row]:
    """Each row's values, or what is wrong with it."""
    if unknown := [name for name in columns or () if name not in fields]:
        raise InputError(
            f"There is no field {unknown[0]!r} to map a column to. Name the field first, and then "
            f"the column's title. The fields are: {', '.join(fields)}."
        )
    titles = {name: str((columns or {}).get(name, name)) for name in fields}
    required = [n for n, field in fields.items() if not is_optional(field) or n in (columns or ())]
    history = next((name for name, field in fields.items() if is_history(field)), None)
    splits = TEST_SPLITS if split == "test" else (split,)
    wanted = Wanted(titles, required, list(labelled), history, splits)
    rows, separator = read_table(path, wanted, encoding)
    readable = [row.cells for row in rows if isinstance(row.cells, dict)]
    for name, field in labelled.items():
        merge_spellings(str(path), readable, name, field)
    habits = {
        name: habits_of([cells.get(name) for cells in readable], field, separator)
        for name, field in fields.items()
    }

    def values(where: str, cells: dict[str, Any] | InputError) -> dict[str, Any] | InputError:
        if isinstance(cells, InputError):
            return cells
        try:
            return {
                name: typed(
                    cells.get(name), name, field, f"{where}, column {titles[name]!r},", habits[name]
                )
                for name, field in fields.items()
            }
        except InputError as error:
            return error

    return [Row(where, values(where, cells)) for where, cells in rows]
