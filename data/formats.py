"""Files as grids of cells or as records: CSV, xlsx, Parquet and JSON."""

import csv
import datetime
import io
import json
import logging
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from stratagem.runtime.common.errors import InputError, missing_extra
from stratagem.runtime.common.limits import DEEPEST_VALUE, LARGEST_DATA_FILE, is_deeper, too_large

logger = logging.getLogger(__name__)

TEST_SPLITS = ("test", "validation", "val", "dev")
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


def json_items(path: Path, text: str, splits: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """From a list, from an object that holds one or a list for each split, or one on each line."""
    try:
        whole = _parse(text)
    except ValueError as error:
        whole = None
        if not re.match(r"\s*\{.*\}[ \t]*(\n|$)", text) and path.suffix.lower() == ".json":
            raise InputError(f"{path} is not valid JSON: {error}.") from None
    place = f"{path},"
    if isinstance(whole, dict):
        name = _list_to_read(path, whole, splits) if path.suffix.lower() == ".json" else None
        place += f" {name!r}," if name in splits else ""
        whole = [whole] if name is None else whole[name]
    elif isinstance(whole, list) and path.suffix.lower() != ".json" and _is_flat(whole):
        whole = [whole]
    if isinstance(whole, list):
        for number, item in enumerate(whole, 1):
            yield _checked(f"{place} item {number}", item)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                item = _parse(line.removeprefix("\ufeff"))
            except ValueError:
                item = None
            yield _checked(f"{path}, line {number}", item)


def _list_to_read(path: Path, whole: dict[str, Any], splits: Sequence[str]) -> str | None:
    """None if the object is itself the one example."""
    names = [name for name, value in whole.items() if not _is_flat(value)]
    if len(names) == 1 and names[0] not in ("train", *TEST_SPLITS):
        return None if names[0] in ("messages", "annotations") and _is_one(whole) else names[0]
    if (name := next((name for name in splits if name in names), None)) is not None:
        if others := ", ".join(repr(other) for other in names if other != name):
            logger.warning("Reading the rows under %r of %s, and not %s.", name, path, others)
    elif len(names) == 1:
        name = names[0]
        logger.warning(
            "%s has no rows under %r, so those under %r are read.", path, splits[0], name
        )
    elif "train" in names:
        have = ", ".join(map(repr, names))
        raise InputError(f"{path} has no split {splits[0]!r}, only {have}.")
    return name


def _is_one(whole: dict[str, Any]) -> bool:
    """Whether it is one chat, or one task of Label Studio's."""
    first = (whole.get("messages") or whole["annotations"])[0]
    return "role" in first or "result" in first


def _is_flat(value: Any) -> bool:
    return not (value and isinstance(value, list) and isinstance(value[0], dict | list))


def parquet_grid(path: Path, content: bytes, is_wanted: Callable[[str], bool]) -> Grid:
    """The titles, and then the rows. The columns that aren't wanted are left empty."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise missing_extra("parquet", f"Reading {path} needs pyarrow.") from None
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > LARGEST_DATA_FILE:
            raise too_large(path, LARGEST_DATA_FILE)
        titles = file.schema_arrow.names
        yield GridRow(0, titles)
        batches = file.iter_batches(columns=list(filter(is_wanted, titles)))
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield GridRow(number, [_parquet_cell(row.get(title)) for title in titles])
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None


def _parquet_cell(value: Any) -> Any:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return Typed(value, str(value))
    return value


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


def _checked(where: str, item: Any) -> tuple[str, Any]:
    if is_deeper(item, DEEPEST_VALUE):
        return where, InputError(f"{where}, nests over {DEEPEST_VALUE} levels deep. Flatten it.")
    return where, item


def as_cell(value: Any) -> Any:
    """A JSON value. A number keeps its digits."""
    return Typed(float(value), value.digits) if isinstance(value, _Written) else value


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
