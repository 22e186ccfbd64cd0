"""The roles of LATS. With tools, its actor is ReAct's."""

from typing import Any, Literal

import dspy

from stratagem.signatures.turns import Turn

TOP_SCORE = 10


def think(answer: Any, *, in_steps: bool) -> Any:
    """Return the actor's signature without tools. Unless `in_steps`, each action is an answer."""
    fields = {
        "history": (list[Turn], dspy.InputField()),
        "thought": (str, dspy.OutputField()),
        "action": (Literal["go on"] | answer if in_steps else answer, dspy.OutputField()),
    }
    return dspy.make_signature(
        fields,
        "Work it out in turns. Each thought is one short statement that brings the answer nearer. "
        'Your action is "go on" until you have the answer, and then it is that answer.'
        if in_steps
        else "Say in one sentence how you will go about it. Your action is the whole answer. "
        "If it fails, you are told why, and you give a new one.",
    )


class WriteCode(dspy.Signature):
    """If your code fails, you are told why, and you write it anew."""

    history: list[Turn] = dspy.InputField()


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
