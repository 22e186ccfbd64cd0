"""Finding rows that repeat one another with small changes, in near-linear time.

Two rows are near-duplicates if they have the same answer and share most of their words. Numbers
are ignored, since a copy often has another ticket number or date. Many similar rows with different
answers are a template: there the small differences are the task, so they are not ignored.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from stratagem.authoring import fold, words

T = TypeVar("T")
_Terms = frozenset[tuple[int, str]]  # Each word, with the position of the input that has it.

MIN_SIMILARITY = 0.7  # The Jaccard similarity of two rows' words, weighted by IDF.
_MIN_INPUT_SIMILARITY = 0.5  # For each input alone, so that a shared passage is not enough.
_MIN_WORDS = 3  # A shorter input, such as a name or an id, is not compared alone.
_MAX_WEIGHT = 3.0  # Without this cap, one typo would outweigh a sentence.
_BANDS, _BAND_SIZE = 24, 4  # MinHash then misses about 1 in 700 pairs at MIN_SIMILARITY.
_MIN_TEMPLATE_DISAGREEMENTS = 3  # Fewer may be labelling errors.
_MAX_SHARE = 0.1  # Within a template: of the rows in one group, and of copies that disagree.

_REPLY_PREFIX = re.compile(r"^(?:(?:re|fwd?|回复|答复|转发) ?: ?)+")
_CODE = re.compile(r"[a-z0-9]+(?:[-:./,][a-z0-9]+)*")
_DIGIT = re.compile(r"\d")


def group_rows(rows: Sequence[Sequence[str]], answers: Sequence[Hashable]) -> list[int]:
    """Return, for each row, the position of the first row in its group of near-duplicates.

    Args:
        rows: The text of each input of each row. Equal rows are one group, whatever their answers.
        answers: None stands for an unknown answer, which may be any.
    """
    terms = [_terms(row) for row in rows]
    groups = _buckets(range(len(rows)), lambda at: tuple(map(fold, rows[at])))
    for cluster in _similar({at: _without_numbers(own) for at, own in enumerate(terms)}):
        known = [answers[at] for at in cluster if answers[at] is not None]
        parts = [cluster]
        if not known or _disagreements(known) >= _MIN_TEMPLATE_DISAGREEMENTS:
            parts = _copies_in_template({at: terms[at] for at in cluster}, answers)
        for part in parts:
            is_known = all(answers[at] is not None for at in part)
            groups += _buckets(part, answers.__getitem__) if is_known else [part]
    components = _Components(range(len(rows)))
    for group in groups:
        components.join(group)
    return [components.first(at) for at in range(len(rows))]


def _copies_in_template(terms: dict[int, _Terms], answers: Sequence[Hashable]) -> list[list[int]]:
    """Group by the loosest comparison under which the groups are small and agree on answers.

    A number that only one row has may be a ticket number. Any other is a part of the problem.
    """
    counts = Counter(term for own in terms.values() for term in own)
    shared = {
        at: frozenset(term for term in own if counts[term] > 1 or not _DIGIT.search(term[1]))
        for at, own in terms.items()
    }
    for groups in (_similar(shared), _buckets(shared, shared.__getitem__)):
        known = ([answers[at] for at in group if answers[at] is not None] for group in groups)
        are_small = all(len(group) < _MAX_SHARE * len(answers) for group in groups)
        if are_small and sum(map(_disagreements, known)) <= _MAX_SHARE * (len(terms) - len(groups)):
            return groups
    return _buckets(terms, terms.__getitem__)


def _disagreements(answers: Sequence[Hashable]) -> int:
    return len(answers) - max(Counter(answers).values(), default=0)


def _terms(row: Sequence[str]) -> _Terms:
    """A date or an id, such as `ab-123`, is one term. So is a text without any word."""
    found = []
    for position, text in enumerate(row):
        plain = _REPLY_PREFIX.sub("", fold(text))
        numbers = [code for code in _CODE.findall(plain) if _DIGIT.search(code)]
        rest = _CODE.sub(lambda code: " " if _DIGIT.search(code[0]) else code[0], plain)
        found += [(position, term) for term in [*numbers, *words(rest)] or [plain]]
    return frozenset(found)


def _without_numbers(terms: _Terms) -> _Terms:
    """Numbers are kept where they are a third of the terms or more, as in a sum or a record."""
    kept = frozenset(term for term in terms if not _DIGIT.search(term[1]))
    return kept if 3 * len(kept) > 2 * len(terms) else terms


def _similar(terms: dict[int, _Terms]) -> list[list[int]]:
    """Return the connected components of the rows that reach `MIN_SIMILARITY`."""
    components, equal = _Components(terms), _buckets(terms, terms.__getitem__)
    for group in equal:
        components.join(group)
    unique = {group[0]: terms[group[0]] for group in equal if terms[group[0]]}
    counts = Counter(term for own in unique.values() for term in own)
    weights = {
        term: min(math.log((len(unique) + 1) / counts[term]), _MAX_WEIGHT)
        for term in sorted(counts)
    }
    for pair in set(_candidates(unique, weights)) if len(unique) > 1 else ():
        if _are_similar(unique[pair[0]], unique[pair[1]], weights):
            components.join(pair)
    return _buckets(terms, components.first)


def _candidates(
    terms: dict[int, _Terms], weights: dict[tuple[int, str], float]
) -> Iterator[tuple[int, int]]:
    """Yield neighbours in the buckets of a weighted MinHash, so at most `_BANDS` pairs a row."""
    columns = {term: at for at, term in enumerate(weights)}
    shape = len(weights), _BANDS * _BAND_SIZE
    draws = np.random.default_rng(0).standard_exponential(shape, dtype=np.float32)
    draws /= np.array([*weights.values()], dtype=np.float32)[:, None]
    hashes = np.array([draws[[columns[t] for t in own]].min(axis=0) for own in terms.values()])
    rows = np.array([*terms])
    for band in np.split(hashes, _BANDS, axis=1):
        order = np.lexsort(band.T)
        same = (band[order[:-1]] == band[order[1:]]).all(axis=1)
        yield from zip(rows[order[:-1]][same].tolist(), rows[order[1:]][same].tolist(), strict=True)


def _are_similar(one: _Terms, other: _Terms, weights: dict[tuple[int, str], float]) -> bool:
    def jaccard(a: _Terms, b: _Terms) -> float:
        return math.fsum(weights[t] for t in a & b) / math.fsum(weights[t] for t in a | b)

    if jaccard(one, other) < MIN_SIMILARITY:
        return False
    inputs = (
        [frozenset(term for term in own if term[0] == position) for own in (one, other)]
        for position in {position for position, _ in one}
    )
    return all(
        min(len(a), len(b)) < _MIN_WORDS or jaccard(a, b) >= _MIN_INPUT_SIMILARITY
        for a, b in inputs
    )


def _buckets(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


class _Components:
    """A union-find structure, in which each set is known by its smallest member."""

    def __init__(self, members: Iterable[int]) -> None:
        self._parents = {member: member for member in members}

    def first(self, member: int) -> int:
        while (parent := self._parents[member]) != member:
            self._parents[member] = member = self._parents[parent]
        return member

    def join(self, members: Iterable[int]) -> None:
        for pair in itertools.pairwise(members):
            low, high = sorted(map(self.first, pair))
            self._parents[high] = low
