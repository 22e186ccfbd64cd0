"""Detecting inputs that are unlike any training row.

An input is novel if its cosine similarity to the nearest prototype is below that of nearly all the
training rows, each measured without itself and its near-duplicates. With an embedder, a prototype
is a training row. With n-grams it is a label's centroid, which separates better there.
"""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from stratagem.authoring import group_rows
from stratagem.modules.classifying.features import Embedder, Ngrams, Texts, embeddings
from stratagem.modules.classifying.state import Novelty, packed

FALSE_ALARM_RATE = 0.07  # The share of inputs like the training rows that are taken for novel.
MIN_ROWS = 10  # Fewer can't show how far an ordinary input lies from the others.
_MAX_PROTOTYPES = 1000  # Beyond this, rows with the same label share one.
_MAX_CALIBRATION_ROWS = 1000
_ROUNDING = 0.005  # Storing the prototypes in 8 bits changes a similarity by less than this.


class NoveltyDetector:
    """Applies a saved `Novelty`. It needs no scikit-learn, and embeds no training row."""

    def __init__(self, novelty: Novelty, features: int, source: Embedder | Ngrams) -> None:
        content = novelty.prototype_bytes(features)
        self._prototypes = np.frombuffer(content, np.int8).reshape(features, novelty.count)
        squares = np.einsum("ij,ij->j", self._prototypes, self._prototypes, dtype=np.float32)
        self._lengths = np.maximum(np.sqrt(squares), 1)
        self._threshold, self._source = novelty.threshold, source

    def is_novel(self, row: Texts) -> bool:
        columns, values = _unit_vector(row, self._source)
        similarities = values @ self._prototypes[columns] / self._lengths
        return bool(similarities.max() < self._threshold)


def fit_novelty(
    rows: Sequence[Texts],
    targets: Sequence[Sequence[int]],
    table: Any,
    source: Embedder | Ngrams,
) -> Novelty | None:
    """Choose the prototypes and calibrate the threshold. Return None if there are too few rows.

    Args:
        rows: The training rows, without the labels' names and descriptions.
        targets: The labels of those rows, and then of the names and descriptions.
        table: The features for each of `targets`.
    """
    from scipy import sparse
    from sklearn.preprocessing import normalize

    answers = [tuple(target) for target in targets]
    groups = defaultdict(list)
    for at, first in enumerate(group_rows(rows, answers[: len(rows)])):
        groups[first, answers[at]].append(at)
    if len(groups) < MIN_ROWS or not table.shape[1]:
        return None
    members = [*groups.values(), *([at] for at in range(len(rows), len(targets)))]
    keys = _prototype_keys([answers[own[0]] for own in members], isinstance(source, Ngrams))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    owners = [numbers[key] for key, own in zip(keys, members, strict=True) for _ in own]
    positions = list(itertools.chain.from_iterable(members))
    table = normalize(table)
    sums = sparse.csr_matrix((np.ones(len(owners), np.float32), (owners, positions))) @ table
    sums = sums.toarray() if sparse.issparse(sums) else sums
    prototypes = np.ascontiguousarray(normalize(sums).T)

    def nearest_without(group: int) -> float:
        columns, values = _unit_vector(rows[members[group][0]], source)
        similarities, own = values @ prototypes[columns], numbers[keys[group]]
        rest = sums[own] - np.asarray(table[members[group]].sum(axis=0)).ravel()
        similarities[own] = values @ rest[columns] / max(float(np.linalg.norm(rest)), 0.01)
        return float(similarities.max())

    sample = random.Random(0).sample(range(len(groups)), min(len(groups), _MAX_CALIBRATION_ROWS))
    nearest = sorted(map(nearest_without, sample))
    rank = max(int(FALSE_ALARM_RATE * (len(nearest) + 1)), 1)  # As in conformal prediction.
    prototypes *= 127 / np.maximum(np.abs(prototypes).max(axis=0), 1e-12)
    return Novelty(
        threshold=round(nearest[rank - 1] - _ROUNDING, 4),
        count=len(numbers),
        prototypes=packed(prototypes.round().astype(np.int8).tobytes()),
    )


def _prototype_keys(answers: list[tuple[int, ...]], centroids: bool) -> list[Any]:
    """Return a key for each group of rows. Groups with the same key share a prototype."""
    if centroids:
        return [answer[:1] for answer in answers]
    share = min(_MAX_PROTOTYPES / len(answers), 1)
    seen, keys = Counter[tuple[int, ...]](), []
    for answer in answers:
        keys.append((answer[:1], int(seen[answer[:1]] * share)))
        seen[answer[:1]] += 1
    return keys


def _unit_vector(row: Texts, source: Embedder | Ngrams) -> tuple[Any, Any]:
    """Return its columns and their values. Unknown n-grams count towards its length."""
    columns: Any = slice(None)
    if isinstance(source, Ngrams):
        columns, values = source.of(row, count_unknown=True)
    else:
        values = embeddings(source, [row])[0]
    inputs = max(sum(bool(text.strip()) for text in row), 1)
    return columns, np.array(values, dtype=np.float32) / np.float32(inputs**0.5)
