"""Compiled cascades of two real models beside each alone, on xSID's Chinese intents.
Goes on if interrupted."""

from functools import partial

from common import GRANITE, LARGEST_MODEL, SCRATCH, Journal, chinese_intents, parser, scored

import stratagem as sg

CALLS, METRIC = 800, sg.metrics.exact_match


def compiled(cheap, strong, train, test):
    cheap._compiled = strong._compiled = True  # DSPy's mark, so that they keep their demos.
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=CALLS), storage=SCRATCH / "searches.db")
    program = search.compile(sg.Cascade(cheap, then=strong), trainset=train)
    print(search.report)
    outcomes = sg.evaluate(program, test, metric=METRIC, concurrency=1).outcomes
    runs = [outcome.prediction.run for outcome in outcomes]
    firsts = zip(runs, test, strict=True)
    return {
        "scores": "".join(f"{outcome.score:.0f}" for outcome in outcomes),
        "strong calls": sum("then" in run.usage_by_role for run in runs),
        "cheap": "".join(f"{run.steps[0].outputs['label'] == row.label:d}" for run, row in firsts),
        "calls_to_compile": search.report.usage.calls,
        "chosen": search.report.chosen,
    }


def main():
    flags = parser(__doc__)
    flags.add_argument("--cheap", default=GRANITE)
    flags.add_argument("--strong", default=LARGEST_MODEL)
    args, journal = flags.parse_args(), Journal("cascading")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    task, train, test = chinese_intents(args.data)
    labels = sorted({row.label for row in train})
    demos = [row for name in labels for row in [r for r in train if r.label == name][:2]]
    strong = sg.FewShot(task, demos=demos)
    strong.set_lm(sg.local(args.strong))
    for cheap in (
        sg.SelfConsistency(sg.FewShot(task, demos=demos)),
        sg.Classifier(task, demos=demos),
    ):
        cheap.set_lm(sg.local(args.cheap))
        journal.once(partial(compiled, cheap, strong, train, test), program=type(cheap).__name__)
    journal.once(partial(scored, strong, test, METRIC), program="strong")


if __name__ == "__main__":
    main()
