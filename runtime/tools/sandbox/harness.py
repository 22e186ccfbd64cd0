"""Assertion tracking, and the parts of `unittest` and `pytest` that tests may use.

This module runs inside the sandbox, so it may use only the Python that Monty supports.
"""

import asyncio
import re
from collections import deque
from typing import Any

MAX_REPR_LENGTH = 200
_SCALARS = (int, float, str, bytes)
# No object with a meaningful `__eq__` or `__contains__` matches both values of a pair.
_DECOYS = ((-918273645, 546372818), ("\0a", "\0b"), (["\0a"], ["\0b"]))

_checks: list[int] = [0]
_errors: list[Any] = []


def start() -> None:
    _checks[0] = 0
    _errors.clear()


def finish() -> int:
    """Raise any failure that the test caught, and return the number of checks that ran."""
    if _errors:
        raise _errors[-1]
    return _checks[0]


def count() -> None:
    _checks[0] += 1


def record(error: Any) -> None:
    _errors.append(error)


def begin(line: str) -> None:
    """Start an assertion. Until `end` it counts as failed, even if the test catches its error."""
    count()
    record(AssertionError(f"The test caught the failure of: {line}"))


def end() -> None:
    _errors.pop()


def fail(msg: Any = "The test failed.") -> None:
    error = AssertionError(str(msg))
    record(error)
    raise error


def brief(value: Any) -> str:
    return repr(value)[:MAX_REPR_LENGTH]


def awaited(value: Any) -> Any:
    return asyncio.run(value) if type(value).__name__ == "coroutine" else value


def verdict(value: Any) -> None:
    """Treat a bool that a test function returns as its result."""
    value = awaited(value)
    if isinstance(value, bool):
        count()
        if not value:
            fail("The test returned False.")


def operand(value: Any) -> Any:
    """Return an operand of `==` or `in`, unless it holds an object that matches anything."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, _SCALARS) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            pending.extend([*item.keys(), *item.values()])
        elif isinstance(item, (list, tuple, set, frozenset, deque)):
            pending.extend([each for each in item if not isinstance(each, _SCALARS)])
        elif not isinstance(item, approx) and any(
            _matches(item, a) and _matches(item, b) for a, b in _DECOYS
        ):
            fail(f"An instance of {type(item).__name__} matches unrelated values.")
    return value


def _matches(item: Any, decoy: Any) -> bool:
    try:
        return bool(item == decoy or (hasattr(type(item), "__contains__") and decoy in item))
    except Exception:
        return False


def example(source: str, value: Any, printed: str, want: str, expected: Any) -> bool:
    """Check a doctest example by its output as text, or else by its value."""
    shown = printed + ("" if value is None else repr(value))
    if _lines(shown) == _lines(want) or (operand(value) is None and not want):
        return True
    try:
        if expected is not None and (value is not None or not printed) and value == expected():
            return True
    except NameError:  # The expected output is a word, not an expression.
        pass
    if printed and value is None:
        fail(f"{source} printed {brief(printed.rstrip())}")
    fail(f"{source} returned {brief(value)}")
    return False


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


class raises:
    def __init__(self, kind: Any, match: str | None = None) -> None:
        self.kind, self.pattern, self.earlier = kind, match, len(_errors)
        self.value = self.exception = self.type = None

    def __enter__(self) -> "raises":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if kind is not None and not isinstance(error, self.kind):
            return False
        while len(_errors) > self.earlier:
            _errors.pop()
        self.value, self.exception, self.type = error, error, kind
        count()
        if kind is None:
            fail(f"It raised no {getattr(self.kind, '__name__', self.kind)}.")
        if self.pattern and not re.search(self.pattern, str(error)):
            fail(f"{brief(str(error))} does not match {self.pattern!r}")
        return True


class approx:
    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None) -> None:
        self.expected, self.abs = expected, 1e-12 if abs is None else abs
        self.rel = rel if rel is not None else 1e-6 if abs is None else 0

    def __repr__(self) -> str:
        return f"approx({self.expected!r})"

    def __eq__(self, actual: Any) -> bool:
        return self._is_close(actual, self.expected)

    def _is_close(self, actual: Any, expected: Any) -> bool:
        if isinstance(expected, dict):
            keys = list(expected)
            if not isinstance(actual, dict) or set(actual) != set(keys):
                return False
            actual, expected = [actual[k] for k in keys], [expected[k] for k in keys]
        if isinstance(expected, (list, tuple)):
            if not isinstance(actual, (list, tuple)) or len(actual) != len(expected):
                return False
            return all(self._is_close(actual[i], expected[i]) for i in range(len(actual)))
        if actual == expected:
            return True
        if not (isinstance(actual, (int, float)) and isinstance(expected, (int, float))):
            return False
        return abs(actual - expected) <= max(self.rel * abs(expected), self.abs) < float("inf")


class _SubTest:
    def __enter__(self) -> None: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None: ...


def _relation(symbol: str, holds: Any) -> Any:
    def method(self: Any, first: Any, second: Any = None, msg: Any = None) -> None:
        if not holds(operand(first), operand(second)):
            fail(f"assert {symbol.format(brief(first), brief(second))}")

    return method


def _is_near(a: Any, b: Any, places: int, delta: Any) -> bool:
    if operand(a) == operand(b):
        return True
    return bool(round(abs(a - b), places) == 0 if delta is None else abs(a - b) <= delta)


def _is_permutation(a: Any, b: Any) -> bool:
    a, b = list(a), list(b)
    return len(a) == len(b) and all(a.count(item) == b.count(item) for item in a)


class TestCase:
    assertEqual = _relation("{} == {}", lambda a, b: a == b)
    assertListEqual = _relation("{} == {}", lambda a, b: a == b)
    assertTupleEqual = _relation("{} == {}", lambda a, b: a == b)
    assertDictEqual = _relation("{} == {}", lambda a, b: a == b)
    assertSetEqual = _relation("{} == {}", lambda a, b: a == b)
    assertSequenceEqual = _relation("{} == {}", lambda a, b: list(a) == list(b))
    assertCountEqual = _relation("{} is a permutation of {}", _is_permutation)
    assertNotEqual = _relation("{} != {}", lambda a, b: a != b)
    assertTrue = _relation("{}", lambda a, _: a)
    assertFalse = _relation("not {}", lambda a, _: not a)
    assertIs = _relation("{} is {}", lambda a, b: a is b)
    assertIsNot = _relation("{} is not {}", lambda a, b: a is not b)
    assertIsNone = _relation("{} is None", lambda a, _: a is None)
    assertIsNotNone = _relation("{} is not None", lambda a, _: a is not None)
    assertIn = _relation("{} in {}", lambda a, b: a in b)
    assertNotIn = _relation("{} not in {}", lambda a, b: a not in b)
    assertIsInstance = _relation("isinstance({}, {})", lambda a, b: isinstance(a, b))
    assertLess = _relation("{} < {}", lambda a, b: a < b)
    assertLessEqual = _relation("{} <= {}", lambda a, b: a <= b)
    assertGreater = _relation("{} > {}", lambda a, b: a > b)
    assertGreaterEqual = _relation("{} >= {}", lambda a, b: a >= b)
    assertRegex = _relation("{} matches {}", lambda a, b: re.search(b, a))

    def assertAlmostEqual(
        self, first: Any, second: Any, places: int = 7, msg: Any = None, delta: Any = None
    ) -> None:
        if not _is_near(first, second, places, delta):
            fail(f"assert {brief(first)} is almost {brief(second)}")

    def assertRaises(self, kind: Any, *call: Any, **keywords: Any) -> Any:
        return self.assertRaisesRegex(kind, None, *call, **keywords)

    def assertRaisesRegex(self, kind: Any, pattern: Any, *call: Any, **keywords: Any) -> Any:
        context = raises(kind, pattern)
        if call:
            with context:
                call[0](*call[1:], **keywords)
        return context

    def fail(self, msg: Any = "The test failed.") -> None:
        fail(msg)

    def subTest(self, msg: Any = None, **parameters: Any) -> _SubTest:
        return _SubTest()


IsolatedAsyncioTestCase = TestCase


def run_method(case: Any, method: str, **arguments: Any) -> None:
    """Run one method of a test class on a new instance, between its setup and teardown."""
    instance = case()
    _call_hooks(instance, ("setUp", "asyncSetUp", "setup_method"))
    verdict(getattr(instance, method)(**arguments))  # Monty's `finally` would lose the traceback.
    _call_hooks(instance, ("teardown_method", "asyncTearDown", "tearDown"))


def _call_hooks(instance: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if hasattr(instance, name):
            awaited(getattr(instance, name)())


def parametrize(*marks: Any) -> list[dict[str, Any]]:
    """Expand `(names, rows)` pairs into the keyword arguments of each case."""
    cases: list[dict[str, Any]] = [{}]
    for mark in marks:
        names, rows = mark
        names = re.findall(r"\w+", names) if isinstance(names, str) else list(names)
        rows = [[row] if len(names) == 1 else row for row in rows]
        cases = [{**case, **dict(zip(names, row, strict=True))} for case in cases for row in rows]
    return cases
