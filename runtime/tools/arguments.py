"""A tool's parameters: their schema, and checking a model's arguments against them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired, get_type_hints

import pydantic
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from stratagem.runtime.adapter.schema import Schema, canonical, self_contained
from stratagem.runtime.common.errors import InputError, explain
from stratagem.runtime.common.text import jsonable

_CONFIG = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Parameters:
    """Parameters with Python types. `check` converts, or raises ValueError."""

    def __init__(self, types: Mapping[str, Any], optional: set[str]) -> None:
        fields = {k: NotRequired[v] if k in optional else v for k, v in types.items()}
        whole = pydantic.with_config(_CONFIG)(TypedDict("Arguments", fields))  # type: ignore[operator]
        self._reader: pydantic.TypeAdapter[dict[str, Any]] = pydantic.TypeAdapter(whole)
        self.schema = _tidy(self._reader.json_schema())

    def check(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._reader.validate_python(self._given(args))
        except pydantic.ValidationError as error:
            raise ValueError(explain(error)) from None

    def _given(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """A strict schema makes the model name every argument, so null stands for left out."""
        required = self.schema.get("required", ())
        return {k: v for k, v in args.items() if v is not None or k in required}


class SchemaParameters(Parameters):
    """Parameters known by their JSON Schema alone."""

    def __init__(self, schema: Schema) -> None:
        self.schema = _tidy({"additionalProperties": False, **schema})

    def check(self, args: Mapping[str, Any]) -> dict[str, Any]:
        import jsonschema

        given: dict[str, Any] = jsonable(self._given(args))
        errors = jsonschema.Draft202012Validator(self.schema).iter_errors(given)
        if error := jsonschema.exceptions.best_match(errors):
            raise ValueError(": ".join([*map(str, error.path), error.message]))
        return given


def parameters_of(function: Callable[..., Any], name: str) -> Parameters:
    try:
        declared = inspect.signature(function).parameters.values()
        hints = get_type_hints(_annotated(function), include_extras=True)
        if any(p.kind is p.POSITIONAL_ONLY for p in declared):
            raise TypeError("its parameters can't be passed by name")
        fixed = getattr(function, "keywords", {})  # What a partial has set is not the model's.
        named = [
            p
            for p in declared
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in fixed
        ]
        types = {p.name: hints.get(p.name, Any) for p in named}
        optional = {p.name for p in named if p.default is not p.empty}
        for p in named:
            if isinstance(p.default, FieldInfo):  # As in `k: int = Field(3, ge=1)`.
                types[p.name] = Annotated[types[p.name], p.default]
                optional -= {p.name} if p.default.is_required() else set()
        return Parameters(types, optional)
    except (TypeError, ValueError, NameError, pydantic.PydanticUserError) as error:
        raise InputError(
            f"{name} can't be a tool: {str(error).splitlines()[0]}. "
            "Wrap it in a function whose parameters have types that JSON can carry."
        ) from None


def _annotated(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def _tidy(schema: Schema) -> Schema:
    return canonical(self_contained({"type": "object", "properties": {}, **schema}))
