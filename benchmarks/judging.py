"""How well `metrics.judge` agrees with published verdicts on GSM8K."""

from dataclasses import asdict
from functools import partial

import dspy
from shared.common import GRANITE, Journal, open_model, parser, rows, shuffled
from shared.recording import recorded

import stratagem as sg

RUBRIC = "The answer's final number is equal to the reference."
FIRST = 40  # The other rows are for working on the judge's prompt.


def measure(args):
    listed = shuffled(rows(args.data / "model_outputs" / "gsm8k_gpt3_175b.jsonl"))[FIRST:][
        : args.rows
    ]
    names = ("question", "answer", "output", "is_correct")
    examples = [dspy.Example({k: row[k] for k in names}).with_inputs("question") for row in listed]
    judge = sg.metrics.judge(RUBRIC, lm=open_model(args, max_tokens=200, seed=0))
    with recorded():
        found = judge.agreement(examples, answer="output", verdict="is_correct")
    return asdict(found) | {"score": found.score.model_dump()}


if __name__ == "__main__":
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--rows", type=int, default=40)
    args = flags.parse_args()
    Journal("judging").once(partial(measure, args), model=args.model)
