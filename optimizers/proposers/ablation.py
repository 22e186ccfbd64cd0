"""Attributing a pipeline's gain to its stages, and taking back the tuning that gained nothing."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import dspy

from stratagem.optimizers.fingerprints import program_fingerprint
from stratagem.optimizers.outcome import Outcome
from stratagem.optimizers.race import Candidate
from stratagem.optimizers.report import StageEffect
from stratagem.optimizers.study import Proposer, Study
from stratagem.runtime.authoring.pattern import Pattern

_MIN_PROBES = 2  # Examples for each ablation. There are more where the budget allows.
_TUNED = ("demos", "signature", "nearest", "covering", "shortlist")


@dataclass(eq=False, kw_only=True)
class AblationProposer(Proposer):
    """Restores one stage at a time to the baseline's, and leaves it so if no score falls.

    With a teacher, it also runs each stage on the teacher's model. Only the validation examples
    that can show a difference are run: those that tuning improved, or those that still fail.
    """

    share: float = 0.25
    reserved = 0.12
    leaves_one_out = True
    _effects: list[StageEffect] = field(default_factory=list, init=False, repr=False)

    def applies(self, program: dspy.Module) -> bool:
        """A pattern's roles take turns at one task, and their demos belong together."""
        return not isinstance(program, Pattern) and len(program.predictors()) > 1

    def propose(self, study: Study) -> None:
        race, best = study.race, study.best
        originals = dict(race.baseline.program.named_predictors())
        roles = {path: role for path, role in best.program.named_predictors() if path in originals}
        tuned = [path for path, role in roles.items() if _state(role) != _state(originals[path])]
        pairs = zip(best.outcomes, race.baseline.outcomes, strict=False)
        improved = [new for new, old in pairs if _change(old, new) > 0]
        failing = [each for each in best.measured if (each.score or 0) < study.passing_score]
        left = len(tuned) + len(roles) * bool(study.teacher and failing)
        program, gains, on_teacher = best.program, dict[str, float | None](), {}

        def effect(changed: dspy.Module, outcomes: list[Outcome]) -> float | None:
            """The change in the validation score, extrapolated from as many runs as are covered."""
            nonlocal left
            counts = (n for n in range(len(outcomes), 0, -1) if study.affords(best, n * left))
            count, left = next(counts, 0), left - 1
            if count < min(_MIN_PROBES, len(outcomes)):
                return None
            runs = study.evaluate(changed, [each.example for each in outcomes[:count]])
            if any(each.score is None for each in runs):
                return None
            mean = fmean([*map(_change, outcomes, runs)] or [0])
            return mean * len(outcomes) / len(best.outcomes)

        for path in tuned:
            restored = _with(program, path, _state(originals[path]))
            loss = effect(restored, improved)
            gains[path] = None if loss is None else max(-loss, 0.0)
            if gains[path] == 0:
                program = restored
        for path in roles if study.teacher and failing else ():
            on_teacher[path] = effect(_with(program, path, {"lm": study.teacher}), failing)
        kept = [path for path in tuned if gains[path] != 0]
        self._effects = [
            StageEffect(
                role=path, tuned=path in kept, gain=gains.get(path), on_teacher=on_teacher.get(path)
            )
            for path in roles
        ]
        if kept == tuned:
            study.choose(best)
        elif program_fingerprint(program) != program_fingerprint(race.baseline.program):
            summary = f"{best.summary}, kept only for {', '.join(kept) or 'its settings'}"
            study.choose(Candidate(program, summary))
        else:
            study.choose(race.baseline)

    def finalize(self, study: Study, program: dspy.Module) -> dict[str, Any]:
        effects, self._effects = self._effects, []
        return {"stages": effects}


def _change(old: Outcome, new: Outcome) -> float:
    return 0.0 if old.score is None or new.score is None else new.score - old.score


def _state(role: dspy.Predict) -> dict[str, Any]:
    return {name: getattr(role, name) for name in _TUNED if hasattr(role, name)}


def _with(program: dspy.Module, path: str, state: dict[str, Any]) -> dspy.Module:
    changed = program.deepcopy()
    role = dict(changed.named_predictors())[path]
    for name, value in state.items():
        setattr(role, name, value)
    return changed
