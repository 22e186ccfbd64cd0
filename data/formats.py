"""Parsers for the file formats: CSV, xlsx, Parquet and JSON."""

import contextlib
import csv
import datetime
import io
import json
import math
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from stratagem.data.columns import ColumnSpec, title_key
from stratagem.runtime.core.errors import InputError, missing_extra
from stratagem.runtime.core.limits import MAX_DATA_FILE_BYTES, MAX_VALUE_DEPTH, is_deeper, too_large

GridRow = tuple[int, list[Any]]  # The row's number as an editor shows it, and its cells.
Grid = Iterator[GridRow]

_SQLITE_HEADER = b"SQLite format 3\0"
_SPLIT_NAME = re.compile(r"train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TypedCell:
    """A cell that the file stores as a number, a date or a boolean, with its displayed text."""

    value: Any
    text: str

    def __str__(self) -> str:
        return self.text


FORMULA_WITHOUT_RESULT = TypedCell(None, "")


def postgres_url(location: str | os.PathLike[str]) -> str | None:
    """Return the location as a PostgreSQL URL, if it is one. A `Path` drops one of its slashes."""
    url, count = re.subn(r"^postgres(ql)?(\+\w+)?://?", "postgresql+psycopg://", str(location))
    return url if count else None


def is_run_log(path: Path) -> bool:
    """True for a PostgreSQL URL or a SQLite file."""
    with contextlib.suppress(OSError):
        if path.is_file():  # Reading the start of a pipe would lose it.
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return postgres_url(path) is not None


def csv_grid(path: Path, text: str, delimiter: str, **dialect: Any) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}, is not valid CSV: {error}. Check its quotes."
        ) from None


class Workbook:
    """The visible sheets of an xlsx file. A formula's cell holds its cached result."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path = path
        with self._reporting_damage(), zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(item.file_size for item in archive.infolist()) > MAX_DATA_FILE_BYTES:
                raise too_large(path, MAX_DATA_FILE_BYTES)

            def contains(part: str, pattern: bytes) -> bool:
                names = (name for name in archive.namelist() if name.startswith(part))
                return any(re.search(pattern, archive.read(name)) for name in names)

            has_formulas = contains("xl/worksheets/", rb"[<:]f[ >]")
            # XlsxWriter stores 0 as every result, and asks for a calculation on opening.
            self._is_uncalculated = contains("xl/workbook", rb'fullCalcOnLoad="(1|true)"')
            # openpyxl's streaming mode, which is faster, doesn't report merged cells.
            streaming = not contains("xl/worksheets/", rb'mergeCell ref="\D+(\d+):\D+(?!\1")\d')
            self._values = self._load(content, data_only=True, read_only=streaming)
            self._formulas = (
                self._load(content, data_only=False, read_only=streaming) if has_formulas else {}
            )
        self.sheet_names = list(self._values)

    def grid(self, name: str) -> Grid:
        with self._reporting_damage():
            formulas = self._formulas[name].iter_rows() if self._formulas else iter(())
            sheet = self._values[name]
            merged = defaultdict(list)  # For each row, the cells above that extend into it.
            for area in getattr(sheet, "merged_cells", ()):
                for number in range(area.min_row + 1, area.max_row + 1):
                    merged[number].append((area.min_row, area.min_col - 1))
            for number, row in enumerate(sheet.iter_rows(), 1):
                cells = list(map(_excel_cell, row))
                for index, source in enumerate(next(formulas, ())):
                    if source.data_type == "f" and not self._is_result(row[index]):
                        cells[index] = FORMULA_WITHOUT_RESULT
                if number in merged and any(cell != "" for cell in cells):
                    for top, index in merged[number]:
                        cells[index] = _excel_cell(sheet.cell(top, index + 1))
                yield number, cells

    def _is_result(self, cell: Any) -> bool:
        if cell.value is None:
            return bool(cell.data_type == "str")  # The result is the empty string.
        return cell.data_type != "e" and not (self._is_uncalculated and cell.value == 0)

    @staticmethod
    def _load(content: bytes, data_only: bool, read_only: bool) -> dict[str, Any]:
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
            book = openpyxl.load_workbook(
                io.BytesIO(content), read_only=read_only, data_only=data_only, keep_links=False
            )
        for sheet in book.worksheets:
            if read_only:
                sheet.reset_dimensions()  # Some writers state them incorrectly.
        return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each part's parser raises its own exception types.
            raise InputError(
                f"{self._path} is not a valid xlsx file ({error}). Save it again as xlsx or CSV."
            ) from None


def _excel_cell(cell: Any) -> str | TypedCell:
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return TypedCell(value, str(value).upper())
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return TypedCell(value, value.date().isoformat())
    if not isinstance(value, int | float):
        return TypedCell(value, str(value))
    # A spreadsheet converts 007, 1.50 and 5% to numbers, and keeps the text as a number format.
    if number_format := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format):
        whole, decimals, percent = number_format.groups("")
        places = len(decimals)
        width = len(f"{whole}.{decimals}" if decimals else whole)
        number = value * 100 if percent else value
        if abs(round(number, places) - number) < 1e-9:
            return TypedCell(value, f"{number:0{width}.{places}f}{percent}")
    return TypedCell(value, f"{value:.15g}" if isinstance(value, float) else str(value))


def parquet_records(path: Path, content: bytes, spec: ColumnSpec) -> Iterator[dict[str, Any]]:
    """Yield each row of a Parquet file, with only the columns that the fields need."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise missing_extra("parquet", f"Reading {path} needs pyarrow.") from None
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_DATA_FILE_BYTES:
            raise too_large(path, MAX_DATA_FILE_BYTES)
        schema = file.schema_arrow
        roots = {title: title.partition(".")[0] for title in spec.titles.values()}
        nested = [t for t, root in roots.items() if root in schema.names and t not in schema.names]
        spec.indices(str(path), schema.names + nested)  # Fails early if a column is missing.
        keys = set(map(title_key, [*roots, *roots.values()]))
        types = {each.name: each.type for each in schema if title_key(each.name) in keys}
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        for batch in file.iter_batches(columns=list(types)):
            columns = []
            for title, kind in types.items():
                values = batch[title].cast(_in_microseconds(kind), safe=False).to_pylist()
                columns.append([_parquet_cell(v, kind, features.get(title)) for v in values])
            yield from (dict(zip(types, row, strict=True)) for row in zip(*columns, strict=True))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        raise InputError(f"{path} is not a valid Parquet file ({error}). Save it again.") from None


def _in_microseconds(kind: Any) -> Any:
    """Return the Arrow type with its nanosecond times at the resolution of Python's."""
    import pyarrow as pa

    if "[ns" not in str(kind):
        return kind
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_in_microseconds(each.type)) for each in kind])
    if hasattr(kind, "value_type"):
        return pa.large_list(_in_microseconds(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _parquet_cell(value: Any, kind: Any, feature: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return TypedCell(value, str(value))
    named = _from_arrow(value, kind, feature)
    if feature and named is not None and named != (plain := _from_arrow(value, kind, None)):
        # A field of type int still gets the class index.
        return named if isinstance(named, dict) else TypedCell(plain, _json_text(named))
    return named


def _from_arrow(value: Any, kind: Any, feature: Any) -> Any:
    """Convert maps to dicts, NaN to None, and Hugging Face's class indices to their names."""
    feature = {"feature": feature[0]} if isinstance(feature, list) else feature or {}
    if isinstance(value, dict):
        members = feature.get("feature", feature)
        return {k: _from_arrow(v, kind.field(k).type, members.get(k)) for k, v in value.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _from_arrow(item, kind.item_type, None) for key, item in value}
    if isinstance(value, list):
        return [_from_arrow(v, kind.value_type, feature.get("feature", feature)) for v in value]
    if isinstance(value, int) and feature.get("_type") == "ClassLabel" and "names" in feature:
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    return None if isinstance(value, float) and math.isnan(value) else value


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def json_items(path: Path, text: str, spec: ColumnSpec) -> tuple[str, str, Iterator[Any]]:
    """Return the source's name, the unit of its numbering, and its items with their numbers."""
    is_document, source = path.suffix.lower() == ".json", str(path)
    try:
        root = _parse_json(text)
    except ValueError as error:
        root = None
        if is_document and not re.match(r"\s*\{.*\}[ \t]*(\n|$)", text):
            raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(root, dict) and is_document:
        key = _key_of_rows(path, root, spec)
        source += f", {key!r}" if key in spec.splits else ""
        root = _transposed(path, root, spec) if key is None else root[key]
    elif isinstance(root, dict) or (isinstance(root, list) and not (is_document or _is_rows(root))):
        root = [root]
    if isinstance(root, list):
        return source, "item", enumerate(map(_depth_checked, root), 1)
    lines = enumerate(text.split("\n"), 1)
    return source, "line", ((number, _parse_line(line)) for number, line in lines if line.strip())


def _key_of_rows(path: Path, root: dict[str, Any], spec: ColumnSpec) -> str | None:
    """Return the key that holds the rows, or None if the object has no such key."""
    keys = [key for key, value in root.items() if _is_rows(value)]
    for split in spec.splits:
        if matching := [key for key in keys if key == split or key.lower() == split]:
            return matching[0]
    if any(map(_SPLIT_NAME.fullmatch, keys)):
        raise InputError(
            f"{path} has no split {spec.splits[0]!r}, only {', '.join(map(repr, keys))}. "
            "Name one with split=, or save the rows to read as a file of their own."
        )
    if len(keys) != 1:
        return None
    first = root[keys[0]][0]
    is_chat_or_task = keys[0] in ("messages", "annotations") and (
        "role" in first or "result" in first
    )
    has_fields = spec.matches(list(root)) and not spec.matches(first)
    return None if is_chat_or_task or has_fields else keys[0]


def _transposed(path: Path, root: dict[str, Any], spec: ColumnSpec) -> list[dict[str, Any]]:
    """Return the rows of an object of columns, as pandas writes, or else the object as one row."""
    columns = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in root.items()}
    if len(spec.lists) == len(spec.titles) or not spec.matches(list(root)):
        return [root]
    first = next(iter(columns.values()))
    if not all(isinstance(each, dict) for each in columns.values()) or not all(
        str(index).isdecimal() for index in first
    ):
        return [root]
    if any(column.keys() != first.keys() for column in columns.values()):
        raise InputError(
            f"{path} has columns of different lengths. Give each a value for every row."
        )
    return [{key: column[index] for key, column in columns.items()} for index in first]


def _is_rows(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and isinstance(value[0], dict | list)


class JsonFloat(float):
    """A JSON number that keeps its digits, so that a text field reads 1.50 as written."""

    __slots__ = ("digits",)

    def __init__(self, digits: str) -> None:
        self.digits = digits


_DECODER = json.JSONDecoder(
    parse_float=JsonFloat, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def _parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError(f"it nests over {MAX_VALUE_DEPTH} levels deep") from None


def _parse_line(line: str) -> Any:
    try:
        item = _parse_json(line.removeprefix("\ufeff"))
    except ValueError as error:
        return InputError(f"is not a JSON object: {getattr(error, 'msg', error)}. Correct it.")
    return _depth_checked(item) if line.count("[") + line.count("{") > MAX_VALUE_DEPTH else item


def _depth_checked(item: Any) -> Any:
    if is_deeper(item, MAX_VALUE_DEPTH):
        return InputError(f"nests over {MAX_VALUE_DEPTH} levels deep. Flatten it.")
    return item
