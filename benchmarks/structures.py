"""Self-Discover on BIG-Bench Hard: a large model discovers, and a small one solves."""

from functools import partial
from typing import Literal

import dspy
from shared.common import GRANITE, LARGEST_MODEL, Journal, examples_of, open_model, parser, scored
from shared.recording import compiled, recorded
from shared.tasks import in_order

import stratagem as sg

METRIC, TEST, FOR_THE_CHOICE = sg.metrics.exact_match, 60, 16
TASKS = {
    "boolean_expressions": "Evaluate the Boolean expression.",
    "date_understanding": "Work out the date, and choose the option that gives it.",
    "disambiguation_qa": "Choose the option that says what the pronoun refers to.",
    "navigate": "Say whether the moves end at the starting point.",
    "object_counting": "Count the things that the question asks about.",
}
PROGRAMS = ("ChainOfThought", "SelfDiscover", "StructureSearch")


def read(name, data):
    """The task, its training rows and its test rows."""
    listed = in_order(data / "bbh" / f"{name}.jsonl")
    answers = sorted({row["answer"] for row in listed})
    kind = int if all(map(str.isdigit, answers)) else Literal[tuple(answers)]
    task = dspy.Signature("question -> answer", TASKS[name]).with_updated_fields("answer", kind)
    examples = examples_of(task, listed)
    return task, examples[100:200], examples[:TEST]


def on_training_rows(name, args):
    task, train, _ = read(name, args.data)
    with recorded():
        return scored(sg.ChainOfThought(task), train[:FOR_THE_CHOICE], METRIC, show=args.show)


def measure(name, kind, args):
    task, train, test = read(name, args.data)
    program, found = sg.ChainOfThought(task), {}
    if kind != "ChainOfThought":
        program, teacher = sg.SelfDiscover(task), sg.local(args.teacher, max_tokens=400)
        program.discovery.set_lm(teacher)
        with recorded():
            program.discover(train)
    if kind == "StructureSearch":
        search = sg.StructureSearch(METRIC, budget=sg.Budget(calls=args.calls), teacher=teacher)
        program, found = compiled(search, program, trainset=train)
    print(getattr(program, "structure", ""))
    with recorded():
        return scored(program, train[: args.dev] or test, METRIC, show=args.show) | found


def main():
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--tasks", nargs="+", choices=TASKS, help="without it, helps to choose them")
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    flags.add_argument("--teacher", default=LARGEST_MODEL)
    flags.add_argument("--calls", type=int, default=200, help="for each search")
    flags.add_argument("--dev", type=int, default=0, help="score on so many training rows")
    flags.add_argument("--show", action="store_true", help="print the runs")
    args, journal = flags.parse_args(), Journal("structures")
    dspy.configure(lm=open_model(args, max_tokens=500, seed=0))
    for name in () if args.tasks else TASKS:
        journal.once(partial(on_training_rows, name, args), model=args.model, choice=name)
    for name in args.tasks or ():
        for kind in args.only:
            run = partial(measure, name, kind, args)
            if args.dev:
                print(name, kind, run())
            else:
                budget = {"budget": args.calls} if kind == "StructureSearch" else {}
                journal.once(run, model=args.model, task=name, program=kind, **budget)


if __name__ == "__main__":
    main()
