"""Feature extraction: embeddings, or TF-IDF over character n-grams."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dspy
import numpy as np

from stratagem.authoring import embed, fold, readable

Embedder = Callable[[list[str]], Any]
Texts = tuple[str, ...]  # One for each of the task's inputs.

_LATIN_LENGTHS = range(2, 6)
_OTHER_LENGTHS = range(1, 4)  # A Chinese character says about as much as a word.


def texts_of(inputs: Any, names: Sequence[str]) -> Texts:
    """Return the text of each input. Media, such as images, give an empty text."""
    values = [inputs.get(name) for name in names]
    return tuple("" if value is None or _is_media(value) else readable(value) for value in values)


def embeddings(embedder: Embedder, rows: Sequence[Texts]) -> Any:
    """Return each row's concatenated input embeddings. An empty text has a zero vector."""
    texts = [text for row in rows for text in row]
    filled = [at for at, text in enumerate(texts) if text.strip()]
    vectors = embed(embedder, [texts[at] for at in filled] or ["-"])
    table = np.zeros((len(texts), vectors.shape[1]), dtype=np.float32)
    table[filled] = vectors[: len(filled)]
    return table.reshape(len(rows), -1)


def ngrams_in(text: str) -> list[str]:
    """Return the character n-grams of each word, padded with a space at either end."""
    found: list[str] = []
    for word in fold(text).split():
        padded = f" {word} "
        for length in _LATIN_LENGTHS if word.isascii() else _OTHER_LENGTHS:
            found += [padded[at : at + length] for at in range(len(padded) - length + 1)]
    return found


class Ngrams:
    """TF-IDF over a fixed vocabulary, implemented here so that inference needs no scikit-learn."""

    def __init__(self, frequencies: Sequence[Mapping[str, float]]) -> None:
        self._frequencies = frequencies
        self._columns: list[dict[str, int]] = []
        self._max_idf = [max(ngrams.values(), default=1.0) for ngrams in frequencies]
        self.size = 0
        for ngrams in frequencies:
            self._columns.append({ngram: self.size + at for at, ngram in enumerate(ngrams)})
            self.size += len(ngrams)

    def of(self, texts: Texts, *, count_unknown: bool = False) -> tuple[list[int], list[float]]:
        """Return the columns that are not zero, and their values.

        Args:
            count_unknown: Whether n-grams without a column count towards each input's length.
        """
        columns: list[int] = []
        values: list[float] = []
        inputs = zip(texts, self._frequencies, self._columns, self._max_idf, strict=True)
        for text, idf, column, max_idf in inputs:
            ngrams = ngrams_in(text)
            counts = Counter(ngram for ngram in ngrams if ngram in idf)
            own = [(1 + math.log(count)) * idf[ngram] for ngram, count in counts.items()]
            unknown = len(set(ngrams)) - len(counts) if count_unknown else 0
            length = math.hypot(*own, max_idf * math.sqrt(unknown)) or 1.0
            columns += [column[ngram] for ngram in counts]
            values += [value / length for value in own]
        return columns, values


def _is_media(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dspy.Type) and not isinstance(item.format(), str) for item in items)
