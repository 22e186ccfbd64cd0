"""The form of a signature's reply, and its parser."""

import json
import re
import weakref
from collections.abc import Iterable
from typing import Any, NotRequired, get_type_hints

import dspy
import pydantic
from typing_extensions import TypedDict

from stratagem.runtime.core.citations import validate_reply
from stratagem.runtime.core.errors import InputError, explain
from stratagem.runtime.core.limits import MAX_REPLY_LENGTH, MAX_VALUE_DEPTH, is_deeper
from stratagem.runtime.core.task import is_optional
from stratagem.runtime.lm.adapter.fenced import FencedForm
from stratagem.runtime.lm.adapter.fitting import fitted
from stratagem.runtime.lm.adapter.native import NativeForm
from stratagem.runtime.lm.adapter.plain_text import TextForm
from stratagem.runtime.lm.adapter.schema import Schema, canonical, response_format, self_contained
from stratagem.runtime.lm.adapter.shape import describe
from stratagem.runtime.lm.adapter.thinking import without_thinking
from stratagem.signatures.react import MAKES_CALLS, NATIVE_TOOLS
from stratagem.signatures.turns import answer_type_in

UNLISTED = "unlisted"  # Marks an output whose labels the schema enforces, but the prompt omits.
_CONFIG = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
_OBJECT_START = re.compile(r'\{\s*["}]')
_JSON_REPLY = re.compile(r'(\s*|[^`]*```json\s*)\{\s*"')
_MAX_OBJECTS = 100
_forms: weakref.WeakKeyDictionary[type, "ReplyForm"] = weakref.WeakKeyDictionary()


class UnreadableError(Exception):
    """A reply can't be parsed. The message is shown to the model in the repair."""


def form_of(signature: type[dspy.Signature]) -> "ReplyForm":
    if (form := _forms.get(signature)) is None:
        form = _forms[signature] = ReplyForm(signature)
    return form


def fields_in_words(signature: Any) -> str:
    """Return the names of the fields, and the types of the outputs."""
    try:
        return f"{signature.signature} {form_of(signature).shape}"
    except InputError:  # Its types are for one of DSPy's adapters.
        return str(signature.signature)


def text_form_schema(system_message: str) -> Schema:
    """Return the schema of the reply in the text form that a prompt asks for, or an empty one."""
    forms = [form for key in _forms.keyrefs() if (form := _forms.get(key() or type)) and form.text]
    asked = [form for form in forms if form.instruction in system_message]
    return max(asked, key=lambda form: len(form.instruction)).schema if asked else {}


class ReplyForm:
    """Asks for and reads the output fields: as one JSON object, as fenced code, or as text.

    Attributes:
        fenced: Set if the reply is code. It then has no schema, though JSON is read too.
        text: Set if the reasoning is plain text. The same holds.
        schema: The JSON Schema of the whole reply.
        native: Set if the reply is the server's own tool calls, or else the bare answer.
        answer_field: The output that may hold the task's answer as an object, or else "".
        answer_names: The keys of that object.
        thought_field: For a role that calls tools or answers, its other output. Otherwise "".
        text_output: The one output of the role or of its answer, if that is plain text.
    """

    def __init__(self, signature: type[dspy.Signature]) -> None:
        self._fields = signature.output_fields
        types = {}
        for name, field in self._fields.items():
            annotation = str if field.annotation is dspy.Reasoning else field.rebuild_annotation()
            types[name] = NotRequired[annotation] if is_optional(field) else annotation
        try:
            reply = pydantic.with_config(_CONFIG)(TypedDict("Reply", types))  # type: ignore[operator]
            self._reader: pydantic.TypeAdapter[dict[str, Any]] = pydantic.TypeAdapter(reply)
            schema = canonical(self._reader.json_schema())
        except pydantic.PydanticUserError as error:
            raise InputError(
                f"The outputs of {signature.signature!r} must be types that pydantic can read "
                f"from JSON: {error.message.splitlines()[0]}"
            ) from None
        self.schema = schema
        self.fenced = FencedForm.of(signature)
        self.text = TextForm.of(signature, schema)
        self.shape = describe(self._without_unlisted())
        self.instruction = f"Reply in JSON: {self.shape}"
        if own_form := self.fenced or self.text:
            self.shape = self.instruction = own_form.instruction
        self.response_format = response_format(schema)
        self._find_answer()

    def _without_unlisted(self) -> Schema:
        """Return the schema to describe, in which a field marked `UNLISTED` is any string."""
        marked = [name for name, f in self._fields.items() if f.json_schema_extra.get(UNLISTED)]
        strings = {name: {"type": "string"} for name in marked}
        return self.schema | {"properties": self.schema["properties"] | strings}

    def _find_answer(self) -> None:
        self.answer_field, self.thought_field, self.answer_names = "", "", list[str]()
        self.native: NativeForm | None = None
        outputs = {name: field.annotation for name, field in self._fields.items()}
        for name, field in self._fields.items():
            if answer := answer_type_in(field.annotation):
                outputs = get_type_hints(answer)
                self.answer_field, self.answer_names = name, list(outputs)
        self.text_output = next(iter(outputs)) if list(outputs.values()) == [str] else None
        marks = self._fields[self.answer_field].json_schema_extra if self.answer_field else {}
        if marks.get(MAKES_CALLS):
            self.thought_field = next(iter(self._fields))
        if tools := marks.get(NATIVE_TOOLS):
            answer = answer_type_in(self._fields[self.answer_field].annotation)
            self._answer_reader = pydantic.TypeAdapter[dict[str, Any]](answer)
            schema = canonical(self_contained(self._answer_reader.json_schema()))
            self._answer_schema = schema
            fields = self.thought_field, self.answer_field
            self.native = NativeForm(tools, schema, fields, self.text_output)
            self.instruction = self.native.instruction

    def read(self, text: str) -> dict[str, Any]:
        """Return the typed fields. Text around a JSON object is ignored; nothing is repaired."""
        if len(text) > MAX_REPLY_LENGTH:
            raise UnreadableError(f"it is longer than {MAX_REPLY_LENGTH:,} characters")
        if self.native:
            answer = self._bare_answer(without_thinking(text).strip())
            return {self.thought_field: None, self.answer_field: answer}
        source = self._as_json(without_thinking(text))
        values = _typed(source, self._reader, self.schema)
        if not values and json.loads(source):  # Optional outputs don't make any object an answer.
            raise UnreadableError(f"it holds none of the keys {', '.join(self._fields)}")
        for name, field in self._fields.items():
            if name not in values:
                default = field.get_default(call_default_factory=True)
                values[name] = None if field.is_required() else default
            elif field.annotation is dspy.Reasoning:
                values[name] = dspy.Reasoning(content=values[name])
        return {name: values[name] for name in self._fields}

    def holds_whole_code(self, text: str) -> bool:
        """True if a reply can be used though it was cut off, since its block had ended."""
        return bool(self.fenced and self.fenced.read(without_thinking(text)))

    def _bare_answer(self, text: str) -> dict[str, Any]:
        if not text:
            raise UnreadableError("it holds neither a tool call nor an answer")
        if self.text_output and not re.match(rf'\{{\s*"{self.text_output}"\s*:', text):
            return {self.text_output: text}
        source = _find_object(text, self.answer_names)
        return _typed(source, self._answer_reader, self._answer_schema)

    def _as_json(self, text: str) -> str:
        if self.text:
            reasoning, answers = self.text.read(text)
            if answers:
                return json.dumps(reasoning | answers)
            if not _JSON_REPLY.match(text):
                raise UnreadableError("it does not end with the answer")
        if not self.fenced or (_JSON_REPLY.match(text) and self.fenced.language != "json"):
            return _find_object(text, self._fields)
        if (fields := self.fenced.read(text) or self.fenced.read_bare(text)) is None:
            raise UnreadableError("it holds no fenced block of code")
        return json.dumps(fields)


def _typed(
    source: str, reader: pydantic.TypeAdapter[dict[str, Any]], schema: Schema
) -> dict[str, Any]:
    """Pydantic reads "3" as an integer, but not as the label 3, so those get a second try."""
    try:
        return validate_reply(reader, source)
    except pydantic.ValidationError as error:
        problem = error
    if any(each["type"] in ("literal_error", "enum") for each in problem.errors()):
        try:
            return validate_reply(reader, json.dumps(fitted(json.loads(source), schema)))
        except pydantic.ValidationError as error:
            problem = error
    raise UnreadableError(explain(problem))


def _find_object(text: str, keys: Iterable[str]) -> str:
    """Return the first object with one of these keys, or else the first object."""
    decoder = json.JSONDecoder()
    first, problem, position = None, "it holds no JSON object", 0
    for _ in range(_MAX_OBJECTS):
        if (start := _OBJECT_START.search(text, position)) is None:
            break
        try:
            found, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            # Stop here: an object further on may be a mere part of this broken one.
            problem = f"it is not valid JSON ({getattr(error, 'msg', 'too deep or too long')})"
            first = None
            break
        if is_deeper(found, MAX_VALUE_DEPTH):
            raise UnreadableError(f"it nests over {MAX_VALUE_DEPTH} levels deep")
        if found.keys() & keys:
            return text[start.start() : position]
        first = first or text[start.start() : position]
    if first is None:
        raise UnreadableError(problem)
    return first
