"""What a JSON Schema doesn't say of a Python type, noted in it under the key `python`.

`types.py` reads these notes. A prompt never shows them.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import dspy
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from stratagem.runtime.core.text import jsonable
from stratagem.runtime.core.values import as_read, declared_fields, keys_read
from stratagem.runtime.lm.adapter.schema import Schema

NOTE = "python"
# Types that adapters know by their class, so that a look-alike wouldn't do.
DSPY_TYPES = ("Audio", "Code", "File", "History", "Image", "Reasoning", "Tool", "ToolCalls")
BOUNDS = ("ge", "gt", "le", "lt", "multiple_of")
TEXT_CHANGES = ("strip_whitespace", "to_lower", "to_upper")
MODEL_SETTINGS = (
    *("frozen", "strict", "use_enum_values", "coerce_numbers_to_str", "serialize_by_alias"),
    *("populate_by_name", "validate_by_name", "validate_by_alias"),
    *(f"str_{change}" for change in TEXT_CHANGES),
)
_LIBRARIES = frozenset(
    {"pydantic", "pydantic_core", "dspy", "stratagem", "builtins", "collections", "functools"}
    | {"decimal", "enum", "ipaddress", "pathlib", "uuid"}
)

Core = dict[str, Any]  # A node of pydantic's core schema.


def noted_schema(kind: pydantic.TypeAdapter[Any]) -> tuple[Schema, list[str]]:
    """Return the type's annotated schema, and descriptions of its parts that are code."""
    generator = _Noting()
    schema = generator.generate(kind.core_schema)
    return schema, list(dict.fromkeys(generator.code))


def dspy_name(annotation: Any) -> str | None:
    # By its name first: merely naming one of DSPy's media types imports its libraries.
    name = getattr(annotation, "__name__", "")
    return name if name in DSPY_TYPES and annotation is getattr(dspy, name) else None


def affects_values(code: str) -> bool:
    """True if the code that `noted_schema` named runs when a value is read or written.

    The rest are methods and properties, which only the user's own code calls.
    """
    return code.startswith("the ") or code.endswith((".__post_init__", ".model_post_init"))


def is_linear_regex(pattern: str) -> bool:
    """True if pydantic's linear-time engine can run it. No other pattern in a file is run."""
    try:
        pydantic_core.SchemaValidator(pydantic_core.core_schema.str_schema(pattern=pattern))
    except pydantic_core.SchemaError:
        return False
    return True


class _Noting(GenerateJsonSchema):
    def __init__(self) -> None:
        self.code: list[str] = []
        super().__init__()

    def build_schema_type_to_method(self) -> dict[Any, Any]:
        methods = super().build_schema_type_to_method()
        return {kind: functools.partial(self._noted, method) for kind, method in methods.items()}

    def _noted(self, method: Callable[[Any], Schema], core: Core) -> Schema:
        node = method(core)
        self.code += _code_in(core)
        note = {
            key: value for key, value in self._note(core, node).items() if value not in (None, {})
        }
        return node | {NOTE: node.get(NOTE, {}) | note} if note else node

    def _note(self, core: Core, node: Schema) -> dict[str, Any]:
        bounds = {name: jsonable(core[name]) for name in BOUNDS if core.get(name) is not None}
        match core["type"]:
            case "decimal":
                digits = {name: core.get(name) for name in ("max_digits", "decimal_places")}
                return {"type": "Decimal", "bounds": bounds} | digits
            case "date" | "datetime" | "time" | "timedelta":
                zone, when = core.get("tz_constraint"), core.get("now_op")
                return {"bounds": bounds, "zone": zone, "when": when}
            case "str":
                return {change: core.get(change) or None for change in TEXT_CHANGES}
            case "enum":
                return {"names": list(core["cls"].__members__)}
            case "frozenset" | "deque":
                return {"type": core["type"]}
            case "tuple" if "variadic_item_index" in core:
                return {"type": "tuple"}
            case "dict":
                keys = self.generate_inner(core.get("keys_schema", {"type": "any"}))
                return {"keys": None if "$ref" in keys or keys.get("type") == "string" else keys}
            case "typed-dict":
                return {"type": "TypedDict"}
            case "named-tuple":
                return {"type": "NamedTuple", "names": list(core["cls"]._fields)}
            case "call":
                return {"type": "NamedTuple", "names": list(core["function"]._fields)}
            case "dataclass":
                frozen = {"frozen": True} if core["cls"].__dataclass_params__.frozen else {}
                return {"type": "dataclass", "settings": frozen, "aliases": _aliases(core["cls"])}
            case "model":
                return _model_note(core["cls"])
            case "default" if _has_constant_factory(core) and "default" not in node:
                return {"default": as_read(core["default_factory"]()) or None}
        return {}


def _model_note(model: Any) -> dict[str, Any]:
    if name := dspy_name(model):
        return {"dspy": name}
    if model.__name__.startswith("Code_") and model.__base__ is dspy.Code:
        return {"dspy": "Code", "language": model.language}
    if issubclass(model, pydantic.RootModel):
        return {"type": "RootModel"}
    settings = {name: value for name, value in model.model_config.items() if name in MODEL_SETTINGS}
    return {"settings": settings, "aliases": _aliases(model)}


def _aliases(record: Any) -> dict[str, Any]:
    """Map each schema key to its attribute, validation aliases and serialization alias."""
    return {
        (keys_read(field) or [name])[0]: {
            "name": name,
            "read": keys_read(field) or [name],
            "written": field.serialization_alias or name,
        }
        for name, field in declared_fields(record).items()
        if keys_read(field) or field.serialization_alias
    }


def _has_constant_factory(core: Core) -> bool:
    """True if the default factory always gives one value, unlike one for ids or the time."""
    if "default_factory" not in core or core.get("default_factory_takes_data"):
        return False
    factory = core["default_factory"]
    is_clock = getattr(factory, "__name__", "") in ("today", "now", "utcnow")
    return not is_clock and bool(factory() == factory())


def _code_in(core: Core) -> Iterator[str]:
    validator = core.get("function")
    if isinstance(validator, dict) and _is_own_validator(validator["function"]):
        yield f"the validator {_name(validator['function'])}"
    if _is_the_users(serializer := core.get("serialization", {}).get("function")):
        yield f"the serializer {_name(serializer)}"
    if "default_factory" in core and not _has_constant_factory(core):
        yield f"the default factory {_name(core['default_factory'])}"
    if core["type"] == "enum" and _is_the_users(missing := core["cls"]._missing_):
        yield f"the validator {_name(missing)}"
    pattern = getattr(core.get("pattern"), "pattern", core.get("pattern"))
    if pattern and not is_linear_regex(pattern):
        yield f"the regular expression {pattern}"
    yield from (f"the computed field {f['property_name']}" for f in core.get("computed_fields", ()))
    if core["type"] in ("model", "dataclass"):
        yield from _methods_of(core["cls"])


def _methods_of(record: Any) -> Iterator[str]:
    """Yield the user's methods, except validators and serializers, which the schema has."""
    decorators = getattr(record, "__pydantic_decorators__", None)
    found = {
        name
        for kind in ("field_validators", "model_validators", "field_serializers")
        for name in getattr(decorators, kind, ())
    }
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    found |= {field.name for field in fields}
    for owner in filter(_is_the_users, record.__mro__):
        for name, member in vars(owner).items():
            is_public = not name.startswith("_") or name == "__post_init__"
            function = member.fget if isinstance(member, property) else member
            if is_public and name not in found and callable(function) and _is_the_users(function):
                yield f"{owner.__name__}.{name}"


def _is_own_validator(function: Any) -> bool:
    """True also for a built-in that the user chose as a validator, such as `str.upper`."""
    return (
        _is_the_users(function)
        or inspect.isbuiltin(function)
        or inspect.ismethoddescriptor(function)
    )


def _is_the_users(code: Any) -> bool:
    with contextlib.suppress(AttributeError):
        code = code.func  # Of a partial function.
    module = getattr(code, "__module__", None)
    return code is not None and (module or "builtins").partition(".")[0] not in _LIBRARIES


def _name(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    return str(name).rpartition("<locals>.")[2]
