"""An evaluator that runs tests against the code in an answer."""

import asyncio
import weakref
from collections.abc import Mapping
from typing import Any

import dspy

from stratagem.runtime.core.calling import call_module
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import run_sync
from stratagem.runtime.core.task import signature_of
from stratagem.runtime.lm.adapter.fenced import fenced_by_default, unfenced
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.sandbox.instrumentation import Failure, run_tests
from stratagem.runtime.tools.sandbox.session import require_monty
from stratagem.runtime.tools.sandbox.suite import Suite, parse_suite

MAX_FAILURES_REPORTED = 20
_NO_TESTS = "There is no test to run. Write the tests as assert statements that call the code."


def unit_tests(*, code: str = "code", tests: str | dspy.Module = "tests") -> "UnitTests":
    """Make an evaluator whose score is the fraction of the tests that an answer's code passes.

    The code and the tests run in the sandbox, in separate namespaces. The feedback names each
    failing test, with the value that was returned. The verdict has `crashed` set if the code did
    not load, lacked a function, raised an exception or reached a limit.

    Args:
        code: The name of the output that holds the code.
        tests: The name of an input or output that holds the tests, as a string or a list of them.
            Or a module that writes them from the task's inputs, once in each run.
    """
    require_monty()
    if not (isinstance(code, str) and isinstance(tests, str | dspy.Module)):
        raise InputError("code must name a field, and tests a field or a module that writes them.")
    return UnitTests(code, tests)


class UnitTests:
    def __init__(self, code: str, tests: str | dspy.Module) -> None:
        self._code, self._tests = code, tests
        self._caches = weakref.WeakKeyDictionary[Run, _TestCache]()

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitTests":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return UnitTests, (self._code, self._tests)

    def __call__(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> dspy.Prediction:
        return run_sync(self.check(None, inputs, prediction))

    def task_for(self, task: Any) -> Any:
        """Check the task's fields, and ask for a fenced block if the code is its only output."""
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
        suite = await self._suite(run, inputs, prediction)
        passed, failures = await run_tests(unfenced(prediction[self._code]), suite)
        dropped = [f"Not run, since it is not valid Python: {line}" for line in suite.dropped]
        return dspy.Prediction(
            score=passed / max(passed + len(failures), 1),
            crashed=any(failure.crashed for failure in failures),
            feedback="\n".join([_feedback(passed, failures), *dropped[:MAX_FAILURES_REPORTED]]),
        )

    async def _suite(
        self, run: Run | None, inputs: Mapping[str, Any], prediction: dspy.Prediction
    ) -> Suite:
        if isinstance(self._tests, dspy.Module):
            cache = _TestCache() if run is None else self._caches.setdefault(run, _TestCache())
            return await cache.get(self._tests, inputs)
        if self._tests in inputs:
            return _given_tests(self._tests, inputs[self._tests])
        if self._tests in prediction:
            return _generated_tests(prediction[self._tests])
        raise InputError(f"There is no field {self._tests!r}. Name the tests' field as tests=.")


class _TestCache:
    """Caches a module's tests for one run, so that the scores of its attempts are comparable."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._suite: Suite | None = None

    async def get(self, writer: dspy.Module, inputs: Mapping[str, Any]) -> Suite:
        async with self._lock:
            if self._suite is None:
                task = signature_of(writer)
                own = {name: inputs[name] for name in task.input_fields if name in inputs}
                reply = await call_module(writer, own)
                self._suite = _generated_tests(reply[list(task.output_fields)[-1]])
            return self._suite


def _texts(tests: Any) -> list[str]:
    return list(map(unfenced, tests if isinstance(tests, list | tuple) else [tests or ""]))


def _given_tests(name: str, tests: Any) -> Suite:
    try:
        suite = parse_suite(_texts(tests))
    except SyntaxError as error:
        raise InputError(f"The input {name!r} can't be read as tests: {error}. Fix it.") from None
    for statement in suite.statements:
        if statement.refusal:
            raise InputError(
                f"The input {name!r} has a test that can't be run: {statement.text}\n"
                f"{statement.refusal}"
            )
    if not any(statement.is_test for statement in suite.statements):
        raise InputError(
            f"The input {name!r} holds no test. Give assert statements, functions named test_..., "
            "or a docstring's >>> examples."
        )
    return suite


def _generated_tests(tests: Any) -> Suite:
    return parse_suite(_texts(tests), drop_invalid=True)


def _feedback(passed: int, failures: list[Failure]) -> str:
    if not failures:
        return "All the tests pass." if passed else _NO_TESTS
    count, shown = passed + len(failures), failures[:MAX_FAILURES_REPORTED]
    if not passed and count > 1 and len({failure.reason for failure in failures}) == 1:
        names = [failure.test.partition("\n")[0] for failure in shown]
        return "\n".join([f"All {count} tests fail.", *names, f"In each: {failures[0].reason}"])
    return "\n".join([f"{passed} of {count} tests pass.", *(f"Failed: {each}" for each in shown)])
