"""Choosing the confidence below which a cascade calls its strong module."""

import itertools
from dataclasses import replace

import dspy

from stratagem.data.splitting import distinct
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifying.state import ALWAYS
from stratagem.optimizers.racing.candidate import Candidate, mean_score
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.certifying import Rated, certify
from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.common.parts import roles_of

_BATCH = 8
_MOST_FURTHER = 200
_FEW_MISTAKES = 10


async def certify_threshold(
    session: Session, cascade: Cascade, accuracy: float, until: float
) -> None:
    """The cheap module stays as it is, since other demos would change its confidences."""
    pool, outcomes = session.parts.pool, list[Outcome]()
    names, session.runs.doing = list(cascade.signature.input_fields), "Measuring the cheap module"
    demos = [demo for role in roles_of(cascade.module).values() for demo in role.demos]
    unseen = distinct(pool, names, without=demos)
    while len(outcomes) < len(unseen) and session.share_used < until:
        outcomes += await session.runs.run(cascade.module, unseen[len(outcomes) :][:_BATCH])
    right = _score_of_a_right_answer(outcomes)
    rated = [
        Rated(each.confidence, each.score >= right)
        for each in outcomes
        if each.confidence is not None and each.score is not None
    ]
    session.promise = certify(rated, accuracy)
    cascade.threshold = session.promise.threshold or ALWAYS
    session.freeze("module", cascade.module)


async def choose_threshold(session: Session) -> None:
    """Run both modules of the leading cascade once. Every threshold's outcomes follow from that."""
    race = session.race
    leader, examples = race.leader, race.examples
    if not session.affords(leader, 2 * len(examples)):
        session.notes.append("The budget left no room to choose the cascade's threshold.")
        return
    session.runs.doing = "Choosing the threshold"
    examples = [*examples, *_further_examples(session, leader)]
    cheap = await session.runs.run(leader.program.module, examples)
    strong = await session.runs.run(leader.program.then, examples)
    confidences = sorted({each.confidence for each in cheap if each.confidence is not None})
    between = [round((low + high) / 2, 4) for low, high in itertools.pairwise(confidences)]
    outcomes = {
        threshold: [_cascaded(*both, threshold) for both in zip(cheap, strong, strict=True)]
        for threshold in [0.0, *between, ALWAYS]
    }
    allowed = [t for t, own in outcomes.items() if race.rules.allow(Candidate(None, "", own))]
    best = max((mean_score(outcomes[threshold]) for threshold in allowed), default=0)
    close = [t for t in allowed if mean_score(outcomes[t]) >= best - race.rules.margin - 1e-9]
    program = leader.program.deepcopy()
    program.threshold = threshold = min(close, default=0.0)
    when = "for every input" if threshold > 1 else f"below a confidence of {threshold:.2f}"
    when = "never" if not threshold else when
    right = _score_of_a_right_answer([*cheap, *strong])
    mistakes = sum(each.score is not None and each.score < right for each in cheap)
    if threshold > 1:
        session.notes.append(
            "The cheap module fell short even where it was surest. The strong one alone would "
            "give the same answers for less."
        )
    elif mistakes < _FEW_MISTAKES:
        session.notes.append(
            f"The cheap module got {mistakes} of {len(cheap)} rows wrong. So few mistakes can't "
            "show at what confidence they end, and the threshold may be too low. Bring more rows, "
            "or set min_accuracy."
        )
    summary = f"{leader.summary}, calling the strong module {when}"
    session.add_measured(program, summary, outcomes[threshold][: len(race.examples)])


def _score_of_a_right_answer(outcomes: list[Outcome]) -> float:
    """The best that was given, since a judge may never give 1."""
    return max((each.score or 0 for each in outcomes), default=0) or 1


def _further_examples(session: Session, leader: Candidate) -> list[dspy.Example]:
    """Few of the race's examples are unsure ones, so any other row that is no demo serves too."""
    raced, parts = session.race.examples, session.all_parts
    demos = [demo for role in roles_of(leader.program).values() for demo in role.demos]
    spare = distinct([*parts.selection, *parts.pool], without=[*raced, *demos])[:_MOST_FURTHER]
    while spare and not session.affords(leader, 2 * (len(raced) + len(spare))):
        spare = spare[:-_BATCH]
    return spare


def _cascaded(cheap: Outcome, strong: Outcome, threshold: float) -> Outcome:
    if cheap.score is None or (cheap.confidence is not None and cheap.confidence >= threshold):
        return cheap
    return replace(
        strong,
        usage=cheap.usage + strong.usage,
        uncached=cheap.uncached + strong.uncached,
        seconds=cheap.seconds + strong.seconds,
    )
