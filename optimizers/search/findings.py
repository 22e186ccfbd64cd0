"""What a search has to show at its end, or when it is cut short."""

import contextlib
import re
from dataclasses import asdict, dataclass
from typing import Any

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.classifying.closed_labels import accuracy_without_model
from stratagem.optimizers.classifying.parts import fit_on_everything
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.planner import Progress
from stratagem.optimizers.racing.race import front
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.scoring.field_report import field_reports
from stratagem.optimizers.scoring.report import InstructionChange, Point, SearchReport, attach
from stratagem.optimizers.scoring.running import Outcome, caveats, models_of
from stratagem.optimizers.scoring.statistics import Score, compare, summarize
from stratagem.optimizers.search.preparing import with_memory
from stratagem.optimizers.storage.spending import Spending
from stratagem.runtime.core.errors import StorageError
from stratagem.runtime.core.parts import parts_of, roles_of
from stratagem.runtime.lm.adapter.prompt import instruction_of

_URL = re.compile(r"\w+://\S+")  # A note may quote an error, and an artifact names no server.


@dataclass(frozen=True)
class FrontPoint:
    """A program on the front of quality against cost. Its score is from the selection examples."""

    program: Any
    summary: str
    score: Score
    tokens: float
    calls: float


@dataclass(frozen=True)
class Findings:
    """The report, and what is too bulky to be saved with it.

    Attributes:
        candidates: Each as a point, with the selection examples that it came to run on.
        progress: The calls used, and the best mean by then.
        tested: The winner's outcomes on the held-out examples.
    """

    program: Any
    report: SearchReport
    front: list[FrontPoint]
    candidates: list[Point]
    winner: Point
    progress: list[Progress]
    tested: list[Outcome]
    label_of: Labelling


@dataclass(frozen=True)
class Origin:
    """Which search it was."""

    optimizer: str
    metric: str
    seed: int


def findings_of(
    session: Session, origin: Origin, given: dspy.Module, *, finished: bool
) -> Findings:
    race, parts = session.race, session.parts
    start, winner = race.candidates[0], race.winner
    points = {each: _point(each) for each in race.candidates if each.measured}
    edge = front(race.finishers, {each: race.estimate(each) for each in race.finishers})
    tested = [
        (old, new)
        for old, new in zip(session.before, session.after, strict=False)
        if old.score is not None and new.score is not None
    ]
    before, after = [old for old, _ in tested], [new for _, new in tested]
    old, new = ([outcome.score or 0 for outcome in side] for side in (before, after))
    as_given = Candidate(None, "", before) if tested else start
    as_chosen = Candidate(None, "", after) if tested else winner

    def finished_copy(candidate: Candidate) -> Any:
        copy = with_memory(candidate.program, given)
        for path, part in parts_of(copy, dspy.Module).items():
            if path in session.frozen:
                part._compiled = False
        return copy

    program = finished_copy(winner)
    refitted = fit_on_everything(program, session.all_parts) if finished else None
    examples = [outcome.example for outcome in after]
    runs = list(session.before) if winner is start else [*session.before, *session.after]
    runs += [outcome for each in race.candidates for outcome in each.outcomes]
    notes = [*session.lasting_notes, *session.notes, *(_endings(session) if finished else [])]
    notes += [*filter(None, [refitted]), *caveats(runs)]
    report = SearchReport(
        **about(program, origin, session.spending),
        finished=finished,
        before=summarize(old) if tested else None,
        after=summarize(new) if tested else None,
        gain=compare(old, new) if tested else None,
        chosen=winner.summary,
        candidates=len(points),
        examples={
            "demos": len(parts.pool),
            "selection": len(race.examples),
            "test": len(tested),
        },
        tokens_per_input=(round(as_given.tokens, 1), round(as_chosen.tokens, 1)),
        calls_per_input=(round(as_given.calls, 2), round(as_chosen.calls, 2)),
        front=[points[each] for each in edge],
        modules=session.modules,
        notes=for_a_file(notes),
        no_model=accuracy_without_model(given, parts, examples) if tested and finished else None,
        promise=session.promise,
        fields=field_reports(after),
        instructions=_instructions(start.program, program) if session.tunes_instructions else [],
        dollars_per_thousand=per_thousand(as_given.price.dollars, as_chosen.price.dollars),
    )
    attach(program, report)
    programs = [program if each is winner else finished_copy(each) for each in edge]
    return Findings(
        program=program,
        report=report,
        front=[FrontPoint(p, **dict(points[c])) for p, c in zip(programs, edge, strict=True)],
        candidates=list(points.values()),
        winner=points[winner],
        progress=session.planner.progress,
        tested=after,
        label_of=Labelling([*parts.pool, *parts.selection, *parts.test], parts.declared),
    )


def about(program: dspy.Module, origin: Origin, spending: Spending) -> dict[str, Any]:
    """The fields of a report that say which search it was, on what, and at what cost."""
    models, usage = models_of(program), spending.used
    with contextlib.suppress(StorageError):
        usage = spending.paid
    return asdict(origin) | {
        "models": sorted({lm.model for lm in models}),
        "embedded": all(getattr(lm, "embedded", False) for lm in models),
        "usage": usage,
    }


def for_a_file(notes: list[str]) -> list[str]:
    return [_URL.sub("(a server)", note) for note in dict.fromkeys(notes)]


def per_thousand(before: float, after: float) -> tuple[float, float] | None:
    """Of the dollars for one input. None if the model is free, or its prices are unknown."""
    return (round(1000 * before, 6), round(1000 * after, 6)) if before or after else None


def _instructions(start: dspy.Module, winner: dspy.Module) -> list[InstructionChange]:
    before = roles_of(start)
    return [
        InstructionChange(
            role=path,
            before=instruction_of(before[path].signature),
            after=instruction_of(role.signature),
        )
        for path, role in roles_of(winner).items()
    ]


def _point(candidate: Candidate) -> Point:
    return Point(
        summary=candidate.summary,
        score=summarize([outcome.score or 0 for outcome in candidate.measured]),
        tokens=round(candidate.tokens, 1),
        calls=round(candidate.calls, 2),
    )


def _endings(session: Session) -> list[str]:
    race = session.race
    if any(not 0 <= (o.score or 0) <= 1 for each in race.candidates for o in each.outcomes):
        return ["The metric gave scores outside 0 to 1, which the search misreads. Scale it."]
    if session.spending.was_refused:
        return [
            "The budget ran out sooner than planned, as it does after failed requests or earlier "
            "runs. Raise it to go on."
        ]
    if race.winner is not race.candidates[0]:
        return []
    if race.winner.is_perfect:
        return [
            f"The program as given got all {len(race.examples)} selection examples right, so "
            "nothing could do better there. Add more or harder examples."
        ]
    if len(race.finishers) == 1 and (
        race.ran_out_of_budget or not (race.candidates[1:] or race.has_room())
    ):
        return ["The budget ran out before a candidate was seen through. Raise it to go on."]
    return []
