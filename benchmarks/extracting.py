"""Slots of a restaurant booking as a typed record."""

from functools import partial

import dspy
import pydantic
from shared.common import GRANITE, Journal, open_model, parser, rows, shuffled
from shared.recording import compiled, recorded

import stratagem as sg

METRIC, DEMOS = sg.metrics.fields(), 16
PROGRAMS = ("As given", "DemoSearch", "LabeledFewShot")


def read(data):
    """The task, its training rows and its test rows."""
    train, test = (rows(data / "snips_slots" / f"{part}.jsonl") for part in ("train", "test"))
    names = sorted({name for row in train for name in row["slots"]})
    booking = pydantic.create_model("Booking", **dict.fromkeys(names, (str | None, None)))
    task = dspy.Signature("text -> slots", "Copy each slot that the request has, in its own words.")

    def examples(listed):
        return [
            dspy.Example(text=row["text"], slots=booking(**row["slots"])).with_inputs("text")
            for row in listed
        ]

    return task.with_updated_fields("slots", booking), examples(train), examples(test)


def measure(name, args):
    task, train, test = read(args.data)
    program, found = sg.FewShot(task), {}
    if name == "DemoSearch":
        search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=args.calls))
        program, found = compiled(search, program, trainset=train)
    if name == "LabeledFewShot":
        program = dspy.LabeledFewShot(k=DEMOS).compile(program, trainset=shuffled(train))
    with recorded():
        result = sg.evaluate(program, train[: args.dev] or test, metric=METRIC, concurrency=1)
    print(result)
    for outcome in result.outcomes:
        if outcome.score is None:
            raise outcome.error
    counts = [slot_counts(outcome) for outcome in result.outcomes]
    usage = result.usage
    return {"slots": counts, "tokens": round(usage.tokens / len(counts))} | found


def slot_counts(outcome):
    """How many slots were right, expected and given."""
    expected = len(outcome.example.slots.model_dump(exclude_none=True))
    slots = outcome.prediction.slots if outcome.prediction else None
    given = len(slots.model_dump(exclude_none=True)) if slots else 0
    return [sum(field.score == 1 for field in outcome.fields), expected, given]


def main():
    flags = parser(__doc__, GRANITE)
    flags.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    flags.add_argument("--calls", type=int, default=120, help="for the search")
    flags.add_argument("--dev", type=int, default=0, help="score on so many training rows")
    args, journal = flags.parse_args(), Journal("extracting")
    dspy.configure(lm=open_model(args, max_tokens=300, seed=0))
    for name in args.only:
        if args.dev:
            measure(name, args)
        else:
            journal.once(partial(measure, name, args), model=args.model, program=name)


if __name__ == "__main__":
    main()
