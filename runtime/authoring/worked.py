"""Worked examples: tasks solved with tools, from which any tool pattern can make its demos."""

import json
import keyword
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import dspy
import pydantic

from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.record import (
    PlanRecord,
    Result,
    RunRecord,
    calls_behind,
)
from stratagem.runtime.core.task import checked_demo, checked_inputs
from stratagem.runtime.core.text import jsonable, observed, shorten, text_of, words
from stratagem.runtime.tools.plan_validation import faults, fill
from stratagem.runtime.tools.sandbox.advice import MAX_OUTPUT_LENGTH
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.plans import Evidence, Plan, PlanStep
from stratagem.signatures.react import Thought
from stratagem.signatures.turns import ToolCall, Turn

ANSWER = "final_answer"


class WorkedStep(ToolCall, frozen=True, extra="forbid"):
    purpose: str = ""
    after: list[int] = []
    result: Any = None


class Worked(pydantic.BaseModel, frozen=True, extra="forbid"):
    """One input, the tool calls that solve it, and its outputs.

    Attributes:
        steps: Each has a `tool`, its `args`, a `purpose` and the `result`. They are numbered from
            1, and an argument may cite one as `{"result_of": 1}`. A plan without results and
            outputs serves only a planner.
    """

    inputs: dict[str, Any]
    steps: list[WorkedStep]
    outputs: dict[str, Any] | None = None

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise InputError(f"This worked example is not valid: {explain(error)}.") from None

    @classmethod
    def from_run(cls, run: RunRecord) -> Self:
        """Create a worked example from the successful calls of a run, such as `out.run`."""
        if run.outputs is None:
            raise InputError("That run ended without an answer. Use a run that has one.")
        for step in reversed(run.steps):  # Of several attempts, one that gave the answer.
            if (nested := getattr(step, "run", None)) and nested.outputs == run.outputs:
                return cls.from_run(replace(nested, inputs=run.inputs))
        done = [
            item
            for record in run.steps
            if isinstance(record, PlanRecord)
            for item in record.evidence
            if item.status == "done"
        ]
        numbers = {item.step.id: number for number, item in enumerate(done, 1)}
        steps = [
            WorkedStep(
                tool=item.step.tool,
                args=_renumbered(jsonable(item.step.args), numbers),
                purpose=item.step.purpose,
                after=[numbers[other] for other in item.step.after],
                result=item.value,
            )
            for item in done
        ] or [
            WorkedStep(
                tool=step.role, args=dict(step.args), purpose=step.purpose, result=step.result
            )
            for step in calls_behind(run)
        ]
        return cls(inputs=dict(run.inputs), steps=steps, outputs=dict(run.outputs))

    @property
    def is_complete(self) -> bool:
        """True if it has its outputs and every step's result."""
        return self.outputs is not None and all("result" in s.model_fields_set for s in self.steps)

    @property
    def fields(self) -> dict[str, Any]:
        """Its inputs and outputs together."""
        return self.inputs | (self.outputs or {})

    @property
    def plan(self) -> Plan:
        """Its steps as a plan."""
        return Plan(
            steps=[
                PlanStep(
                    id=n,
                    purpose=s.purpose,
                    after=s.after,
                    call=ToolCall(tool=s.tool, args=jsonable(s.args)),
                )
                for n, s in enumerate(self.steps, 1)
            ]
        )

    @property
    def evidence(self) -> list[Evidence]:
        """Its steps with their results, as a solver is shown them."""
        return [
            Evidence(step=step, status="done", text=text_of(worked.result))
            for step, worked in zip(self.plan.steps, self.steps, strict=True)
        ]

    @property
    def calls(self) -> list[ToolCall]:
        """The calls with the results filled in for their references."""
        return [
            ToolCall(tool=step.tool, args=fill(step.args, lambda n: self.steps[n - 1].result))
            for step in self.steps
        ]

    @property
    def findings(self) -> list[str]:
        """Each call with its result, as a line of text."""
        return [c.finding(text_of(s.result)) for c, s in zip(self.calls, self.steps, strict=True)]

    def turns(self, blank: str | None) -> list[Turn]:
        """Return a turn for each step. `blank` is the thought of a step without a purpose."""
        return [
            Turn(
                reply=Thought(text=step.purpose or blank, calls=[call]).as_reply(),
                response=observed([text_of(step.result)]),
            )
            for step, call in zip(self.steps, self.calls, strict=True)
        ]

    def check(self, task: type[dspy.Signature], tools: Toolbox, *, complete: bool = False) -> None:
        """Raise `InputError` unless it fits the task and the tools."""
        which = f"The worked example for {text_of(self.inputs)[:60]}"
        try:
            checked_inputs(task, self.inputs)
            if self.outputs is not None:
                checked_demo(task, self.fields, "It")
        except InputError as error:
            raise InputError(f"{which} doesn't fit the task. {error}") from None
        if problems := faults(self.plan, tools):
            raise InputError(f"{which} doesn't fit the tools. {' '.join(problems)}")
        if complete and not self.is_complete:
            raise InputError(f"{which} needs its outputs and each step's result. Add them.")


def as_worked(demos: Iterable[Any]) -> list[Worked]:
    """Convert dicts, run records and predictions that carry a run to `Worked` examples."""
    found = []
    for number, demo in enumerate(demos, 1):
        demo = demo.run if isinstance(demo, Result) else demo
        if isinstance(demo, RunRecord):
            demo = Worked.from_run(demo)
        elif isinstance(demo, dict):
            demo = Worked(**demo)
        if not isinstance(demo, Worked):
            raise InputError(f"Demo {number} must be a Worked example or a run, not {demo!r}.")
        found.append(demo)
    return found


def _renumbered(value: Any, numbers: dict[int, int]) -> Any:
    if isinstance(value, list):
        return [_renumbered(item, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"result_of"} and isinstance(value["result_of"], int):
        return {"result_of": numbers.get(value["result_of"], value["result_of"])}
    return {key: _renumbered(item, numbers) for key, item in value.items()}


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
