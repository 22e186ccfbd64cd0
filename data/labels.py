"""Labels: recognizing a closed set, normalizing spellings, and warning of likely mistakes."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from stratagem.data.cells import is_list, text_labels
from stratagem.data.columns import Table
from stratagem.data.formats import TypedCell
from stratagem.runtime.core.task import label_set
from stratagem.runtime.core.text import answer_key, plain_answer, text_of

logger = logging.getLogger(__name__)

MAX_LABELS = 10_000
MAX_LABELS_WITH_TYPOS = 100
MAX_SINGLETON_SHARE = 0.1
MAX_LISTED = 5


def closed_set(values: Sequence[str]) -> list[str] | None:
    """Return the distinct values if a new row is unlikely to add another, and None otherwise.

    That probability is estimated by the share of values that occur once (Good-Turing).
    """
    counts = Counter(values)
    singletons = sum(count == 1 for count in counts.values())
    if 2 <= len(counts) <= MAX_LABELS and singletons <= MAX_SINGLETON_SHARE * len(values):
        return sorted(counts)
    return None


def label_key(label: str) -> str:
    """Normalize a label by removing case and surrounding spaces."""
    return label.strip().casefold()


def normalize_labels(table: Table, name: str, field: FieldInfo) -> None:
    """Replace spelling variants of a label with the declared or the most frequent one."""
    if (declared := text_labels(field)) is None:
        return
    cells = table.columns[name]
    if is_list(field):
        labels = [item for cell in cells if isinstance(cell, list) for item in cell]
    else:
        known = set(map(_spelling_key, declared))
        labels = cells = [
            c.text if type(c) is TypedCell and (not known or _spelling_key(c.text) in known) else c
            for c in cells
        ]
    counts = Counter([label for label in labels if isinstance(label, str) and label.strip()])
    keys = {label: _spelling_key(label) for label in counts}
    spellings: dict[str, str] = {}
    if declared:
        uses = Counter(map(_spelling_key, declared))
        spellings = {
            _spelling_key(label): label for label in declared if uses[_spelling_key(label)] == 1
        }
    elif _are_labels(list(map(keys.__getitem__, counts.elements()))):
        stripped = Counter[str]()
        for label, count in counts.items():
            stripped[label.strip()] += count
        spellings = {_spelling_key(label): label for label, _ in reversed(stripped.most_common())}
    changes = {old: new for old, key in keys.items() if (new := spellings.get(key, old)) != old}

    def replace(cell: Any) -> Any:
        return changes.get(cell, cell) if isinstance(cell, str) else cell

    if changes:
        cells = [
            list(map(replace, c)) if is_list(field) and isinstance(c, list) else replace(c)
            for c in cells
        ]
        pairs = summarize([f"{old!r} as {new!r}" for old, new in changes.items()])
        logger.warning("%s: in %r, reading %s.", table.source, name, pairs)
    table.columns[name] = cells


def warn_of_label_issues(
    table: Table, indices: Sequence[int], columns: Mapping[str, Sequence[Any]], task: Any
) -> None:
    """Warn of repeated inputs with different outputs, and of labels with only one example.

    `columns` holds the parsed values of the table's rows at `indices`.
    """
    inputs = [map(label_key, _as_texts(columns[name])) for name in task.input_fields]
    previous: dict[Any, int] = {}
    conflicts = []
    for row, key in enumerate(zip(*inputs, strict=True) if len(inputs) > 1 else inputs[0]):
        other, previous[key] = previous.get(key), row
        if other is not None and any(
            _differ(columns[name][row], columns[name][other]) for name in task.output_fields
        ):
            conflicts.append(f"{table.position(indices[other])} and {table.position(indices[row])}")
    if conflicts:
        message = "%s has different outputs for the same input, on %s. Both rows are read."
        logger.warning(message, table.source, summarize(conflicts))
    for name, field in task.output_fields.items():
        if not (label_set(field) or field.annotation is str):
            continue
        counts = Counter(labels := _as_texts(columns[name]))
        if 1 in counts.values() and (label_set(field) or _are_labels(labels)):
            pairs = zip(labels, indices, strict=True)
            rare = [f"{label!r} ({table.position(i)})" for label, i in pairs if counts[label] == 1]
            message = "%s has only one example of %s. Check the spelling, or add more."
            logger.warning(message, table.source, summarize(rare))


def summarize(items: Sequence[str]) -> str:
    """Join the first few items, and count the rest."""
    listed, more = "; ".join(items[:MAX_LISTED]), len(items) - MAX_LISTED
    return f"{listed}; and {more} more" if more > 0 else listed


def _spelling_key(label: str) -> str:
    return plain_answer(label) or label.strip()


def _are_labels(values: Sequence[str]) -> bool:
    """A looser test than `closed_set`, which a few typos would fail in a short file."""
    are_few = len(set(values)) <= min(0.7 * len(values), MAX_LABELS_WITH_TYPOS)
    return are_few or (len(values) > MAX_LABELS_WITH_TYPOS and closed_set(values) is not None)


def _as_texts(values: Sequence[Any]) -> list[str]:
    return [
        v if type(v) is str else str(v) if type(v) in (int, float) else text_of(v) for v in values
    ]


def _differ(first: Any, second: Any) -> bool:
    return bool(first != second) and answer_key(text_of(first)) != answer_key(text_of(second))
