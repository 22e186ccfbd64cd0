"""Notes: further inputs for every predictor in a block, such as the lessons of earlier attempts.

They are added where the adapter is called, so they reach modules that know nothing of them.
"""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import dspy

from stratagem.runtime.common.task import unused_name
from stratagem.runtime.context.context import current, using


def noting(notes: Mapping[str, Sequence[str]]) -> AbstractContextManager[None]:
    context = current()
    merged = dict(context.notes)
    for name, texts in notes.items():
        if texts:
            merged[name] = [*merged.get(name, ()), *texts]
    return using(context.but(notes=merged))


def with_notes(signature: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    for name, texts in current().notes.items():
        shown = unused_name(name, signature.fields)
        signature, inputs = _extended(signature, shown), {**inputs, shown: texts}
    return signature, inputs


@functools.lru_cache(maxsize=256)
def _extended(signature: Any, name: str) -> Any:
    return signature.append(name, dspy.InputField(), type_=list[str])
