"""Rendering a chain as a worked example, with a purpose for each step and optionally code."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import dspy
import regex

from stratagem.optimizers.proposers.tool_traces.exploration import argument_for, number_in
from stratagem.optimizers.proposers.tool_traces.terms import (
    Arithmetic,
    Call,
    Chain,
    Constant,
    Part,
    Phrase,
    Term,
)
from stratagem.runtime.authoring.worked import Worked, WorkedInCode, result_name
from stratagem.runtime.core.text import shorten, text_of
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

# Words in a tool's name that say nothing of what it gives.
_FILLERS = re.compile("get|find|fetch|look|up|lookup|search|query|read|check|of")
MAX_SUBJECT_LENGTH = 80


class Wording(StrEnum):
    """How a step's purpose refers to an earlier result."""

    SHORT = "short purposes"  # Find the population of that capital.
    FULL = "full purposes"  # Find the population of the capital of Corvay.


@dataclass(frozen=True)
class _Language:
    find: str
    of: str
    that: str
    both: str
    count: str
    operators: Mapping[str, str]


_ENGLISH = _Language(
    find="Find {}.",
    of="the {noun} of {subject}",
    that="that {}",
    both=" and ",
    count="number of {}",
    operators={"+": "Add them.", "-": "Subtract them.", "*": "Multiply them.", "/": "Divide them."},
)
_CHINESE = _Language(
    find="查找{}。",
    of="{subject}的{noun}",
    that="该{}",
    both="和",
    count="{}数量",
    operators={"+": "把它们相加。", "-": "把它们相减。", "*": "把它们相乘。", "/": "把它们相除。"},
)


class PartNeededError(Exception):
    """A plan can cite only a whole result, and the pattern has no model to pick a part of one."""


@dataclass(frozen=True)
class Writer:
    """Writes chains for one pattern.

    Attributes:
        operators: The tool that computes each operator. The model computes the others.
        plans_ahead: Whether the pattern writes its calls before it has seen any result.
        model_tool: The name of such a pattern's model tool, if it has one.
        writes_code: Whether the pattern calls its tools from code.
    """

    task: type[dspy.Signature]
    tools: Toolbox
    operators: Mapping[str, Tool]
    plans_ahead: bool
    model_tool: str | None
    writes_code: bool

    def worked(self, example: dspy.Example, chain: Chain, wording: Wording) -> Worked:
        inputs = {name: example[name] for name in self.task.input_fields if name in example}
        language = _CHINESE if regex.search(r"\p{Han}", text_of(inputs)) else _ENGLISH
        steps = _Steps(self, chain, wording, language)
        for end in chain.ends:
            steps.add(end.call if isinstance(end, Part) else end)
        outputs = {name: example[name] for name in self.task.output_fields}
        worked = Worked(inputs=inputs, steps=steps.steps, outputs=outputs)
        if not self.writes_code:
            return worked
        numbers = steps.numbers
        arguments = [
            {k: expression_for(v, step["args"][k], numbers) for k, v in call.args.items()}
            for call, step in zip(numbers, steps.steps, strict=True)
            if isinstance(call, Call)
        ]
        ends = zip(outputs.items(), chain.ends, strict=True)
        answer = {name: expression_for(end, value, numbers) for (name, value), end in ends}
        return WorkedInCode(**dict(worked), expressions=[*arguments, answer])


class _Steps:
    def __init__(self, writer: Writer, chain: Chain, wording: Wording, language: _Language) -> None:
        self.steps: list[dict[str, Any]] = []
        self.numbers: dict[Term, int] = {}
        self._writer, self._wording, self._language = writer, wording, language
        self._parts = [term for term in chain.walk() if isinstance(term, Part)]
        self._references: dict[Term, Any] = {}

    def add(self, term: Term) -> Any:
        """Add the steps that the term needs. Return a reference to it, or None to write it out."""
        if term not in self._references:
            self._references[term] = self._add_steps(term)
        return self._references[term]

    def _add_steps(self, term: Term) -> Any:
        writer, language = self._writer, self._language
        if isinstance(term, Call):
            tool = writer.tools[term.tool]
            args = {k: self.add(v) or argument_for(v, tool, k) for k, v in term.args.items()}
            return self._step(language.find.format(self._describe(term)), tool.name, args, term)
        if isinstance(term, Part):
            whole = self.add(term.call)
            if not writer.plans_ahead:
                return None
            if writer.model_tool is None:
                raise PartNeededError
            purpose = language.find.format(language.that.format(self._noun(term)))
            request = {"join": [f"Give only the {self._noun(term)} in this: ", whole]}
            return self._step(purpose, writer.model_tool, {"request": request}, term)
        return self._arithmetic(term) if isinstance(term, Arithmetic) else None

    def _arithmetic(self, term: Arithmetic) -> Any:
        if (tool := self._writer.operators.get(term.operator)) is None:
            for source in term.sources:  # The model computes it from their results.
                self.add(source.call if isinstance(source, Part) else source)
            return None
        left, right = (self.add(source) or number_in(source.value) for source in term.sources)
        first, *second = tool.parameters["required"]
        args = {first: left, **dict.fromkeys(second, right)}
        if not second:
            pieces = [left, f" {term.operator} ", right]
            texts = [piece if isinstance(piece, dict) else str(piece) for piece in pieces]
            is_literal = all(isinstance(piece, str) for piece in texts)
            args = {first: "".join(map(str, texts)) if is_literal else {"join": texts}}
        return self._step(self._language.operators[term.operator], tool.name, args, term)

    def _step(self, purpose: str, tool: str, args: dict[str, Any], term: Term) -> dict[str, int]:
        self.steps.append({"purpose": purpose, "tool": tool, "args": args, "result": term.value})
        self.numbers[term] = len(self.steps)
        return {"result_of": len(self.steps)}

    def _describe(self, term: Call | Part) -> str:
        """Return a noun phrase for the term, such as "the capital of Corvay"."""
        call = term.call if isinstance(term, Part) else term
        subjects = [s for s in call.sources if not isinstance(s, Constant)]
        subject = self._language.both.join(map(self._subject, subjects))
        if not subject:
            return self._noun(term)
        return self._language.of.format(noun=self._noun(term), subject=subject)

    def _subject(self, term: Term) -> str:
        if not isinstance(term, Call | Part):
            return shorten(text_of(term.value), MAX_SUBJECT_LENGTH)
        if self._wording is Wording.FULL:
            return self._describe(term)
        return self._language.that.format(self._noun(term))

    def _noun(self, term: Call | Part) -> str:
        """Return what a call looks up: the keys that are read, its enum values, or its name."""
        call = term.call if isinstance(term, Part) else term
        parts = [term] if isinstance(term, Part) else [p for p in self._parts if p.call is call]
        chosen = [s.value for s in call.sources if isinstance(s, Constant)]
        name = [word for word in _words(call.tool) if not _FILLERS.fullmatch(word)]
        whole = " ".join(_words(" ".join(v for v in chosen if isinstance(v, str))) or name)
        nouns = []
        for part in parts:
            keys = [
                k for k in part.path if isinstance(k, str) and k not in (Part.COUNT, Part.IN_TEXT)
            ]
            noun = " ".join(_words(keys[-1])) if keys else whole
            nouns.append(self._language.count.format(noun) if Part.COUNT in part.path else noun)
        return self._language.both.join(dict.fromkeys(filter(None, nouns))) or whole or "details"


def _words(name: str) -> list[str]:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().split()


def expression_for(term: Term, wanted: Any, steps: Mapping[Term, int]) -> str | None:
    """Return code that computes `wanted` from the results, or None if it needs a literal.

    Args:
        steps: The number of each call's step.
    """
    if (code := _code_of(term, steps)) is None:
        return None
    if term.value == wanted:
        return code
    if isinstance(wanted, str):
        return f"str({code})" if str(term.value) == wanted else None
    number, code = number_in(term.value), _as_number(term, steps)
    if code is None or number is None or number == wanted:
        return code if number == wanted else None
    return f"round({code}, 2)" if round(number, 2) == wanted else None


def _code_of(term: Term, steps: Mapping[Term, int]) -> str | None:
    if isinstance(term, Call):
        return result_name(steps[term])
    if isinstance(term, Part) and Part.IN_TEXT not in term.path:
        keys = [json.dumps(key, ensure_ascii=False) for key in term.path if key != Part.COUNT]
        code = result_name(steps[term.call]) + "".join(f"[{key}]" for key in keys)
        return f"len({code})" if Part.COUNT in term.path else code
    if isinstance(term, Arithmetic):
        left, right = (_as_number(source, steps) for source in term.sources)
        if isinstance(term.right, Arithmetic) and term.operator == "/":
            right = right and f"({right})"
        return left and right and f"{left} {term.operator} {right}"
    return None


def _as_number(term: Term, steps: Mapping[Term, int]) -> str | None:
    number = number_in(term.value)
    if isinstance(term, Phrase):
        return str(number)
    code = _code_of(term, steps)
    if not isinstance(term.value, str):
        return code
    return code and f"{type(number).__name__}({code})" if "," not in term.value else None
