"""Racing against full evaluation, replayed on the table that `record_outcomes` made."""

import math
import random
import statistics

from shared.common import RESULTS, parser, record, rows

from stratagem import Usage
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.race import Candidate, Race, Rules
from stratagem.optimizers.statistics import compare, summarize


class Table:
    """An evaluator for which a candidate is a row of outcomes, and an example is a column."""

    def __init__(self, evaluations):
        self.left = evaluations

    def evaluate(self, work):
        self.left -= sum(map(len, work.values()))
        assert self.left >= 0
        return [[each.program[at] for at in examples] for each, examples in work.items()]

    def affords(self, candidate, runs):
        return runs <= self.left

    def update(self, *, leader, winner):
        """Nothing is kept back, since the test is free."""


class NarrowRace(Race):
    width = 1


def raced(table, validation, evaluations, kind=Race):
    """The loop of a search, with the rows in turn in place of Optuna's proposals."""
    evaluator, (baseline, *others) = Table(evaluations), [Candidate(row, "") for row in table]
    (baseline.outcomes,) = evaluator.evaluate({baseline: validation})
    race = kind(evaluator, validation, baseline, Rules())
    for first in range(0, len(others), race.width):
        if not race.has_room():
            break
        race.enter(*others[first : first + race.width], probe=race.width == 1)
    race.finish()
    return race.winner.program, evaluations - evaluator.left


def scores(row, columns):
    return [row[at].score for at in columns]


def in_full(table, validation):
    return max(table, key=lambda row: sum(scores(row, validation)))


def outcome(score, tokens):
    usage = Usage(calls=1, prompt_tokens=tokens)
    return Outcome(None, None, float(score), None, usage, usage, 0.0)


def halves(rng, count):
    columns = rng.sample(range(count), count)
    return columns[: count // 2], columns[count // 2 :]


def replay(table, seeds):
    results = {"every candidate in full": [], "racing": [], "a random quarter in full": []}
    spent = []
    for seed in range(seeds):
        rng = random.Random(seed)
        (validation, test), order = halves(rng, len(table[0])), rng.sample(table, len(table))
        winner, used = raced(order, validation, len(table) * len(validation) // 4)
        chosen = in_full(order, validation), winner, in_full(order[: len(table) // 4], validation)
        for means, row in zip(results.values(), chosen, strict=True):
            means.append(statistics.fmean(scores(row, test)))
        spent.append(used)
    full, racing, subset = results.values()
    return {
        **{name: str(summarize(means)) for name, means in results.items()},
        "racing against full": str(compare(full, racing)),
        "racing against the subset": str(compare(subset, racing)),
        "evaluations": {"full": len(table) * len(validation), "racing": statistics.fmean(spent)},
    }


def false_gains(searches, candidates=40, examples=120, chance=0.7):
    """How often a gain is claimed among candidates that are all equally good."""
    claims = 0
    for seed in range(searches):
        rng = random.Random(seed)
        both = outcome(0, 1), outcome(1, 1)
        table = [[both[rng.random() < chance] for _ in range(examples)] for _ in range(candidates)]
        validation, test = halves(rng, examples)
        winner, _ = raced(table, validation, candidates * len(validation) // 4)
        gain = compare(scores(table[0], test), scores(winner, test))
        claims += gain.mean > 0 and not gain.within_noise
    return {"searches": searches, "claimed a gain": claims}


def wide_against_narrow(seeds, candidates=60, examples=130, evaluations=700):
    """On simulated candidates, with about the runs that a search of 1,000 calls races on."""
    chosen, both = {NarrowRace: [], Race: []}, (outcome(0, 1), outcome(1, 1))
    for seed in range(seeds):
        rng = random.Random(seed)
        ease = [rng.gauss(0, 1.5) for _ in range(examples)]
        skills = [0, *(rng.gauss(1, 0.5) for _ in range(candidates))]
        chances = [[1 / (1 + math.exp(-skill - each)) for each in ease] for skill in skills]
        table = [[both[rng.random() < chance] for chance in row] for row in chances]
        for kind, means in chosen.items():
            winner, _ = raced(table, range(examples), evaluations, kind)
            means.append(statistics.fmean(chances[table.index(winner)]))
    return {"narrow": str(summarize(chosen[NarrowRace])), "wide": str(compare(*chosen.values()))}


if __name__ == "__main__":
    flags = parser(__doc__, data=False)
    flags.add_argument("--seeds", type=int, default=200)
    seeds = flags.parse_args().seeds
    lines = rows(RESULTS / "outcomes.jsonl")
    table = [list(map(outcome, line["scores"], line["tokens"])) for line in lines]
    simulated = {"equally good": false_gains(5 * seeds), "widths": wide_against_narrow(seeds)}
    record("replay", replay(table, seeds) | simulated)
