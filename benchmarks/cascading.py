"""Compiled cascades of two real models beside each alone, on xSID's Chinese intents."""

from functools import partial

from shared.common import GRANITE, LARGEST_MODEL, Journal, chinese_intents, parser, scored
from shared.recording import compiled, recorded

import stratagem as sg

CALLS, METRIC = 800, sg.metrics.exact_match


def measure(cheap, strong, train, test):
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=CALLS))
    program, found = compiled(search, sg.Cascade(cheap, then=strong), trainset=train)
    with recorded():
        outcomes = sg.evaluate(program, test, metric=METRIC, concurrency=1).outcomes
    runs = [outcome.prediction.run for outcome in outcomes]
    firsts = zip(runs, test, strict=True)
    return {
        "scores": "".join(f"{outcome.score:.0f}" for outcome in outcomes),
        "strong calls": sum("then" in run.usage_by_role for run in runs),
        "cheap": "".join(f"{run.steps[0].outputs['label'] == row.label:d}" for run, row in firsts),
    } | found


def main():
    flags = parser(__doc__)
    flags.add_argument("--cheap", default=GRANITE)
    flags.add_argument("--strong", default=LARGEST_MODEL)
    args, journal = flags.parse_args(), Journal("cascading")
    task, train, test = chinese_intents(args.data)
    labels = sorted({row.label for row in train})
    demos = [row for name in labels for row in [r for r in train if r.label == name][:2]]
    strong = sg.FewShot(task, demos=demos)
    strong.set_lm(sg.local(args.strong))
    fixed = sg.Classifier(task, demos=demos)
    fixed._compiled = strong._compiled = True  # So they keep their demos.
    for name, cheap in {
        "Classifier, compiled": sg.Classifier(task),
        "Classifier, on 16 rows": fixed,
    }.items():
        cheap.set_lm(sg.local(args.cheap))
        journal.once(partial(measure, cheap, strong, train, test), program=name)
    journal.once(partial(scored, strong, test, METRIC), program="strong")


if __name__ == "__main__":
    main()
