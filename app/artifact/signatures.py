"""Signatures as data, and back."""

import json
from typing import Any, get_args, get_origin

import dspy
import pydantic
from typing_extensions import TypedDict

from stratagem.artifact.classes import dspy_type
from stratagem.artifact.format import FieldSpec, SignatureSpec
from stratagem.artifact.migrate import is_same_history
from stratagem.artifact.notes import dspy_name, noted_schema
from stratagem.artifact.types import TypeBuilder, builder_for
from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.task import description
from stratagem.runtime.core.values import as_read
from stratagem.runtime.lm.adapter.fenced import mark_of, marked
from stratagem.runtime.lm.adapter.schema import canonical, outline
from stratagem.runtime.lm.adapter.shape import describe


def to_spec(signature: type[dspy.Signature], *, with_notes: bool = True) -> SignatureSpec:
    """Return the signature as data. `with_notes` adds what `from_spec` needs to rebuild types."""
    fields = signature.fields
    known = {name: node for name, f in fields.items() if (node := _dspy_type(f.annotation))}
    schema, _ = _schema_of(signature, with_notes=with_notes)
    specs = {
        name: FieldSpec(
            type=known.get(name) or schema["properties"][name],
            description=description(field),
            required=field.is_required(),
            fenced=bool(mark_of(field)),
            default=None
            if field.is_required()
            else as_read(field.get_default(call_default_factory=True)),
        )
        for name, field in fields.items()
    }
    is_default = signature.instructions == _default_instructions(signature)
    return SignatureSpec(
        instructions="" if is_default else signature.instructions,
        inputs={name: specs[name] for name in signature.input_fields},
        outputs={name: specs[name] for name in signature.output_fields},
        definitions=schema.get("$defs", {}),
    )


def code_in(signature: type[dspy.Signature]) -> list[str]:
    """Return the parts of its types that a file can't hold, such as validators."""
    return _schema_of(signature, with_notes=True)[1]


def _schema_of(
    signature: type[dspy.Signature], *, with_notes: bool
) -> tuple[dict[str, Any], list[str]]:
    fields = signature.fields.items()
    types = {name: f.rebuild_annotation() for name, f in fields if not _dspy_type(f.annotation)}
    try:
        whole = pydantic.TypeAdapter[Any](TypedDict("Fields", types))  # type: ignore[operator]
        schema, code = noted_schema(whole) if with_notes else (whole.json_schema(), [])
    except pydantic.PydanticUserError as error:
        raise InputError(
            f"Can't save the types of {signature.signature!r}: {error.message.splitlines()[0]}"
        ) from None
    return canonical(schema), code


def from_spec(spec: SignatureSpec) -> type[dspy.Signature]:
    builder = builder_for(json.dumps(spec.definitions))
    fields = {}
    for make, specs in ((dspy.InputField, spec.inputs), (dspy.OutputField, spec.outputs)):
        for name, field in specs.items():
            annotation = _annotation(field.type, builder)
            options = {} if field.required else {"default": _typed(field.default, annotation)}
            if field.description:
                options["desc"] = field.description
            fields[name] = annotation, make(**options)
    signature: type[dspy.Signature] = dspy.make_signature(fields, spec.instructions or None)
    return _with_marks(signature, spec)


def _typed(default: Any, annotation: Any) -> Any:
    """Convert a default to its type. One that doesn't fit stays as it was saved."""
    if default is None:
        return None
    try:
        return pydantic.TypeAdapter(annotation).validate_python(default)
    except pydantic.ValidationError:
        return default


def _with_marks(signature: Any, spec: SignatureSpec) -> type[dspy.Signature]:
    marks = {name: field.fenced for name, field in spec.outputs.items()}
    with_marks: type[dspy.Signature] = marked(signature, marks)
    return with_marks


def with_wording(signature: type[dspy.Signature], spec: SignatureSpec) -> Any:
    """Return the signature with the saved instructions and descriptions."""
    state, saved = signature.dump_state(), spec.inputs | spec.outputs
    for name, field in zip(signature.fields, state["fields"], strict=True):
        field["description"] = saved[name].description or f"${{{name}}}"
    instructions = spec.instructions or _default_instructions(signature)
    return _with_marks(signature.load_state(state | {"instructions": instructions}), spec)


def _default_instructions(signature: type[dspy.Signature]) -> str:
    """Return what DSPy writes for these fields. `ChainOfThought` keeps that of fewer fields."""
    return str(dspy.make_signature(signature.fields).instructions)


def difference(saved: SignatureSpec, signature: type[dspy.Signature]) -> str | None:
    """Describe how the fields or their types differ, if they do."""
    here = to_spec(signature, with_notes=False)
    if _arrow(saved) != _arrow(here):
        return f"it was compiled for {_arrow(saved)!r}, not for {_arrow(here)!r}"
    for name in saved.inputs | saved.outputs:
        was, now = (type_in_words(_without_tools(spec), name) for spec in (saved, here))
        if was != now and not is_same_history(was, now):
            return f"the field {name!r} was compiled as {was}, not as {now}"
    return None


def type_in_words(spec: SignatureSpec, name: str) -> str:
    node = (spec.inputs | spec.outputs)[name].type
    if "dspy" in node:
        return json.dumps(node)
    return describe(outline({**node, "$defs": spec.definitions}))


def _without_tools(spec: SignatureSpec) -> SignatureSpec:
    """Return the signature without its tools' schemas, which are compared separately."""
    options = spec.definitions.get("Call", {}).get("anyOf", [{}])
    if not all(list(option.get("properties", ())) == ["tool", "args"] for option in options):
        return spec
    return spec.model_copy(update={"definitions": spec.definitions | {"Call": {"anyOf": [{}]}}})


def _arrow(spec: SignatureSpec) -> str:
    return f"{', '.join(spec.inputs)} -> {', '.join(spec.outputs)}"


def _dspy_type(annotation: Any) -> dict[str, Any] | None:
    if get_origin(annotation) is list and get_args(annotation):
        node = _dspy_type(get_args(annotation)[0])
        return {**node, "list": True} if node and "list" not in node else None
    if set(get_args(annotation)) == {dspy.History, type(None)}:
        return {"dspy": "History", "optional": True}
    return {"dspy": name} if (name := dspy_name(annotation)) else None


def _annotation(node: dict[str, Any], builder: TypeBuilder) -> Any:
    if "dspy" not in node:
        return builder.build(node)
    known = dspy_type(node["dspy"])
    if node.get("optional"):
        return known | None
    return list[known] if node.get("list") else known  # type: ignore[valid-type]
