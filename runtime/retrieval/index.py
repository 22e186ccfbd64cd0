"""Ranking texts by their likeness to a query."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stratagem.runtime.core.text import words
from stratagem.runtime.retrieval.vectors import Embedder, embed

_PIECE = 4  # Characters.


class Match(NamedTuple):
    position: int
    score: float


class Index:
    """Texts under BM25, or under an embedder's cosine similarity.

    Args:
        loose: Whether BM25 matches pieces of words. A few short texts share few whole ones.
    """

    def __init__(
        self, texts: Sequence[str], embedder: Embedder | None = None, *, loose: bool = False
    ) -> None:
        self._embedder, self._loose = embedder, loose
        if embedder:
            self._vectors = embed(embedder, texts)
        else:
            import bm25s

            self._bm25 = bm25s.BM25()
            self._bm25.index([_terms(text, loose) for text in texts], show_progress=False)

    def ranked(self, query: str) -> list[Match]:
        """The best first. Ties keep the texts' order."""
        if self._embedder:
            scores = self._vectors @ embed(self._embedder, [query])[0]
        else:
            scores = self._bm25.get_scores(_terms(query, self._loose))
        return [Match(int(at), float(scores[at])) for at in (-scores).argsort(kind="stable")]


def _terms(text: str, loose: bool) -> list[str]:
    """Words or their pieces, and pairs of characters, which stand in for Chinese words."""
    found = words(text)
    pairs = [
        first + second
        for first, second in itertools.pairwise(found)
        if len(first + second) == 2 and not (first + second).isascii()
    ]
    if loose:
        found = [piece for word in found for piece in _pieces(f" {word} ")]
    return [*found, *pairs] or [" "]


def _pieces(word: str) -> list[str]:
    return [word[at : at + _PIECE] for at in range(max(len(word) - _PIECE + 1, 1))]
