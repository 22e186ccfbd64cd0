"""Telling the chains that are a method from those that are right by luck."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stratagem.optimizers.proposers.tool_traces.matching import Matcher
from stratagem.optimizers.proposers.tool_traces.terms import Arithmetic, Chain

_SHUFFLES = 20
_MAY_DO_AS_WELL = 1  # Of the shuffles.
_FEWEST_EXAMPLES = 2


def trusted_chains(
    matchers: Mapping[int, Matcher], answers: Sequence[Sequence[Any]], seed: int
) -> dict[int, Chain]:
    """A chain for each example that a trusted shape explains, by the example's number.

    A shape is trusted if it explains more examples than luck does. Luck is measured by handing
    the answers out to the wrong questions, and seeing how well the best shape does then (a
    permutation test). Shapes are compared with those of as much arithmetic, which is luckier.
    """
    found = {at: matcher.chains_to(answers[at]) for at, matcher in matchers.items()}
    hits = Counter(shape for chains in found.values() for shape in chains)
    if max(hits.values(), default=0) < _FEWEST_EXAMPLES:
        return {}
    operations = {s: _operations_in(chain) for own in found.values() for s, chain in own.items()}
    shuffles, rng = [Counter[str]() for _ in range(_SHUFFLES)], random.Random(seed)
    for lucky_hits in shuffles:
        for shape, chain in _chains_by_luck(matchers, answers, rng):
            lucky_hits[shape] += 1
            if shape not in operations:
                operations[shape] = _operations_in(chain)
    all_hits = sum(shuffles, hits)

    def above_usual(counts: Counter[str]) -> dict[str, float]:
        """How many more examples each shape explains than it does on average."""
        return {shape: n - all_hits[shape] / (_SHUFFLES + 1) for shape, n in counts.items()}

    # For each number of operations, the best that any shape did in each shuffle.
    best_by_luck = defaultdict[int, list[float]](lambda: [0.0] * _SHUFFLES)
    for number, lucky_hits in enumerate(shuffles):
        for shape, excess in above_usual(lucky_hits).items():
            best = best_by_luck[operations[shape]]
            best[number] = max(best[number], excess)
    trusted = {
        shape
        for shape, excess in above_usual(hits).items()
        if sum(luck >= excess for luck in best_by_luck[operations[shape]]) <= _MAY_DO_AS_WELL
    }
    return _covering(found, trusted)


def _chains_by_luck(
    matchers: Mapping[int, Matcher], answers: Sequence[Sequence[Any]], rng: random.Random
) -> Iterator[tuple[str, Chain]]:
    """Those that lead from each question to the answer of another."""
    order = rng.sample(range(len(answers)), len(answers))
    for at, matcher in matchers.items():
        if order[at] != at:
            yield from matcher.chains_to(answers[order[at]]).items()


def _covering(found: Mapping[int, Mapping[str, Chain]], trusted: set[str]) -> dict[int, Chain]:
    """The shape that explains the most examples takes them, and so on with those that are left."""
    chosen: dict[int, Chain] = {}
    while True:
        by_shape = defaultdict[str, dict[int, Chain]](dict)
        for at in sorted(found.keys() - chosen.keys()):
            for shape, chain in found[at].items():
                if shape in trusted:
                    by_shape[shape][at] = chain
        best = max(by_shape.values(), key=_worth, default={})
        if len(best) < _FEWEST_EXAMPLES:
            return dict(sorted(chosen.items()))
        chosen |= best


def _worth(chains: Mapping[int, Chain]) -> tuple[int, int]:
    return len(chains), -next(iter(chains.values())).size


def _operations_in(chain: Chain) -> int:
    return sum(isinstance(term, Arithmetic) for term in chain.walk())
