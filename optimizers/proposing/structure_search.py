"""Searching for the reasoning modules that make Self-Discover score best."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.racing.studies import study
from stratagem.optimizers.scoring.report import ModuleEffect
from stratagem.optimizers.search.base import Search
from stratagem.optimizers.search.preparing import discover, discoverers
from stratagem.runtime.authoring.worked import Worked
from stratagem.runtime.core.errors import InputError, ReplyError
from stratagem.runtime.core.parts import ROOT
from stratagem.signatures.self_discover import MOST_MODULES, ReasoningStructure

_MOST_PROPOSALS = 30
_PLAIN = ReasoningStructure(steps=("Think step by step",))


@dataclass(eq=False, repr=False, kw_only=True)
class StructureSearch(Search):
    """Chooses the reasoning modules of a `SelfDiscover`, or of each one within a program.

    It starts from the model's own selection, and returns plain chain of thought if that wins.
    """

    def _student(self, student: Any, worked: list[Worked]) -> dspy.Module:
        if not discoverers(super()._student(student, worked)):
            raise InputError(
                "StructureSearch tunes a SelfDiscover without per_input, and the program has none."
            )
        return student

    async def _explore(self, session: Session, worked: list[Worked]) -> None:
        base, used = session.race.candidates[0], session.share_used
        paths = list(discoverers(base.program))
        for number, path in enumerate(paths, 1):
            until = used + (1 - used) * number / len(paths)
            base = await search_structures(self, session, base, path, until=until)


async def search_structures(
    search: Search, session: Session, base: Candidate, path: str, *, until: float
) -> Candidate:
    """Race the base with other structures at this path, and return the best of them."""
    race, part = session.race, discoverers(base.program)[path]
    assert part.structure is not None
    tried: dict[frozenset[str], Candidate | None] = {frozenset(part.structure.modules): base}
    by_steps = {part.structure.steps: base}

    async def enter(structure: ReasoningStructure, words: str) -> Candidate:
        if structure.steps not in by_steps:
            program = base.program.deepcopy()
            changed = discoverers(program)[path]
            changed.structure, changed.solver.demos = structure, []  # They fill in the old one.
            by_steps[structure.steps] = await session.enter(program, words)
        return by_steps[structure.steps]

    async def estimate(modules: Sequence[str]) -> float:
        """With no modules, the model selects them."""
        if not modules or frozenset(modules) not in tried:
            try:
                structure = await discover(session, part, search.teacher, modules)
            except ReplyError:
                tried.setdefault(frozenset(modules), None)
            else:
                modules, words = structure.modules, ", ".join(structure.modules)
                tried[frozenset(modules)] = await enter(structure, f"self-discover on {words}")
        candidate = tried.get(frozenset(modules))
        return race.estimate(candidate) if candidate else 0.0

    def best() -> frozenset[str]:
        made = {modules: each for modules, each in tried.items() if each}
        return max(made, key=lambda m: (len(made[m].outcomes), race.estimate(made[m]), -len(m)))

    if session.is_open(until) and path == ROOT:
        plain = ChainOfThought(part.signature, budget=part.budget)
        plain.predict.lm, plain.predict.config = part.solver.lm, dict(part.solver.config)
        await session.enter(plain, "chain-of-thought")
    elif session.is_open(until):
        await enter(_PLAIN, "plain reasoning")
    if session.is_open(until) and not part.structure.modules:
        await estimate(())

    names = list(part.discovery.modules)
    with study(search.seed) as proposals:
        for turn in range(_MOST_PROPOSALS):
            if race.is_unbeatable or not session.is_open(until):
                break
            # Leaving one out of the best subset shows what that module is worth.
            fewer = [less for m in sorted(best()) if (less := best() - {m}) and less not in tried]
            if fewer and turn % 2 == 0:
                await estimate(sorted(fewer[0]))
                continue
            trial = proposals.ask()
            size = trial.suggest_int("size", 1, MOST_MODULES - 1)
            drawn = {trial.suggest_categorical(f"module {n}", names) for n in range(size)}
            if trial.suggest_categorical("with the best", (True, False)):
                drawn = {*sorted(best())[: MOST_MODULES - 1], min(drawn)}
            proposals.tell(trial, await estimate(sorted(drawn)))
    if until >= 1:
        await race.finish()
    scores = {modules: race.estimate(each) for modules, each in tried.items() if each and modules}
    session.modules += _effects(scores, best())
    return tried[best()] or base


def _effects(scores: dict[frozenset[str], float], best: frozenset[str]) -> list[ModuleEffect]:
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
