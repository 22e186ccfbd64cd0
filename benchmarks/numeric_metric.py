"""How often the numeric metric agrees with the publishers' verdicts on GSM8K solutions."""

import dspy
from shared.common import parser, record, rows

import stratagem as sg

solutions = rows(parser(__doc__).parse_args().data / "model_outputs" / "gsm8k_gpt3_175b.jsonl")
disagreements = [
    f"{row['id']} {row['model']}"
    for row in solutions
    if row["is_correct"]
    != sg.metrics.numeric(
        dspy.Example(question=row["question"], answer=row["answer"]).with_inputs("question"),
        dspy.Prediction(answer=row["output"]),
    )
]
record("numeric_metric", {"n": len(solutions), "disagreements": disagreements})
