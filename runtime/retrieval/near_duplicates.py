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

from dspy.utils.lazy_import import require

from stratagem.runtime.core.text import fold, words

np = require("numpy")

T = TypeVar("T")
_Token = tuple[int, str]  # A word or a number, after the position of the input that has it.
_Terms = frozenset[_Token]

MIN_SIMILARITY = 0.7  # The Jaccard similarity of two rows' words, weighted by IDF.
_MIN_INPUT_SIMILARITY = 0.5  # For each input alone, so that a shared passage is not enough.
_MIN_WORDS = 3  # A shorter input, such as a name or an id, is not compared alone.
_MAX_WEIGHT = 3.0  # Without this cap, one typo would outweigh a sentence.
_BANDS, _BAND_SIZE = 24, 4  # MinHash then misses about 1 in 700 pairs at MIN_SIMILARITY.
_MIN_TEMPLATE_DISAGREEMENTS = 3  # Fewer may be labelling errors.
_MAX_SHARE = 0.1  # Within a template: of the rows in one group, and of copies that disagree.

_REPLY_PREFIX = re.compile(r"^(?:(?:re|fwd?|回复|答复|转发) ?: ?)+")
_CODE = re.compile(r"(?<![a-z])((?:[a-z]+-?)?\d[a-z\d]*(?:[-:./,][a-z]*\d[a-z\d]*)*)")
_DIGIT = re.compile(r"\d")


def group_rows(rows: Sequence[Sequence[str]], answers: Sequence[Hashable]) -> list[int]:
    """Return, for each row, the position of the first row in its group of near-duplicates.

    Args:
        rows: The text of each input of each row. Equal rows are one group, whatever their answers.
        answers: None stands for an unknown answer, which may be any.
    """
    tokens = [_tokens(row) for row in rows]
    groups = _buckets(range(len(rows)), lambda at: tuple(map(fold, rows[at])))
    for cluster in _similar({at: _bag_of_words(own) for at, own in enumerate(tokens)}):
        known = [answers[at] for at in cluster if answers[at] is not None]
        parts = [cluster]
        if not known or _disagreements(known) >= _MIN_TEMPLATE_DISAGREEMENTS:
            parts = _copies_in_template({at: tokens[at] for at in cluster}, answers)
        for part in parts:
            is_known = all(answers[at] is not None for at in part)
            groups += _buckets(part, answers.__getitem__) if is_known else [part]
    components = _Components(range(len(rows)))
    for group in groups:
        components.join(group)
    return [components.first(at) for at in range(len(rows))]


def _copies_in_template(
    tokens: dict[int, list[_Token]], answers: Sequence[Hashable]
) -> list[list[int]]:
    """Group by the loosest comparison under which the groups are small and agree on answers.

    Here the order of the words counts, and so do numbers. Only a number that no other row has may
    be a ticket number.
    """
    counts = Counter(token for own in tokens.values() for token in own)
    shared = {
        at: tuple(token for token in own if counts[token] > 1 or not _DIGIT.search(token[1]))
        for at, own in tokens.items()
    }
    pairs = {
        at: frozenset((b[0], f"{a[1]} {b[1]}") for a, b in itertools.pairwise(own))
        for at, own in shared.items()
    }
    for groups in (_similar(pairs), _buckets(shared, shared.__getitem__)):
        known = ([answers[at] for at in group if answers[at] is not None] for group in groups)
        are_small = all(len(group) < _MAX_SHARE * len(answers) for group in groups)
        copies = len(tokens) - len(groups)
        if are_small and sum(map(_disagreements, known)) <= _MAX_SHARE * copies:
            return groups
    return _buckets(tokens, lambda at: tuple(tokens[at]))


def _disagreements(answers: Sequence[Hashable]) -> int:
    return len(answers) - max(Counter(answers).values(), default=0)


def _tokens(row: Sequence[str]) -> list[_Token]:
    """A date or an id, such as `ab-123`, is one token. So is a text without any word."""
    found = []
    for position, text in enumerate(row):
        plain, own = _REPLY_PREFIX.sub("", fold(text)), list[str]()
        for at, piece in enumerate(_CODE.split(plain)):
            own += [piece] if at % 2 else words(piece)
        found += [(position, token) for token in own or [plain]]
    return found


def _bag_of_words(tokens: list[_Token]) -> _Terms:
    """Numbers are kept only where they are a third of the tokens or more, as in a sum."""
    kept = [token for token in tokens if not _DIGIT.search(token[1])]
    counts = Counter(kept if 3 * len(kept) > 2 * len(tokens) else tokens)
    return frozenset(
        (position, f"{word} {repeat}")
        for (position, word), count in counts.items()
        for repeat in range(count)
    )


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
    terms: dict[int, _Terms], weights: dict[_Token, float]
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


def _are_similar(one: _Terms, other: _Terms, weights: dict[_Token, float]) -> bool:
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
