"""How similar inputs are to a program's training rows, and whether they have drifted."""

from collections.abc import Sequence
from typing import Any

import dspy
import numpy as np

from stratagem.runtime.core.media import with_media_named
from stratagem.runtime.core.parts import roles_of
from stratagem.runtime.core.task import signature_of
from stratagem.runtime.core.text import fold, text_of
from stratagem.runtime.retrieval.vectors import Embedder, embed

DRIFT_LEVEL = 0.02  # The false alarm rate of one test.
MIN_DRIFT_ROWS = 30
_MAX_CHARACTERS = 2000
_NEIGHBOURS = 3
_PERMUTATIONS = 499
_MIN_SIMILARITY = 0.02  # Keeps the logarithm finite.


def training_rows(program: dspy.Module) -> list[dict[str, Any]]:
    """Return the distinct task inputs among the demos of a program's predictors."""
    names = list(signature_of(program).input_fields)
    demos = (demo for role in roles_of(program).values() for demo in role.demos)
    rows = ({name: demo[name] for name in names if name in demo} for demo in demos)
    return list({_text(row, names): row for row in rows if row}.values())


def embedder_of(program: dspy.Module) -> Embedder | None:
    embedders = (getattr(role, "embedder", None) for role in roles_of(program).values())
    return next(filter(None, embedders), None)


def unit_vectors(rows: Sequence[Any], names: Sequence[str], embedder: Embedder | None) -> Any:
    """Return the rows' embeddings, or else their sparse TF-IDF vectors of character n-grams."""
    texts = [_text(row, names)[:_MAX_CHARACTERS].strip() or "-" for row in rows]
    if embedder:
        return embed(embedder, texts)
    from sklearn.feature_extraction.text import TfidfVectorizer

    ngrams = {"analyzer": "char_wb", "ngram_range": (2, 5), "sublinear_tf": True}
    return TfidfVectorizer(**ngrams, preprocessor=fold, dtype=np.float32).fit_transform(texts)


def drift_p_value(
    reference: Sequence[Any],
    recent: Sequence[Any],
    names: Sequence[str],
    embedder: Embedder | None = None,
) -> float:
    """Test whether recent inputs lie further from the reference than its rows do from each other.

    The statistic is the difference in mean log similarity to the nearest reference rows, and the
    p-value is that of a permutation test. It responds to new kinds of input, and hardly to a new
    mix of the known kinds. The rows of each set must be free of near-duplicates.
    """
    from sklearn.metrics.pairwise import linear_kernel

    similarities = linear_kernel(unit_vectors([*reference, *recent], names, embedder))
    np.fill_diagonal(similarities, 0)

    def statistic(is_reference: Any) -> float:
        nearest = np.partition(similarities[:, is_reference], -_NEIGHBOURS)[:, -_NEIGHBOURS:]
        closeness = np.log(nearest.mean(axis=1).clip(0) + _MIN_SIMILARITY)
        return float(closeness[is_reference].mean() - closeness[~is_reference].mean())

    sides, generator = np.arange(len(similarities)) < len(reference), np.random.default_rng(0)
    observed = statistic(sides)
    extreme = sum(statistic(generator.permutation(sides)) >= observed for _ in range(_PERMUTATIONS))
    return (extreme + 1) / (_PERMUTATIONS + 1)


def _text(row: Any, names: Sequence[str]) -> str:
    values = (with_media_named(row.get(name), []) for name in names)
    return "\n".join(text_of(value) for value in values if value is not None)
