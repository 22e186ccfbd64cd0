"""`stratagem run --input`: many rows at once, written as they end."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy

from stratagem.cli.output import printable, tell
from stratagem.data.columns import Row
from stratagem.optimizers.scoring.embedding_ahead import EmbeddingAhead
from stratagem.optimizers.scoring.progress import progress_bar
from stratagem.optimizers.scoring.running import FATAL_ERRORS, concurrency_for, for_each
from stratagem.runtime.budget.spending import spending
from stratagem.runtime.common.calling import call_module
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.files import replacing
from stratagem.runtime.common.record import RunRecord
from stratagem.runtime.common.task import unused_name
from stratagem.runtime.common.text import digest, jsonable, text_of

if TYPE_CHECKING:
    from stratagem.runtime.cluster.driver import Cluster

Line = dict[str, Any]

_UNREACHED = (dspy.LMTransportError, dspy.LMAuthError, dspy.LMRateLimitError)
_UNREACHED_IN_A_ROW = 20
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")


class Batch:
    """The results stand in a journal of JSON Lines, from which a CSV file is made if one is wanted.

    A line's `id` is made from the program, the model and the row's inputs, so rows may move.
    """

    def __init__(
        self,
        program: Any,
        mark: str,
        rows: list[Row],
        output: Path | None,
        cluster: "Cluster | None",
    ) -> None:
        self._cluster = cluster
        self._program, self._mark, self._output = program, mark, output
        as_csv = output is not None and output.suffix.lower() == ".csv"
        self._journal = output.with_name(f"{output.name}.jsonl") if output and as_csv else output
        if output and self._journal and output.exists() and not self._journal.exists():
            raise InputError(f"{output} exists, and is no batch's result. Give -o another name.")
        self._lines = self._read_journal()
        self._rows: dict[str, Row] = {}
        seen = Counter[str]()
        for row in rows:
            seen[key := digest(text_of(row.cells))[:16]] += 1
            self._rows[f"{mark}-{key}-{seen[key]}"] = row
        self._numbers = {key: number for number, key in enumerate(self._rows, 1)}

    def run(self, concurrency: int | None) -> int:
        """Return how many rows failed."""
        waiting = [key for key in self._rows if key not in self._lines]
        if done := len(self._rows) - len(waiting):
            tell(f"{done} of {len(self._rows)} rows are done already.")
        cells = (self._rows[key].cells for key in waiting)
        inputs = [{} if isinstance(each, InputError) else each for each in cells]
        embedding = EmbeddingAhead(self._program, inputs)
        unreached = 0
        with (
            spending(),  # Which gives any model its pace.
            self._writing() as write,
            progress_bar(bool(self._output), len(waiting)) as show,
        ):

            async def work(position: int) -> None:
                nonlocal unreached
                if self._cluster is None:
                    await embedding.reach(position)
                key = waiting[position]
                self._lines[key], error = await self._answer(key)
                write(self._lines[key])
                show("Rows", len(self._lines) - done)
                unreached = unreached + 1 if isinstance(error, _UNREACHED) else 0
                if error and unreached == _UNREACHED_IN_A_ROW:
                    raise error

            at_once = concurrency_for(self._program, concurrency, self._cluster)
            for_each(range(len(waiting)), work, at_once)
        return sum("error" in line for line in self._lines.values())

    async def _answer(self, key: str) -> tuple[Line, Exception | None]:
        where, inputs = self._rows[key]
        line: Line = {"row": self._numbers[key], "id": key}
        try:
            if isinstance(inputs, InputError):
                raise inputs
            line["inputs"] = jsonable(inputs)
            if self._cluster:
                return line | await self._cluster.run(_result, (self._program,), inputs), None
            return line | await _result(self._program, inputs), None
        except Exception as error:
            # Some servers answer 403 to one text that they dislike.
            is_the_rows = isinstance(error, InputError) or getattr(error, "status", 0) == 403
            if isinstance(error, FATAL_ERRORS) and not is_the_rows:
                raise
            said = str(error) or repr(error)
            tell(said if said.startswith(where) else f"{where}, failed: {said}")
            return line | {"error": said}, error

    @contextmanager
    def _writing(self) -> Iterator[Callable[[Line], object]]:
        if self._journal is None:
            yield _print
            return
        self._rewrite(self._journal)
        try:
            with self._journal.open("a", encoding="utf-8", buffering=1) as file:
                yield lambda line: file.write(_as_json(line))
        finally:
            self._rewrite(self._journal)
            if self._output and self._output != self._journal:
                self._write_csv(self._output)

    def _ordered(self) -> list[Line]:
        """The results of rows that have left the input come last, without a number."""
        rows = self._rows
        lines = [
            self._lines[key] | {"row": self._numbers[key]} for key in rows if key in self._lines
        ]
        return lines + [line | {"row": None} for k, line in self._lines.items() if k not in rows]

    def _rewrite(self, journal: Path) -> None:
        with replacing(journal) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(map(_as_json, self._ordered()))

    def _write_csv(self, output: Path) -> None:
        lines = [line for line in self._ordered() if line["row"]]
        fields = [line.get("inputs", {}) | line.get("outputs", {}) for line in lines]
        names = list(dict.fromkeys(name for each in fields for name in each))
        rated = ["confidence", "unsure"] if any("confidence" in line for line in lines) else []
        ours = (*rated, "row", "stop_reason", "error")
        with (
            replacing(output) as scratch,
            # Without the mark at its start, Excel would misread Chinese.
            scratch.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_cell, [*names, *(unused_name(name, names) for name in ours)]))
            for line, values in zip(lines, fields, strict=True):
                writer.writerow(map(_cell, [*map(values.get, names), *map(line.get, ours)]))

    def _read_journal(self) -> dict[str, Line]:
        """The rows that succeeded. A last line without its end was cut off by a crash."""
        if self._journal is None or not self._journal.exists():
            return {}
        *whole, rest = self._journal.read_bytes().split(b"\n")
        try:
            lines = {line["id"]: line for line in map(json.loads, whole)}
            is_ours = all(key.startswith(self._mark) for key in lines)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            is_ours = False
        if not (is_ours and b'{"row": '.startswith(rest[:8])):
            raise InputError(
                f"{self._journal} holds something other than this program's results on this model. "
                "Move it away, or give -o another name."
            )
        return {key: line for key, line in lines.items() if "error" not in line}


async def _result(program: Any, inputs: dict[str, Any]) -> Line:
    out = await call_module(program, inputs)
    return {"outputs": jsonable(dict(out))} | (_ending(out.run) if hasattr(out, "run") else {})


def _ending(run: RunRecord) -> Line:
    if run.confidence is None:
        return {"stop_reason": run.stop_reason}
    confidence = round(run.confidence, 4)
    return {"confidence": confidence, "unsure": run.unsure, "stop_reason": run.stop_reason}


def _print(line: Line) -> None:
    try:
        print(_as_json(line), end="", flush=True)
    except UnicodeEncodeError:  # A pipe that doesn't take this script.
        print(json.dumps(line), flush=True)


def _as_json(line: Line) -> str:
    return printable(json.dumps(line, ensure_ascii=False)) + "\n"


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if value is None or type(value) in (int, float):
        return value
    return f"'{text}" if _FORMULA.match(text := text_of(value)) else text
