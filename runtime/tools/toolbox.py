"""The tools of one pattern: describing them to a model, and calling them."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any

import dspy
import pydantic
from typing_extensions import TypeAliasType

from stratagem.runtime.budget import spending
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import ApprovalNeeded, BudgetExceededError, InputError
from stratagem.runtime.core.journal import Outcome
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.media import with_media_named
from stratagem.runtime.core.record import ToolStep, Usage
from stratagem.runtime.core.text import observed, shorten, text_of
from stratagem.runtime.core.writes import ToolResult, call_key
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.runtime.lm.telemetry import span
from stratagem.runtime.run.branches import write_log
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.builtin import CodeError
from stratagem.runtime.tools.execution import (
    CallError,
    Incomplete,
    abandoned_message,
    brief,
    call_with_timeout,
    check_approved,
    earlier_write,
    from_outcome,
    holds_incomplete,
    journal_entry,
    outcome_of,
    shared_outcome,
    write_key,
)
from stratagem.runtime.tools.parameters import offered
from stratagem.runtime.tools.provided import redact, redact_error
from stratagem.runtime.tools.tool import ForeignTool, Tool, Tools, side_effects_of, tools_within
from stratagem.signatures.react import Thought
from stratagem.signatures.turns import ToolCall


class Toolbox(Tools):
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

    @property
    def declarations(self) -> list[dict[str, Any]]:
        """The tools as a server takes them for native calls."""
        return [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in self
        ]

    def has_side_effects(self, call: ToolCall) -> bool:
        return call.tool in self and self[call.tool].side_effects

    def is_read_only(self, call: ToolCall) -> bool:
        """Return whether the call is declared harmless. That of an unknown tool only fails."""
        return call.tool not in self or self[call.tool].read_only

    def problem(self, call: ToolCall) -> str | None:
        """Return the validation error of a call, or None."""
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
        """Make a call and record it. Return the step, which has any error, and the result.

        `function` stands in for the tool's own, to let a role of the pattern serve as a tool.
        """
        step, value = await self._call(run, call, purpose, function)
        return ToolResult(step, redact(value.root if isinstance(value, Incomplete) else value))

    async def _call(
        self,
        run: Run,
        call: ToolCall,
        purpose: str,
        function: Callable[..., Awaitable[Any]] | None = None,
        *,
        needs_value: bool = True,
    ) -> ToolResult:
        """As `call`, but the result is for other tools: it may hold secrets, or be `Incomplete`."""
        step = ToolStep(role=call.tool, args=redact(call.args), purpose=purpose)
        entry = journal_entry(call)
        if entry.earlier:
            return self._replay(run, call, step, entry.earlier)
        started, value, written, has_paused = time.monotonic(), None, None, False
        shared, is_first = None, False
        name = call.tool if call.tool in self else "unknown"  # Any other is the model's own text.
        with (
            spending(context=current().but(journal=entry.inner)) as ledger,
            span("execute_tool", "gen_ai.tool.name", name) as traced,
        ):
            traced.set({"gen_ai.tool.call.id": getattr(call, "id", None) or entry.id})
            try:
                args = self._arguments(call)
                tool = self[call.tool]
                if function or tool._module is not None:  # A model would read the arguments.
                    args = {name: redact(each) for name, each in args.items()}
                all_args = args | tool._provided()
                key = write_key(tool, args) if tool.side_effects else None
                if key and (earlier := earlier_write(tool, key)):
                    value = earlier.value
                    step = replace(step, result=f"Not run again. It gave: {earlier.step.result}")
                else:
                    written = key
                    await check_approved(tool, call, all_args, entry)
                    shared, is_first = shared_outcome(tool, args)
                    if shared and not is_first:
                        step, value = _repeated(run, step, await asyncio.wrap_future(shared), tool)
                    else:
                        work = (
                            function(**args)
                            if function
                            else call_with_timeout(tool, args, entry.id)
                        )
                        step = _with_result(run, step, value := await work, tool.max_chars)
            except ApprovalNeeded:
                has_paused = True
                raise
            except asyncio.CancelledError:
                step = replace(step, error=self.cut_short(call))
                raise
            except Exception as error:
                if isinstance(error, BudgetExceededError) and ledger.outer_refusal:
                    run.stop_reason = error.reason
                ledger.note_survived(error)
                step = replace(step, error=self._error_observation(error, call))
                traced.fail(error)
            finally:
                usage = Usage() if function else ledger.usage  # A role's steps record their own.
                step = replace(step, usage=usage, seconds=time.monotonic() - started)
                recorded = ToolResult(step, value)
                if shared and is_first and has_paused:
                    shared.set_exception(ApprovalNeeded())
                elif shared and is_first:
                    shared.set_result(recorded)
                if not has_paused:
                    # A role or a sub-agent is replayed from its own journal.
                    if step.error or not (function or self[call.tool]._subagent):
                        is_written = written is not None
                        entry.end(outcome_of(recorded, written=is_written, needs_value=needs_value))
                    self._end(run, recorded, written)
                content = {"arguments": step.args, "result": step.observation}
                traced.set_content(lambda: {f"gen_ai.tool.call.{k}": v for k, v in content.items()})
        return ToolResult(step, value)

    async def request_approval(self, call: ToolCall) -> None:
        """Request approval for a later call now, since the run is about to pause anyway."""
        if call.tool in self and self[call.tool].approval:
            with suppress(ApprovalNeeded, ValueError):
                tool = self[call.tool]
                args = self._arguments(call)
                if not (tool.side_effects and earlier_write(tool, write_key(tool, args))):
                    await check_approved(tool, call, args | tool._provided(), journal_entry(call))

    def may_pause(self, call: ToolCall) -> bool:
        tools = [self[call.tool]] if call.tool in self else []
        tools += tools_within(tools[0]._module) if tools and tools[0]._module else []
        return any(tool.approval for tool in tools)

    def _end(self, run: Run, recorded: ToolResult, written: str | None) -> None:
        run.record(recorded.step)
        if written is not None:
            write_log().add(written, recorded)

    def _replay(self, run: Run, call: ToolCall, step: ToolStep, outcome: Outcome) -> ToolResult:
        """Record and charge a call that finished before the pause, without making it again."""
        step, value = from_outcome(step, outcome)
        recorded = ToolResult(replace(step, media=_named_media(run, value)[1]), value)
        Ledger(current().ledger).charge_again(step.usage)
        if outcome["unsettled"]:
            write_log().unsettled.append(call.tool)
        written = None
        with suppress(CallError):  # Its arguments were bad, or are incomplete by now.
            args, tool = self._arguments(call), self[call.tool]
            written = write_key(tool, args) if outcome["written"] else None
            shared, is_first = shared_outcome(tool, args, is_replay=True)
            if shared and is_first:
                shared.set_result(recorded)
        self._end(run, recorded, written)
        return recorded

    async def call_all(
        self, run: Run, thought: Thought, findings: dict[str, None] | None = None
    ) -> list[ToolStep]:
        """Make a turn's calls in order: reads concurrently, and each side effect alone.

        `findings` gets a key for each call with its result, also if a limit cuts the turn short.
        """
        started_calls: list[ToolCall] = []

        async def make(call: ToolCall) -> ToolStep:
            started_calls.append(call)
            purpose = (thought.text or "") if call is thought.calls[0] else ""
            result = self.cut_short(call)
            try:
                step = (await self._call(run, call, purpose, needs_value=False)).step
                result = step.observation
            finally:
                if findings is not None:
                    findings[call.finding(result)] = None
            return step

        steps: list[ToolStep] = []
        try:
            for writes, group in itertools.groupby(thought.calls, self.has_side_effects):
                calls = list(group)
                steps += (
                    [await make(c) for c in calls]
                    if writes
                    else await run.gather(*map(make, calls))
                )
        except ApprovalNeeded:
            seen = set(map(self.key, thought.calls[: len(started_calls)]))
            for call in thought.calls[len(started_calls) :]:
                if self.key(call) not in seen:
                    seen.add(self.key(call))
                    await self.request_approval(call)
            raise
        return steps

    @staticmethod
    def response(steps: Iterable[ToolStep]) -> str:
        """Return the observation for a turn's calls."""
        return observed([step.observation for step in steps])

    @staticmethod
    def key(call: ToolCall) -> str:
        """Return a key that is equal for equivalent calls."""
        return call_key(call.tool, call.args)

    @staticmethod
    def side_effects_in(module: dspy.Module) -> list[str]:
        """Return the names of the tools with side effects in a module and its submodules."""
        return side_effects_of(module)

    @staticmethod
    def undeclared_in(module: dspy.Module, *, foreign: bool = False) -> list[str]:
        """Return the names of the undeclared tools in a module and all within it.

        With `foreign`, only those that no `Toolbox` calls, as in a plain `dspy.ReAct`. Nothing
        keeps a sample or a retry from repeating their calls.
        """
        tools = [t for t in tools_within(module) if isinstance(t, ForeignTool) or not foreign]
        return list(dict.fromkeys(t.name for t in tools if not (t.read_only or t.side_effects)))

    @staticmethod
    @contextmanager
    def speculating() -> Iterator[list[str]]:
        """In this block, a sample makes no call to an undeclared tool that the run has not made.

        The list gets the tool's name for each call that is refused.
        """
        refused: list[str] = []
        with using(current().but(speculative=refused)):
            yield refused

    def cut_short(self, call: ToolCall) -> str:
        """Return the observation for a call that was interrupted by a budget limit."""
        return abandoned_message("The run reached its limit first.", self.has_side_effects(call))

    def _error_observation(self, error: Exception, call: ToolCall) -> str:
        """Return the observation for an error. The sandbox's messages are used as they are."""
        if isinstance(error, CodeError) and call.tool in self:
            return shorten(redact_error(str(error)), self[call.tool].max_chars)
        return brief(error)

    def _arguments(self, call: ToolCall) -> dict[str, Any]:
        if call.tool not in self:
            names = ", ".join(self._tools)
            raise CallError(f"There is no tool {call.tool[:40]!r}. The tools are: {names}.")
        if holds_incomplete(call.args):
            raise CallError("Not run, since it needs a result that was not kept over the pause.")
        try:
            return self[call.tool]._check(call.args)
        except ValueError as error:
            raise CallError(f"Bad arguments for {call.tool}: {error}.") from None


def call_schema(tool: Tool, args: Schema) -> Schema:
    properties = {"tool": {"const": tool.name, "type": "string"}, "args": args}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | ({"description": tool.description} if tool.description else {})


def _with_result(run: Run, step: ToolStep, value: Any, max_chars: int) -> ToolStep:
    shown, media = _named_media(run, value)
    return replace(step, result=shorten(text_of(redact(shown)), max_chars), media=media)


def _repeated(run: Run, step: ToolStep, first: ToolResult, tool: Tool) -> ToolResult:
    """Give a sample the outcome of the same call in another. A retry is told that it is old."""
    is_retry = current().speculative is None
    if first.step.error is not None:
        raise CallError("Not run again. It failed: " * is_retry + first.step.error)
    step = _with_result(run, step, first.value, tool.max_chars)
    result = f"Not run again. It gave: {step.result}" if is_retry else step.result
    return ToolResult(replace(step, result=result), first.value)


def _named_media(run: Run, value: Any) -> tuple[Any, tuple[Any, ...]]:
    """Replace the value's media with names. Return it and the media, which the run keeps."""
    known = len(run._media)
    with suppress(RecursionError):  # It holds itself, and is shown as its text.
        value = with_media_named(value, run._media)
    return value, tuple(run._media[known:])
