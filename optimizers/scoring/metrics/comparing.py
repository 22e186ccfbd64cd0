"""Which values a metric compares, and when two of them are the same."""

import contextlib
import enum
import functools
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import dspy
import pydantic

from stratagem.runtime.common.errors import InputError
from stratagem.runtime.common.text import as_text, plain_answer
from stratagem.runtime.common.values import (
    comparison_key,
    declared_fields,
    fields_of,
    is_list_of_labels,
    is_record,
    written_keys,
)

COLLECTIONS = (list, tuple, set, frozenset)


def pairs(example: dspy.Example, prediction: dspy.Prediction) -> dict[str, tuple[Any, Any]]:
    """The expected and the given value of each field that both have."""
    labels = example.labels().keys()
    shared = [name for name in labels if name in prediction]
    if not shared:
        raise InputError(
            f"The examples label {labels}, but the program gives {prediction.keys()}. "
            "Name the label as in the signature."
        )
    # A worked rationale beside the answer is material for demos, not something to match.
    scored = [name for name in shared if name != "reasoning"] or shared
    return {name: (example[name], prediction[name]) for name in scored}


def has_fields(value: Any) -> bool:
    return is_record(value) or isinstance(value, Mapping)


def paired_fields(gold: Any, given: Any) -> dict[str, tuple[Any, Any]]:
    """Of two records or dicts, by attribute name. What one of them lacks is None."""
    records = list(filter(is_record, (gold, given)))
    names = {key: name for record in records for name, key in written_keys(record).items()}
    kinds = {k: f.annotation for each in records for k, f in declared_fields(type(each)).items()}

    def by_name(value: Any) -> dict[str, Any]:
        if is_record(value):
            found = fields_of(value)
        else:
            found = {names.get(key, as_text(key)): item for key, item in (value or {}).items()}
        return {
            name: sorted(item, key=comparison_key)
            if isinstance(item, list) and is_list_of_labels(kinds.get(name))
            else item
            for name, item in found.items()
        }

    expected, found = by_name(gold), by_name(given)
    return {name: (expected.get(name), found.get(name)) for name in expected | found}


def same(gold: Any, given: Any) -> bool:
    """As their types compare. Texts may differ in case, width, spacing and a closing full stop."""
    gold, given = _unwrapped(gold), _unwrapped(given)
    if has_fields(gold) and has_fields(given):
        return all(same(*pair) for pair in paired_fields(gold, given).values())
    if isinstance(gold, COLLECTIONS) and isinstance(given, COLLECTIONS):
        if isinstance(gold, set | frozenset) or isinstance(given, set | frozenset):
            return all(any(same(a, b) for b in given) for a in gold) and all(
                any(same(a, b) for a in gold) for b in given
            )
        return len(gold) == len(given) and all(map(same, gold, given))
    if not isinstance(gold, str) and gold == given:
        return True
    if kind := _kind_to_read_as(gold, given):
        read = _reader(kind).validate_python
        with contextlib.suppress(pydantic.ValidationError):
            return bool(read(gold) == read(given))
    return plain_answer(as_text(gold)) == plain_answer(as_text(given))


def _kind_to_read_as(gold: Any, given: Any) -> type | None:
    """A label for a number or a date may be given as text."""
    kinds = {type(gold), type(given)}
    if kinds & {int, float, Decimal} and bool not in kinds:
        return Decimal
    return next((kind for kind in (datetime, date, time, timedelta, UUID) if kind in kinds), None)


@functools.cache
def _reader(kind: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, pydantic.RootModel):
        return value.root
    return value.value if isinstance(value, enum.Enum) else value
