"""Calling tools without side effects for the search, each call once, and within a cap."""

import operator
import time
from collections import Counter, defaultdict
from typing import Any

import regex

from stratagem.optimizers.proposers.tool_traces.phrases import Sentences
from stratagem.runtime.core.text import jsonable, text_of
from stratagem.runtime.core.writes import call_key
from stratagem.runtime.tools.calculator import calculator
from stratagem.runtime.tools.calling import call_on_time
from stratagem.runtime.tools.python import python
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
MAX_TIMEOUTS = 2
MAX_MISSES_PER_FORM = 12


class Prober:
    """Calls read-only tools for the search, with a cache and a limit on the number of calls.

    Args:
        results: The compile's cache of tool results, which is updated in place.

    Attributes:
        tools: The tools whose results are explored.
        operators: The tool that computes each arithmetic operator.
        sentences: The templates learnt from the tools' text results.
    """

    def __init__(self, tools: Toolbox, cap: int, results: dict[str, Any]) -> None:
        # A module would spend model calls, and the sandbox would run the question as code.
        self.tools = [
            tool
            for tool in tools
            if tool.read_only and not (tool.approval or tool._module or tool.function is python)
        ]
        self.operators: dict[str, Tool] = {}
        self.sentences = Sentences()
        self._cap, self._results = cap, results
        self._called: set[str] = set()
        self._timeouts = Counter[str]()
        self._accepted = defaultdict[tuple[str, str], set[str]](set)
        self._rejected = defaultdict[tuple[str, str, str], set[str]](set)

    @property
    def calls(self) -> int:
        return len(self._called)

    @property
    def is_exhausted(self) -> bool:
        return self.calls >= self._cap

    async def find_operators(self) -> None:
        """Move arithmetic tools from `tools` to `operators`, since their results need no call."""
        for tool in list(self.tools):
            if signs := await self._operators_of(tool):
                self.tools.remove(tool)
                self.operators = dict.fromkeys(signs, tool) | self.operators

    async def result(self, tool: Tool, args: dict[str, Any], *, may_call: bool = True) -> Any:
        """Return the result as JSON data, or None if the call failed, was empty or was skipped."""
        key = call_key(tool.name, args)
        if key not in self._called:
            if not may_call or self.is_exhausted or self._should_skip(tool, args):
                return None
            try:
                checked = tool._check(args)
            except ValueError:
                return None
            self._called.add(key)
            if key not in self._results:
                self._results[key] = await self._call(tool, checked)
            self._learn(tool, args, self._results[key])
        return self._results[key]

    async def _operators_of(self, tool: Tool) -> list[str]:
        if tool.function is calculator:
            return list(OPERATORS)
        names = tool.parameters.get("required", [])
        kinds = [tool.parameters["properties"][name].get("type") for name in names]
        if kinds == ["string"]:
            result = await self.result(tool, {names[0]: "84 * 12"})
            return list(OPERATORS) if text_of(result) in ("1008", "1008.0") else []
        if len(kinds) == 2 and set(kinds) <= {"integer", "number"}:
            result = await self.result(tool, {names[0]: 84, names[1]: 12})
            return [sign for sign, function in OPERATORS.items() if function(84, 12) == result]
        return []

    async def _call(self, tool: Tool, args: dict[str, Any]) -> Any:
        started = time.monotonic()
        try:
            result = await call_on_time(tool, args)
        except Exception:  # Most guessed arguments are invalid.
            self._timeouts[tool.name] += time.monotonic() - started >= tool.timeout
            return None
        try:
            data = jsonable(result)
        except (ValueError, RecursionError):
            data = text_of(result)
        is_error = isinstance(data, dict) and data.keys() == {"error"}
        return None if is_error or data in ("", [], {}) else data

    def _learn(self, tool: Tool, args: dict[str, Any], result: Any) -> None:
        for name, value in args.items():
            if result is None:
                self._rejected[tool.name, name, _form(value)].add(text_of(value))
            else:
                self._accepted[tool.name, name].add(_form(value))

    def _should_skip(self, tool: Tool, args: dict[str, Any]) -> bool:
        """True if the tool keeps timing out, or has only ever rejected values of this form."""
        for name, value in args.items():
            accepted, rejected = (
                self._accepted[tool.name, name],
                self._rejected[tool.name, name, _form(value)],
            )
            if accepted and _form(value) not in accepted and len(rejected) >= MAX_MISSES_PER_FORM:
                return True
        return self._timeouts[tool.name] >= MAX_TIMEOUTS


def _form(value: Any) -> str:
    """Return the character classes that occur in the value."""
    kinds = (r"\d", r"\p{Lu}", r"\p{Ll}", r"\p{Lo}", r"[^\w ]")
    return "".join(kind for kind in kinds if regex.search(kind, text_of(value)))
