"""The rows of a CSV or JSON Lines file."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stratagem.runtime.errors import InputError
from stratagem.runtime.text import fold

# Where the row stands, in words, and its cells under the names of the fields.
Row = tuple[str, dict[str, Any]]

_SEPARATORS = ",;\t"


def read_rows(path: Path, names: Sequence[str], required: Sequence[str]) -> Iterator[Row]:
    """Yield each row that isn't empty. Columns that aren't among `names` are left out."""
    readers = {".csv": _csv, ".tsv": _csv, ".jsonl": _json_lines, ".ndjson": _json_lines}
    text = _text(path)
    if (reader := readers.get(path.suffix.lower())) is None:
        raise InputError(f"Can't tell the format of {path}. Save it as .csv or .jsonl.")
    return reader(path, text, names, required)


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8 CSV or JSON Lines."
        ) from None


def _csv(path: Path, text: str, names: Sequence[str], required: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    heading = next((line for line in text.splitlines() if line.strip()), "")
    separator = max(_SEPARATORS, key=heading.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    columns: dict[str, int] | None = None
    width, line = 0, 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if columns is None:
                columns, width = _columns(str(path), cells, names, required), len(cells)
            elif any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{where}, has {len(cells)} cells under {width} columns. "
                    f"Put quotes around cells that hold {separator!r}."
                )
            else:
                yield where, {name: cells[at] for name, at in columns.items() if at < len(cells)}
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, is not valid CSV: {error}. Check its quotes."
        ) from None


def _json_lines(
    path: Path, text: str, names: Sequence[str], required: Sequence[str]
) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{where}, is not a JSON object. Write one whole object on each line.")
        cells = list(record.values())
        columns = _columns(f"{where},", list(record), names, required)
        yield where, {name: cells[at] for name, at in columns.items()}


def _columns(
    where: str, header: list[str], names: Sequence[str], required: Sequence[str]
) -> dict[str, int]:
    """The position of each field. Case and spaces count only where they tell columns apart."""
    columns = {}
    for name in names:
        found = [at for at, title in enumerate(header) if title == name] or [
            at for at, title in enumerate(header) if fold(title).replace(" ", "_") == fold(name)
        ]
        if len(found) > 1:
            raise InputError(f"{where} has more than one column {name!r}. Remove all but one.")
        if found:
            columns[name] = found[0]
        elif name in required:
            have = ", ".join(repr(title[:40]) for title in header[:20])
            raise InputError(
                f"{where} has no column {name!r}, only {have}. Use those names in the signature."
            )
    return columns
