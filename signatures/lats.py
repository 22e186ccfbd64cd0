"""The roles of LATS. With tools, its actor is ReAct's."""

from typing import Any, Literal

import dspy

from stratagem.signatures.turns import Turn

TOP_SCORE = 10


def think(answer: Any) -> Any:
    fields = {
        "history": (list[Turn], dspy.InputField()),
        "thought": (str, dspy.OutputField()),
        "action": (Literal["go on"] | answer, dspy.OutputField()),
    }
    return dspy.make_signature(
        fields,
        'Work in turns, one short thought at a time. Your action is "go on" until your thoughts '
        "have reached the answer, and then it is that answer.",
    )


class Value(dspy.Signature):
    """These steps are the start of an attempt. Score how likely they are to lead to success."""

    steps: list[str] = dspy.InputField()
    assessment: str = dspy.OutputField(desc="one sentence")
    score: int = dspy.OutputField(ge=0, le=TOP_SCORE)


class Judge(dspy.Signature):
    """These steps are a finished attempt. Score its answer, and say whether it is right."""

    steps: list[str] = dspy.InputField()
    assessment: str = dspy.OutputField(desc="one sentence")
    score: int = dspy.OutputField(ge=0, le=TOP_SCORE)
    right: bool = dspy.OutputField()
