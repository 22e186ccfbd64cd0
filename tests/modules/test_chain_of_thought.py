import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask


def test_reasoning_comes_before_the_answer():
    lm = ScriptedModel([{"reasoning": "2 and 2", "answer": 4}])
    out = ask(sg.ChainOfThought("question -> answer: int"), lm)
    assert lm.calls[0].outputs == ["reasoning", "answer"]
    assert (out.reasoning, out.answer) == ("2 and 2", 4)


def test_a_field_of_the_user_named_reasoning_is_theirs():
    lm = ScriptedModel([{"own_reasoning": "hmm", "reasoning": ["a", "b"]}])
    assert ask(sg.ChainOfThought("question -> reasoning: list[str]"), lm).reasoning == ["a", "b"]
