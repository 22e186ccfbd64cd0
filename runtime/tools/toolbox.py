"""The tools of one pattern: describing them to a model, and calling them."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import dspy
import pydantic
from typing_extensions import TypeAliasType

from stratagem.runtime.adapter.schema import Schema
from stratagem.runtime.budget.spending import spending
from stratagem.runtime.common.errors import BudgetExceededError, InputError
from stratagem.runtime.common.record import ToolStep, Usage
from stratagem.runtime.common.text import observed, shorten, text_of
from stratagem.runtime.context.writes import ToolResult, call_key
from stratagem.runtime.requests.telemetry import span
from stratagem.runtime.run.branches import write_log
from stratagem.runtime.run.run import Run
from stratagem.runtime.run.watching import inside
from stratagem.runtime.tools.python import CodeError
from stratagem.runtime.tools.tool import Tool, side_effects_of
from stratagem.signatures.react import Thought
from stratagem.signatures.turns import ToolCall

_LONGEST_ERROR = 300
_SECONDS_TO_CLEAN_UP = 0.05


class Toolbox:
    """Tools by name, in the order given. Keep it as a pattern's `tools`, where `save` looks.

    Args:
        required: Whether to refuse an empty list.
    """

    def __init__(self, tools: Iterable[Any], *, required: bool = False) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, str | dict):
            raise InputError(f"tools must be a list, as in tools=[look_up], not {tools!r}.")
        self._tools: dict[str, Tool] = {}
        for given in tools:
            tool = given if isinstance(given, Tool) else Tool(given)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"Two tools are named {tool.name!r}. Use Tool(..., name=...).")
        if required and not self._tools:
            raise InputError("This pattern needs a tool. Pass tools=[...], or --tools in the CLI.")

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    @property
    def call_type(self) -> Any:
        """The type for a role's field: a `ToolCall`, whose schema is a union over the tools."""
        schema = {"anyOf": [call_schema(tool, offered(tool.parameters)) for tool in self]}
        return TypeAliasType("Call", Annotated[ToolCall, pydantic.WithJsonSchema(schema)])

    def has_side_effects(self, call: ToolCall) -> bool:
        return call.tool in self and self[call.tool].side_effects

    def problem(self, call: ToolCall) -> str | None:
        """What is wrong with a call, if anything."""
        try:
            self._arguments(call)
        except ValueError as error:
            return str(error)
        return None

    async def call(
        self,
        run: Run,
        call: ToolCall,
        *,
        purpose: str = "",
        function: Callable[..., Awaitable[Any]] | None = None,
    ) -> ToolResult:
        """Make a call and record it. Return the step, which tells of any failure, and the result.

        `function` stands in for the tool's own, to let a role of the pattern serve as a tool.
        """
        step = ToolStep(role=call.tool, args=call.args, purpose=purpose)
        started, value, written = time.monotonic(), None, None
        name = call.tool if call.tool in self else "unknown"  # Any other is the model's own text.
        with spending() as ledger, span("execute_tool", "gen_ai.tool.name", name) as traced:
            try:
                args = self._arguments(call)
                tool = self[call.tool]
                if tool.side_effects and (earlier := _earlier_write(tool, args)):
                    value = earlier.value
                    step = replace(step, result=f"Not run again. It gave: {earlier.step.result}")
                else:
                    written = dict(args) if tool.side_effects else None
                    value = await (function(**args) if function else call_on_time(tool, args))
                    step = replace(step, result=shorten(text_of(value), tool.max_chars))
            except asyncio.CancelledError:
                step = replace(step, error=self.cut_short(call))
                raise
            except Exception as error:
                if isinstance(error, BudgetExceededError) and ledger.hit_outer_limit:
                    run.stop_reason = error.reason
                ledger.note_survived(error)
                step = replace(step, error=self._told_of(error, call))
                traced.fail(error)
            finally:
                usage = Usage() if function else ledger.usage  # A role's steps record their own.
                step = replace(step, usage=usage, seconds=time.monotonic() - started)
                run.record(step)
                said = {"arguments": step.args, "result": step.observation}
                traced.set_content(lambda: {f"gen_ai.tool.call.{k}": v for k, v in said.items()})
                if written is not None:
                    write_log().add(written, ToolResult(step, value))
        return ToolResult(step, value)

    async def call_all(
        self, run: Run, thought: Thought, findings: dict[str, None] | None = None
    ) -> list[ToolStep]:
        """Make a turn's calls: reads together, and one with side effects alone, in its place.

        `findings` gets a key for each call with its result, also if a limit cuts the turn short.
        """

        async def make(call: ToolCall) -> ToolStep:
            purpose = (thought.text or "") if call is thought.calls[0] else ""
            result = self.cut_short(call)
            try:
                step = (await self.call(run, call, purpose=purpose)).step
                result = step.observation
            finally:
                if findings is not None:
                    findings[call.finding(result)] = None
            return step

        steps: list[ToolStep] = []
        for writes, group in itertools.groupby(thought.calls, self.has_side_effects):
            calls = list(group)
            steps += (
                [await make(c) for c in calls] if writes else await run.gather(*map(make, calls))
            )
        return steps

    @staticmethod
    def response(steps: Iterable[ToolStep]) -> str:
        """What a model is told after a turn's calls."""
        return observed([step.observation for step in steps])

    @staticmethod
    def key(call: ToolCall) -> str:
        """A text that is the same for two calls if they would do the same."""
        return call_key(call.tool, call.args)

    @staticmethod
    def side_effects_in(module: dspy.Module) -> list[str]:
        """The names of the tools with side effects, in a module and all within it."""
        return side_effects_of(module)

    def cut_short(self, call: ToolCall) -> str:
        """What a model is told of a call that had begun when the run reached its limit."""
        return _given_up("The run reached its limit first.", self.has_side_effects(call))

    def _told_of(self, error: Exception, call: ToolCall) -> str:
        """The sandbox words its errors for the model, with the code's own lines and output."""
        if isinstance(error, CodeError) and call.tool in self:
            return shorten(str(error), self[call.tool].max_chars)
        return _brief(error)

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.tool not in self:
            names = ", ".join(self._tools)
            raise _CallError(f"There is no tool {call.tool[:40]!r}. The tools are: {names}.")
        try:
            return self[call.tool]._check(call.args)
        except ValueError as error:
            raise _CallError(f"Bad arguments for {call.tool}: {error}.") from None


class _CallError(ValueError):
    """Its message is the whole observation."""


def call_schema(tool: Tool, args: Schema) -> Schema:
    properties = {"tool": {"const": tool.name, "type": "string"}, "args": args}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | ({"description": tool.description} if tool.description else {})


def offered(parameters: Schema) -> Schema:
    """The parameters as a model is offered them: null leaves an optional one out."""
    properties = {}
    for name, node in parameters["properties"].items():
        options = node.get("anyOf", [node])
        if name not in parameters.get("required", ()) and {"type": "null"} not in options:
            node = {"anyOf": [node, {"type": "null"}]}
        properties[name] = node
    return parameters | {"properties": properties}


def _earlier_write(tool: Tool, args: dict[str, Any]) -> ToolResult | None:
    """The outcome of this same call, if it has been made. Raises if it must not be made now."""
    earlier = None if tool.repeatable else write_log().find(tool.name, args)
    if earlier and earlier.step.error is not None:
        raise _CallError(f"Not run again. It failed: {earlier.step.error}")
    if not earlier and (unsettled := write_log().unsettled):
        raise _CallError(f"Not run, since an earlier call to {unsettled[0]} may still be at work.")
    return earlier


async def call_on_time(tool: Tool, args: dict[str, Any]) -> Any:
    """A task of its own, so that a tool that ignores its cancellation can be left behind."""

    async def invoke() -> Any:
        try:
            with inside(tool.name):
                return await tool._invoke(args)
        except SystemExit as error:
            raise _CallError(f"SystemExit: {error}") from None

    task = asyncio.create_task(invoke())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        ended, _ = await asyncio.wait([task], timeout=tool.timeout)
    finally:
        if task.cancel():
            if tool.side_effects:
                write_log().unsettled.append(tool.name)
            await asyncio.wait([task], timeout=_SECONDS_TO_CLEAN_UP)
    if not ended:
        raise _CallError(
            _given_up(f"No result within {tool.timeout:g} seconds.", tool.side_effects)
        )
    if task.cancelled():
        raise _CallError("The tool cancelled itself.")
    return task.result()


def _given_up(why: str, has_side_effects: bool) -> str:
    return f"{why} It may still take effect." if has_side_effects else why


def _brief(error: BaseException) -> str:
    text = str(error).partition("Traceback (most recent call last)")[0].strip()
    if not isinstance(error, _CallError):
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return shorten(" ".join(text_of(text).split()), _LONGEST_ERROR)
