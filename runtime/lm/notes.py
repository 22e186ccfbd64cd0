"""Notes: further inputs for every predictor in a block, such as the lessons of earlier attempts.

They are added where the adapter is called, so they reach modules that know nothing of them.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import dspy

from stratagem.runtime.core.context import Context, current, using
from stratagem.runtime.core.task import unused_name
from stratagem.signatures.turns import Turn


def noting(notes: Mapping[str, Sequence[str]]) -> AbstractContextManager[None]:
    context = current()
    merged = dict(context.notes)
    for name, texts in notes.items():
        if texts:
            merged[name] = [*merged.get(name, ()), *texts]
    return using(context.but(notes=merged))


def with_media_for(fields: Mapping[str, Any], media: Sequence[Any]) -> Context:
    """Return the context for a role's call, with the media that its turns don't show."""
    if not media:
        return current()
    turns = [item for value in fields.values() if isinstance(value, list) for item in value]
    shown = [item for turn in turns if isinstance(turn, Turn) for item in turn.media]
    return current().but(media=[item for item in media if item not in shown])


def with_notes(signature: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    context = current()
    further: list[tuple[str, Any, Any]] = [(k, v, list[str]) for k, v in context.notes.items()]
    if context.media:
        further.append(("from_tools", list(context.media), list[type(context.media[0])]))  # type: ignore[misc]
    for name, value, annotation in further:
        shown = unused_name(name, signature.fields)
        signature, inputs = _extended(signature, shown, annotation), {**inputs, shown: value}
    return signature, inputs


@functools.lru_cache(maxsize=256)
def _extended(signature: Any, name: str, annotation: Any) -> Any:
    return signature.append(name, dspy.InputField(), type_=annotation)
