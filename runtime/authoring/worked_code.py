"""Writing a worked example as code."""

import json
import keyword
from collections.abc import Iterator, Mapping
from typing import Any

from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.text import jsonable, shorten, text_of, words
from stratagem.runtime.tools.sandbox.advice import MAX_OUTPUT_LENGTH

ANSWER = "final_answer"


class WorkedInCode(Worked, frozen=True):
    """A worked example with the expressions that compute its values.

    Attributes:
        expressions: For each step's arguments, and then for the outputs, the code that gives them.
            A value without one is written as a literal.
    """

    expressions: list[dict[str, str | None]]


def result_name(step: int) -> str:
    return f"result_{step}"


def code_of(worked: Worked, names: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each code step with its output. `names` maps tools to their Python names.

    A value that comes from an earlier result is written as a reference to it. If it was read out
    of a text, the piece before it ends by printing the results.
    """
    writer = _Writer(text_of(worked.inputs))
    unknown: list[dict[str, str | None]] = [{}] * (len(worked.steps) + 1)
    known = worked.expressions if isinstance(worked, WorkedInCode) else unknown
    for number, step in enumerate(worked.steps, 1):
        arguments = writer.arguments(step.args, known[number - 1])
        writer.lines += [f"# {' '.join(step.purpose.split())}"] if step.purpose else []
        writer.lines.append(f"{result_name(number)} = {names[step.tool]}({arguments})")
        writer.add_result(result_name(number), jsonable(step.result))
    outputs = worked.outputs or {}
    if not all(known[-1].get(name) or writer.reference_to(v) for name, v in outputs.items()):
        writer.print_results()
    arguments = writer.arguments(outputs, known[-1], by_position=len(outputs) == 1)
    return [*writer.pieces, ("\n".join([*writer.lines, f"{ANSWER}({arguments})"]), "")]


class _Writer:
    def __init__(self, inputs: str) -> None:
        self.pieces: list[tuple[str, str]] = []
        self.lines: list[str] = []
        self._inputs = inputs
        self._results: dict[str, Any] = {}
        self._unprinted: list[str] = []

    def add_result(self, name: str, value: Any) -> None:
        self._results[name] = value
        self._unprinted.append(name)

    def print_results(self) -> None:
        if self._unprinted:
            code = "\n".join([*self.lines, f"print({', '.join(self._unprinted)})"])
            printed = " ".join(str(self._results[name]) for name in self._unprinted)
            self.pieces.append((code, shorten(printed, MAX_OUTPUT_LENGTH)))
            self.lines, self._unprinted = [], []

    def arguments(
        self,
        values: Mapping[str, Any],
        known: Mapping[str, str | None],
        *,
        by_position: bool = False,
    ) -> str:
        written = []
        for name, value in jsonable(values).items():
            is_given = text_of(value) in self._inputs and not by_position
            reference = known.get(name) or (None if is_given else self.reference_to(value))
            text = reference or self._expression(value)
            if by_position:
                written.append(text)
            elif name.isidentifier() and not keyword.iskeyword(name):
                written.append(f"{name}={text}")
            else:
                written.append(f"**{{{name!r}: {text}}}")
        return ", ".join(written)

    def reference_to(self, value: Any) -> str | None:
        """Return an expression for the latest result, or part of one, that equals this value."""
        parts = (p for name in reversed(self._results) for p in _parts(name, self._results[name]))
        return next((path for path, part in parts if text_of(part) == text_of(value)), None)

    def _expression(self, value: Any) -> str:
        match value:
            case {"result_of": int(number)} if len(value) == 1:
                return result_name(number)
            case {"join": list(pieces)} if len(value) == 1:
                texts = (
                    self._expression(p) if isinstance(p, str) else f"str({self._expression(p)})"
                    for p in pieces
                )
                return " + ".join(texts) or '""'
            case dict():
                pairs = (f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items())
                return f"{{{', '.join(pairs)}}}"
            case list():
                return f"[{', '.join(map(self._expression, value))}]"
        unprinted = words(text_of([self._results[name] for name in self._unprinted]))
        if set(words(text_of(value))).intersection(unprinted) - set(words(self._inputs)):
            self.print_results()
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{path}[{json.dumps(key, ensure_ascii=False)}]", child)
