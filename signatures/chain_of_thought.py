"""Chain of thought's one role."""

import dspy


class Reason(dspy.Signature):
    """Think step by step before you answer."""

    reasoning: str = dspy.OutputField()
