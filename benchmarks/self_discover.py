"""SelfDiscover on a BIG-Bench Hard task: does each run end in a typed answer?"""

import random
from typing import Literal

import dspy
from common import open_model, parser, record, rows

import stratagem as sg


class Deduce(dspy.Signature):
    """Work out the order of the objects, and choose the option that is true."""

    question: str = dspy.InputField()
    answer: Literal["(A)", "(B)", "(C)"] = dspy.OutputField()


flags = parser(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
flags.add_argument("-n", type=int, default=20, help="questions")
flags.add_argument("--dev", action="store_true", help="other questions, printed, to read replies")
args = flags.parse_args()

questions = rows(args.data / "bbh" / "logical_deduction_three_objects.jsonl")
random.Random(0).shuffle(questions)
examples = [dspy.Example(row).without("id").with_inputs("question") for row in questions]
dspy.configure(lm=open_model(args, max_tokens=400))

program = sg.SelfDiscover(Deduce)
with sg.Budget() as discovery:
    structure = program.discover(examples[-2:])
print(structure.modules, structure, sep="\n", flush=True)
chosen = examples[100 * args.dev :][: args.n]
result = sg.evaluate(program, chosen, metric=sg.metrics.exact_match)
for outcome in result.outcomes if args.dev else ():
    print(outcome.example, outcome.prediction or outcome.error, f"{outcome.seconds:.0f} s")
if not args.dev:
    summary = {
        "model": args.model,
        "modules": structure.modules,
        "steps": len(structure.steps),  # Their words may quote the examples.
        "typed": sum(outcome.prediction is not None for outcome in result.outcomes),
        "score": str(result.score),
        "calls": {"discovery": discovery.usage.calls, "solving": result.usage.calls},
        "tokens": round(result.usage.tokens / args.n),
    }
    record("self_discover", summary)
