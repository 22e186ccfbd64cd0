"""Self-Discover on BIG-Bench Hard: a large model discovers, and a small one solves."""

from functools import partial

import dspy
from shared.common import (
    BBH,
    GRANITE,
    LARGEST_MODEL,
    Journal,
    bbh_task,
    open_model,
    parser,
    scored,
)
from shared.recording import compiled, recorded

import stratagem as sg

METRIC, TEST, FOR_THE_CHOICE = sg.metrics.exact_match, 60, 16
PROGRAMS = ("ChainOfThought", "SelfDiscover", "StructureSearch")


def on_training_rows(name, args):
    task, train, _ = bbh_task(args.data, name)
    with recorded():
        return scored(sg.ChainOfThought(task), train[:FOR_THE_CHOICE], METRIC, show=args.show)


def measure(name, kind, args):
    task, train, others = bbh_task(args.data, name)
    test = others[::-1][:TEST]  # The rows of the recorded results, with which new ones are paired.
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
    flags.add_argument("--tasks", nargs="+", choices=BBH, help="without it, helps to choose them")
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    flags.add_argument("--teacher", default=LARGEST_MODEL)
    flags.add_argument("--calls", type=int, default=200, help="for each search")
    flags.add_argument("--dev", type=int, default=0, help="score on so many training rows")
    flags.add_argument("--show", action="store_true", help="print the runs")
    args, journal = flags.parse_args(), Journal("structures")
    dspy.configure(lm=open_model(args, max_tokens=500, seed=0))
    for name in () if args.tasks else BBH:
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
