"""The passages of some documents under one index, and their ranking for a query."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dspy.utils.lazy_import import require

from stratagem.runtime.core.text import words
from stratagem.runtime.retrieval.index import Index, json_to_array, terms
from stratagem.runtime.retrieval.loaders import Document
from stratagem.runtime.retrieval.vectors import Embedder, embed
from stratagem.signatures.rag import Passage

np = require("numpy")

_EMBEDDING_BATCH = 256
_QUALIFIER = re.compile(r"\s*[(（][^()（）]*[)）]$")  # As in "Mercury (planet)".
_MAX_TITLE_WORDS = 12
# As shares of the best score. These three were chosen on training rows of HotpotQA and SQuAD.
_TITLE_BONUS, _LINK_BONUS, _OVERLAP_PENALTY = 0.3, 0.3, 0.8
_FIRST_HOPS, _MIN_SECOND_HOPS = 5, 8


@dataclass(frozen=True)
class Corpus:
    """It never changes, so that an update can't disturb a search in another thread.

    Attributes:
        starts: For each document, the position of its first passage. The total comes last.
    """

    documents: Sequence[Document]
    starts: Any
    lexical: Index
    dense: Index | None

    @classmethod
    def build(
        cls, documents: Sequence[Document], embedder: Embedder | None, earlier: "Corpus | None"
    ) -> Self:
        """Index the documents. Passages that `earlier` holds are not embedded again."""
        passages = _passages(documents)
        # The title counts twice.
        lexical, dense = Index([f"{each.title} {each}" for each in passages]), None
        if embedder:
            texts, known = list(map(str, passages)), {}
            if earlier and earlier.dense:
                rows = earlier.dense.to_arrays()["vectors"]
                known = dict(zip(map(str, _passages(earlier.documents)), rows, strict=True))
            missing = [text for text in dict.fromkeys(texts) if text not in known]
            for at in range(0, len(missing), _EMBEDDING_BATCH):
                batch = missing[at : at + _EMBEDDING_BATCH]
                known.update(zip(batch, embed(_for(embedder, "passages"), batch), strict=True))
            vectors = np.array([known[text] for text in texts])
            dense = Index.from_arrays({"vectors": vectors}, len(texts), _for(embedder, "queries"))
        return cls(documents, _starts(documents), lexical, dense)

    def to_arrays(self) -> dict[str, Any]:
        dense = self.dense.to_arrays() if self.dense else {}
        return {"documents": json_to_array(self.documents), **self.lexical.to_arrays(), **dense}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], embedder: Embedder | None) -> Self:
        documents = list(map(Document._make, json.loads(arrays["documents"].tobytes())))
        size = int((starts := _starts(documents))[-1])
        dense = Index.from_arrays(arrays, size, _for(embedder, "queries")) if embedder else None
        return cls(documents, starts, Index.from_arrays(arrays, size), dense)

    def search(self, query: str, k: int, mix: float, hops: int) -> list[Passage]:
        """Return the best passages. Those with a score of 0 don't match, and are left out."""
        if not query.strip():
            return []
        mix = mix if self.dense else 0
        weight = (1 - mix) / (sum(map(self.lexical.idf, found := terms(query))) or 1)
        scores = self.lexical.scores(query) * np.float32(weight if found else 0)
        if self.dense and mix:
            scores += mix * np.maximum(self.dense.scores(query), 0)
        best = scores.max()
        for named in self._named_in(query):
            scores[named] += _TITLE_BONUS * best
        top = _top(scores, k) if hops == 1 else self._best_pairs(query, scores, weight, best, k)
        return [replace(self._passage(at), score=float(scores[at])) for at in top]

    def widen(self, passage: Passage, size: int) -> Passage:
        if (document := self._by_source.get(passage.source)) is None:
            return passage
        start, end = passage.start, passage.end
        if document.text[start:end] != passage.text:  # It has been updated since.
            return passage
        around = [span for span in document.spans if span[2] == passage.heading]
        for first, last, _ in sorted(around, key=lambda span: abs(span[0] - passage.start - 1)):
            if max(end, last) - min(start, first) <= size:
                start, end = min(start, first), max(end, last)
        return replace(passage, text=document.text[start:end], start=start)

    def _best_pairs(self, query: str, scores: Any, weight: float, best: float, k: int) -> list[int]:
        """Rank pairs. The second passage adds terms that the first lacks, or is named in it."""
        pairs: list[tuple[float, int, int]] = []
        for first in _top(scores, _FIRST_HOPS):
            shared = self.lexical.scores(query, capped_by=first)
            added = scores - _OVERLAP_PENALTY * weight * shared
            for named in self._named_in(self._passage(first).text):
                if not named.start <= first < named.stop:
                    added[named] += _LINK_BONUS * best
            added[first] = 0
            seconds = _top(added, max(k, _MIN_SECOND_HOPS))
            pairs += [(scores[first] + added[at], first, at) for at in [*seconds, first]]
        pairs.sort(key=lambda pair: -pair[0])
        in_order = (at for _, *pair in pairs for at in sorted(pair, key=lambda at: -scores[at]))
        return list(dict.fromkeys(in_order))[:k]

    def _named_in(self, text: str) -> list[slice]:
        """Return the passages of each document whose title stands in the text, outside a longer."""
        found, named, covered = words(text), dict[int, None](), 0
        for start in range(len(found)):
            for end in range(min(len(found), start + _MAX_TITLE_WORDS), max(start, covered), -1):
                title = " ".join(found[start:end])
                if title in self._by_title and terms(title):
                    named |= dict.fromkeys(self._by_title[title])
                    covered = end
                    break
        return [slice(self.starts[at], self.starts[at + 1]) for at in named]

    @functools.cached_property
    def _by_title(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for at, document in enumerate(self.documents):
            if document.title:
                found[" ".join(words(_QUALIFIER.sub("", document.title)))].append(at)
        return dict(found)

    @functools.cached_property
    def _by_source(self) -> dict[str, Document]:
        return {document.source: document for document in self.documents}

    def _passage(self, position: int) -> Passage:
        at = int(self.starts.searchsorted(position, side="right")) - 1
        return _passage(self.documents[at], *self.documents[at].spans[position - self.starts[at]])


def _for(embedder: Embedder, kind: str) -> Embedder:
    """Some models take a prefix before queries, and another before passages."""
    return getattr(embedder, f"for_{kind}", embedder)


def _passage(document: Document, start: int, end: int, heading: str) -> Passage:
    return Passage(document.text[start:end], document.source, start, 0.0, document.title, heading)


def _passages(documents: Sequence[Document]) -> list[Passage]:
    return [_passage(document, *span) for document in documents for span in document.spans]


def _starts(documents: Sequence[Document]) -> Any:
    return np.cumsum([0, *(len(document.spans) for document in documents)])


def _top(scores: Any, k: int) -> list[int]:
    """Return the positions of the `k` highest positive scores. Ties keep their order."""
    positions = np.flatnonzero(scores > 0)
    if len(positions) > k:
        matched = scores[positions]
        positions = positions[matched >= np.partition(matched, -k)[-k]]
    return list(positions[(-scores[positions]).argsort(kind="stable")[:k]].tolist())
