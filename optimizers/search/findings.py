"""What a search has to show at its end, or when it is cut short."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.racing import Candidate, front
from stratagem.optimizers.report import Point, SearchReport, attach, metric_name
from stratagem.optimizers.running import Outcome, caveats, models_of
from stratagem.optimizers.search.preparing import with_memory
from stratagem.optimizers.statistics import Score, compare, summarize
from stratagem.runtime.common.errors import StorageError

if TYPE_CHECKING:
    from stratagem.optimizers.search.base import Search
    from stratagem.optimizers.search.session import Session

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
    progress: list[tuple[int, float]]
    tested: list[Outcome]
    label_of: Labelling


def findings_of(
    search: Search, session: Session, given: dspy.Module, *, finished: bool
) -> Findings:
    race = session.race
    start, winner = race.candidates[0], race.winner
    points = {each: _point(each) for each in race.candidates if each.measured}
    edge = front(race.finishers, {each: race.estimate(each) for each in race.finishers})
    tested = [
        (old, new)
        for old, new in zip(session.before, session.after, strict=False)
        if old.score is not None and new.score is not None
    ]
    before, after = ([pair[side] for pair in tested] for side in (0, 1))
    old, new = ([outcome.score or 0 for outcome in side] for side in (before, after))
    costs = [Candidate(None, "", side) for side in (before, after)] if tested else [start, winner]
    usage = session.account.used
    with contextlib.suppress(StorageError):
        usage = session.account.store.usage()

    program = with_memory(winner.program, given)
    models = models_of(program)
    runs = [*session.before, *(session.after * (winner is not start))]
    runs += [outcome for each in race.candidates for outcome in each.outcomes]
    notes = [*session.notes, *_endings(session) * finished, *caveats(runs)]
    report = SearchReport(
        optimizer=type(search).__name__,
        metric=metric_name(search.metric),
        models=sorted({lm.model for lm in models}),
        embedded=all(getattr(lm, "embedded", False) for lm in models),
        seed=search.seed,
        finished=finished,
        before=summarize(old) if tested else None,
        after=summarize(new) if tested else None,
        gain=compare(old, new) if tested else None,
        chosen=winner.summary,
        candidates=len(points),
        examples={
            "demos": len(session.parts.pool),
            "selection": len(race.examples),
            "test": len(tested),
        },
        tokens_per_input=(round(costs[0].tokens, 1), round(costs[1].tokens, 1)),
        calls_per_input=(round(costs[0].calls, 2), round(costs[1].calls, 2)),
        front=[points[each] for each in edge],
        modules=session.modules,
        usage=usage,
        notes=[_URL.sub("(a server)", note) for note in dict.fromkeys(notes)],
    )
    attach(program, report)
    programs = [program if each is winner else with_memory(each.program, given) for each in edge]
    return Findings(
        program=program,
        report=report,
        front=[FrontPoint(p, **dict(points[c])) for p, c in zip(programs, edge, strict=True)],
        candidates=list(points.values()),
        winner=points[winner],
        progress=session.progress,
        tested=after,
        label_of=Labelling([*session.parts.pool, *session.parts.selection, *session.parts.test]),
    )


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
    if session.account.refused:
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
    if len(race.finishers) == 1 and (race.too_dear or not (race.candidates[1:] or race.has_room())):
        return ["The budget ran out before a candidate was seen through. Raise it to go on."]
    return []
