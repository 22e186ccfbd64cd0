"""One tool, made from a function, a `dspy.Tool` or a module."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import dspy

from stratagem.runtime.core.calling import call_module
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.loops import off_loop
from stratagem.runtime.core.parts import may_be_part, parts_of
from stratagem.runtime.core.task import is_optional, own_instructions, signature_of
from stratagem.runtime.lm.adapter.schema import Schema
from stratagem.runtime.run.branches import aside
from stratagem.runtime.tools.builtin import python
from stratagem.runtime.tools.declarations import check_approval, is_declared_read_only
from stratagem.runtime.tools.parameters import Parameters, parameters_declared_by, parameters_of
from stratagem.runtime.tools.sandbox.session import require_monty

MAX_ITERATOR_ITEMS = 10_000
_FUNCTION_TIMEOUT = 60.0
_MODULE_TIMEOUT = 600.0
_ALIASES = ("_all_tools", "_tools_to_provide_for")  # Where our patterns hold their tools again.
_MODULE_METHODS = ("forward", "aforward", "acall", "__call__")


class Tool:
    """Something that a model may call. Wrap a function in this only to set an option.

    Args:
        function: A function, sync or async; a `dspy.Tool`; a pattern or another module, which
            then runs on its caller's budget; or a `Tool` to take the other options from.
        name: By default the function's.
        description: What the model is told of it. By default the docstring.
        side_effects: True declares that it changes something: it runs in the order planned, and
            is never retried. False declares it read-only, as `read_only` does. By default it is
            undeclared, and is called only when a model asks for it.
        repeatable: Whether a model may make the same call with side effects twice in a run, as
            for turning a page. Otherwise it is told the first outcome.
        timeout: Seconds for a call. By default 60, or 600 for a module.
        max_chars: The maximum length of a result that a model is shown. By default 4000.
        approval: Whether a call waits for a person, or a function of its arguments that says so.

    Attributes:
        read_only: True only if it is declared read-only. A module is if all within it is.
        side_effects: True only if it is declared to have side effects.
    """

    def __init__(
        self,
        function: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        side_effects: bool | None = None,
        repeatable: bool | None = None,
        timeout: float | None = None,
        max_chars: int | None = None,
        approval: bool | Callable[..., Any] | None = None,
    ) -> None:
        self.name = ""
        self.description = ""
        self.side_effects = False
        self.read_only = False
        self.repeatable = False
        self.timeout = _FUNCTION_TIMEOUT
        self.max_chars = 4000
        self.approval: bool | Callable[..., Any] = False
        self.function: Any = None
        self._module: dspy.Module | None = None
        if isinstance(function, Tool):
            vars(self).update(vars(function))
        elif isinstance(function, dspy.Module):
            self._from_module(function)
        elif isinstance(function, dspy.Tool):
            self._from_dspy(function)
        elif callable(function):
            self._from_function(function, name)
        else:
            raise InputError(
                f"A tool must be a function, a dspy.Tool or a module, not {function!r}."
            )
        options = {
            "name": name,
            "description": description,
            "repeatable": repeatable,
            "timeout": timeout,
            "max_chars": max_chars,
            "approval": approval,
        }
        vars(self).update({key: value for key, value in options.items() if value is not None})
        if side_effects is not None:
            self.side_effects, self.read_only = bool(side_effects), not side_effects
        self.description = " ".join(self.description.split())
        check_count("max_chars", self.max_chars)
        if not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        check_approval(self.approval, self.name, self._parameters)
        if not re.fullmatch(r"[\w.:/-]+", self.name):
            raise InputError(f"{self.name!r} is no name for a tool. Use Tool(..., name='look_up').")

    @property
    def parameters(self) -> Schema:
        """The JSON Schema of its arguments."""
        return self._parameters.schema

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tool":
        """Share the tool's function and its state with the copy. Only a sub-agent is copied."""
        return self if self._subagent is None else self._on(copy.deepcopy(self._subagent, memo))

    @property
    def _subagent(self) -> dspy.Module | None:
        """Its module, if that is a pattern, which is then tuned and saved with its caller."""
        return self._module if hasattr(type(self._module), "solve") else None

    def _on(self, module: dspy.Module) -> "Tool":
        """Return a copy of the tool that calls another module with the same signature."""
        changed = copy.copy(self)
        changed._module = module
        return changed

    def _as_read_only(self) -> "Tool":
        return Tool(self, side_effects=False)

    def _provided(self) -> dict[str, Any]:
        """Return the provided values for its parameters. Raise InputError if one is missing."""
        values = current().provided
        for name, parameter in self._parameters.provided.items():
            if parameter.is_required and name not in values:
                raise InputError(
                    f"The tool {self.name} needs {name!r} from its caller. "
                    f"Call the program inside `with stratagem.provide({name}=...):`, "
                    "or in the CLI pass --provide."
                )
        return {name: values[name] for name in self._parameters.provided if name in values}

    def _check(self, args: Mapping[str, Any]) -> dict[str, Any]:
        return self._parameters.check(args)

    async def _invoke(self, args: dict[str, Any]) -> Any:
        def call() -> Any:
            result = self.function(**args | self._provided())
            # An iterator could be read only once, and not on the event loop.
            return (
                list(islice(result, MAX_ITERATOR_ITEMS)) if isinstance(result, Iterator) else result
            )

        if self._module is not None:
            return await self._call_module(self._module, args)
        context = current()
        needs_isolation = context.media or context.answer_stream
        with using(aside(notes=context.notes)) if needs_isolation else nullcontext():
            result = call() if inspect.iscoroutinefunction(self.function) else await off_loop(call)
            return await result if inspect.isawaitable(result) else result

    async def _call_module(self, module: dspy.Module, args: dict[str, Any]) -> Any:
        """Call the module without the caller's notes. Only a sub-agent's steps can become demos."""
        settings: dict[str, Any] = {"trace": []} if self._subagent is None else {}
        with using(aside(), **settings):
            prediction = await call_module(module, args)
        values = {name: prediction[name] for name in self._outputs}
        return values if len(values) > 1 else values[self._outputs[0]]

    def _from_function(self, function: Callable[..., Any], name: str | None) -> None:
        if function is python:
            require_monty()  # Now, or only the model would be told that it is missing.
        named = function.func if isinstance(function, functools.partial) else function
        self.name = getattr(named, "__name__", type(named).__name__)
        self.description = inspect.getdoc(named) or ""
        self.function = function
        self.read_only = is_declared_read_only(function)
        if (module := _wrapped_module(function)) is not None:
            self._declare_as(module)

        self._parameters = parameters_of(function, name or self.name)

    def _declare_as(self, module: dspy.Module) -> None:
        """Take the module's declarations. A user's own `forward` is undeclared code."""
        tools = tools_within(module)
        is_read_only = all(tool.read_only for tool in tools) and all(
            map(_runs_known_code, parts_of(module, dspy.Module).values())
        )
        self.side_effects = any(tool.side_effects for tool in tools)
        is_declared = self.read_only or is_declared_read_only(module)
        self.read_only = (is_declared or is_read_only) and not self.side_effects

    def _from_dspy(self, tool: dspy.Tool) -> None:
        self._from_function(tool.func, tool.name)
        self.name, self.description = tool.name, tool.desc or ""
        self._parameters = parameters_declared_by(tool, self._parameters)

    def _from_module(self, module: dspy.Module) -> None:
        signature = signature_of(module)
        inputs, outputs = signature.input_fields, list(signature.output_fields)
        name = getattr(module, "pattern_name", None) or type(module).__name__
        self.name = re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name).lower()
        self.description = own_instructions(signature) or f"Gives the {' and '.join(outputs)}."
        self._declare_as(module)
        self.timeout = _MODULE_TIMEOUT
        self._module, self._outputs = module, outputs
        self._parameters = Parameters(
            {name: field.rebuild_annotation() for name, field in inputs.items()},
            {name for name, field in inputs.items() if is_optional(field)},
        )
        if provided := list(self._parameters.provided):
            raise InputError(
                f"The input {provided[0]!r} of a module can't be Provided. "
                "Put that mark on the tool that needs the value."
            )


class ForeignTool(Tool):
    """The declarations of a tool that is called by other code, such as a plain `dspy.ReAct`."""

    def __init__(self, held: Any) -> None:
        function = held.func if isinstance(held, dspy.Tool) else held
        # Its name and its parameters need not be ones that we could offer to a model.
        super().__init__(lambda: None, name="foreign")
        named = function.func if isinstance(function, functools.partial) else function
        self.name = getattr(named, "__name__", type(named).__name__)
        if isinstance(held, dspy.Tool):
            self.name, self.description = held.name, held.desc or ""
        self.function, self.read_only = function, is_declared_read_only(function)


def tools_within(module: dspy.Module) -> list[Tool]:
    """Return the tools of a module and of all within it, also within modules that are tools."""
    found: list[Tool] = []
    modules, seen = [module], set[int]()
    while modules:
        parts = [p for p in parts_of(modules.pop(0), dspy.Module).values() if id(p) not in seen]
        seen.update(map(id, parts))
        for tool in (tool for part in parts for tool in _tools_held_by(part)):
            inner = tool._module if tool._module is not None else _wrapped_module(tool.function)
            modules += [] if inner is None else [inner]
            if inner is None or not isinstance(tool, ForeignTool):
                found.append(tool)
    return found


def _tools_held_by(module: dspy.Module) -> Iterator[Tool]:
    """Yield the tools in a module's attributes. A bare function counts only under `tools`."""
    seen: set[int] = set()

    def within(value: Any, is_tool: bool) -> Iterator[Tool]:
        if isinstance(value, str | int | float | dspy.Module | type) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, Tool):
            yield value
        elif isinstance(value, dspy.Tool) or (is_tool and callable(value)):
            # dspy.ReAct ends its loop through a tool of its own.
            if not _is_from(getattr(value, "func", value), "dspy.predict.react"):
                yield ForeignTool(value)
        elif isinstance(value, list | tuple | set | frozenset | dict | Tools):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item, is_tool)

    for name, value in vars(module).items():
        if may_be_part(name, value) and name not in _ALIASES:
            yield from within(value, name == "tools")


class Tools(Iterable[Tool]):
    """A collection in which `tools_within` finds tools."""


def _wrapped_module(function: Any) -> dspy.Module | None:
    """Return the module that a callable runs: itself, or the one whose `forward` it is."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function) if inspect.isfunction(function) else function
    if inspect.ismethod(function) and function.__name__ in _MODULE_METHODS:
        function = function.__self__
    return function if isinstance(function, dspy.Module) else None


def _runs_known_code(module: dspy.Module) -> bool:
    forwards = (getattr(type(module), name, None) for name in ("forward", "aforward"))
    is_known = all(_is_from(each, "dspy.", "stratagem.") for each in forwards if each)
    return is_known or is_declared_read_only(module)


def _is_from(function: Any, *packages: str) -> bool:
    return inspect.isfunction(function) and (function.__module__ or "").startswith(packages)


def side_effects_of(module: dspy.Module) -> list[str]:
    """Return the names of the tools with side effects in a module and its submodules."""
    return list(dict.fromkeys(tool.name for tool in tools_within(module) if tool.side_effects))
