"""The rows of a data file, under the names of the fields that their columns hold."""

import csv
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from stratagem.data import formats
from stratagem.data.decoding import decode
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.limits import LARGEST_DATA_FILE, read_bounded
from stratagem.runtime.common.text import fold

logger = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_ROWS_ABOVE_THE_HEADER = 50
_OPENING = 200_000  # Characters in which the header is looked for.


class Row(NamedTuple):
    """`where` it stands, in words. A row that can't be read has the reason in place of cells."""

    where: str
    cells: dict[str, Any] | InputError


class Table(NamedTuple):
    rows: list[Row]
    separator: str = ""


@dataclass(frozen=True)
class Wanted:
    """The title of each field's column, and the fields that must have one."""

    titles: Mapping[str, str]
    required: Sequence[str]

    def found_in(self, header: Sequence[Any]) -> int:
        keys = {_key(title) for title in header}
        return sum(_key(self.titles[name]) in keys for name in self.required or self.titles)

    def positions(self, where: str, header: Sequence[Any]) -> dict[str, int]:
        """Case, spaces and dashes count only where they tell columns apart."""
        columns = {}
        for name, wanted in self.titles.items():
            found = [at for at, title in enumerate(header) if title == wanted] or [
                at for at, title in enumerate(header) if _key(title) == _key(wanted)
            ]
            if len(found) > 1:
                raise InputError(
                    f"{where} has more than one column {wanted!r}. Remove all but one."
                )
            if found:
                columns[name] = found[0]
            elif name in self.required:
                have = ", ".join(repr(str(title)[:40]) for title in header[:20])
                raise InputError(
                    f"{where} has no column {wanted!r}, only {have}. Use those names in the "
                    f"signature, or map them, as with --column {name}=TITLE."
                )
        return columns


def read_table(path: Path, wanted: Wanted, encoding: str | None = None) -> Table:
    """Each row that isn't empty. Columns that aren't wanted are left out."""
    content, suffix = read_bounded(path, LARGEST_DATA_FILE), path.suffix.lower()
    if suffix in (".xlsx", ".xlsm") or content.startswith(b"PK\x03\x04"):
        return Table(list(_workbook(path, content, wanted)))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return Table(list(_records(path, decode(path, content, encoding), wanted)))
    if suffix not in (".csv", ".tsv", ".tab", ".txt"):
        raise InputError(f"Can't tell the format of {path}. Save it as .csv, .xlsx or .jsonl.")
    text = decode(path, content, encoding)
    # With one column, a comma is a part of the text.
    headers = {
        separator: _header(formats.csv_grid(path, text[:_OPENING], separator), wanted)
        for separator in (_NO_SEPARATOR, *_SEPARATORS)
    }
    fit = {each: (wanted.found_in(cells), len(cells)) for each, (_, cells) in headers.items()}
    line, header = headers[separator := max(fit, key=fit.__getitem__)]
    text = "\n" * (line - 1) + text.split("\n", line - 1)[-1]  # A title needn't be valid CSV.
    # A space after each separator in the header is the writer's habit, and no part of the cells.
    spaced = len(header) > 1 and all(title.startswith(" ") for title in header[1:])
    quoting = csv.QUOTE_NONE if _has_bare_quotes(path, text, separator) else csv.QUOTE_MINIMAL
    dialect = {"strict": True, "skipinitialspace": spaced, "quoting": quoting}
    grid = formats.csv_grid(path, text, separator, **dialect)
    return Table(list(_below(f"{path}", "line", grid, line, header, wanted)), separator)


def _has_bare_quotes(path: Path, text: str, separator: str) -> bool:
    """Whether each line is a row, in which a quote is only a quote, as many tools write TSV."""
    if separator not in ("\t", _NO_SEPARATOR) or '"' not in text:
        return False
    tabs = [line.count(separator) for line in text.split("\n") if line]
    if len(set(tabs)) > 1:
        return False
    try:
        rows = sum(bool(cells) for _, cells in formats.csv_grid(path, text, separator, strict=True))
    except InputError:
        return True
    return tabs[0] > 0 and rows < len(tabs)


def _workbook(path: Path, content: bytes, wanted: Wanted) -> Iterator[Row]:
    sheets = formats.sheets(path, content)
    headers = {name: _header(formats.sheet_grid(path, s), wanted) for name, s in sheets.items()}
    found = {name: wanted.found_in(header) for name, (_, header) in headers.items()}
    fitting = [name for name in found if found[name] == max(found.values())]
    if len(fitting) > 1 and found[fitting[0]] >= len(wanted.required):
        raise InputError(
            f"{path} has these columns on the sheets {', '.join(map(repr, fitting))}. "
            "Hide all but one, or save that one as a file of its own."
        )
    for name in fitting[:1]:
        grid = formats.sheet_grid(path, sheets[name])
        yield from _below(f"{path}, sheet {name!r}", "row", grid, *headers[name], wanted)


def _header(grid: formats.Grid, wanted: Wanted) -> formats.GridRow:
    """The first of the opening rows that names the most fields."""
    filled = (row for row in grid if not _is_empty(row.cells))
    opening = list(islice(filled, _ROWS_ABOVE_THE_HEADER))
    if not (found := max((wanted.found_in(cells) for _, cells in opening), default=0)):
        return opening[0] if opening else formats.GridRow(1, [])
    if found == 1:  # One name may be a mere value, below a header that is as wide.
        widest = max(_width(cells) for _, cells in opening if wanted.found_in(cells))
        return next(row for row in opening if _width(row.cells) >= widest)
    return next(row for row in opening if wanted.found_in(row.cells) == found)


def _below(
    file: str, unit: str, grid: formats.Grid, start: int, header: list[Any], wanted: Wanted
) -> Iterator[Row]:
    columns = wanted.positions(file, header) if header else {}
    titles = list(map(_key, header))
    filled = [(number, cells) for number, cells in grid if number > start and not _is_empty(cells)]
    usual = max(len(header), median_low([len(cells) for _, cells in filled] or [0]))
    # A stray separator pushes a cell into a spare last column, and an empty one out of it.
    has_spare, doubtful = len(header) - 1 not in columns.values(), []
    for number, cells in filled:
        where = f"{file}, {unit} {number}"
        if len(titles) > 1 and all(_key(cell) in titles for cell in cells if cell != ""):
            again = list(map(_key, cells))
            if again == titles:  # Files that have been joined repeat their header.
                continue
            if sorted(again) == sorted(titles):
                raise InputError(f"{where}, is the header in another order. Make the two agree.")
        if unit == "line" and not _is_empty(cells[len(header) :]):
            remedy = "Put quotes around cells that hold the separator."
            problem = f"{where}, has {len(cells)} cells under {len(header)} columns. {remedy}"
            yield Row(where, InputError(problem))
        else:
            if unit == "line" and has_spare and len(cells) > usual and cells[len(header) - 1]:
                doubtful.append(where)
            yield Row(where, {name: cells[at] for name, at in columns.items() if at < len(cells)})
    if doubtful:
        logger.warning(
            "%s, has more cells than other rows (%d such in all). "
            "If a cell holds the separator, put quotes around it.",
            *(doubtful[0], len(doubtful)),
        )


def _records(path: Path, text: str, wanted: Wanted) -> Iterator[Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for where, record in formats.json_records(path, text):
        if isinstance(record, InputError):
            yield Row(where, record)
        elif record:
            try:
                if (keys := tuple(record)) not in known:
                    known[keys] = wanted.positions(f"{where},", keys)
            except InputError as error:
                yield Row(where, error)
            else:
                yield Row(where, {name: record[keys[at]] for name, at in known[keys].items()})


def _width(cells: Sequence[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)


def _is_empty(cells: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def _key(title: Any) -> str:
    return re.sub(r"[\s_\-\"\ufeff\u200b]", "", fold(str(title)))
