"""Choosing a role's demos for each input."""

import itertools
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import dspy

from stratagem.runtime.core.context import current
from stratagem.runtime.core.task import label_set
from stratagem.runtime.core.text import as_text, jsonable
from stratagem.runtime.retrieval.index import Index
from stratagem.runtime.retrieval.vectors import Embedder


class DemoIndex:
    """The index of a role's demos. It is rebuilt when an optimizer has replaced them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: list[Any] = []

    def select(
        self,
        demos: Sequence[Any],
        fields: Sequence[str],
        query: str,
        count: int,
        *,
        embedder: Embedder | None,
        covering: bool,
    ) -> list[Any]:
        """Return so many demos for the query. The nearest stands last, next to the input.

        Args:
            fields: Those of a demo that are compared with the query.
            covering: Whether to choose demos that together cover the query's words, by BM25.
        """
        embedder, held_out = None if covering else embedder, current().held_out
        with self._lock:
            source = [embedder, *demos]
            if list(map(id, source)) != list(map(id, self._source)):
                self._index = Index([text_in(each, fields) for each in demos], embedder, loose=True)
                self._source = source
            index = self._index

        def is_allowed(position: int) -> bool:
            return not (held_out and held_out.excludes(demos[position]))

        if covering:
            positions = index.covering(query, count, is_allowed)
        else:
            ranked = filter(is_allowed, (match.position for match in index.ranked(query)))
            positions = list(itertools.islice(ranked, count))
        return [demos[position] for position in reversed(positions)]

    def __reduce__(self) -> tuple[Any, ...]:
        return DemoIndex, ()


class Shortlist(NamedTuple):
    """An output's type with fewer labels, and those of them that no demo shows."""

    name: str
    type: Any
    unshown: tuple[Any, ...]


def shortlists(
    signature: type[dspy.Signature], nearest: Sequence[Any], pool: Sequence[Any]
) -> tuple[Shortlist, ...]:
    """Narrow each output's labels to those of the nearest demos, and those that no demo has."""
    found = []
    for name in single_labels(signature):
        shown, known = (_values(demos, name) for demos in (nearest, pool))
        declared = label_set(signature.output_fields[name])
        labels = tuple(each for each in declared if each in shown or each not in known)
        if labels:
            unshown = tuple(each for each in labels if each not in shown)
            found.append(Shortlist(name, Literal[labels], unshown))
    return tuple(found)


def _values(demos: Sequence[Any], name: str) -> list[Any]:
    values = (demo[name] for demo in demos if name in demo)
    return [jsonable(each) for each in {v for v in values if isinstance(v, Hashable)}]


def single_labels(signature: type[dspy.Signature]) -> list[str]:
    """Return the names of the outputs that are exactly one value of a `Literal`."""
    fields = signature.output_fields.items()
    return [k for k, field in fields if getattr(field.annotation, "__origin__", None) is Literal]


def text_in(values: Mapping[str, Any], names: Sequence[str]) -> str:
    return "\n".join(as_text(values[name]) for name in names if values.get(name) is not None)
