"""A request that fails inside a run is never scored as the program's wrong answer."""

import itertools

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, finish, plan, step

TASK = "question -> answer"
EXAMPLES = [dspy.Example(question=q, answer="right").with_inputs("question") for q in ("Up", "Out")]
HELPER = sg.Tool(sg.ZeroShot("request -> response"), name="helper")


def script(tool, error):
    """The helper fails for the question "Out", and the answer is right only if it has helped."""

    def reply(request):
        question = "Out" if "Out" in request.text else "Up"
        answer = "right" if "helped" in request.text else "wrong"
        if request.outputs == ["response"]:
            return error if question == "Out" else {"response": "helped"}
        if request.outputs == ["plan"]:
            return plan(step(1, tool, request=question))
        if "action" in request.outputs:
            has_result = request.last.startswith("Result")
            return finish(answer) if has_result else act(call(tool, request=question))
        return {"answer": answer}

    return ScriptedModel(reply)


def evaluate(program, lm):
    with dspy.context(lm=lm):
        return sg.evaluate(program, EXAMPLES, metric=sg.metrics.exact_match, concurrency=1)


@pytest.mark.parametrize(
    ("program", "tool"),
    [
        (sg.ReWOO(TASK, tools=[add]), "llm"),
        (sg.LLMCompiler(TASK, tools=[add], model_tool=True, max_replans=0), "llm"),
        (sg.ReAct(TASK, tools=[HELPER]), "helper"),
        (sg.SelfConsistency(sg.ReWOO(TASK, tools=[add]), samples=1), "llm"),
    ],
)
def test_a_tools_request(program, tool):
    result = evaluate(program, script(tool, dspy.LMServerError("Unavailable.", status=503)))
    assert (result.score.mean, result.score.n) == (1, 1)
    assert [(each.example.question, each.error.status) for each in result.failures] == [
        ("Out", 503)
    ]


def test_a_wrong_key_in_a_tool_ends_the_evaluation():
    with pytest.raises(dspy.LMAuthError):
        evaluate(sg.ReWOO(TASK, tools=[add]), script("llm", dspy.LMAuthError("No such key.")))


def test_an_overflow_in_a_tool_is_the_programs_own_fault():
    lm = script("llm", dspy.ContextWindowExceededError(message="Too long."))
    score = evaluate(sg.ReWOO(TASK, tools=[add]), lm).score
    assert (score.mean, score.n) == (0.5, 2)


def test_a_sample_that_lost_its_vote():
    count = itertools.count()

    def reply(request):
        return dspy.LMServerError("Down.") if next(count) == 0 else {"answer": "right"}

    result = evaluate(sg.SelfConsistency(sg.ZeroShot(TASK), samples=3), ScriptedModel(reply))
    assert (result.score.n, len(result.failures)) == (1, 1)
