"""Files as grids of cells or as records: CSV, xlsx and JSON."""

import csv
import datetime
import io
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.limits import DEEPEST_VALUE, LARGEST_DATA_FILE, is_deeper, too_large

logger = logging.getLogger(__name__)

# A formula's cell as libraries write it. One whose result is empty text has the type "str".
_UNCOMPUTED = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


class GridRow(NamedTuple):
    """`number` is counted as the file's editor would."""

    number: int
    cells: list[Any]


Grid = Iterator[GridRow]


@dataclass(frozen=True)
class Typed:
    """A cell that its file holds as a number, a date or a truth value, and how it reads as text."""

    value: Any
    text: str

    def __str__(self) -> str:
        return self.text


def csv_grid(path: Path, text: str, separator: str, **dialect: Any) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=separator, **dialect), 1
    try:
        for cells in reader:
            yield GridRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, is not valid CSV: {error}. Check its quotes."
        ) from None


def sheets(path: Path, content: bytes) -> dict[str, Any]:
    """The visible sheets by name. A formula's cell holds its last result."""
    import openpyxl

    try:
        with zipfile.ZipFile(file := io.BytesIO(content)) as archive:
            unpacked = sum(item.file_size for item in archive.infolist())
            if unpacked > LARGEST_DATA_FILE:
                raise too_large(path, LARGEST_DATA_FILE)
            parts = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
            if any(_UNCOMPUTED.search(archive.read(name)) for name in parts):
                logger.warning(
                    "%s has formulas without a result, which read as empty. "
                    "Open it in a spreadsheet program, and save it again.",
                    path,
                )
        with warnings.catch_warnings(action="ignore"):  # About styles and other things not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    except InputError:
        raise
    except Exception as error:  # A damaged part fails in whatever way its parser does.
        raise _no_workbook(path, error) from None
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def sheet_grid(path: Path, sheet: Any) -> Grid:
    try:
        sheet.reset_dimensions()  # Some writers state them wrongly.
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield GridRow(number, [_cell(cell) for cell in row])
    except Exception as error:
        raise _no_workbook(path, error) from None


def json_records(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any] | InputError]]:
    """From a list of objects, an object that holds one such list, or an object on each line."""
    try:
        whole = _parse(text)
    except ValueError as error:
        whole = None
        if not re.match(r"\s*\{.*\}[ \t]*(\n|$)", text) and path.suffix.lower() == ".json":
            raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(whole, dict):
        lists = [v for v in whole.values() if v and isinstance(v, list) and isinstance(v[0], dict)]
        whole = lists[0] if len(lists) == 1 and path.suffix.lower() == ".json" else [whole]
    if isinstance(whole, list):
        for number, item in enumerate(whole, 1):
            yield _record(f"{path}, item {number}", item)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                item = _parse(line.removeprefix("\ufeff"))
            except ValueError:
                item = None
            yield _record(f"{path}, line {number}", item)


class _Written(float):
    """A JSON number that remembers its digits, since 1.50 may be wanted as text."""

    digits: str


def _parse(text: str) -> Any:
    def number(digits: str) -> _Written:
        value = _Written(digits)
        value.digits = digits
        return value

    try:
        return json.loads(text, parse_float=number)
    except RecursionError:
        raise ValueError(f"it nests over {DEEPEST_VALUE} levels deep") from None


def _record(where: str, item: Any) -> tuple[str, dict[str, Any] | InputError]:
    if not isinstance(item, dict):
        return where, InputError(f"{where}, is not a JSON object. Write one for each example.")
    if is_deeper(item, DEEPEST_VALUE):
        return where, InputError(f"{where}, nests over {DEEPEST_VALUE} levels deep. Flatten it.")
    return where, {
        key: Typed(float(value), value.digits) if isinstance(value, _Written) else value
        for key, value in item.items()
    }


def _cell(cell: Any) -> str | Typed:
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return Typed(value, str(value).upper())
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return Typed(value, value.date().isoformat())
    if not isinstance(value, int | float):
        return Typed(value, str(value))
    # A spreadsheet turns 007, 1.50 and 5% into numbers, and keeps their look as a format.
    if shown := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
        whole, decimals, percent = shown.groups("")
        places = len(decimals)
        width = len(f"{whole}.{decimals}" if decimals else whole)
        number = value * 100 if percent else value
        if abs(round(number, places) - number) < 1e-9:
            return Typed(value, f"{number:0{width}.{places}f}{percent}")
    return Typed(value, f"{value:.15g}" if isinstance(value, float) else str(value))


def _no_workbook(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is not a whole xlsx file ({error}). Save it again as xlsx or CSV.")
