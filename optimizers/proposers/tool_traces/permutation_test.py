"""Telling the chains that are a method from those that are right by luck."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stratagem.optimizers.proposers.tool_traces.matching import Matcher
from stratagem.optimizers.proposers.tool_traces.terms import Arithmetic, Chain

_SHUFFLES = 20
MAX_EXCEEDANCES = 1  # How many shuffles may match or beat a significant shape.
MIN_EXAMPLES = 2


def significant_chains(
    matchers: Mapping[int, Matcher], answers: Sequence[Sequence[Any]], seed: int
) -> dict[int, Chain]:
    """Return a chain for each example that a significant shape explains, by example index.

    This is a permutation test: the null distribution is the best result of any shape when the
    answers are shuffled. Shapes with more arithmetic match by chance more often, so each is
    compared only with shapes that have as many operations.
    """
    found = {at: matcher.chains_to(answers[at]) for at, matcher in matchers.items()}
    hits = Counter(shape for chains in found.values() for shape in chains)
    if max(hits.values(), default=0) < MIN_EXAMPLES:
        return {}
    operations = {s: _operations_in(chain) for own in found.values() for s, chain in own.items()}
    shuffles, rng = [Counter[str]() for _ in range(_SHUFFLES)], random.Random(seed)
    for null_hits in shuffles:
        for shape, chain in _shuffled_chains(matchers, answers, rng):
            null_hits[shape] += 1
            if shape not in operations:
                operations[shape] = _operations_in(chain)
    all_hits = sum(shuffles, hits)

    def excess_hits(counts: Counter[str]) -> dict[str, float]:
        """Return how many more examples each shape explains than its mean over all permutations."""
        return {shape: n - all_hits[shape] / (_SHUFFLES + 1) for shape, n in counts.items()}

    # The maximum excess in each shuffle, by the number of operations.
    null_maxima = defaultdict[int, list[float]](lambda: [0.0] * _SHUFFLES)
    for number, null_hits in enumerate(shuffles):
        for shape, excess in excess_hits(null_hits).items():
            best = null_maxima[operations[shape]]
            best[number] = max(best[number], excess)
    significant = {
        shape
        for shape, excess in excess_hits(hits).items()
        if sum(null >= excess for null in null_maxima[operations[shape]]) <= MAX_EXCEEDANCES
    }
    return _greedy_cover(found, significant)


def _shuffled_chains(
    matchers: Mapping[int, Matcher], answers: Sequence[Sequence[Any]], rng: random.Random
) -> Iterator[tuple[str, Chain]]:
    """Yield the chains that lead from each question to another question's answer."""
    order = rng.sample(range(len(answers)), len(answers))
    for at, matcher in matchers.items():
        if order[at] != at:
            yield from matcher.chains_to(answers[order[at]]).items()


def _greedy_cover(
    found: Mapping[int, Mapping[str, Chain]], significant: set[str]
) -> dict[int, Chain]:
    """Cover the examples greedily, starting with the shape that explains the most."""
    chosen: dict[int, Chain] = {}
    while True:
        by_shape = defaultdict[str, dict[int, Chain]](dict)
        for at in sorted(found.keys() - chosen.keys()):
            for shape, chain in found[at].items():
                if shape in significant:
                    by_shape[shape][at] = chain
        best = max(by_shape.values(), key=_coverage_rank, default={})
        if len(best) < MIN_EXAMPLES:
            return dict(sorted(chosen.items()))
        chosen |= best


def _coverage_rank(chains: Mapping[int, Chain]) -> tuple[int, int]:
    return len(chains), -next(iter(chains.values())).size


def _operations_in(chain: Chain) -> int:
    return sum(isinstance(term, Arithmetic) for term in chain.walk())
