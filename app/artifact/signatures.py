"""Signatures as data, and back."""

import json
from typing import Any, get_args, get_origin

import dspy
import pydantic
from typing_extensions import TypedDict

from stratagem.artifact.format import FieldSpec, SignatureSpec
from stratagem.artifact.types import TypeBuilder, builder_for
from stratagem.runtime.adapter.fenced import mark_of, marked
from stratagem.runtime.adapter.schema import canonical, outline
from stratagem.runtime.adapter.shape import describe
from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.task import description, own_instructions
from stratagem.runtime.common.text import jsonable

# Types that adapters know by their class, so that a look-alike wouldn't do.
_DSPY_TYPES = ("Audio", "Code", "File", "History", "Image", "Reasoning")
_OPTIONAL_HISTORY = {"dspy": "History", "optional": True}


def to_spec(signature: type[dspy.Signature]) -> SignatureSpec:
    fields = signature.fields
    known = {name: node for name, f in fields.items() if (node := _dspy_type(f.annotation))}
    types = {name: f.rebuild_annotation() for name, f in fields.items() if name not in known}
    try:
        whole = TypedDict("Fields", types)  # type: ignore[misc]
        schema = canonical(pydantic.TypeAdapter(whole).json_schema())
    except pydantic.PydanticUserError as error:
        raise InputError(
            f"Can't save the types of {signature.signature!r}: {error.message.splitlines()[0]}"
        ) from None
    specs = {
        name: FieldSpec(
            type=known.get(name) or schema["properties"][name],
            description=description(field),
            required=field.is_required(),
            fenced=bool(mark_of(field)),
            default=None
            if field.is_required()
            else jsonable(field.get_default(call_default_factory=True)),
        )
        for name, field in fields.items()
    }
    return SignatureSpec(
        instructions=own_instructions(signature),
        inputs={name: specs[name] for name in signature.input_fields},
        outputs={name: specs[name] for name in signature.output_fields},
        definitions=schema.get("$defs", {}),
    )


def from_spec(spec: SignatureSpec) -> type[dspy.Signature]:
    builder = builder_for(json.dumps(spec.definitions))
    fields = {}
    for make, specs in ((dspy.InputField, spec.inputs), (dspy.OutputField, spec.outputs)):
        for name, field in specs.items():
            options = {} if field.required else {"default": field.default}
            if field.description:
                options["desc"] = field.description
            fields[name] = _annotation(field.type, builder), make(**options)
    signature: type[dspy.Signature] = dspy.make_signature(fields, spec.instructions or None)
    return _with_marks(signature, spec)


def _with_marks(signature: Any, spec: SignatureSpec) -> type[dspy.Signature]:
    marks = {name: field.fenced for name, field in spec.outputs.items()}
    with_marks: type[dspy.Signature] = marked(signature, marks)
    return with_marks


def with_wording(signature: type[dspy.Signature], spec: SignatureSpec) -> Any:
    """The signature with the saved instructions and descriptions, which may have been tuned."""
    state, saved = signature.dump_state(), spec.inputs | spec.outputs
    for name, field in zip(signature.fields, state["fields"], strict=True):
        field["description"] = saved[name].description or f"${{{name}}}"
    default = dspy.make_signature(signature.fields).instructions
    worded = signature.load_state(state | {"instructions": spec.instructions or default})
    return _with_marks(worded, spec)


def difference(saved: SignatureSpec, signature: type[dspy.Signature]) -> str | None:
    """How the fields or their types differ, in words."""
    here = to_spec(signature)
    if _arrow(saved) != _arrow(here):
        return f"it was compiled for {_arrow(saved)!r}, not for {_arrow(here)!r}"
    for name in saved.inputs | saved.outputs:
        was, now = (type_in_words(_without_tools(spec), name) for spec in (saved, here))
        # The first release saved an optional history by its JSON Schema.
        if was != now and not (now == json.dumps(_OPTIONAL_HISTORY) and '"messages"' in was):
            return f"the field {name!r} was compiled as {was}, not as {now}"
    return None


def type_in_words(spec: SignatureSpec, name: str) -> str:
    node = (spec.inputs | spec.outputs)[name].type
    if "dspy" in node:
        return json.dumps(node)
    return describe(outline({**node, "$defs": spec.definitions}))


def _without_tools(spec: SignatureSpec) -> SignatureSpec:
    """Tools are compared by themselves, since how a role is offered them may be corrected."""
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
        return dict(_OPTIONAL_HISTORY)
    # By its name first: merely naming one of DSPy's media types imports its libraries.
    name = getattr(annotation, "__name__", "")
    return {"dspy": name} if name in _DSPY_TYPES and annotation is getattr(dspy, name) else None


def _annotation(node: dict[str, Any], builder: TypeBuilder) -> Any:
    if "dspy" not in node:
        return builder.build(node)
    known = getattr(dspy, _DSPY_TYPES[_DSPY_TYPES.index(node["dspy"])])
    if node.get("optional"):
        return known | None
    return list[known] if node.get("list") else known  # type: ignore[valid-type]
