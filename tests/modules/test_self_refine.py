import asyncio

import dspy
import pytest

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, add, call
from support.tasks import ask

TASK = "question -> answer"


def draft(text):
    return {"answer": text}


def checks(*met):
    return {"checks": {str(n): {"comment": f"Note {n}.", "met": m} for n, m in enumerate(met, 1)}}


def scored(**scores):
    return lambda inputs, out: dspy.Prediction(
        score=scores[out.answer], feedback=f"On {out.answer}"
    )


def test_every_draft_is_scored_and_the_best_returned():
    lm = ScriptedModel(map(draft, "abc"))
    options = {"evaluator": scored(a=60, b=75, c=40), "threshold": 80, "critic": False}
    out = ask(sg.SelfRefine(TASK, max_rounds=2, **options), lm)
    assert [step.score for step in out.run.steps if isinstance(step, sg.Verdict)] == [60, 75, 40]
    assert (out.answer, out.run.stop_reason) == ("b", "round_limit")
    assert (out.run.verdict.score, out.run.verdict.passed) == (75, False)
    assert lm.calls[2].text.startswith(lm.calls[1].text)
    assert "On a" in lm.calls[2].text
    assert "On b" in lm.calls[2].last


def test_a_first_draft_that_passes_is_not_revised():
    out = ask(sg.SelfRefine(TASK), ScriptedModel([draft("a"), checks(True)]))
    assert (out.answer, out.run.stop_reason, out.run.verdict.passed) == ("a", "finished", True)


def test_the_critic_sees_the_rules_and_the_reviser_what_is_unmet():
    class Poem(dspy.Signature):
        """Write for children."""

        question: str = dspy.InputField()
        answer: str = dspy.OutputField(desc="four lines")

    lm = ScriptedModel([draft("a"), checks(True, False), draft("b"), checks(True, True)])
    out = ask(sg.SelfRefine(Poem, criteria=["It rhymes.", "用中文写。"]), lm, question="Cats")
    for needed in ("Write for children.", "four lines", "Cats", "It rhymes.", "draft: a"):
        assert needed in lm.calls[1].text
    assert "Note 2. (Required: 用中文写。)" in lm.calls[2].last
    assert "rhymes" not in lm.calls[2].last
    assert out.run.verdict.criteria == {"It rhymes.": True, "用中文写。": True}


def test_generic_feedback_is_an_impression_and_a_mark():
    replies = [
        draft("a"),
        {"remark": "Dull.", "mark": 3},
        draft("b"),
        {"remark": "Bad.", "mark": 1},
    ]
    out = ask(sg.SelfRefine(TASK, feedback="generic", max_rounds=1), lm := ScriptedModel(replies))
    assert (out.answer, out.run.verdict.score) == ("a", 0.5)
    assert "Dull." in lm.calls[2].last


def test_without_feedback_the_last_draft_is_returned():
    out = ask(sg.SelfRefine(TASK, feedback="none", max_rounds=2), ScriptedModel(map(draft, "abc")))
    assert (out.answer, out.run.stop_reason, out.run.verdict) == ("c", "finished", None)
    lm = ScriptedModel(map(draft, "ab"))
    out = ask(sg.SelfRefine(TASK, feedback="none", evaluator=scored(a=0, b=1)), lm)
    assert out.answer == "b"
    assert "On a" not in lm.calls[1].text


def test_fixed_rounds_continue_after_a_pass():
    lm = ScriptedModel([draft("a"), checks(True), draft("b"), checks(False)])
    out = ask(sg.SelfRefine(TASK, max_rounds=1, fixed_rounds=True), lm)
    assert (out.answer, out.run.stop_reason, len(lm.calls)) == ("a", "finished", 4)


def test_an_evaluator_adds_to_the_critic():
    lm = ScriptedModel([draft("a"), checks(False), draft("b")])
    assert ask(sg.SelfRefine(TASK, evaluator=scored(a=0, b=1)), lm).answer == "b"
    assert "On a" in lm.calls[1].last
    assert "On a" in lm.calls[2].last
    assert "Note 1." in lm.calls[2].last

    lm = ScriptedModel([draft("a"), checks(False), draft("b"), checks(True)])
    out = ask(sg.SelfRefine(TASK, evaluator=scored(a=1, b=1), criteria=["Short."]), lm)
    assert (out.answer, out.run.verdict.passed) == ("b", True)


def test_a_stronger_critic_solves_independently_and_checks_facts():
    facts = {"thought": "Done.", "action": {"facts": "The sum is 3."}}
    own = {"reasoning": "One and two.", "answer": "three"}
    strong = ScriptedModel([own, act(call("add", a=1, b=2)), facts, checks(True)])
    program = sg.SelfRefine(TASK, tools=[add], solve_first=True)
    program.critic.lm = strong
    ask(program, ScriptedModel([draft("my draft")]))
    assert "my draft" not in strong.calls[0].text
    assert "Result: 3" in strong.calls[2].last
    assert "three" in strong.calls[3].last
    assert "The sum is 3." in strong.calls[3].last


@pytest.mark.parametrize("outer", ["none", "pattern", "vote"])
def test_the_deadline_returns_the_best_draft_at_any_depth(outer):
    class Around(sg.Pattern):
        async def solve(self, run):
            return await run.ask(self.inner)

    program = sg.SelfRefine(TASK, criteria=["x", "y"])
    if outer == "pattern":
        program, inner = Around(TASK), program
        program.inner = inner
    elif outer == "vote":
        program = sg.SelfConsistency(program, samples=1)
    program.budget = sg.Budget(seconds=1)
    lm = ScriptedModel([draft("a"), checks(True, False), draft("b"), Reply({}, seconds=3600)])
    out = ask(program, lm)
    assert (out.answer, out.run.stop_reason) == ("a", "time_limit")


def test_an_unreadable_critic_leaves_the_draft_unjudged():
    out = ask(sg.SelfRefine(TASK), ScriptedModel([draft("a"), "?", "?", "?"]))
    assert (out.answer, out.run.stop_reason, out.run.verdict) == ("a", "bad_reply", None)


def test_a_repeated_draft_is_judged_once_and_the_next_is_sampled():
    lm = ScriptedModel([draft("a"), checks(False), draft("a"), draft("b"), checks(True)])
    assert ask(sg.SelfRefine(TASK), lm).answer == "b"
    assert lm.calls[3].request.config.temperature == 0.7


def test_no_failed_draft_becomes_a_demo():
    replies = [draft("a"), checks(False), draft("b"), checks(False), draft("c"), checks(True)]
    with dspy.context(trace=(trace := [])):
        ask(sg.SelfRefine(TASK), ScriptedModel(replies))
    assert [out.answer for _, _, out in trace if "answer" in out] == ["c"]


def test_a_module_writes_the_first_draft_and_loads_with_it(tmp_path):
    async def check(inputs, out):
        await asyncio.sleep(0)
        return out.answer == "b"

    sg.save(sg.SelfRefine(sg.ChainOfThought(TASK), evaluator=check, critic=False), tmp_path / "p")
    lm = ScriptedModel([{"reasoning": "Hm.", **draft(text)} for text in "ab"])
    assert ask(sg.load(tmp_path / "p", evaluator=check), lm).answer == "b"
    with pytest.raises(sg.InputError, match="evaluator="):
        sg.load(tmp_path / "p")


@pytest.mark.parametrize(
    "options",
    [
        {"criteria": "One text."},
        {"feedback": "harsh"},
        {"critic": False},
        {"threshold": 80},
        {"feedback": "none", "criteria": ["x"]},
        {"feedback": "none", "tools": [add]},
        {"evaluator": "exact"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(sg.InputError):
        sg.SelfRefine(TASK, **options)


def test_a_draft_that_passes_everything_beats_a_higher_score():
    lm = ScriptedModel([draft("a"), checks(False), draft("b"), checks(True)])
    program = sg.SelfRefine(TASK, evaluator=scored(a=0.9, b=0.6), threshold=0.5, criteria=["Kind."])
    assert ask(program, lm).answer == "b"


def test_a_critics_wrong_answer_is_no_demo():
    lm = ScriptedModel([draft("right"), {"reasoning": "Hm.", "answer": "wrong"}, checks(True)])
    with dspy.context(trace=(trace := [])):
        ask(sg.SelfRefine(TASK, solve_first=True), lm)
    assert [out.answer for _, _, out in trace if "answer" in out] == ["right"]


def test_an_overflow_loses_no_draft():
    lm = ScriptedModel([draft("a"), dspy.ContextWindowExceededError()])
    out = ask(sg.SelfRefine(TASK), lm)
    assert (out.answer, out.run.stop_reason) == ("a", "context_limit")


def test_a_reviser_may_be_shown_the_feedback_without_the_drafts():
    def evaluator(_inputs, out):
        return dspy.Prediction(score=out.answer == "Third.", feedback="Too short.")

    program = sg.SelfRefine(
        "question -> answer", evaluator=evaluator, critic=False, show_drafts=False
    )
    lm = ScriptedModel([{"answer": text} for text in ("First.", "Second.", "Third.")])
    assert ask(program, lm).answer == "Third."
    assert lm.calls[2].last == "question: Why?\nfeedback:\n  - Too short."
    assert lm.calls[1].request.config.temperature > 0
