"""The reflector of Reflexion and LATS."""

import dspy
import pydantic


class Reflection(pydantic.BaseModel, frozen=True):
    """A lesson from a failed attempt."""

    diagnosis: str
    plan: str

    def __str__(self) -> str:
        return f"What went wrong: {self.diagnosis} Next time: {self.plan}"


class Reflect(dspy.Signature):
    """An attempt at this task failed. Say in one sentence why, and in one what to do instead."""

    attempt: list[str] = dspy.InputField()
    verdict: str = dspy.InputField()
    reflection: Reflection = dspy.OutputField()
