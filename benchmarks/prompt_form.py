"""The lean adapter against DSPy's JSON adapter under a schema, on eight banking77 labels."""

import time

import dspy
from shared.common import (
    BANKING_LABELS,
    SMALL_MODEL,
    banking,
    classifying,
    examples_of,
    open_model,
    parser,
    record,
)

import stratagem as sg

flags = parser(__doc__, SMALL_MODEL)
flags.add_argument("-n", type=int, default=40, help="test rows")
flags.add_argument("--lean-only", action="store_true")
args = flags.parse_args()

task = classifying(BANKING_LABELS)
train = banking(args.data, "train")
demos = [next(row for row in train if row["label"] == label) for label in BANKING_LABELS]
test = examples_of(task, banking(args.data, "test")[: args.n])
lm = open_model(args)

results = []
for shown in ([], demos):
    for adapter in (dspy.JSONAdapter(), sg.LeanAdapter())[args.lean_only :]:
        program = sg.FewShot(task, demos=shown)
        with dspy.context(lm=lm, adapter=adapter):
            program(text="Hello")  # Warms the prefix cache.
            started = time.monotonic()
            result = sg.evaluate(program, test, metric=sg.metrics.exact_match, concurrency=1)
        usage = result.usage
        results.append(
            {
                "adapter": type(adapter).__name__,
                "demos": len(shown),
                "score": str(result.score),
                "seconds_a_call": round((time.monotonic() - started) / args.n, 2),
                "tokens_reread": round((usage.prompt_tokens - usage.cached_tokens) / args.n, 1),
            }
        )
record(f"prompt_form-{args.model.split('/')[-1]}", {"model": args.model, "rows": results})
