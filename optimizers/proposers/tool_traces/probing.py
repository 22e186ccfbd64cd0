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
_MOST_TIMEOUTS = 2
_MISSES_OF_A_FORM = 12


class Prober:
    """Args:
        results: By call, from earlier searches for chains in the same compile. It is added to.

    Attributes:
        tools: Those whose results are explored.
        operators: For each operator that a tool can work out, that tool.
        sentences: What is known of the wording of their results.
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
        self._asked: set[str] = set()
        self._timeouts = Counter[str]()
        self._taken = defaultdict[tuple[str, str], set[str]](set)
        self._refused = defaultdict[tuple[str, str, str], set[str]](set)

    @property
    def calls(self) -> int:
        return len(self._asked)

    @property
    def is_spent(self) -> bool:
        return self.calls >= self._cap

    async def find_operators(self) -> None:
        """Set apart the tools that only do arithmetic. Their results are known without a call."""
        for tool in list(self.tools):
            if signs := await self._operators_of(tool):
                self.tools.remove(tool)
                self.operators = dict.fromkeys(signs, tool) | self.operators

    async def result(self, tool: Tool, args: dict[str, Any], *, may_call: bool = True) -> Any:
        """As JSON data. None if the call failed or found nothing, or was not worth making."""
        key = call_key(tool.name, args)
        if key not in self._asked:
            if not may_call or self.is_spent or self._is_hopeless(tool, args):
                return None
            try:
                checked = tool._check(args)
            except ValueError:
                return None
            self._asked.add(key)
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
        except Exception:  # Most of the guesses are wrong, and the tool says so.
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
                self._refused[tool.name, name, _form(value)].add(text_of(value))
            else:
                self._taken[tool.name, name].add(_form(value))

    def _is_hopeless(self, tool: Tool, args: dict[str, Any]) -> bool:
        """A parameter that takes ids such as A-17, and has refused many names, takes no name."""
        for name, value in args.items():
            taken, refused = (
                self._taken[tool.name, name],
                self._refused[tool.name, name, _form(value)],
            )
            if taken and _form(value) not in taken and len(refused) >= _MISSES_OF_A_FORM:
                return True
        return self._timeouts[tool.name] >= _MOST_TIMEOUTS


def _form(value: Any) -> str:
    """Which kinds of character it has."""
    kinds = (r"\d", r"\p{Lu}", r"\p{Ll}", r"\p{Lo}", r"[^\w ]")
    return "".join(kind for kind in kinds if regex.search(kind, text_of(value)))
