"""Telling the chains that are a method from those that are right by luck."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from stratagem.optimizers.proposing.chains.matching import Matcher
from stratagem.optimizers.proposing.chains.terms import Arithmetic, Chain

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
    sums = {shape: _sums_in(chain) for own in found.values() for shape, chain in own.items()}
    shuffles, rng = [Counter[str]() for _ in range(_SHUFFLES)], random.Random(seed)
    for lucky_hits in shuffles:
        order = rng.sample(range(len(answers)), len(answers))
        for at, matcher in matchers.items():
            chains = matcher.chains_to(answers[order[at]]) if order[at] != at else {}
            lucky_hits.update(chains.keys())
            sums |= {shape: _sums_in(chain) for shape, chain in chains.items() if shape not in sums}
    total = sum(shuffles, hits)

    def leads(counts: Counter[str]) -> dict[str, float]:
        return {shape: count - total[shape] / (_SHUFFLES + 1) for shape, count in counts.items()}

    best_by_luck = defaultdict[int, list[float]](lambda: [0.0] * _SHUFFLES)
    for number, lucky_hits in enumerate(shuffles):
        for shape, lead in leads(lucky_hits).items():
            best_by_luck[sums[shape]][number] = max(best_by_luck[sums[shape]][number], lead)
    trusted = {
        shape
        for shape, lead in leads(hits).items()
        if sum(luck >= lead for luck in best_by_luck[sums[shape]]) <= _MAY_DO_AS_WELL
    }
    return _covering(found, trusted)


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


def _sums_in(chain: Chain) -> int:
    return sum(isinstance(term, Arithmetic) for term in chain.walk())
