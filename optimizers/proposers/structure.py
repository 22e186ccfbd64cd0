"""Proposing the reasoning modules of a `SelfDiscover`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.self_discover import SelfDiscover
from stratagem.optimizers.race import Candidate
from stratagem.optimizers.report import ModuleEffect
from stratagem.optimizers.study import Proposer, Study
from stratagem.runtime.core.errors import ReplyError
from stratagem.runtime.core.parts import ROOT, parts_of
from stratagem.signatures.self_discover import MAX_MODULES, ReasoningStructure

_MAX_PROPOSALS = 30
_PLAIN = ReasoningStructure(steps=("Think step by step",))


@dataclass(eq=False, kw_only=True)
class StructureProposer(Proposer):
    """Proposes subsets of reasoning modules, starting from the model's own selection."""

    share: float = 1.0
    _effects: list[ModuleEffect] = field(default_factory=list, init=False, repr=False)

    def applies(self, program: dspy.Module) -> bool:
        return bool(_discoverers(program))

    def warm_start(self, program: dspy.Module, earlier: dspy.Module) -> list[dspy.Example]:
        namesakes = _discoverers(earlier)
        for path, part in _discoverers(program).items():
            part.structure = part.structure or getattr(namesakes.get(path), "structure", None)
        return []

    def prepare(self, study: Study, program: dspy.Module) -> None:
        """Discover each missing structure now, or every copy of the program would pay for one."""
        for part in _discoverers(program).values():
            part.structure = part.structure or part.structure_of_demos() or _discover(study, part)

    def propose(self, study: Study) -> None:
        self._effects = []
        self.tune(study, study.best)

    def finalize(self, study: Study, program: dspy.Module) -> dict[str, Any]:
        effects, self._effects = self._effects, []
        return {"modules": effects}

    def tune(self, study: Study, base: Candidate) -> Candidate:
        """Race this candidate with other structures, and return the best of them."""
        paths = list(_discoverers(base.program))
        for at, path in enumerate(paths):
            with study.share(1 / (len(paths) - at)):
                base = self._search(study, base, path)
        return base

    def _search(self, study: Study, base: Candidate, path: str) -> Candidate:
        race, part = study.race, _discoverers(base.program)[path]
        assert part.structure is not None
        tried: dict[frozenset[str], Candidate | None] = {frozenset(part.structure.modules): base}
        by_steps = {part.structure.steps: base}

        def submit(structure: ReasoningStructure, summary: str) -> Candidate:
            if structure.steps not in by_steps:
                program = base.program.deepcopy()
                changed = _discoverers(program)[path]
                changed.structure, changed.solver.demos = structure, []  # They fill in the old one.
                by_steps[structure.steps] = study.submit(program, summary)
            return by_steps[structure.steps]

        def estimate(modules: Sequence[str]) -> float:
            """Race these modules. With none, the model selects them."""
            if not modules or frozenset(modules) not in tried:
                try:
                    structure = _discover(study, part, modules)
                except ReplyError:
                    tried.setdefault(frozenset(modules), None)
                else:
                    modules = structure.modules
                    summary = f"self-discover on {', '.join(modules)}"
                    tried[frozenset(modules)] = submit(structure, summary)
            candidate = tried.get(frozenset(modules))
            return race.estimate(candidate) if candidate else min(0.0, base.mean)

        def best() -> frozenset[str]:
            made = {modules: each for modules, each in tried.items() if each}
            return max(made, key=lambda m: (len(made[m].outcomes), race.estimate(made[m]), -len(m)))

        if study.has_budget() and path == ROOT:
            plain = ChainOfThought(part.signature, budget=part.budget)
            plain.predict.lm, plain.predict.config = part.solver.lm, dict(part.solver.config)
            study.submit(plain, "chain-of-thought")
        elif study.has_budget():
            submit(_PLAIN, "plain reasoning")
        if study.has_budget() and not part.structure.modules:
            estimate(())
        names = list(part.discovery.modules)
        with study.sampler() as sampler:
            for turn in range(_MAX_PROPOSALS):
                if study.is_solved or not study.has_budget():
                    break
                # An ablation of the best subset shows what one module is worth.
                ablations = [s for m in sorted(best()) if (s := best() - {m}) and s not in tried]
                if ablations and turn % 2 == 0:
                    estimate(sorted(ablations[0]))
                    continue
                trial = sampler.ask()
                size = trial.suggest_int("size", 1, MAX_MODULES - 1)
                drawn = {trial.suggest_categorical(f"module {n}", names) for n in range(size)}
                if trial.suggest_categorical("with the best", (True, False)):
                    drawn = {*sorted(best())[: MAX_MODULES - 1], min(drawn)}
                sampler.tell(trial, estimate(sorted(drawn)))
        while study.has_budget(for_candidate=False) and race.promote():
            pass
        scores = {
            modules: race.estimate(each) for modules, each in tried.items() if each and modules
        }
        self._effects += _effects(scores, best())
        return tried[best()] or base


def _discoverers(program: dspy.Module) -> dict[str, SelfDiscover]:
    parts = parts_of(program, SelfDiscover).items()
    return {path: part for path, part in parts if not part.per_input}


def _discover(study: Study, part: SelfDiscover, chosen: Sequence[str] = ()) -> ReasoningStructure:
    """Have the teacher make a structure, of the chosen modules or of those that it selects."""
    discovery = part.discovery.deepcopy()
    if study.teacher:
        discovery.set_lm(study.teacher)
    fits = part.signature.input_fields.keys() <= set(study.trainset[0].inputs().keys())
    inputs = part.discovery_inputs(study.trainset if fits else (), chosen)
    example = dspy.Example(inputs).with_inputs(*inputs)
    (outcome,) = study.evaluate(discovery, [example], mode="predict")
    if outcome.prediction is None:
        assert outcome.error is not None
        raise outcome.error if outcome.score is None else ReplyError(str(outcome.error))
    return ReasoningStructure.model_validate(outcome.prediction.structure)


def _effects(scores: dict[frozenset[str], float], best: frozenset[str]) -> list[ModuleEffect]:
    """For each module, the mean score of the subsets with it, less that of those without."""
    effects = []
    for name in sorted(frozenset().union(*scores)):
        having, lacking = (
            [s for m, s in scores.items() if (name in m) is x] for x in (True, False)
        )
        effect = round(statistics.fmean(having) - statistics.fmean(lacking), 3) if lacking else None
        effects.append(
            ModuleEffect(name=name, in_best=name in best, subsets=len(having), effect=effect)
        )
    return sorted(effects, key=lambda each: (not each.in_best, -(each.effect or 0)))
