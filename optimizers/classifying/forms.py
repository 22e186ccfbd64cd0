"""Choosing the form of the prompt: how many labels it lists, and how many demos it shows."""

from collections.abc import Sequence

import numpy as np

from stratagem.modules.classifying.state import Policy
from stratagem.optimizers.classifying.consulting import Consultant, Form, unasked
from stratagem.optimizers.classifying.policies import EVIDENCE_NEEDED, Learner
from stratagem.optimizers.classifying.rows import Row
from stratagem.optimizers.racing.studies import study

_SHORTLISTS = (5, 10, 20, 40, 80, 160, 250)
_FEW_LABELS = 10  # So few are all listed.
_RECALL = 0.97
_DEMO_COUNTS = (0, 2, 4, 8, 16)
_MOST_TRIALS = 12
# In log likelihood over the compared rows: the lead that another form needs over the usual one,
# and what twice its tokens must gain.
_LEAD_NEEDED, _FOR_TWICE_THE_TOKENS = 2.0, 2.0


def shortlist_size(rows: Sequence[Row]) -> int:
    """The shortest that nearly always holds the right labels."""
    count = len(rows[0].scores)
    ranks = [max((np.sum(r.scores >= r.scores[at]) for at in r.target), default=0) for r in rows]
    enough = (size for size in _SHORTLISTS if np.mean(np.array(ranks) <= size) >= _RECALL)
    return count if count <= _FEW_LABELS else min(next(enough, _SHORTLISTS[-1]), count)


def demo_counts(most: int) -> list[int]:
    return [count for count in _DEMO_COUNTS if count <= most]


async def best_form(
    consultant: Consultant,
    learner: Learner,
    alone: Policy,
    rows: Sequence[Row],
    usual: Form,
    *,
    counts: Sequence[int],
    seed: int,
    until: float,
) -> tuple[Form, int]:
    """Ask about the same rows in each form that Optuna proposes. Also says how many were tried.

    Args:
        counts: The numbers of demos to choose among.
    """
    labels = len(learner.labels)
    shorter, longer = max(usual.shortlist // 2, 2), min(usual.shortlist * 2, _SHORTLISTS[-1])
    sizes = sorted({shorter, usual.shortlist, min(longer, labels)})
    sizes = [labels] if labels <= _FEW_LABELS else sizes
    counts = sorted({usual.demos, *counts})
    opening = [
        {"demos": n, "shortlist": usual.shortlist} for n in (usual.demos, counts[0], counts[-1])
    ]
    worth: dict[Form, float] = {}
    has_helped = False
    with study(seed, opening) as proposals:
        for turn in range(_MOST_TRIALS):
            if turn >= len(opening) and not has_helped:
                break
            trial = proposals.ask()
            form = Form(
                trial.suggest_categorical("demos", counts),
                trial.suggest_categorical("shortlist", sizes),
            )
            if form not in worth:
                if consultant.outcomes and consultant.affords(len(rows), until) < len(rows):
                    break
                await consultant.ask(tried := unasked(rows), form, until=until)
                if not all(row.outcome for row in tried):
                    break
                _, gain = learner.weights_for(alone, [row for row in tried if row.opinion])
                has_helped |= gain >= EVIDENCE_NEEDED
                tokens = sum(row.outcome.uncached.tokens for row in tried if row.outcome)
                worth[form] = gain - _FOR_TWICE_THE_TOKENS * np.log2(1 + tokens)
                worth[form] += _LEAD_NEEDED if form == usual else 0
            proposals.tell(trial, worth[form])
    return max(worth, key=worth.__getitem__, default=usual), len(worth)
