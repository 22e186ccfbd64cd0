import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask


class Review(dspy.Signature):
    question: str = dspy.InputField()  # The task has one too, so the prompt renames it.
    hint: str | None = dspy.InputField()
    tone: str = dspy.InputField(default="polite")
    rules: list[str] = dspy.InputField(default_factory=lambda: ["Be brief."])


class Asking(sg.Pattern):
    def __init__(self, role=None, **fields):
        super().__init__("question -> answer")
        self.role = role or sg.Role(self.signature, Review, answers=True)
        self.given = fields

    async def solve(self, run):
        return await run.ask(self.role, **self.given)


@pytest.mark.parametrize(
    ("role", "name"),
    [
        (None, "question"),
        (dspy.Predict("question, draft -> answer"), "draft"),
        (dspy.ChainOfThought("question, draft -> answer"), "draft"),
    ],
)
def test_a_missing_input_is_refused_before_any_request(role, name):
    with pytest.raises(sg.InputError, match=f"'{name}'"):
        ask(Asking(role), lm := ScriptedModel(), question="Why?")
    assert not lm.calls


def test_optional_inputs_and_those_with_defaults_may_be_left_out():
    ask(Asking(question="Is it so?"), lm := ScriptedModel(), question="Why?")
    assert all(text in lm.calls[0].last for text in ("Is it so?", "polite", "Be brief."))
