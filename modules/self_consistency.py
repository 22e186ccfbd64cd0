"""Self-consistency (Wang et al., arXiv 2203.11171)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy
from dspy.utils.exceptions import DSPyError

from stratagem.modules.chain_of_thought import ChainOfThought
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import BudgetExceededError, InputError, check_count
from stratagem.runtime.common.record import FINISHED, Result, Step
from stratagem.runtime.common.task import SignatureLike, signature_of, unused_name
from stratagem.runtime.common.text import answer_key
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.tool import side_effects_of


@dataclass(frozen=True, kw_only=True)
class Vote(Step):
    """Each distinct answer with its votes, the winner first."""

    tally: tuple[tuple[dict[str, Any], int], ...]


class SelfConsistency(Pattern, name="self-consistency"):
    """Samples a module and returns the most common answer, with the share of votes for it as
    `agreement`. Of tied answers, the first sampled wins.

    Samples are drawn concurrently, but only as many at a time as could settle the vote, and none
    once it is settled. A sample that fails has no vote.

    Args:
        signature: A module to sample, or a signature to sample by chain of thought.
        samples: The most samples.
        vote_on: The outputs that must agree. By default all, without regard to case and spacing.
    """

    search_settings = ({"samples": 3}, {"samples": 7})

    def __init__(
        self,
        signature: SignatureLike | dspy.Module,
        *,
        samples: int = 5,
        vote_on: Sequence[str] | None = None,
        budget: Budget | None = None,
    ) -> None:
        module = signature if isinstance(signature, dspy.Module) else ChainOfThought(signature)
        super().__init__(signature_of(module), budget=budget)
        check_count("samples", samples)
        outputs = list(self.signature.output_fields)
        if vote_on is not None and not (vote_on and set(vote_on) <= set(outputs)):
            raise InputError(f"vote_on must list some of the outputs {outputs}, not {vote_on!r}.")
        if writers := side_effects_of(module):
            raise InputError(
                f"Each sample would repeat the side effects of {', '.join(writers)}. "
                "Sample a module with read-only tools."
            )
        self.module = module
        self.samples = samples
        self.vote_on = list(vote_on or outputs)

    async def solve(self, run: Run) -> dspy.Prediction:
        votes: Counter[str] = Counter()
        first: dict[str, dspy.Prediction] = {}
        left = self.samples
        while wave := _enough_to_settle(votes, left):
            left -= wave
            try:
                replies = await run.sample(self.module, wave)
            except BudgetExceededError as limit:
                if not votes:
                    raise
                run.stop_reason = limit.reason
                break
            except DSPyError:
                if not (votes or left):
                    raise
                continue
            for reply in replies:
                votes[ballot := answer_key([reply[name] for name in self.vote_on])] += 1
                first.setdefault(ballot, reply)
        ranking = votes.most_common()
        winner = first[ranking[0][0]]
        run.keep(winner)
        if isinstance(winner, Result) and run.stop_reason == FINISHED:
            run.stop_reason = winner.run.stop_reason
        tally = tuple((run.outputs(first[ballot]), count) for ballot, count in ranking)
        run.record(Vote(role="vote", tally=tally))
        fields = dict(winner.items())
        return dspy.Prediction(
            fields | {unused_name("agreement", fields): ranking[0][1] / votes.total()}
        )


def _enough_to_settle(votes: Counter[str], left: int) -> int:
    """The fewest further samples after which the leader could be out of reach."""
    leader, runner_up, *_ = [count for _, count in votes.most_common(2)] + [0, 0]
    return max(min((runner_up + left - leader) // 2 + 1, left), 0)
