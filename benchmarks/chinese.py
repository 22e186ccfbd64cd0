"""Before and after compiling in Chinese, on whichever model does best. Goes on if interrupted."""

from functools import partial

import dspy
from common import (
    GRANITE,
    LARGER_MODEL,
    LARGEST_MODEL,
    SCRATCH,
    SMALL_MODEL,
    Journal,
    chinese_intents,
    open_model,
    parser,
    scored,
)

import stratagem as sg

CHOICE, CALLS = 24, 120
METRIC = sg.metrics.exact_match

flags = parser(__doc__)
flags.add_argument(
    "--models", nargs="+", default=[SMALL_MODEL, GRANITE, LARGER_MODEL, LARGEST_MODEL]
)
flags.add_argument("--base-url", help="a server to use in place of the embedded models")
flags.add_argument("-n", type=int, default=60, help="test rows")
args = flags.parse_args()

task, train, test = chinese_intents(args.data)
labels, test = sorted({row.label for row in train}), test[: args.n]


def with_a_demo_to_a_label():
    demos = [next(each for each in train[CHOICE:] if each.label == label) for label in labels]
    return scored(sg.FewShot(task, demos=demos), train[:CHOICE], METRIC)


def compiled():
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=CALLS), storage=SCRATCH / "searches.db")
    result = scored(search.compile(sg.FewShot(task), trainset=train), test, METRIC)
    return {"chosen": search.report.chosen, "calls_to_compile": search.report.usage.calls} | result


def right(model, stage, measure):
    def on_the_model():
        args.model = model
        with dspy.context(lm=open_model(args)):
            return measure()

    n = CHOICE if stage == "choice" else len(test)
    return journal.once(on_the_model, model=model, stage=stage, n=n)["scores"].count("1")


journal = Journal("chinese")
SCRATCH.mkdir(parents=True, exist_ok=True)
best = max(args.models, key=lambda model: right(model, "choice", with_a_demo_to_a_label))
right(best, "before", partial(scored, sg.FewShot(task), test, METRIC))
right(best, "after", compiled)
