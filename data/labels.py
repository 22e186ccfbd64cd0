"""Telling a classification task by its examples, and checking their labels."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic.fields import FieldInfo

from stratagem.runtime.common.task import label_set
from stratagem.runtime.common.text import answer_key, fold, text_of

logger = logging.getLogger(__name__)

_MOST_LABELS = 10_000
_MOST_LABELS_WITH_TYPOS = 100
_MOST_SEEN_ONCE = 0.1
_MOST_NAMED = 5


def closed_set(values: Sequence[str]) -> list[str] | None:
    """The distinct values, if a new row is unlikely to bring another.

    The share of rows whose value occurs once estimates that chance (Good and Turing).
    """
    counts = Counter(values)
    seen_once = sum(count == 1 for count in counts.values())
    if 2 <= len(counts) <= _MOST_LABELS and seen_once <= _MOST_SEEN_ONCE * len(values):
        return sorted(counts)
    return None


def label_key(label: str) -> str:
    return label.strip().casefold()


def merge_spellings(file: str, rows: Sequence[dict[str, Any]], name: str, field: FieldInfo) -> None:
    """Give labels that differ only in case or outer spaces the declared or the commonest form."""
    cells = [row[name] for row in rows if isinstance(row.get(name), str) and row[name].strip()]
    forms = [label for label in label_set(field) if isinstance(label, str)]
    if field.annotation is str and _are_labels(list(map(label_key, cells))):
        counts = Counter(cell.strip() for cell in cells)
        forms = list({label_key(f): f for f, _ in reversed(counts.most_common())}.values())
    meant = defaultdict(list)
    for form in forms:
        meant[label_key(form)].append(form)
    merged = {}
    for row in rows if forms else ():
        cell = row.get(name)
        if isinstance(cell, str) and len(found := meant[label_key(cell)]) == 1 and cell != found[0]:
            merged[cell] = row[name] = found[0]
    if merged:
        pairs = some_of([f"{cell!r} as {form!r}" for cell, form in merged.items()])
        logger.warning("%s: in %r, reading %s.", file, name, pairs)


def report_doubts(
    file: str, places: Sequence[str], rows: Sequence[dict[str, Any]], task: Any
) -> None:
    """Warn of inputs that stand twice with different answers, and of labels that stand once."""
    first: dict[tuple[str, ...], int] = {}
    conflicts = []
    for at, row in enumerate(rows):
        other = first.setdefault(tuple(fold(text_of(row[name])) for name in task.input_fields), at)
        if other != at and any(
            answer_key(text_of(row[name])) != answer_key(text_of(rows[other][name]))
            for name in task.output_fields
        ):
            conflicts.append(f"{places[other]} and {places[at]}")
    if conflicts:
        logger.warning(
            "%s gives one input different answers, on %s. A search uses the first.",
            *(file, some_of(conflicts)),
        )
    for name, field in task.output_fields.items():
        labels = [text_of(row[name]) for row in rows]
        if label_set(field) or (field.annotation is str and _are_labels(labels)):
            counts = Counter(labels)
            if rare := [
                f"{v!r} ({p})" for v, p in zip(labels, places, strict=True) if counts[v] == 1
            ]:
                logger.warning(
                    "%s has only one example of %s. Check the spelling, or add some.",
                    *(file, some_of(rare)),
                )


def _are_labels(values: Sequence[str]) -> bool:
    """Looser than `closed_set`, which a few misspelt labels would fail in a short file."""
    are_few = len(set(values)) <= min(0.7 * len(values), _MOST_LABELS_WITH_TYPOS)
    return are_few or (len(values) > _MOST_LABELS_WITH_TYPOS and closed_set(values) is not None)


def some_of(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    named = "; ".join(items[:_MOST_NAMED])
    return f"{named}; and {more} more" if more > 0 else named
