"""Program of Thoughts against chain of thought, each compiled from questions and answers."""

from functools import partial

import dspy
from shared.common import (
    GRANITE,
    WORD_PROBLEM,
    Journal,
    examples_of,
    in_order,
    open_model,
    parser,
    scored,
)
from shared.recording import compiled, recorded

import stratagem as sg

METRIC, TEST = sg.metrics.numeric, 60
PROGRAMS = {
    "ChainOfThought": sg.ChainOfThought(WORD_PROBLEM),
    "CodeAct": sg.CodeAct(WORD_PROBLEM, max_steps=3),
}
STAGES = ("as given", "compiled")


def parts(name, data):
    """The training rows, those for reading replies, and the test rows."""
    test = examples_of(WORD_PROBLEM, in_order(data / name / "test.jsonl"))
    if name == "svamp":
        return test[200:300], test[100:200], test[300 : 300 + TEST]
    train = examples_of(WORD_PROBLEM, in_order(data / name / "train.jsonl"))
    return train[:100], train[100:200], test[:TEST]


def measure(name, stage, args):
    program, found, (train, dev, test) = PROGRAMS[name], {}, parts(args.task, args.data)
    if stage == "compiled":
        search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=args.calls), max_demos=8)
        program, found = compiled(search, program, trainset=train)
    with recorded():
        return scored(program, dev[: args.dev] or test, METRIC, show=args.dev) | found


def main():
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--task", choices=["svamp", "gsm8k"], default="svamp")
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    flags.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES[1:])
    flags.add_argument("--calls", type=int, default=100, help="for each compile")
    flags.add_argument("--dev", type=int, default=0, help="print the runs on so many other rows")
    args, journal = flags.parse_args(), Journal("word_problems")
    dspy.configure(lm=open_model(args, max_tokens=400, seed=0))
    for name in args.only:
        for stage in args.stages:
            run = partial(measure, name, stage, args)
            if args.dev:
                print(name, stage, run())
            else:
                journal.once(run, model=args.model, task=args.task, program=name, stage=stage)


if __name__ == "__main__":
    main()
