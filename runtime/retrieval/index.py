"""Ranking texts by their similarity to a query."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from dspy.utils.lazy_import import require

from stratagem.runtime.core.text import words
from stratagem.runtime.retrieval.vectors import Embedder, embed

np = require("numpy")

_NGRAM = 4  # Characters.
_ACRONYM = re.compile(r"\b[A-Z]{2,3}\b")  # IT and WHO are no stop words.
_MORE_STOP_WORDS = frozenset({"could", "many", "much", "would", *"的了是吗呢什么谁哪怎"})
_POSTINGS = ("data", "indices", "indptr")  # A sparse matrix with a column for each term.


class Match(NamedTuple):
    position: int
    score: float


class Index:
    """Texts under BM25, or under an embedder's cosine similarity.

    Args:
        loose: Whether BM25 matches character n-grams, and not the stems of words. A few short
            texts share few whole words.
    """

    def __init__(
        self, texts: Sequence[str], embedder: Embedder | None = None, *, loose: bool = False
    ) -> None:
        self._embedder, self._loose, self._size = embedder, loose, len(texts)
        if embedder:
            self._arrays = {"vectors": embed(embedder, texts)}
        else:
            import bm25s

            bm25, listed = bm25s.BM25(), [self._terms(text) for text in texts]
            bm25.index(listed, create_empty_token=False, show_progress=False)
            self._arrays = {name: bm25.scores[name] for name in _POSTINGS}
            self._columns: dict[str, int] = bm25.vocab_dict

    def ranked(self, query: str) -> list[Match]:
        """Return every text, the best first. Ties keep the texts' order."""
        scores = self.scores(query)
        return [Match(int(at), float(scores[at])) for at in (-scores).argsort(kind="stable")]

    def scores(self, query: str, *, capped_by: int | None = None) -> Any:
        """Return an array with the score of each text.

        Args:
            capped_by: For BM25, the position of a text. No term then counts for more than it does
                there, which leaves the part of each score that the two texts share.
        """
        if self._embedder:
            return self._arrays["vectors"] @ embed(self._embedder, [query])[0]
        scores = np.zeros(self._size, dtype=np.float32)
        for term in self._terms(query):
            positions, weights = self._postings(term)
            if capped_by is not None:
                weights = np.minimum(weights, weights[positions == capped_by].sum())
            np.add.at(scores, positions, weights)
        return scores

    def covering(self, query: str, count: int, is_allowed: Callable[[int], bool]) -> list[int]:
        """Choose texts greedily, each for the BM25 weight of the query's terms that it adds.

        Once nothing is added, covering starts over (Gupta et al., arXiv 2305.14907).
        """
        postings = [self._postings(term) for term in dict.fromkeys(self._terms(query))]
        covered, is_open = np.zeros(len(postings)), np.ones(self._size, dtype=bool)
        chosen: list[int] = []
        while len(chosen) < count and is_open.any():
            gains = np.zeros(self._size)
            for (positions, weights), level in zip(postings, covered, strict=True):
                gains[positions] += np.maximum(weights - level, 0)
            best = int(np.where(is_open, gains, -1).argmax())
            if not gains[best] and covered.any():
                covered[:] = 0
                continue
            is_open[best] = False
            if is_allowed(best):
                chosen.append(best)
                covered = np.maximum(covered, [w[at == best].sum() for at, w in postings])
        return chosen

    def idf(self, term: str) -> float:
        """Return a term's inverse document frequency, which is the most that BM25 scores it."""
        count = len(self._postings(term)[0])
        return math.log(1 + (self._size - count + 0.5) / (count + 0.5))

    def to_arrays(self) -> dict[str, Any]:
        """Return the index as NumPy arrays of numbers."""
        return self._arrays | ({} if self._embedder else {"columns": json_to_array(self._columns)})

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Any], size: int, embedder: Embedder | None = None
    ) -> Self:
        """Return the index of `size` texts that `to_arrays` gave."""
        index = cls.__new__(cls)
        index._embedder, index._loose, index._size = embedder, False, size
        index._arrays = {name: arrays[name] for name in (["vectors"] if embedder else _POSTINGS)}
        index._columns = {} if embedder else json.loads(arrays["columns"].tobytes())
        return index

    def _terms(self, text: str) -> list[str]:
        return (_loose_terms(text) if self._loose else terms(text)) or [" "]

    def _postings(self, term: str) -> tuple[Any, Any]:
        """Return the positions of the texts that hold a term, and its weight in each."""
        column, bounds = self._columns.get(term), self._arrays["indptr"]
        span = slice(0) if column is None else slice(bounds[column], bounds[column + 1])
        return self._arrays["indices"][span], self._arrays["data"][span]


def terms(text: str, *, bigrams: bool = True) -> list[str]:
    """Return the stems of a text's words without stop words, and its Chinese bigrams."""
    found = words(text)
    acronyms = [word for word in _ACRONYM.findall(text) if not _stem(word.lower())]
    return [*filter(None, map(_stem, found)), *acronyms, *(_bigrams(found) if bigrams else ())]


def json_to_array(value: Any) -> Any:
    return np.frombuffer(json.dumps(value, ensure_ascii=False).encode(), dtype=np.uint8)


def _loose_terms(text: str) -> list[str]:
    """Saved programs pick their nearest demos by these, so they must not change."""
    found = words(text)
    ngrams = [
        word[at : at + _NGRAM]
        for word in (f" {each} " for each in found)
        for at in range(max(len(word) - _NGRAM + 1, 1))
    ]
    return [*ngrams, *_bigrams(found)]


def _bigrams(found: list[str]) -> list[str]:
    """Return the pairs of characters, which stand in for the words of Chinese."""
    return [
        pair for a, b in itertools.pairwise(found) if len(pair := a + b) == 2 and not pair.isascii()
    ]


@functools.lru_cache(maxsize=2**17)
def _stem(word: str) -> str:
    """Return the word's stem, or "" for a stop word."""
    from bm25s.stopwords import STOPWORDS_EN_PLUS
    from Stemmer import Stemmer

    if word in STOPWORDS_EN_PLUS or word in _MORE_STOP_WORDS:
        return ""
    return str(Stemmer("english", 0).stemWord(word))  # Threads can't share a stemmer.
