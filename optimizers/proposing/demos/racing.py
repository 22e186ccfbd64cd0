"""Proposing sets of demos for one program, and entering them in the race."""

import math
from collections import Counter

import dspy

from stratagem.data.splitting import Labelling
from stratagem.optimizers.proposing.demos.from_chains import ChainDemos, chain_demos
from stratagem.optimizers.proposing.demos.from_errors import completed, improved
from stratagem.optimizers.proposing.demos.sources import gather_pools, good_enough_for
from stratagem.optimizers.proposing.demos.space import DemoSet
from stratagem.optimizers.racing.candidate import Candidate
from stratagem.optimizers.racing.race import Race
from stratagem.optimizers.racing.session import Session
from stratagem.optimizers.racing.studies import study
from stratagem.optimizers.scoring.running import Outcome
from stratagem.optimizers.search.base import Search
from stratagem.runtime.authoring.worked import Worked

_OPENING = 4  # Candidates in the likeliest forms, before Optuna has a say.
_BEFORE_LEARNING_FROM_ERRORS = 2
_MOST_PROPOSALS = 60
# Sets that the budget can't see through. The opening's last is the smallest.
_MOST_UNAFFORDABLE = 4
_BOOTSTRAP_SHARE = 0.3
_AFTER_AN_OVERFLOW = 0.8  # The share of an overflowing set's size that later sets may have.
_AFTER_A_PERFECT_SCORE = 6  # Proposals in which to look for a cheaper set that is as good.

_Sets = dict[str, DemoSet]


async def search_demos(
    search: Search,
    session: Session,
    base: Candidate,
    worked: list[Worked],
    *,
    most: int,
    tool_calls: int,
    until: float,
) -> None:
    """Race the base with other demos, until this share of the budget is used."""
    race, used = session.race, session.share_used
    has_demos = any(role.demos for role in base.program.predictors())
    if race.is_unbeatable and not has_demos:
        return
    prefix = "" if base is race.candidates[0] else f"{base.summary} with "
    raced: dict[Candidate, tuple[ChainDemos, _Sets]] = {}
    cap = 0 if worked else tool_calls
    for chains in await chain_demos(session, base.program, cap=cap, seed=search.seed):
        if not raced or (session.is_open(until) and not race.is_unbeatable):
            sets = chains.sets_for(base.program, most)
            summary = f"{prefix}{_in_words(sets)}, from found chains with {chains.wording}"
            raced[await session.enter(_with(base.program, sets), summary)] = chains, sets
    best_chains = raced[max(raced, key=race.estimate)][0] if raced else None
    good_enough = good_enough_for(base.outcomes)
    pools, without = await gather_pools(
        session,
        base.program,
        worked,
        chains=best_chains.by_shape if best_chains else [],
        teacher=search.teacher,
        most=most,
        good_enough=good_enough,
        until=used + (until - used) * _BOOTSTRAP_SHARE,
        bootstrap=not (best_chains and best_chains.are_enough),
    )
    if without:
        where = f" in {base.summary}" if prefix else ""
        session.notes.append(
            f"No run that scored {good_enough} or more gave a demo for {', '.join(without)}"
            f"{where}. Check the metric, name a stronger teacher, "
            "label all of the role's fields, or give a tool pattern worked examples."
        )
    family: dict[Candidate, _Sets] = {base: {pool.role: pool.own for pool in pools}}
    family |= {each: family[base] | sets for each, (_, sets) in raced.items()}
    label_of, attempts = Labelling(session.parts.pool, session.parts.declared), Counter[Candidate]()
    longest = math.inf  # The size of demos that may still fit the context window.

    def fitted(sets: _Sets) -> _Sets | None:
        """None if it could at best tie, at a higher price."""
        while _size(sets) > longest:
            sets = {name: demos.shortened() for name, demos in sets.items()}
        leader = race.leader
        is_futile = race.is_unbeatable and leader in family and _size(sets) >= _size(family[leader])
        return None if is_futile else sets

    async def estimates(proposed: list[_Sets]) -> list[float]:
        nonlocal longest
        entering = {at: sets for at, sets in enumerate(map(fitted, proposed)) if sets is not None}
        entered = await session.enter_all(
            [(_with(base.program, sets), prefix + _in_words(sets)) for sets in entering.values()]
        )
        found = [0.0] * len(proposed)
        for (at, sets), candidate in zip(entering.items(), entered, strict=True):
            if not race.is_too_long(candidate):
                family.setdefault(candidate, sets)
                found[at] = race.estimate(candidate)
                continue
            longest = min(longest, _size(sets) * _AFTER_AN_OVERFLOW)
            if longest and session.is_open(until):
                (found[at],) = await estimates([sets])
        return found

    if has_demos and pools and session.is_open(until):
        await estimates([{pool.role: completed(pool) for pool in pools}])
    opening = [
        {k: v for p in pools for k, v in p.opening(turn).items()} for turn in range(_OPENING)
    ]
    patience = _AFTER_A_PERFECT_SCORE
    with study(search.seed, opening) as proposals:
        for first in range(0, _MOST_PROPOSALS if pools else 0, race.width):
            if race.is_unbeatable:
                patience -= 1 if race.width == 1 else _AFTER_A_PERFECT_SCORE
            probed = [each for each in family if len(each.outcomes) == 1]
            unaffordable = sum(not session.affords(each, race.left(each)) for each in probed)
            if patience < 0 or unaffordable >= _MOST_UNAFFORDABLE or not session.is_open(until):
                break
            best, failures = _best_fixed_set(race, family, good_enough)
            proposed, trials = [], {}
            for at, turn in enumerate(range(first, first + race.width)):
                if failures and turn >= _BEFORE_LEARNING_FROM_ERRORS and turn % 2 == 0:
                    sets, attempt = family[best], attempts[best]
                    attempts[best] += 1
                    proposed.append(
                        {
                            p.role: improved(p, sets[p.role], failures, label_of, attempt)
                            for p in pools
                        }
                    )
                else:
                    trials[at] = proposals.ask()
                    proposed.append({p.role: p.propose(trials[at]) for p in pools})
            for at, estimate in enumerate(await estimates(proposed)):
                if at in trials:
                    proposals.tell(trials[at], estimate)


def _best_fixed_set(
    race: Race, family: dict[Candidate, _Sets], good_enough: float
) -> tuple[Candidate, list[Outcome]]:
    """The best of those that have fixed demos, and its failures."""
    fixed = [
        each
        for each, sets in family.items()
        if len(each.outcomes) > 1 and any(one.demos and not one.nearest for one in sets.values())
    ]
    best = max(fixed or family, key=lambda each: (len(each.outcomes), race.estimate(each)))
    return best, [o for o in best.measured if fixed and (o.score or 0) < good_enough]


def _with(program: dspy.Module, sets: _Sets) -> dspy.Module:
    copy = program.deepcopy()
    roles = dict(copy.named_predictors())
    for name, demos in sets.items():
        demos.give_to(roles[name])
    return copy


def _in_words(sets: _Sets) -> str:
    if len(sets) == 1:
        return str(*sets.values())
    return " and ".join(f"{demos} for {name}" for name, demos in sets.items())


def _size(sets: _Sets) -> float:
    return sum(demos.size for demos in sets.values())
