"""CodeAct's role. It concludes as ReAct does."""

import dspy

from stratagem.signatures.turns import Turn


def write_code(functions: str) -> type[dspy.Signature]:
    fields = {
        "history": (list[Turn], dspy.InputField()),
        "code": (dspy.Code, dspy.OutputField()),
    }
    signature: type[dspy.Signature] = dspy.make_signature(
        fields,
        "Work it out by writing Python, step by step. Give each value a variable, with a comment "
        "that says what it is. You are told what the code prints. Each input is a variable, and "
        "your own variables are kept. End by calling final_answer. "
        f"These functions are defined:\n{functions}",
    )
    return signature
