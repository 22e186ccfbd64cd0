"""Does reflecting on failing tests pay? HumanEval, at equal calls.

The patterns see the examples in a problem's docstring. Its own tests only score the answer.
"""

from functools import partial

import dspy
from shared.common import GRANITE, Journal, open_model, parser, rows, scored, shuffled
from shared.recording import compiled, recorded

import stratagem as sg

TASK = dspy.Signature("task -> code: dspy.Code", "Write the whole Python function.")
AS_JSON = dspy.Signature("task -> code", TASK.instructions)
TEST, CALLS = 40, 5
EXAMPLES = sg.unit_tests(code="code", tests="task")
LOOP = {"evaluator": EXAMPLES, "budget": sg.Budget(calls=CALLS)}
DRAFT = sg.ZeroShot(TASK)
PROGRAMS = {
    "One attempt": DRAFT,
    "One attempt, in JSON": sg.ZeroShot(AS_JSON),
    "Plain retries": sg.Reflexion(DRAFT, reflect=False, max_trials=CALLS, **LOOP),
    "SelfRefine": sg.SelfRefine(DRAFT, max_rounds=(CALLS - 1) // 2, **LOOP),
    "Reflexion": sg.Reflexion(DRAFT, max_trials=(CALLS + 1) // 2, **LOOP),
    "LATS": sg.LATS(TASK, samples=2, revise=True, **LOOP),
}


def passes(example, prediction):
    """The problem's text goes first, for its imports and helper functions."""
    code = getattr(prediction.code, "code", prediction.code)
    answer = dspy.Prediction(code=f"{example.task}\n{code}")
    return sg.unit_tests()({"tests": example.hidden}, answer).score == 1


def problems(data):
    """Those with `>>>` examples, where the published solution passes both sets of tests."""
    for row in shuffled(rows(data / "humaneval" / "problems.jsonl")):
        hidden = f"{row['test']}\ncheck({row['entry_point']})"
        example = dspy.Example(task=row["prompt"], hidden=hidden).with_inputs("task")
        solution = dspy.Prediction(code=row["prompt"] + row["canonical_solution"])
        try:
            if EXAMPLES(example, solution).score == 1 and passes(example, solution):
                yield example
        except sg.InputError:
            continue  # It has no such examples.


def measure(name, train, test, args):
    if name == "PatternSearch":
        search = sg.PatternSearch(passes, evaluator=EXAMPLES, budget=sg.Budget(calls=args.calls))
        program, found = compiled(search, TASK, trainset=train)
    else:
        program, found = PROGRAMS[name], {}
    with recorded():
        return scored(program, train[: args.dev] or test, passes, show=args.dev) | found


def main():
    flags, names = parser(__doc__, GRANITE), [*PROGRAMS, "PatternSearch"]
    flags.add_argument("--only", nargs="+", choices=names, default=names)
    flags.add_argument("--calls", type=int, default=250, help="for the search")
    flags.add_argument("--dev", type=int, default=0, help="print the runs on so many other rows")
    args, journal = flags.parse_args(), Journal("coding")
    dspy.configure(lm=open_model(args, max_tokens=500, seed=0))
    examples = list(problems(args.data))
    for name in args.only:
        run = partial(measure, name, examples[TEST:], examples[:TEST], args)
        if args.dev:
            print(name, run())
        else:
            journal.once(run, model=args.model, program=name)


if __name__ == "__main__":
    main()
