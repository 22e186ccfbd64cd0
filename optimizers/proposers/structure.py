"""Proposing the reasoning modules of a `SelfDiscover`."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.modules.self_discover import SelfDiscover
from stratagem.optimizers.proposers.demo_sets import MAX_DEMOS
from stratagem.optimizers.proposers.demos import DemoProposer
from stratagem.optimizers.race import Candidate
from stratagem.optimizers.report import ModuleEffect
from stratagem.optimizers.study import Proposer, Study
from stratagem.runtime.core.checks import check_count
from stratagem.runtime.core.errors import ReplyError
from stratagem.runtime.core.parts import ROOT, parts_of
from stratagem.signatures.self_discover import MAX_MODULES, ReasoningStructure

_MAX_STRUCTURES = 6
_SCREENING_SHARE = 0.5  # The rest goes to the finalists' demos.
_PLAIN = ReasoningStructure(steps=("Think step by step",))


@dataclass(eq=False, kw_only=True)
class StructureProposer(Proposer):
    """Proposes subsets of reasoning modules, starting from the model's own selection.

    The best structure is then compared with chain of thought, each in its better reply form and
    with its own bootstrapped demos.

    Args:
        max_demos: The most that one prompt shows. With 0, no demos are made.
    """

    max_demos: int = MAX_DEMOS
    share: float = 1.0
    _effects: list[ModuleEffect] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        check_count("max_demos", self.max_demos, least=0)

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
        with study.share(_SCREENING_SHARE if self.max_demos else 1):
            finalists = self._finalists(study, study.best)
        for at, base in enumerate(finalists if self.max_demos else ()):
            with study.share(1 / (len(finalists) - at)):
                if study.has_budget():
                    DemoProposer(max_demos=self.max_demos).tune(study, base)

    def finalize(self, study: Study, program: dspy.Module) -> dict[str, Any]:
        effects, self._effects = self._effects, []
        return {"modules": effects}

    def tune(self, study: Study, base: Candidate) -> Candidate:
        """Race this candidate with other structures and reply forms, and return the best."""
        return self._finalists(study, base)[0]

    def _finalists(self, study: Study, base: Candidate) -> list[Candidate]:
        """Return the best candidate with a structure, and then any best one that has none."""
        paths, plain = list(_discoverers(base.program)), list[Candidate]()
        for at, path in enumerate(paths):
            with study.share(1 / (len(paths) - at)):
                base, plain = self._search(study, base, path)
        return list(dict.fromkeys([base, *plain]))

    def _search(
        self, study: Study, base: Candidate, path: str
    ) -> tuple[Candidate, list[Candidate]]:
        race, part = study.race, _discoverers(base.program)[path]
        assert part.structure is not None

        def rank(candidate: Candidate) -> tuple[bool, float, int]:
            return len(candidate.outcomes) > 1, race.estimate(candidate), len(candidate.outcomes)

        forms, plain = [base], []
        for form in part.solver.reply_forms:
            if form != part.solver.reply_form and study.has_budget():
                program = _changed(base.program, path, part.structure, form)
                forms.append(study.submit(program, _summary("self-discover", form)))
        for form in part.solver.reply_forms:
            if study.has_budget():
                plain.append(study.submit(*_without_structure(base.program, path, form)))
        base = max(forms, key=rank)
        form = _discoverers(base.program)[path].solver.reply_form
        tried: dict[frozenset[str], Candidate | None] = {frozenset(part.structure.modules): base}
        by_steps = {part.structure.steps: base}

        def best() -> frozenset[str]:
            made = {modules: each for modules, each in tried.items() if each}
            return max(made, key=lambda modules: (rank(made[modules]), -len(modules)))

        rng = random.Random(study.seed)
        for turn in range(_MAX_STRUCTURES):
            has_rows = study.has_budget() and study.share_affords(base, len(race.examples) // 2)
            if study.is_solved or not has_rows:
                break
            # An ablation of the best subset shows what one module is worth.
            ablations = [s for m in sorted(best()) if (s := best() - {m}) and s not in tried]
            if turn == 0 and not part.structure.modules:
                modules = frozenset[str]()  # The model selects them.
            elif ablations and turn % 3 != 2:
                modules = ablations[0]
            else:
                kept = sorted(best())[: MAX_MODULES - 1]
                others = [name for name in part.discovery.modules if name not in kept]
                if (modules := frozenset([*kept, rng.choice(others)])) in tried:
                    continue
            try:
                structure = _discover(study, part, sorted(modules))
            except ReplyError:
                tried.setdefault(modules, None)
                continue
            if structure.steps not in by_steps:
                summary = _summary(f"self-discover on {', '.join(structure.modules)}", form)
                program = _changed(base.program, path, structure, form)
                by_steps[structure.steps] = study.submit(program, summary)
            tried[frozenset(structure.modules)] = by_steps[structure.steps]
        while study.has_budget(for_candidate=False) and race.promote():
            pass
        scores = {
            modules: race.estimate(each) for modules, each in tried.items() if each and modules
        }
        self._effects += _effects(scores, best())
        return tried[best()] or base, [max(plain, key=rank)] if plain else []


def _changed(program: dspy.Module, path: str, structure: ReasoningStructure, form: Any) -> Any:
    """Return a copy of the program whose `SelfDiscover` has this structure and reply form."""
    part = _discoverers(program := program.deepcopy())[path]
    if structure != part.structure:
        part.structure, part.solver.demos = structure, []  # They fill in the old one.
    part.solver.reply_form = form
    return program


def _without_structure(program: dspy.Module, path: str, form: Any) -> tuple[dspy.Module, str]:
    """Return the program with chain of thought in place of the structure, and its summary."""
    if path != ROOT:
        return _changed(program, path, _PLAIN, form), _summary("plain reasoning", form)
    plain = ChainOfThought(program.signature, budget=program.budget)
    plain.predict.lm, plain.predict.config = program.solver.lm, dict(program.solver.config)
    plain.predict.reply_form = form
    return plain, _summary("chain-of-thought", form)


def _summary(name: str, form: str) -> str:
    return name if form == "json" else f"{name} in plain text"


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
    """Return for each module the mean score of the subsets with it, less that of the others."""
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
