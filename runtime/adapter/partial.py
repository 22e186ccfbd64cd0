"""Reading the texts of a reply that the model is still writing."""

import re
from typing import Any

import pydantic_core

from stratagem.runtime.adapter.reply import ReplyForm
from stratagem.runtime.adapter.thinking import may_open_thinking, without_thinking

_OBJECT_START = re.compile(r'\{\s*"')


def texts_so_far(form: ReplyForm, reply: str) -> dict[str, str]:
    """The outputs that are texts, and those of an answer within the reply."""
    text = without_thinking(reply).lstrip()
    if may_open_thinking(text):
        return {}
    if form.fenced and not text.startswith("{"):
        return form.fenced.read_so_far(text)
    if form.native and form.text_output and not text.startswith("{"):
        return {form.text_output: text.rstrip()}
    fields = _object_so_far(text)
    if isinstance(answer := fields.get(form.answer_field), dict):
        fields |= {name: answer[name] for name in form.answer_names if name in answer}
    return {name: value for name, value in fields.items() if isinstance(value, str)}


def _object_so_far(text: str) -> dict[str, Any]:
    """The parser leaves out an escape, or a pair of them, until it is whole."""
    if (start := _OBJECT_START.search(text)) is None:
        return {}
    try:
        fields: dict[str, Any] = pydantic_core.from_json(
            text[start.start() :].encode(errors="ignore"), allow_partial="trailing-strings"
        )
    except ValueError:
        return {}
    return fields
