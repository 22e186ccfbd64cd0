"""A compiled cascade of two real models beside each alone, on xSID's Chinese intents.
Goes on if interrupted."""

from functools import partial

from common import GRANITE, LARGEST_MODEL, SCRATCH, Journal, chinese_intents, parser, scored

import stratagem as sg

CALLS = 800
METRIC = sg.metrics.exact_match


def _first_answer(outcome):
    return outcome.prediction.run.steps[0].outputs["label"]


def main():
    flags = parser(__doc__)
    flags.add_argument("--cheap", default=GRANITE)
    flags.add_argument("--strong", default=LARGEST_MODEL)
    args, journal = flags.parse_args(), Journal("cascading")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    task, train, test = chinese_intents(args.data)
    labels = sorted({row.label for row in train})
    # Both models have the same two demos for each label, and keep them.
    demos = [row for name in labels for row in [r for r in train if r.label == name][:2]]
    cheap, strong = sg.FewShot(task, demos=demos), sg.FewShot(task, demos=demos)
    cheap.predict.lm, strong.predict.lm = sg.local(args.cheap), sg.local(args.strong)
    cascade = sg.Cascade(sg.SelfConsistency(cheap), then=strong)
    cascade.module._compiled = strong._compiled = True  # So only the threshold is searched.

    def compiled():
        search = sg.DemoSearch(
            METRIC, budget=sg.Budget(calls=CALLS), storage=SCRATCH / "searches.db"
        )
        program = search.compile(cascade, trainset=train)
        print(search.report)
        outcomes = sg.evaluate(program, test, metric=METRIC, concurrency=1).outcomes
        return {
            "scores": "".join(f"{outcome.score:.0f}" for outcome in outcomes),
            "strong calls": sum("then" in o.prediction.run.usage_by_role for o in outcomes),
            "cheap": "".join(f"{_first_answer(o) == o.example.label:d}" for o in outcomes),
            "calls_to_compile": search.report.usage.calls,
            "chosen": search.report.chosen,
        }

    journal.once(compiled, program="cascade")
    journal.once(partial(scored, strong, test, METRIC), program="strong")


if __name__ == "__main__":
    main()
