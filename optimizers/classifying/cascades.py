"""Choosing when a cascade calls its strong module, and certifying both modules' answers."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import dspy

from stratagem.data.splitting import independent
from stratagem.modules.cascade import Cascade
from stratagem.modules.classifying.state import ALWAYS, Certificate
from stratagem.optimizers.racing.candidate import Candidate, mean_score
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.certifying import Rated, certify
from stratagem.optimizers.scoring.running import Outcome
from stratagem.runtime.core.parts import roles_of

_BATCH = 8
_MOST_FURTHER = 200
_MAX_ESCALATED = 500
_FEW_MISTAKES = 10


async def certify_cheap_module(
    session: Session, cascade: Cascade, accuracy: float, until: float
) -> list[tuple[dspy.Example, float | None]]:
    """Set the threshold, and return each row that was measured with its confidence.

    The cheap module is frozen, since other demos would change its confidences.
    """
    session.runs.doing = "Measuring the cheap module"
    outcomes = await _held_out_outcomes(session, cascade.module, session.parts.pool, until)
    rated = [Rated(each.confidence or 0, _is_right(each)) for each in outcomes]
    session.promise = certify(rated, accuracy)
    cascade.threshold = session.promise.threshold or ALWAYS
    session.freeze("module", cascade.module)
    return [(each.example, each.confidence) for each in outcomes]


async def certify_strong_module(
    session: Session,
    cascade: Cascade,
    confidences: Sequence[tuple[dspy.Example, float | None]],
    until: float,
) -> None:
    """Certify the strong module on the rows that reach it. Where that fails, it is marked unsure.

    A certified module is frozen, since the certificate would not hold for another prompt.

    Args:
        confidences: Rows with the cheap module's held-out confidence, or None if it gave no answer.
    """
    assert session.promise
    accuracy, threshold = session.promise.accuracy, session.promise.threshold or ALWAYS
    rows = [row for row, own in confidences if own is None or 0 < own < threshold]
    session.runs.doing = "Measuring the strong module"
    outcomes = await _held_out_outcomes(session, cascade.then, rows[:_MAX_ESCALATED], until)
    rated = [Rated(1 if o.confidence is None else o.confidence, _is_right(o)) for o in outcomes]
    promise = certify(rated, accuracy)
    session.promise = session.promise.model_copy(update={"then": promise})
    certificate = Certificate(min_accuracy=accuracy, threshold=promise.threshold or ALWAYS)
    cascade.certificate = certificate.model_dump()
    if promise.threshold:
        session.freeze("then", cascade.then)


async def _held_out_outcomes(
    session: Session, module: dspy.Module, rows: Sequence[dspy.Example], until: float
) -> list[Outcome]:
    """Run the module on the rows that repeat neither its demos nor each other."""
    demos = [demo for role in roles_of(module).values() for demo in role.demos]
    unseen, outcomes = independent(rows, without=demos), list[Outcome]()
    while len(outcomes) < len(unseen) and session.share_used < until:
        outcomes += await session.runs.run(module, unseen[len(outcomes) :][:_BATCH])
    return [outcome for outcome in outcomes if outcome.score is not None]


def _is_right(outcome: Outcome) -> bool:
    """For a certificate, partial credit is an error."""
    return (outcome.score or 0) >= 1 - 1e-9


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
    when = "only for inputs unlike the training rows" if not threshold else when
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
    spare = independent([*parts.selection, *parts.pool], without=[*raced, *demos])[:_MOST_FURTHER]
    while spare and not session.affords(leader, 2 * (len(raced) + len(spare))):
        spare = spare[:-_BATCH]
    return spare


def _cascaded(cheap: Outcome, strong: Outcome, threshold: float) -> Outcome:
    if cheap.score is None or (cheap.confidence and cheap.confidence >= threshold):
        return cheap
    return replace(
        strong,
        usage=cheap.usage + strong.usage,
        uncached=cheap.uncached + strong.uncached,
        seconds=cheap.seconds + strong.seconds,
    )
