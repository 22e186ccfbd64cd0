from collections import Counter

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import echo
from support.tasks import ask

TASK = "question -> answer"


def vote(answers, module=TASK, **options):
    script = [a if isinstance(a, Exception) else {"reasoning": "r", "answer": a} for a in answers]
    program = sg.SelfConsistency(module, **{"samples": len(answers), **options})
    lm = ScriptedModel(script, cache=True)
    return ask(program, lm, question=str(answers)), lm.calls


def test_it_stops_once_the_outcome_cannot_change():
    out, calls = vote(["Paris", "paris.", " PARIS", "Rome", "Rome"])
    assert (out.answer.strip(" .").lower(), out.agreement, len(calls)) == ("paris", 1, 3)


def test_it_samples_until_the_vote_is_decided_and_reports_the_tally():
    out, calls = vote(["a", "b", "c", "b", "b"])
    assert (out.answer, out.agreement, len(calls)) == ("b", 0.6, 5)
    assert out.run.steps[-1].tally[0] == ({"answer": "b"}, 3)


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_stopping_early_never_changes_the_winner(answers):
    dspy.cache.reset_memory_cache()
    counts = Counter(answers)
    assert counts[vote(answers)[0].answer] == max(counts.values())


def test_failed_samples_have_no_vote():
    down = dspy.LMServerError("down")
    out, _ = vote([down, down, down, "a", down])
    assert (out.answer, out.agreement) == ("a", 1)


def test_at_the_limit_the_votes_so_far_decide():
    out, calls = vote(["a", "b", "a", "b", "b"], budget=sg.Budget(calls=3))
    assert (out.answer, out.run.stop_reason, len(calls)) == ("a", "call_limit", 3)


def test_only_a_winning_sample_is_traced():
    with dspy.context(trace=(trace := [])):
        vote(["a", "b", "b"])
    assert [outputs.answer for _, _, outputs in trace] == ["b"]


def test_it_samples_any_module():
    class Mine(dspy.Module):
        def __init__(self):
            self.think = dspy.ChainOfThought("text -> answer")

        def forward(self, question):
            return self.think(text=question)

    assert vote(["a", "b", "b"], Mine())[0].answer == "b"


def test_it_votes_on_the_chosen_outputs():
    script = [{"answer": "a", "why": why} for why in "xy"]
    program = sg.SelfConsistency(
        sg.ZeroShot("question -> answer, why"), samples=3, vote_on=["answer"]
    )
    assert ask(program, ScriptedModel(script)).agreement == 1


def test_side_effects_are_refused():
    with pytest.raises(sg.InputError, match="side effects of echo"):
        sg.SelfConsistency(sg.ReAct(TASK, tools=[sg.Tool(echo, side_effects=True)]))
