"""An evaluator that runs tests against the code in an answer."""

import asyncio
import weakref
from collections.abc import Mapping
from typing import Any

import dspy

from stratagem.runtime.adapter.fenced import fenced_by_default, unfenced
from stratagem.runtime.common.calling import call_module
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.loops import run_sync
from stratagem.runtime.common.task import signature_of
from stratagem.runtime.run.run import Run
from stratagem.runtime.sandbox.session import require_monty
from stratagem.runtime.sandbox.tests import (
    Failure,
    Statement,
    failures_of,
    readable_statements_in,
    statements_in,
)

_MOST_FAILURES_TOLD = 20
_NO_TESTS = "There is no test to run. Write the tests as assert statements."


def unit_tests(*, code: str = "code", tests: str | dspy.Module = "tests") -> "UnitTests":
    """An evaluator whose score is the share of the tests that an answer's code passes.

    The code and the tests run in the sandbox. The feedback names each failing test, with the value
    that was really returned.

    Args:
        code: The name of the output that holds the code.
        tests: The name of an input or output that holds the tests, as a text or a list of texts.
            Or a module that writes them from the task's inputs, once in each run.
    """
    require_monty()
    if not (isinstance(code, str) and isinstance(tests, str | dspy.Module)):
        raise InputError("code must name a field, and tests a field or a module that writes them.")
    return UnitTests(code, tests)


class UnitTests:
    def __init__(self, code: str, tests: str | dspy.Module) -> None:
        self._code, self._tests = code, tests
        self._written = weakref.WeakKeyDictionary[Run, _WrittenTests]()

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitTests":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return UnitTests, (self._code, self._tests)

    def __call__(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> dspy.Prediction:
        return run_sync(self.check(None, inputs, prediction))

    def task_for(self, task: Any) -> Any:
        """The task with its code to be written in a fenced block, if that is its only output."""
        if self._code not in task.output_fields:
            raise InputError(f"unit_tests needs an output {self._code!r}. Add it, or set code=.")
        if isinstance(self._tests, str) and self._tests not in task.fields:
            raise InputError(f"unit_tests needs a field {self._tests!r}. Add it, or set tests=.")
        return fenced_by_default(task, [self._code]) if len(task.output_fields) == 1 else task

    async def check(
        self, run: Run | None, inputs: Mapping[str, Any], prediction: dspy.Prediction
    ) -> dspy.Prediction:
        if self._code not in prediction:
            raise InputError(f"The answer has no {self._code!r}. Name its code's field as code=.")
        statements = await self._statements(run, inputs, prediction)
        if not (count := sum(statement.is_test for statement in statements)):
            return dspy.Prediction(score=0.0, feedback=_NO_TESTS)
        failures = await failures_of(unfenced(prediction[self._code]), statements)
        return dspy.Prediction(score=1 - len(failures) / count, feedback=_told(failures, count))

    async def _statements(
        self, run: Run | None, inputs: Mapping[str, Any], prediction: dspy.Prediction
    ) -> list[Statement]:
        if isinstance(self._tests, dspy.Module):
            written = (
                _WrittenTests() if run is None else self._written.setdefault(run, _WrittenTests())
            )
            return await written.by(self._tests, inputs)
        if self._tests in inputs:
            return _given_tests(self._tests, inputs[self._tests])
        if self._tests in prediction:
            return _models_tests(prediction[self._tests])
        raise InputError(f"There is no field {self._tests!r}. Name the tests' field as tests=.")


class _WrittenTests:
    """Every attempt of a run must face the same tests, or their scores could not be compared."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._statements: list[Statement] | None = None

    async def by(self, writer: dspy.Module, inputs: Mapping[str, Any]) -> list[Statement]:
        async with self._lock:
            if self._statements is None:
                task = signature_of(writer)
                own = {name: inputs[name] for name in task.input_fields if name in inputs}
                reply = await call_module(writer, own)
                self._statements = _models_tests(reply[list(task.output_fields)[-1]])
            return self._statements


def _texts(tests: Any) -> list[str]:
    return list(map(unfenced, tests if isinstance(tests, list | tuple) else [tests or ""]))


def _given_tests(name: str, tests: Any) -> list[Statement]:
    try:
        statements = statements_in(_texts(tests))
    except SyntaxError as error:
        raise InputError(f"The input {name!r} can't be read as tests: {error}. Fix it.") from None
    if not any(statement.is_test for statement in statements):
        raise InputError(
            f"The input {name!r} holds no test. Give assert statements, functions named test_..., "
            "or a docstring's >>> examples."
        )
    return statements


def _models_tests(tests: Any) -> list[Statement]:
    return [statement for text in _texts(tests) for statement in readable_statements_in(text)]


def _told(failures: list[Failure], count: int) -> str:
    if not failures:
        return "All the tests pass."
    if len(failures) == count > 1 and len({failure.why for failure in failures}) == 1:
        names = [failure.test.partition("\n")[0] for failure in failures[:_MOST_FAILURES_TOLD]]
        return "\n".join([f"All {count} tests fail.", *names, f"In each: {failures[0].why}"])
    told = [f"Failed: {failure}" for failure in failures[:_MOST_FAILURES_TOLD]]
    return "\n".join([f"{count - len(failures)} of {count} tests pass.", *told])
