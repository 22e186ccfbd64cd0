import dspy
import pytest

import stratagem as sg
from stratagem.authoring import Attempts, Evaluator, Pattern, Role, StopReason
from stratagem.testing import ScriptedModel
from support.tasks import ask


class BestOf(Pattern):
    def __init__(self, signature, *, budget=None):
        super().__init__(signature, budget=budget)
        self.evaluator = Evaluator(lambda inputs, out: out.answer / 10)
        self.solver = Role(self.signature, answers=True)

    async def solve(self, run):
        attempts = Attempts(run, self.evaluator)
        for _ in range(3):
            attempt = await attempts.make(self.solver, fresh=True)
            await attempts.judge(attempt)
            if attempt.passed:
                return attempt.answer
        attempts.stop(StopReason.TRIAL_LIMIT)
        return attempts.best()


def best_of(*replies, budget=None):
    script = [{"answer": each} if isinstance(each, int) else each for each in replies]
    with dspy.context(adapter=sg.LeanAdapter(repairs=0)):
        return ask(BestOf("question -> answer: int", budget=budget), ScriptedModel(script))


def test_a_pass_ends_the_loop():
    out = best_of(3, 10)
    assert (out.answer, out.run.stop_reason, out.run.verdict.passed) == (10, "finished", True)


def test_a_bad_reply_is_survived_and_the_best_is_kept():
    out = best_of(7, "No idea.", 2)
    assert (out.answer, out.run.stop_reason, out.run.verdict.score) == (7, "trial_limit", 0.7)
    assert type(out.run.stop_reason) is str


def test_a_spent_budget_is_the_reason_given():
    out = best_of(4, budget=sg.Budget(calls=1))
    assert (out.answer, out.run.stop_reason) == (4, "call_limit")


def test_without_any_answer_the_last_failure_is_raised():
    with pytest.raises(sg.ReplyError) as caught:
        best_of("One.", "Two.", "Three.")
    assert caught.value.lm_response == "Three."
