"""The user's signature: checking it, and checking inputs against it."""

import datetime
import decimal
import functools
import inspect
import re
import uuid
from collections.abc import Container, Mapping
from typing import Any, Literal, get_args, get_origin

import dspy
import pydantic
from pydantic.fields import FieldInfo

from stratagem.runtime.bridge.converters import annotation_allows_none, types_of_the_callers
from stratagem.runtime.core.citations import Quote
from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.media import with_media_replaced
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.core.record import SHADOWABLE_METHODS
from stratagem.runtime.core.values import as_read

# Keys that a demo has beside its fields, and that no prompt shows.
MODEL_LABELLED = "model_labelled"  # Set if its labels are a model's.
SOURCE = "bootstrapped_from"  # A digest of the row that it was bootstrapped from.
MARKS = (MODEL_LABELLED, SOURCE)
SignatureLike = str | type[dspy.Signature]

_STANDARD_TYPES = {
    "date": datetime.date,
    "datetime": datetime.datetime,
    "time": datetime.time,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
    "Quote": Quote,
}
# A prediction's own attributes, and the keywords that DSPy's predictors and examples take.
RESERVED = frozenset(
    {name for name in dir(dspy.Prediction) if not name.startswith("_")} - set(SHADOWABLE_METHODS)
    | {"run", "signature", "new_signature", "demos", "config", "lm"}
    | {"augmented", "base", "instance", "self"}
)
_BARE_LABEL = re.compile(r"Literal\[(?:[^\]]*,)?\s*(?!True\b|False\b|None\b)[^\W\d]")
_DSPY_DEFAULT = re.compile(r"Given the fields (`\w+`(, )?)*, produce the fields (`\w+`(, )?)*\.")


def as_signature(signature: SignatureLike) -> Any:
    """Parse and check a task's signature."""
    example = "Write it like 'question, context -> answer: float'."
    if isinstance(signature, str):
        # DSPy would try to import a bare word, as a module that may hold a type.
        if _BARE_LABEL.search(re.sub(r"'[^']*'|\"[^\"]*\"", "''", signature)):
            raise InputError(f"Put quotes around the labels in {signature!r}: Literal['a', 'b'].")
        try:
            parsed: Any = dspy.Signature(signature, custom_types=_types_named_in(signature))
        except (ValueError, SyntaxError, TypeError, NameError) as error:
            reason = str(getattr(error, "msg", error)).splitlines()[0].rstrip(".")
            if taken := re.match(r"Field `(\w+)` in", reason):
                reason = f"DSPy uses the name {taken[1]!r}, so give the field another"
            raise InputError(
                f"Can't read the signature {signature!r}: {reason}. {example}"
            ) from None
    else:
        parsed = signature
    if not isinstance(parsed, dspy.SignatureMeta):
        raise InputError(f"Expected a signature, as a string or a class, not {signature!r}.")
    if not (parsed.input_fields and parsed.output_fields):
        raise InputError(f"A signature needs at least one input and one output. {example}")
    for name in parsed.fields:
        if name in RESERVED or name.startswith(("_", "dspy_")):
            raise InputError(
                f"A field can't be named {name!r}, which DSPy or Stratagem uses. "
                f"Rename it, say to 'my_{name.strip('_')}'."
            )
    return parsed


def _types_named_in(signature: str) -> dict[str, Any]:
    """Return the caller's own classes, and the standard ones that DSPy doesn't know by name."""
    found: dict[str, Any] = types_of_the_callers(signature) or {}
    for name, standard in _STANDARD_TYPES.items():
        if not re.search(rf"\b{name}\.", signature):  # Before a dot, it is the module.
            found[name] = found[name] if isinstance(found.get(name), type) else standard
    return found


def signature_of(module: dspy.Module) -> Any:
    """Return a module's `signature`, or infer one from `forward` and its last predictor."""
    if isinstance(declared := getattr(module, "signature", None), str | dspy.SignatureMeta):
        return as_signature(declared)
    roles = [role.signature for role in roles_of(module).values()]
    if not roles:
        raise InputError(f"Can't tell the fields of {type(module).__name__}. Set its `signature`.")
    known = {name: field for role in reversed(roles) for name, field in role.input_fields.items()}
    method = getattr(type(module), "forward", None) or type(module).aforward
    _, *parameters = inspect.signature(method).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    inputs = {p.name: _input_for(p, known.get(p.name)) for p in named} or roles[0].input_fields
    outputs = {k: v for k, v in roles[-1].output_fields.items() if k not in {"reasoning", *inputs}}
    instructions = own_instructions(roles[0]) if len(roles) == 1 else ""
    return as_signature(dspy.make_signature(inputs | outputs, instructions or None))


def _input_for(parameter: inspect.Parameter, known: FieldInfo | None) -> Any:
    """Return the field for a parameter of `forward`, given a predictor's input of its name."""
    has_default = parameter.default is not parameter.empty
    if known and not has_default:
        return known
    kind = known.annotation if known else parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        kind = type(parameter.default) if isinstance(parameter.default, int | float) else str
    return kind, dspy.InputField(**{"default": parameter.default} if has_default else {})


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a prefix if it is taken."""
    while name in taken:
        name = f"own_{name}"
    return name


def own_instructions(signature: type[dspy.Signature]) -> str:
    """Return the instructions, or "" if they are DSPy's default."""
    text: str = signature.instructions
    return "" if _DSPY_DEFAULT.fullmatch(text) else text


def description(field: FieldInfo) -> str:
    extra: Any = field.json_schema_extra
    text = str(extra.get("desc") or "")
    return "" if re.fullmatch(r"\$\{\w+\}", text) else text


def is_optional(field: FieldInfo) -> bool:
    return not field.is_required() or annotation_allows_none(field.annotation)


def label_set(field: FieldInfo) -> tuple[Any, ...]:
    """Return the values of a `Literal` field; empty for any other."""
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def checked_inputs(signature: type[dspy.Signature], given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the inputs, and return them unchanged, in declared order and with defaults."""
    fields = signature.input_fields
    if unknown := [name for name in given if name not in fields]:
        raise InputError(f"There is no input {unknown[0]!r}. The inputs are: {', '.join(fields)}.")
    inputs = {}
    for name, field in fields.items():
        value = given.get(name)
        if value is None and not is_optional(field):
            raise InputError(f"The input {name!r} is missing. The inputs are: {', '.join(fields)}.")
        if name not in given and not field.is_required():
            value = field.get_default(call_default_factory=True)
        _check_value(f"The input {name!r}", field, value)
        inputs[name] = value
    return inputs


def declared_labels(program: dspy.Module) -> set[str]:
    """Return the names of the outputs whose type lists their labels."""
    outputs = [role.signature.output_fields for role in roles_of(program).values()]
    return {name for fields in outputs for name, field in fields.items() if label_set(field)}


def checked_demo(signature: type[dspy.Signature], demo: Any, which: str) -> dspy.Example:
    """Validate a user's demo, and return it as an example of the signature's fields."""
    if not isinstance(demo, Mapping | dspy.Example):
        raise InputError(f"{which} must be a dict or a dspy.Example, not {demo!r}.")
    for name, field in signature.fields.items():
        value = demo.get(name)
        if value is None and not is_optional(field):
            raise InputError(f"{which} has no {name!r}. Add it.")
        _check_value(f"The {name!r} of {which.lower()}", field, value)
    values = {name: demo[name] for name in (*signature.fields, *MARKS) if name in demo}
    example: dspy.Example = dspy.Example(values).with_inputs(*signature.input_fields)
    return example


@functools.lru_cache(maxsize=1024)
def validator(field: FieldInfo) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(field.rebuild_annotation())


def check_text(what: str, value: Any) -> None:
    if isinstance(value, str) and (broken := re.search("[\ud800-\udfff]", value)):
        raise InputError(
            f"{what} is not valid Unicode at character {broken.start()}. "
            "Check the encoding that it was read with."
        )


def _check_value(what: str, field: FieldInfo, value: Any) -> None:
    check_text(what, value)
    # As in DSPy, a plain text field takes any value that can be shown.
    if value is None or (field.annotation is str and not field.metadata):
        return
    try:
        validator(field).validate_python(value)
    except pydantic.ValidationError:
        try:  # A loaded program has look-alikes of the user's classes, so go by content.
            validator(field).validate_python(as_read(with_media_replaced(value, dict)))
        except pydantic.ValidationError as error:
            raise InputError(f"{what} is not valid: {explain(error)}.") from None
