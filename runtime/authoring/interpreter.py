"""A code interpreter for patterns: the sandbox with a task's inputs, tools and `final_answer`."""

import builtins
import keyword
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any

import dspy
import pydantic

from stratagem.runtime.authoring.worked import ANSWER, Worked, code_of
from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.media import holds_media
from stratagem.runtime.core.record import CodeStep
from stratagem.runtime.core.text import jsonable, text_of
from stratagem.runtime.lm.adapter.schema import Schema, canonical, self_contained
from stratagem.runtime.lm.adapter.shape import describe
from stratagem.runtime.run.hooks import remembered
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.sandbox.advice import without_line
from stratagem.runtime.tools.sandbox.session import (
    Function,
    FunctionError,
    Session,
    StopCode,
    require_monty,
)
from stratagem.runtime.tools.tool import Tool
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures.turns import ToolCall, answer_of, answer_type

_ROLE = "sandbox"
_RESET = "Your variables are lost."
# Each function has an alias with this prefix, since the code may rebind its name.
_ALIAS = "_kept_"
# Small models often assign to the function's name, which counts as calling it.
_ASSIGNS_ANSWER = re.compile(rf"^[ \t]*{ANSWER} *=[^=]", re.MULTILINE)
_SUBMIT_ASSIGNED = f"if type({ANSWER}) != type({_ALIAS}{ANSWER}):\n    {_ALIAS}{ANSWER}({ANSWER})"


class Interpreter:
    """Runs a model's code for a task. The inputs are variables, and the tools are functions.

    The code ends the task by calling `final_answer` with the outputs.

    Attributes:
        functions: Their signatures and descriptions, for a role's instructions.
    """

    def __init__(self, task: type[dspy.Signature], tools: Toolbox) -> None:
        require_monty()
        self._task, self._tools = task, tools
        self._names = _python_names(tools, taken=[ANSWER, *task.input_fields])
        outputs = pydantic.TypeAdapter(answer_type(task)).json_schema()
        lines = [_declaration(self._names[t.name], t.parameters, t.description) for t in tools]
        lines.append(_declaration(ANSWER, canonical(self_contained(outputs)), ""))
        self.functions = "\n".join(lines)

    @asynccontextmanager
    async def session(self, run: Run) -> AsyncIterator["CodeSession"]:
        """Open a session whose variables last for the block. Resuming keeps its clock and seed."""

        async def begin() -> tuple[float, int]:
            return time.time(), secrets.randbits(32)

        now, seed = await remembered("sandbox", begin)
        start = datetime.fromtimestamp(now, UTC), seed
        session = CodeSession(run, self._task, self._tools, self._names, start)
        async with session._sandbox:
            yield session

    def code_of(self, worked: Worked) -> list[CodeStep]:
        """Convert a worked example to code steps with their output. The last one answers."""
        return [
            CodeStep(role=_ROLE, code=code, output=output)
            for code, output in code_of(worked, self._names)
        ]


class CodeSession:
    """The sandbox session of one run.

    Attributes:
        answer: The outputs, once the code has given valid ones.
    """

    def __init__(
        self,
        run: Run,
        task: type[dspy.Signature],
        tools: Toolbox,
        names: dict[str, str],
        start: tuple[datetime, int],
    ) -> None:
        self.answer: dspy.Prediction | None = None
        self._run, self._task, self._tools = run, task, tools
        variables = {k: _as_data(v) for k, v in run.inputs.items() if not holds_media(v)}
        functions = {names[tool.name]: self._function_for(tool) for tool in tools}
        functions[ANSWER] = self._submit_answer
        self._names = list(functions)
        self._sandbox = Session(
            variables, functions | {_ALIAS + k: v for k, v in functions.items()}, start=start
        )

    async def run(self, code: str) -> CodeStep:
        """Run the code, and record it."""
        assigns_answer = bool(_ASSIGNS_ANSWER.search(code))
        needed = [name for name in self._names if re.search(rf"\b{name}\(", code)]
        if needed := needed + [ANSWER] * assigns_answer:
            await self._sandbox.run("\n".join(f"{name} = {_ALIAS}{name}" for name in needed))
        execution = await self._sandbox.run(code)
        error = execution.error
        if assigns_answer and not (error or execution.was_reset):
            error = without_line((await self._sandbox.run(_SUBMIT_ASSIGNED)).error, _ALIAS)
        error = f"{error} {_RESET}" if error and execution.was_reset else error
        step = CodeStep(role=_ROLE, code=code, output=execution.output, error=error)
        self._run.record(step)
        return step

    def _function_for(self, tool: Tool) -> Function:
        async def call(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            named = _bind_arguments(tool.name, list(tool.parameters["properties"]), args, keywords)
            step, value = await self._tools.call(self._run, ToolCall(tool=tool.name, args=named))
            if step.error is not None:
                raise FunctionError(step.error)
            return step.result if step.media else _as_data(value)

        return call

    async def _submit_answer(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        outputs = _bind_arguments(ANSWER, list(self._task.output_fields), args, keywords)
        try:
            answer = pydantic.TypeAdapter(answer_type(self._task)).validate_python(outputs)
        except pydantic.ValidationError as error:
            raise FunctionError(f"Bad arguments for {ANSWER}: {explain(error)}.") from None
        self.answer = answer_of(self._task, answer)
        raise StopCode


def _bind_arguments(
    function: str, names: list[str], args: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    named = dict(zip(names, args, strict=False))
    if len(args) > len(names) or named.keys() & keywords.keys():
        raise FunctionError(f"Bad arguments for {function}, which takes ({', '.join(names)}).")
    return named | keywords


def _as_data(value: Any) -> Any:
    """Convert a value to JSON data, so that the code can't reach a host object's methods."""
    try:
        return jsonable(value)
    except (InputError, RecursionError):
        return text_of(value)


def _python_names(tools: Toolbox, taken: Iterable[str]) -> dict[str, str]:
    """Map each tool to a valid Python identifier that shadows no other name."""
    used, names = {*taken, *dir(builtins), *keyword.kwlist}, {}
    for tool in tools:
        name = re.sub(r"\W|^(?=\d)", "_", tool.name)
        while name in used:
            name += "_"
        used.add(name)
        names[tool.name] = name
    return names


def _declaration(name: str, parameters: Schema, description: str) -> str:
    """Format a declaration, such as `price(item: string, count: integer = None)  # The price.`"""
    declared, definitions = [], dict[str, None]()
    for parameter, node in parameters["properties"].items():
        shape, *more = describe({**node, "$defs": parameters.get("$defs", {})}).splitlines()
        is_required = parameter in parameters.get("required", ())
        optional = "" if is_required else f" = {node.get('default')!r}"
        declared.append(f"{parameter}: {shape}{optional}")
        definitions |= dict.fromkeys(more)
    comment = f"  # {description}" if description else ""
    return "\n".join([f"{name}({', '.join(declared)}){comment}", *definitions])
