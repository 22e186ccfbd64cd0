"""Values as text, and text as words."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping
from typing import Any

import dspy
import pydantic_core
import regex

from stratagem.runtime.core.errors import InputError

# Scripts that are written without spaces count one word to a character.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
WORD = regex.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_CUT = " [… cut]"


def jsonable(value: Any) -> Any:
    """Return the value as plain JSON data, the same in every process."""
    if isinstance(value, str):
        return value if type(value) is str else pydantic_core.to_jsonable_python(value)
    if isinstance(value, Mapping | dspy.Example):
        data = {key: jsonable(item) for key, item in dict(value).items()}
    elif isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    elif isinstance(value, set | frozenset):
        return sorted(map(jsonable, value), key=as_text)
    else:
        data = value
    try:
        return pydantic_core.to_jsonable_python(data, inf_nan_mode="strings")
    except (pydantic_core.PydanticSerializationError, UnicodeError, TypeError):
        raise InputError(
            f"A value of type {type(value).__name__} can't be written as JSON. "
            "Pass text, numbers, lists, dicts, dataclasses or pydantic models."
        ) from None


def is_data(value: Any) -> bool:
    """True if the value is JSON data as it stands."""
    if isinstance(value, list | tuple):
        return all(map(is_data, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_data(item) for key, item in value.items())
    return value is None or isinstance(value, str | int | float)


def as_text(value: Any) -> str:
    data = jsonable(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def text_of(value: Any) -> str:
    """Return any value at all, such as a tool's result, as text that a server will take."""
    try:
        text = as_text(value)
    except (InputError, RecursionError):
        text = str(value)
    return text.encode(errors="replace").decode()


def bulleted(items: list[str]) -> str:
    """Return a bulleted list, with continuation lines indented."""
    return "\n".join("- " + "\n  ".join(item.splitlines()) for item in items)


def observed(results: list[str]) -> str:
    """Return the message that gives a model the results of a turn's tool calls."""
    return f"Result: {results[0]}" if len(results) == 1 else f"Results:\n{bulleted(results)}"


def each_observed(response: str, count: int) -> list[str]:
    """Split a message from `observed` into its results. Truncated ones are marked."""
    if count == 1:
        return [response.removeprefix("Result: ")]
    items = response.removeprefix("Results:\n- ").split("\n- ", count - 1)
    return [item.replace("\n  ", "\n") for item in items] + [_CUT.strip()] * (count - len(items))


def digest(*parts: Any) -> str:
    """Return a hash of these values that is the same in every process."""
    text = json.dumps(parts, sort_keys=True, default=text_of)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def fields_text(fields: Mapping[str, Any]) -> str:
    """Return fields as text: a single value alone, or else a line for each."""
    fields = dict(fields)
    if len(fields) == 1:
        return as_text(*fields.values())
    return "\n".join(f"{name}: {text_of(value)}" for name, value in fields.items())


def readable(value: Any, limit: int | None = None) -> str:
    """Return any value as text for a model, cut to at most `limit` characters.

    Text stays as it is, a prediction or an example gives its fields, and all else is JSON.
    """
    text = fields_text(value) if isinstance(value, dspy.Example) else text_of(value)
    return text if limit is None else shorten(text, limit)


def shorten(text: str, most: int) -> str:
    """Truncate the text to `most` characters, with a mark at the cut."""
    return text if len(text) <= most else f"{text[: max(most - len(_CUT), 0)]}{_CUT}"


def fold(text: str) -> str:
    """Normalize the text's case, character width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def plain_answer(text: str) -> str:
    """Normalize an answer as `fold` does, and strip its final full stop."""
    return fold(text).rstrip(".。")


def answer_key(value: Any) -> str:
    """Return a key that is equal for answers that differ only as `plain_answer` allows."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(child) for key, child in item.items()}
        if isinstance(item, list):
            return list(map(plain, item))
        if isinstance(item, float) and item.is_integer():
            return int(item)
        return plain_answer(item) if isinstance(item, str) else item

    return json.dumps(plain(jsonable(value)), sort_keys=True)


def words(text: str) -> list[str]:
    """Return the folded words of a text. A Chinese character is a word."""
    found: list[str] = WORD.findall(fold(text))
    return found
