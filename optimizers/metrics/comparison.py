"""Matching labels to outputs, and comparing their values."""

import contextlib
import difflib
import enum
import functools
import logging
import re
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import dspy
import pydantic

from stratagem.runtime.core.errors import InputError
from stratagem.runtime.core.text import as_text, fold, plain_answer
from stratagem.runtime.core.values import (
    comparison_key,
    declared_fields,
    fields_of,
    is_list_of_labels,
    is_record,
    written_keys,
)

logger = logging.getLogger(__name__)

COLLECTIONS = (list, tuple, set, frozenset)
_MIN_NAME_SIMILARITY = 0.8
_ID_WORDS = (["id"], ["idx"], ["index"], ["uuid"])


def named_outputs(example: dspy.Example, prediction: Any) -> dict[str, Any]:
    """Return the prediction's fields. A bare value, such as a string, is named as the one label."""
    if isinstance(prediction, Mapping | dspy.Example):
        return dict(prediction)
    labels = [name for name in example.labels().keys() if not _is_id(name)]  # noqa: SIM118
    return {labels[0] if len(labels) == 1 else "output": prediction}


def pairs(example: dspy.Example, prediction: Any) -> dict[str, tuple[Any, Any]]:
    """Return the label and the predicted value of each labelled output, by the output's name.

    Names may differ in case, spacing and punctuation. Raises InputError if no output has a label,
    or if a label seems meant for an output that would otherwise go unscored.
    """
    prediction = named_outputs(example, prediction)
    labels = _labels_to_score(tuple(example.labels().keys()), tuple(prediction.keys()))
    return {output: (example[label], prediction[output]) for output, label in labels.items()}


def reference_labels(example: dspy.Example, prediction: dspy.Prediction) -> dict[str, Any]:
    """Return the labels named like an output, or else all fields but the inputs and ids."""
    labels, outputs = dict(example.labels()), prediction.keys()
    matched = _match_names(labels, outputs)
    unmatched = [output for output in outputs if output not in matched]
    named = {
        label: value
        for label, value in labels.items()
        if label in matched.values() or any(_is_similar(label, output) for output in unmatched)
    }
    return named or {label: value for label, value in labels.items() if not _is_id(label)}


@functools.lru_cache(maxsize=1024)
def _labels_to_score(labels: tuple[str, ...], outputs: tuple[str, ...]) -> dict[str, str]:
    """Return each scored output's label. The cache also keeps the warning from repeating."""
    matched = _match_names(labels, outputs)
    if len(outputs) > 1:  # A labelled rationale is material for demos, and is not scored.
        matched.pop("reasoning", None)
    if not matched:
        raise InputError(
            f"The examples label {list(labels)}, but the program gives {list(outputs)}. "
            "Name the label as in the signature."
        )
    unused = [name for name in labels if name not in (*matched.values(), "reasoning")]
    unscored = [name for name in outputs if name not in (*matched, "reasoning")]
    for output in unscored:
        if label := next((name for name in unused if _is_similar(name, output)), None):
            raise InputError(
                f"The output {output!r} has no label, but the examples have a field {label!r}. "
                f"Rename that field to {output!r}, or remove it if it is not the label."
            )
    if unscored and not all(map(_is_id, unused)):
        logger.warning(
            "The outputs %s have no label and are not scored. If one of the fields %s is a "
            "label, give it its output's name.",
            unscored,
            unused,
        )
    return matched


def _match_names(keys: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return the key for each name: the same one, or else one that is spelled differently."""
    matched: dict[str, str] = {}
    for key in keys:
        alike = [n for n in names if n not in keys and _spelling(n) == _spelling(key)]
        for name in [key] if key in names else alike:
            if name in matched:
                raise InputError(
                    f"Both {matched[name]!r} and {key!r} could be the label of {name!r}. "
                    "Remove one of them."
                )
            matched[name] = key
    return matched


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def _spelling(name: str) -> str:
    return "".join(_words(name)) or name


def _is_id(name: str) -> bool:
    return _words(name)[-1:] in _ID_WORDS


def _is_similar(label: str, output: str) -> bool:
    """True for a misspelling, or for a name with words added, such as `gold_answer`."""
    if _is_id(label) != _is_id(output):
        return False
    first, second = set(_words(label)), set(_words(output))
    similarity = difflib.SequenceMatcher(None, _spelling(label), _spelling(output)).ratio()
    return first <= second or second <= first or similarity >= _MIN_NAME_SIMILARITY


def has_fields(value: Any) -> bool:
    return is_record(value) or isinstance(value, Mapping)


def paired_fields(gold: Any, given: Any) -> dict[str, tuple[Any, Any]]:
    """Pair the values of two records or dicts by attribute name. A missing value is None."""
    records = list(filter(is_record, (gold, given)))
    names = {key: name for record in records for name, key in written_keys(record).items()}
    attributes = {name for record in records for name in fields_of(record)}
    kinds = {k: f.annotation for each in records for k, f in declared_fields(type(each)).items()}

    def by_name(value: Any) -> dict[str, Any]:
        if is_record(value):
            found = fields_of(value)
        else:
            found = {names.get(key, as_text(key)): item for key, item in (value or {}).items()}
            respelled = {key: name for name, key in _match_names(found, attributes).items()}
            found = {respelled.get(key, key): item for key, item in found.items()}
        return {
            name: sorted(item, key=comparison_key)
            if isinstance(item, list) and is_list_of_labels(kinds.get(name))
            else item
            for name, item in found.items()
        }

    expected, found = by_name(gold), by_name(given)
    return {name: (expected.get(name), found.get(name)) for name in expected | found}


def same(gold: Any, given: Any) -> bool:
    """Compare by type. Text may differ in case, width, spacing and a final full stop."""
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
    if kind := _common_type(gold, given):
        read = _type_adapter(kind).validate_python
        with contextlib.suppress(pydantic.ValidationError):
            return bool(read(gold) == read(given))
    return plain_answer(as_text(gold)) == plain_answer(as_text(given))


def _common_type(gold: Any, given: Any) -> type | None:
    """Return the type to parse both values as, since a number or a date may be given as text."""
    kinds = {type(gold), type(given)}
    if kinds & {int, float, Decimal} and bool not in kinds:
        return Decimal
    return next((kind for kind in (datetime, date, time, timedelta, UUID) if kind in kinds), None)


@functools.cache
def _type_adapter(kind: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, pydantic.RootModel):
        return value.root
    return value.value if isinstance(value, enum.Enum) else value
