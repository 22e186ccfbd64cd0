"""Tool patterns on SVAMP, before and after compiling from questions and answers alone.

Goes on if interrupted.
"""

import logging
from functools import partial

import dspy
from common import LARGER_MODEL, SCRATCH, Journal, examples_of, open_model, parser, scored
from tasks import WORD_PROBLEM, in_order

import stratagem as sg

METRIC, TOOLS = sg.metrics.numeric, [sg.calculator]
PROGRAMS = {
    "ReWOO": sg.ReWOO(WORD_PROBLEM, tools=TOOLS, model_tool=False, max_steps=3, repairs=1),
    "ReAct": sg.ReAct(WORD_PROBLEM, tools=TOOLS, max_steps=3),
    "dspy.ReAct": dspy.ReAct(WORD_PROBLEM, tools=TOOLS, max_iters=3),
}
CALLS = {"ReWOO": 160, "ReAct": 320}  # For a search: about 80 runs of the program as given.

flags = parser(__doc__, LARGER_MODEL)
flags.add_argument("-n", type=int, default=20, choices=range(1, 101), metavar="N", help="problems")
flags.add_argument("--calls", type=int, help="for each search")
flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
flags.add_argument("--stages", nargs="+", choices=["before", "after"], default=["before", "after"])
flags.add_argument("--dev", action="store_true", help="print the replies to other problems")
args = flags.parse_args()
logging.getLogger("stratagem").setLevel(logging.INFO)
logging.getLogger("stratagem").addHandler(logging.StreamHandler())

examples = examples_of(WORD_PROBLEM, in_order(args.data / "svamp" / "test.jsonl"))
test, train = examples[100 * args.dev :][: args.n], examples[200:300]


def before(name):
    program = PROGRAMS[name]
    if isinstance(program, sg.Pattern):
        return scored(program, test, METRIC, show=args.dev)
    # So small a model doesn't keep to DSPy's default form, and has no native tool calls.
    with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=False)):
        return scored(program, test, METRIC, show=args.dev)


def after(name):
    budget, storage = sg.Budget(calls=args.calls or CALLS[name]), SCRATCH / "searches.db"
    search = sg.DemoSearch(METRIC, budget=budget, max_demos=4, storage=storage)
    compiled = search.compile(PROGRAMS[name], trainset=train)
    print(search.report)
    demos = {path: len(role.demos) for path, role in compiled.named_predictors()}
    return {"budget": budget.calls, "demos": demos} | scored(compiled, test, METRIC, show=args.dev)


dspy.configure(lm=open_model(args, max_tokens=250, seed=0))
journal = Journal("compiling_tools")
for name in args.only:
    for stage in args.stages:
        work = partial({"before": before, "after": after}[stage], name)
        if stage == "after" and name not in CALLS:
            continue
        if args.dev:
            print(name, stage, work())
        else:
            journal.once(work, model=args.model, program=name, stage=stage, n=args.n)
