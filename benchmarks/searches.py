"""StructureSearch on a BIG-Bench Hard task and PatternSearch on banking77, once each."""

import logging
import random

import dspy
from common import (
    BANKING_LABELS,
    SMALL_MODEL,
    banking,
    classifying,
    examples_of,
    open_model,
    parser,
    record,
    rows,
)

import stratagem as sg

flags = parser(__doc__, SMALL_MODEL)
flags.add_argument("search", choices=["structure", "pattern"])
flags.add_argument("--calls", type=int, default=300)
flags.add_argument("--max-tokens", type=int, default=300, help="of a reply")
flags.add_argument("--teacher", help="a stronger embedded model")
flags.add_argument("--storage", help="as for any search")
flags.add_argument("--report", help="an HTML page to write")
args = flags.parse_args()
logging.getLogger("stratagem").setLevel(logging.INFO)
logging.getLogger("stratagem").addHandler(logging.StreamHandler())

if args.search == "structure":
    task = dspy.Signature("question -> answer: bool", "Evaluate the Boolean expression.")
    listed = rows(args.data / "bbh" / "boolean_expressions.jsonl")
    listed = [{"question": row["question"], "answer": row["answer"] == "True"} for row in listed]
    listed, kind, student = (
        random.Random(0).sample(listed, 48),
        sg.StructureSearch,
        sg.SelfDiscover(task),
    )
else:
    task = classifying(BANKING_LABELS)
    listed, kind, student = banking(args.data, "train")[:80], sg.PatternSearch, task

search = kind(sg.metrics.exact_match, budget=sg.Budget(calls=args.calls), storage=args.storage)
search.teacher = sg.local(args.teacher, max_tokens=300) if args.teacher else None
with dspy.context(lm=open_model(args, max_tokens=args.max_tokens, seed=0)):
    search.compile(student, trainset=examples_of(task, listed))
print(search.report)
if args.report:
    sg.write_report(search, args.report)
# A note may quote the data, and the usage depends on what the store held already.
found = search.report.model_dump(mode="json", exclude={"notes", "usage"})
record(f"{args.search}_search", {"budget": args.calls, "teacher": args.teacher, **found})
