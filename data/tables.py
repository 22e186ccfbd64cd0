"""Tables from data files: finding the delimiter, the sheet and the header, and checking rows."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

from stratagem.data import formats
from stratagem.data.columns import ColumnSpec, MissingValueError, Table, title_key
from stratagem.data.formats import FORMULA_WITHOUT_RESULT, Grid, GridRow
from stratagem.data.records import ANNOTATION_ID, record_table, unwrap_annotation
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.files import decode
from stratagem.runtime.core.limits import MAX_DATA_FILE_BYTES, read_bounded

logger = logging.getLogger(__name__)

REVIEW_CAVEAT = (
    "Reviewed runs are no random sample, so a score on them holds for runs like them, "
    "and not for all traffic."
)
MAX_HEADER_ROW = 50
MAX_PREVIEW_CHARS = 200_000
RANK_COLUMN = "label_next_rank"

# They mark the files of `stratagem run` and `stratagem label-next`, which escape formulas.
_OWN_COLUMNS = ({"row", "stop_reason", "error"}, {RANK_COLUMN})
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_ESCAPED_FORMULA = re.compile(r"^'(?=[\t\n]|\s*[=+\-@＝＋－＠])")


def read_table(path: Path, spec: ColumnSpec, encoding: str | None = None) -> Table:
    """Read the fields' columns from a file, leaving out empty rows."""
    if formats.is_run_log(path):
        return _read_run_log(path, spec)
    content, suffix = read_bounded(path, MAX_DATA_FILE_BYTES), path.suffix.lower()
    if suffix in (".xlsx", ".xlsm") or content.startswith(b"PK\x03\x04"):
        return _read_workbook(path, content, spec)
    if suffix in (".parquet", ".pq"):
        records = enumerate(formats.parquet_records(path, content, spec), 1)
        filled = (row for row in records if any(v not in (None, "") for v in row[1].values()))
        return record_table(str(path), "row", filled, spec)
    if suffix in (".json", ".jsonl", ".ndjson"):
        text = decode(path, content, encoding)
        return record_table(*formats.json_items(path, text, spec), spec)
    if suffix not in (".csv", ".tsv", ".tab", ".txt"):
        raise InputError(f"Can't tell the format of {path}. Save it as .csv, .xlsx or .jsonl.")
    return _read_csv(path, decode(path, content, encoding), spec)


def _read_run_log(path: Path, spec: ColumnSpec) -> Table:
    """Read the labelled runs if outputs are asked for, and otherwise those with no label."""
    from stratagem.data.run_log import RunLog

    with RunLog(path, create=False) as log:
        rows = log.examples(labelled=bool(spec.outputs))
    if spec.outputs and not rows:
        raise InputError(
            f"Nobody has confirmed or corrected a run in {log.name}. "
            "Do so on the page /review, or with POST /feedback."
        )
    if spec.outputs:
        logger.info("%s: read %d reviewed runs. %s", log.name, len(rows), REVIEW_CAVEAT)
    return record_table(log.name, "run", enumerate(rows, 1), spec)


def _read_csv(path: Path, text: str, spec: ColumnSpec) -> Table:
    # In a file with one column, a comma is part of the text.
    previews = {
        delimiter: _preview(formats.csv_grid(path, text[:MAX_PREVIEW_CHARS], delimiter))
        for delimiter in (_NO_DELIMITER, *_DELIMITERS)
    }
    headers = {delimiter: _find_header(rows, spec) for delimiter, rows in previews.items()}
    scores = {each: (spec.count_matches(cells), len(cells)) for each, (_, cells) in headers.items()}
    delimiter = max(scores, key=scores.__getitem__)
    if spec.numbered and not spec.matches(headers[delimiter][1]):
        # Ties go to the first, and a comma is the most likely to be part of the text.
        candidates = (*"\t;|,", _NO_DELIMITER)
        delimiter = max(candidates, key=lambda each: _width_consistency(previews[each], spec))
    line, header = headers[delimiter]
    text = "\n" * (line - 1) + text.split("\n", max(line - 1, 0))[-1]  # A title may not be CSV.
    # If a space follows each delimiter in the header, it is not part of the cells.
    spaced = len(header) > 1 and all(title.startswith(" ") for title in header[1:])
    quoting = csv.QUOTE_NONE if _has_literal_quotes(path, text, delimiter) else csv.QUOTE_MINIMAL
    dialect = {"strict": True, "skipinitialspace": spaced, "quoting": quoting}
    grid = formats.csv_grid(path, text, delimiter, **dialect)
    return _grid_table(str(path), grid, previews[delimiter], spec, delimiter)


def _width_consistency(rows: list[GridRow], spec: ColumnSpec) -> tuple[bool, bool]:
    """Score a delimiter for a file with no header: the right one gives rows of equal width."""
    widths = Counter(len(cells) for _, cells in rows)
    width, count = widths.most_common(1)[0] if rows else (0, 0)
    return width > max(spec.numbered.values()), width > 1 and count > 0.9 * len(rows)


def _has_literal_quotes(path: Path, text: str, delimiter: str) -> bool:
    """True if each line is one row and quotes are ordinary characters, as in many TSV files."""
    if delimiter not in ("\t", _NO_DELIMITER) or '"' not in text:
        return False
    tabs = [line.count(delimiter) for line in text.split("\n") if line]
    if len(set(tabs)) > 1:
        return False
    try:
        rows = sum(bool(cells) for _, cells in formats.csv_grid(path, text, delimiter, strict=True))
    except InputError:
        return True
    return tabs[0] > 0 and rows < len(tabs)


def _read_workbook(path: Path, content: bytes, spec: ColumnSpec) -> Table:
    book = formats.Workbook(path, content)
    previews = {name: rows for name in book.sheet_names if (rows := _preview(book.grid(name)))}
    if not previews:
        return _grid_table(str(path), iter(()), [], spec)
    found = {name: spec.count_matches(_find_header(r, spec)[1]) for name, r in previews.items()}
    name, *others = (name for name in found if found[name] == max(found.values()))
    if others and (spec.numbered or found[name] >= len(spec.required)):
        raise InputError(
            f"{path} has these columns on the sheets {', '.join(map(repr, [name, *others]))}. "
            "Hide all but one, or save that one as a file of its own."
        )
    return _grid_table(f"{path}, sheet {name!r}", book.grid(name), previews[name], spec)


def _preview(grid: Grid) -> list[GridRow]:
    return list(islice((row for row in grid if _count_filled(row[1])), MAX_HEADER_ROW))


def _find_header(preview: list[GridRow], spec: ColumnSpec) -> GridRow:
    """Return the first row that names the most fields, or a row 0 for numbered columns."""
    if spec.numbered and preview and not spec.matches(preview[0][1]):
        width = median_low(len(cells) for _, cells in preview)
        return 0, [f"column {index + 1}" for index in range(width)]
    counts = [spec.count_matches(cells) for _, cells in preview]
    if not any(counts):
        return preview[0] if preview else (1, [])
    if max(counts) == 1:  # A single match may be a data value, below a header of the same width.
        width = max(_count_filled(row[1]) for row, n in zip(preview, counts, strict=True) if n)
        return next(row for row in preview if _count_filled(row[1]) >= width)
    return preview[counts.index(max(counts))]


def _grid_table(
    source: str, grid: Grid, preview: list[GridRow], spec: ColumnSpec, delimiter: str = ""
) -> Table:
    """Build a table from the rows below the header."""
    start, header = _find_header(preview, spec)
    indices, titles = _column_indices(source, start, header, spec), list(map(title_key, header))
    table, rows = Table(source, "line" if delimiter else "row", [], {}, {}, delimiter), []
    # Normalizing every cell is slow, so the end of one cell screens for a repeated header.
    probe = next(iter(indices.values()), 0)
    endings = {str(title).strip().casefold()[-2:] for title in header}
    for number, cells in grid:
        first = str(cells[probe]).strip() if probe < len(cells) else ""
        if number <= start or not (first or _has_data(cells, indices)):
            continue
        if len(titles) > 1 and first[-2:].casefold()[-2:] in endings and title_key(first) in titles:
            keys = list(map(title_key, cells))
            used = indices.values() if len(indices) > 1 else range(len(titles))
            if all(keys[i : i + 1] == [titles[i]] for i in used):  # As in concatenated files.
                continue
            if sorted(keys) == sorted(titles):
                raise InputError(
                    f"{source}, {table.unit} {number}, is the header in another order. "
                    "Give both parts of the file the same column order."
                )
        table.numbers.append(number)
        rows.append(cells)
    for name in spec.titles:
        index = indices.get(name)
        table.columns[name] = [None] * len(rows) if index is None else _column(rows, index)
    for index, title in enumerate(header if start else ()):
        if titles[index] and index not in indices.values():
            table.others[str(title)] = dict(enumerate(_column(rows, index)))
    _check_rows_above(table, [row for row in preview if row[0] < start], indices, spec)
    for index, problem in (
        _split_cells(rows, titles, indices, spec, delimiter)
        if delimiter
        else _failed_formulas(table, spec)
    ):
        table.errors.setdefault(index, InputError(f"{table.location(index)}, {problem}"))
    if ANNOTATION_ID in header and "annotator" in header:
        ids = _column(rows, header.index(ANNOTATION_ID))
        for name in spec.outputs:
            pairs = zip(table.columns[name], ids, strict=True)
            table.columns[name] = [unwrap_annotation(c) if c or id_ else None for c, id_ in pairs]
    elif delimiter and any(marks <= set(header) for marks in _OWN_COLUMNS):
        for name in indices:
            table.columns[name] = [_ESCAPED_FORMULA.sub("", cell) for cell in table.columns[name]]
    return table


def _column_indices(source: str, start: int, header: list[Any], spec: ColumnSpec) -> dict[str, int]:
    if start == 0:
        if (last := max(spec.numbered.values())) >= len(header):
            raise InputError(f"{source} has no column {last + 1}, only {len(header)}.")
        return spec.numbered
    try:
        return spec.indices(source, header) if header else {}
    except MissingValueError as error:
        if spec.count_matches(header):
            raise
        flags = " ".join(f"--column {name}={n}" for n, name in enumerate(spec.titles, 1))
        raise InputError(
            f"{error} If the file has no header, name its columns by position: {flags}."
        ) from None


def _check_rows_above(
    table: Table, above: list[GridRow], indices: dict[str, int], spec: ColumnSpec
) -> None:
    """Refuse examples above the header, as when a sheet was sorted together with its header."""
    outputs = [name for name in spec.outputs if name in indices]
    labels = {name: set(map(str, table.columns[name])) for name in outputs if above}
    for number, cells in above if outputs else ():
        row = {name: str(cells[i]) if i < len(cells) else "" for name, i in indices.items()}
        if all(row[n] for n in spec.required) and all(row[n] in labels[n] for n in outputs):
            raise InputError(
                f"{table.source}, {table.unit} {number}, is an example above the header. "
                "Move the header to the top."
            )


def _failed_formulas(table: Table, spec: ColumnSpec) -> Iterator[tuple[int, str]]:
    remedy = "Calculate it in a spreadsheet program and save the file, or replace it with a value."
    for name, cells in table.columns.items():
        for index, cell in enumerate(cells):
            if cell is FORMULA_WITHOUT_RESULT:
                yield index, f"column {spec.titles[name]!r}, has a formula with no result. {remedy}"


def _split_cells(
    rows: list[list[str]],
    titles: list[str],
    indices: dict[str, int],
    spec: ColumnSpec,
    delimiter: str,
) -> Iterator[tuple[int, str]]:
    """Yield the CSV rows in which an unquoted delimiter may have split a cell in two.

    Such a row is wider than the others, or has text under no title. If the surplus lands in
    an unused column, the sign is the space that follows a comma in prose.
    """
    if not (rows and indices):
        return
    remedy = "Put quotes around cells that contain the delimiter"
    widths, last = list(map(len, rows)), max(indices.values())
    narrowest, usual, width = min(widths), median_low(widths), len(titles)
    titled = max(number for number, title in enumerate(titles, 1) if title)
    spaces = sum(cell[:1] == " " for cell in _column(rows, 1))
    space_is_sign = delimiter in ",;" and 2 * spaces <= len(rows)
    unused = [cell for cell in _column(rows, last + 1) if cell.strip()] if last + 1 < width else []
    only_surplus = 0 < 2 * len(unused) <= len(rows) and all(cell[0] == " " for cell in unused)
    # A spreadsheet writes a note beside a row under no title, and pads all rows to that width.
    allows_notes = titled < width == narrowest and (
        titled - 1 > last or _ends_in_labels(rows, indices, spec)
    )
    for index, cells in enumerate(rows):
        count = len(cells)
        if count <= min(usual, titled) and not only_surplus:
            continue
        has_space = space_is_sign and any(
            cells[i + 1][:1] == " " and cells[i + 1].strip()
            for i in indices.values()
            if i + 1 < count
        )
        has_tail = _count_filled(cells[last + 1 :]) > 0
        if _count_filled(cells[titled:]):
            is_number = cells[titled - 1][-1:].isdigit() and cells[titled][:1].isdigit()
            if not allows_notes or count > width or has_space or (is_number and titled - 1 == last):
                problem = f"has {count} cells under {titled} columns"
                yield index, f"{problem}. {remedy}, or give every column a title."
        elif count > max(width, narrowest) and (has_space or (has_tail and count > usual)):
            yield index, f"has {count} cells under {titled} columns. {remedy}."
        elif has_space and has_tail and (count > usual or only_surplus):
            yield (
                index,
                f"seems to have a cell split in two. {remedy}, or remove the space after it.",
            )


def _ends_in_labels(rows: list[list[str]], indices: dict[str, int], spec: ColumnSpec) -> bool:
    """True if the last column read holds labels, so that text after one is not its remainder."""
    name = max(indices, key=indices.__getitem__)
    if name not in spec.outputs or name in spec.lists:
        return False
    index = indices[name]
    known = {cells[index] for cells in rows if not _count_filled(cells[index + 1 :])}
    labels = set(_column(rows, index))
    return labels <= known or all(re.fullmatch(r"[\w.\-]{0,40}", label) for label in labels)


def _column(rows: list[list[Any]], index: int) -> list[Any]:
    return [cells[index] if index < len(cells) else "" for cells in rows]


def _has_data(cells: list[Any], indices: dict[str, int]) -> bool:
    used = (cells[index] for index in indices.values() if index < len(cells))
    return _count_filled(cells) > 0 or FORMULA_WITHOUT_RESULT in used


def _count_filled(cells: Sequence[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)
