"""Building a search's report, and the programs that it returns."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.data.splitting import Labelling, is_model_labelled
from stratagem.optimizers.budget import SearchBudget
from stratagem.optimizers.field_report import field_reports
from stratagem.optimizers.metrics import metric_name
from stratagem.optimizers.outcome import Outcome, caveats, models_of
from stratagem.optimizers.planner import Planner, Progress
from stratagem.optimizers.race import Candidate
from stratagem.optimizers.report import Point, SearchReport, attach
from stratagem.optimizers.runner import Runner
from stratagem.optimizers.statistics import Gain, Score, compare, summarize
from stratagem.optimizers.study import FROZEN, Setup, Study
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.core.errors import Note
from stratagem.runtime.core.parts import parts_of
from stratagem.runtime.lm.adapter.names import adapter_name
from stratagem.runtime.lm.metering import chosen_adapter

logger = logging.getLogger(__name__)

_URL = re.compile(r"\w+://\S+")  # A note may quote an error, and an artifact names no server.
_MAX_FAILED = 0.25  # Of the calls, or of the runs, for a search to count as finished.


@dataclass(frozen=True)
class FrontPoint:
    """A program on the Pareto front of score against cost. Its score is on the validation set."""

    program: Any
    summary: str
    score: Score
    tokens: float
    calls: float
    dollars_per_thousand: float | None


@dataclass(frozen=True)
class Findings:
    """The report, and what is too large to be saved with it.

    Attributes:
        candidates: Each with its score on the validation examples that it ran on.
        progress: The calls used, and the best mean by then.
        tested: The winner's outcomes on the test set.
    """

    program: Any
    report: SearchReport
    front: list[FrontPoint]
    candidates: list[Point]
    winner: Point | None
    progress: list[Progress]
    tested: list[Outcome]
    label_of: Labelling


class ReportBuilder:
    """Reads a study's state, at its end or when it is interrupted.

    Attributes:
        sections: The proposers' own, by title.
    """

    def __init__(
        self,
        optimizer: Any,
        setup: Setup,
        study: Study,
        planner: Planner,
        runner: Runner,
        budget: SearchBudget,
    ) -> None:
        self.sections: dict[str, str] = {}
        self._optimizer, self._setup, self._study = optimizer, setup, study
        self._planner, self._runner, self._budget = planner, runner, budget

    def interrupted(self) -> Findings | None:
        """The best program so far, with no test score. None if nothing has been evaluated."""
        study = self._study
        if not study.race.examples and study.best is study.race.baseline:
            return None
        return self._findings(self._as_returned(study.best), [], {"finished": False})

    def finished(self) -> Findings:
        """The winner, once each proposer has had its last word on it."""
        study, fields = self._study, dict[str, Any]()
        program = self._as_returned(study.best)
        for proposer in self._setup.proposers:
            fields |= proposer.finalize(study, program)
        if failures := self._too_many_failures():
            logger.warning(failures)
        study.notes[:] = [*filter(None, [failures]), *study.notes, *self._notes_on_the_ending()]
        return self._findings(program, self._planner.after, {"finished": not failures} | fields)

    def _findings(self, program: Any, after: list[Outcome], fields: dict[str, Any]) -> Findings:
        study, race, split = self._study, self._study.race, self._setup.split
        before, winner = self._planner.before, study.best
        old, new = ([outcome.score for outcome in side] for side in (before, after))
        tested = sum(None not in pair for pair in zip(old, new, strict=False))
        first, last = (
            (Candidate(None, "", before), Candidate(None, "", after))
            if tested
            else (race.baseline, winner)
        )
        raced = race.candidates if race.examples else [winner]
        points = {each: _point(each) for each in raced if each.measured}
        front = race.pareto_front(race.completed) if race.examples else list(points)
        dollars = round(1000 * first.price.dollars, 6), round(1000 * last.price.dollars, 6)
        models, metric = models_of(program), metric_name(self._optimizer.metric)
        gain = compare(old, new) if tested else None
        is_agreement = any(is_model_labelled(each.example) for each in after)
        notes = dict.fromkeys([*study.notes, *self._notes_on_scores(after, gain, is_agreement)])
        measured = [outcome for outcome in after if outcome.score is not None]
        common: dict[str, Any] = {
            "optimizer": type(self._optimizer).__name__,
            "metric": f"agreement with the teacher, by {metric}" if is_agreement else metric,
            "models": sorted({lm.model for lm in models}),
            "embedded": all(getattr(lm, "embedded", False) for lm in models),
            "seed": study.seed,
            "adapter": adapter_name(chosen_adapter()),
            "before": summarize(old) if tested else None,
            "after": summarize(new) if tested else None,
            "gain": gain,
            "chosen": winner.summary,
            "candidates": len(points),
            "examples": self._sizes(tested),
            "tokens_per_input": (round(first.price.tokens, 1), round(last.price.tokens, 1)),
            "calls_per_input": (round(first.calls, 2), round(last.calls, 2)),
            "dollars_per_thousand": dollars if any(dollars) else None,
            "front": [points[each] for each in front],
            "modules": [],
            "usage": self._budget.ledger.usage,
            "notes": [Note(n.kind, _URL.sub("(a server)", n)) for n in notes],
            "fields": [] if study.is_private else field_reports(measured),
            "sections": self.sections,
        }
        attach(program, report := SearchReport(**common | fields))
        programs = [program if each is winner else self._as_returned(each) for each in front]
        return Findings(
            program=program,
            report=report,
            front=[FrontPoint(p, **dict(points[c])) for p, c in zip(programs, front, strict=True)],
            candidates=list(points.values()),
            winner=points.get(winner),
            progress=self._planner.progress or [Progress(report.usage.calls, winner.mean)],
            tested=measured,
            label_of=Labelling([*split.train, *split.validation, *split.test], split.declared),
        )

    def _sizes(self, tested: int) -> dict[str, int]:
        race, split = self._study.race, self._setup.split
        rows = split.train if race.incumbent is race.baseline else split.demo_rows
        sizes = {"demos": len(rows), "selection": len(race.examples or rows), "test": tested}
        reused = len(set(map(id, race.examples)).intersection(map(id, rows)))
        return sizes | ({"leave_one_out": reused} if reused else {})

    def _notes_on_scores(
        self, after: list[Outcome], gain: Gain | None, is_agreement: bool
    ) -> Iterator[Note]:
        race = self._study.race
        runs = [*after, *(outcome for each in race.candidates for outcome in each.outcomes)]
        if race.examples and self._study.best is not race.baseline:
            runs += self._planner.before
        yield from caveats(runs)
        if count := sum(map(is_model_labelled, self._setup.split.all_training_rows)):
            use = "The scores show only agreement" if is_agreement else "None was tested on"
            yield Note("model_labels", f"{count:,} rows have a model's labels. {use}.")
        if gain and gain.mean < 0 and not gain.within_noise:
            yield Note("worse", "The winner tested worse than the baseline. Keep the baseline.")

    def _as_returned(self, candidate: Candidate) -> Any:
        """A copy of its program, unfrozen and with the student's shared state."""
        copy, given = candidate.program.deepcopy(), parts_of(self._setup.student, dspy.Module)
        for path, part in parts_of(copy, dspy.Module).items():
            if getattr(part, "_compiled", False) == FROZEN:
                part._compiled = False
            if type(part) is type(given.get(path)) and isinstance(part, Pattern):
                for name in part.shared_state:
                    setattr(part, name, getattr(given[path], name))
        return copy

    def _too_many_failures(self) -> Note | None:
        """The note for a search that failed requests, and not its candidates, have decided."""
        paid, budget = self._budget.ledger.usage.calls, self._budget
        lost, fraction = paid - budget.used.calls, self._runner.unmeasured_fraction
        if lost > _MAX_FAILED * paid and (self._runner.refusal or not self._study.race.has_room()):
            cause = f"{lost} of {paid} calls brought no reply"
        elif fraction > _MAX_FAILED:
            cause = f"{fraction:.0%} of the runs could not be measured"
        else:
            return None
        return Note(
            "too_many_failures",
            f"Too many calls failed: {cause}. A better program may have been missed. Run the "
            "search again to resume it; stored replies are replayed.",
        )

    def _notes_on_the_ending(self) -> Iterator[Note]:
        race, limit = self._study.race, self._budget.describe()
        if self._runner.is_unverified:
            yield Note("unverified", "The replayed replies could not be checked against the model.")
        if refusal := self._runner.refusal:
            yield Note("budget_spent", f"The search ended early. {refusal} It then resumes.")
        elif not race.examples or self._study.best not in (race.baseline, race.incumbent):
            return
        elif self._study.is_solved:
            yield Note(
                "baseline_perfect",
                f"The starting program got all {len(race.examples)} validation examples right, so "
                "no candidate could do better there. Add more or harder examples.",
            )
        elif len(race.completed) == 1 and (
            race.ran_out_of_budget
            or not (
                race.has_room()
                or any(c not in (race.baseline, race.incumbent) for c in race.candidates)
            )
        ):
            yield Note(
                "budget_spent",
                f"The limit of {limit} was reached before a candidate was fully evaluated. "
                "Increase it to resume.",
            )


def _point(candidate: Candidate) -> Point:
    return Point(
        summary=candidate.summary,
        score=summarize([outcome.score for outcome in candidate.outcomes]),
        tokens=round(candidate.price.tokens, 1),
        calls=round(candidate.calls, 2),
        dollars_per_thousand=round(1000 * candidate.price.dollars, 6) or None,
    )
