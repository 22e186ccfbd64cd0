"""The tools of one pattern: describing them to a model, and calling them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

import pydantic
from typing_extensions import TypeAliasType

from stratagem.runtime.adapter.schema import Schema
from stratagem.runtime.budget import spending
from stratagem.runtime.errors import BudgetExceededError, InputError
from stratagem.runtime.record import ToolStep, Usage
from stratagem.runtime.run import Run
from stratagem.runtime.text import shorten, text_of
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.watching import inside
from stratagem.signatures.turns import ToolCall

_LONGEST_ERROR = 300


class Toolbox:
    """Tools by name, in the order given. Keep it as a pattern's `tools`, where `save` looks."""

    def __init__(self, tools: Iterable[Any]) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, str | dict):
            raise InputError(f"tools must be a list, as in tools=[look_up], not {tools!r}.")
        self._tools: dict[str, Tool] = {}
        for given in tools:
            tool = given if isinstance(given, Tool) else Tool(given)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"Two tools are named {tool.name!r}. Use Tool(..., name=...).")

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
    ) -> tuple[ToolStep, Any]:
        """Make a call and record it. Return the step and the whole result; never raise.

        `function` stands in for the tool's own, to let a role of the pattern serve as a tool.
        """
        step = ToolStep(role=call.tool, args=call.args, purpose=purpose)
        started, value = time.monotonic(), None
        with spending() as ledger:
            try:
                args = self._arguments(call)
                value = await (function(**args) if function else _on_time(self[call.tool], args))
                step = replace(step, result=shorten(text_of(value), self[call.tool].max_chars))
            except asyncio.CancelledError:
                step = replace(step, error="It was cancelled.")
                raise
            except (Exception, SystemExit) as error:
                if isinstance(error, BudgetExceededError) and ledger.starved:
                    run.stop_reason = error.reason
                step = replace(step, error=_brief(error))
            finally:
                usage = Usage() if function else ledger.usage  # A role's steps record their own.
                step = replace(step, usage=usage, seconds=time.monotonic() - started)
                run.record(step)
        return step, value

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.tool not in self:
            names = ", ".join(self._tools)
            raise _CallError(f"There is no tool {call.tool[:40]!r}. The tools are: {names}.")
        try:
            return self[call.tool]._check(call.args)
        except ValueError as error:
            raise _CallError(f"Bad arguments for {call.tool}: {error}.") from None


def some_tools(tools: Iterable[Any]) -> Toolbox:
    if not (toolbox := Toolbox(tools)):
        raise InputError("This pattern needs a tool. Pass tools=[...], or --tools in the CLI.")
    return toolbox


class _CallError(ValueError):
    """Its message is the whole observation."""


def call_schema(tool: Tool, args: Schema, before: Mapping[str, Schema] | None = None) -> Schema:
    name = {"const": tool.name, "type": "string"}
    properties = {**(before or {}), "tool": name, "args": args}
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


async def _on_time(tool: Tool, args: dict[str, Any]) -> Any:
    timeout = asyncio.timeout(tool.timeout)
    try:
        with inside(tool.name):
            async with timeout:
                return await tool._invoke(args)
    except TimeoutError:
        if not timeout.expired():
            raise
        doubt = " It may still take effect." if tool.side_effects else ""
        raise _CallError(f"No result within {tool.timeout:g} seconds.{doubt}") from None


def _brief(error: BaseException) -> str:
    text = str(error).partition("Traceback (most recent call last)")[0].strip()
    if not isinstance(error, _CallError):
        text = ": ".join(filter(None, [type(error).__name__, text]))
    return shorten(" ".join(text_of(text).split()), _LONGEST_ERROR)
