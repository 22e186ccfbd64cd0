"""Self-consistency (Wang et al., arXiv 2203.11171)."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import dspy
from dspy.utils.exceptions import DSPyError

from stratagem.authoring import (
    Budget,
    BudgetExceededError,
    InputError,
    Pattern,
    Result,
    Run,
    SignatureLike,
    Step,
    StopReason,
    Task,
    Toolbox,
    check_count,
)
from stratagem.modules.chain_of_thought import ChainOfThought

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Vote(Step):
    """Each distinct answer with its votes, the winner first."""

    tally: tuple[tuple[dict[str, Any], int], ...]


class SelfConsistency(Pattern, name="self-consistency"):
    """Samples a module and returns the most common answer, with the share of votes for it as
    `agreement` and as `run.confidence`. Of tied answers, the first sampled wins.

    Samples are drawn concurrently, but only as many at a time as could settle the vote, and none
    once it is settled. A sample that fails has no vote.

    Only the first sample calls tools that are not declared read-only. The others get its results,
    and abstain if they ask for any other such call.

    Args:
        signature: A module to sample, or a signature to sample by chain of thought.
        samples: The maximum number of samples.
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
        super().__init__(Task(module).signature, budget=budget)
        check_count("samples", samples)
        outputs = list(self.signature.output_fields)
        if vote_on is not None and not (vote_on and set(vote_on) <= set(outputs)):
            raise InputError(f"vote_on must list some of the outputs {outputs}, not {vote_on!r}.")
        if writers := Toolbox.side_effects_in(module) + Toolbox.undeclared_in(module, foreign=True):
            raise InputError(
                f"Each sample would repeat any side effects of {', '.join(writers)}. "
                "Sample a module whose tools are declared with @stratagem.read_only."
            )
        self.module = module
        self.samples = samples
        self.vote_on = list(vote_on or outputs)

    async def solve(self, run: Run) -> dspy.Prediction:
        votes: Counter[str] = Counter()
        first: dict[str, dspy.Prediction] = {}
        task, remaining = Task(self.signature), self.samples
        has_undeclared_tools, abstentions = bool(Toolbox.undeclared_in(self.module)), 0
        while batch_size := _next_batch_size(votes, remaining):
            batch_size = 1 if has_undeclared_tools and not votes else batch_size
            remaining -= batch_size
            try:
                if has_undeclared_tools and votes:
                    drawn = await run.survivors(*(self._speculate(run) for _ in range(batch_size)))
                    replies = [reply for reply in drawn if reply is not None]
                    abstentions += len(drawn) - len(replies)
                else:
                    replies = await run.sample(self.module, batch_size)
            except BudgetExceededError as limit:
                if not votes:
                    raise
                run.stop_reason = limit.reason
                break
            except DSPyError:
                if not (votes or remaining):
                    raise
                continue
            for reply in replies:
                votes[ballot := task.answer_key(reply, self.vote_on)] += 1
                first.setdefault(ballot, reply)
        ranking = votes.most_common()
        winning_ballot, winning_votes = ranking[0]
        winner = first[winning_ballot]
        run.keep(winner)
        if isinstance(winner, Result) and run.stop_reason == StopReason.FINISHED:
            run.stop_reason = winner.run.stop_reason
        tally = tuple((run.outputs(first[ballot]), count) for ballot, count in ranking)
        run.record(Vote(role="vote", tally=tally))
        total = votes.total() + abstentions
        share = winning_votes / total
        # Samples agree easily on an input that their module knows it can't answer.
        is_ruled_out = isinstance(winner, Result) and winner.run.confidence == 0
        run.set_confidence(0.0 if is_ruled_out else share, self._shares(tally, total))
        agreement = {task.unused_name("agreement", winner.keys()): share}
        return dspy.Prediction(dict(winner) | agreement)

    async def _speculate(self, run: Run) -> dspy.Prediction | None:
        """Draw a sample on the results of the first. Return None if it needed another call."""
        with run.branch(fresh=True), Toolbox.speculating() as refused:
            reply = await run.ask(self.module)
        if refused:
            logger.warning(
                "A sample has no vote, since it asked for a new call to %s. If that changes "
                "nothing, declare it with @stratagem.read_only.",
                refused[0],
            )
        return None if refused else reply

    def _shares(
        self, tally: Sequence[tuple[dict[str, Any], int]], total: int
    ) -> dict[Any, float] | None:
        """Return each answer's fraction of the votes, or None unless answers are single scalars."""
        name, *others = self.vote_on
        if others or not all(isinstance(each[name], str | int | float | Enum) for each, _ in tally):
            return None
        return {answer[name]: count / total for answer, count in tally}


def _next_batch_size(votes: Counter[str], remaining: int) -> int:
    """Return the minimum number of further samples that could decide the vote."""
    leader, runner_up, *_ = [count for _, count in votes.most_common(2)] + [0, 0]
    return max(min((runner_up + remaining - leader) // 2 + 1, remaining), 0)
