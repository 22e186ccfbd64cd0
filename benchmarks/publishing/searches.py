"""The manual's tables on what compiling gains."""

import json
from collections import defaultdict
from operator import itemgetter
from statistics import fmean

import numpy as np
from publishing.cells import accuracy, code, gain, scores, table
from scipy.stats import bootstrap
from shared.common import GRANITE, RESULTS, SMALL_MODEL, Journal

OURS = "DemoSearch"


def optimizers():
    """Each one's lines, on the tasks and seeds that all have been run on."""
    journal, found = Journal("compiling"), defaultdict(list)
    runs = journal.find(model=SMALL_MODEL, optimizer=OURS)
    for ours in sorted(runs, key=itemgetter("labels", "seed")):
        for line in journal.find(model=SMALL_MODEL, labels=ours["labels"], seed=ours["seed"]):
            found[line["optimizer"]].append(line)
    return found


def compiling():
    found = optimizers()
    chosen = [f"{r['demos']} {'nearest' if r['nearest'] else 'fixed'} demos" for r in found[OURS]]
    return table(
        ["Optimizer", *(f"{r['labels']} labels" for r in found[OURS])],
        [
            *([code(name), *(accuracy(scores(r)) for r in lines)] for name, lines in found.items()),
            ["What it chose", *chosen],
        ],
    )


def compiling_means():
    found = optimizers()
    header = ["Optimizer", "Accuracy", "Our lead, in points", "Calls to compile"]
    return table(
        [*header, "Tokens to compile", "Tokens an input"],
        [
            [
                code(name),
                accuracy(scores(*lines)),
                "" if name == OURS else gain(scores(*lines), scores(*found[OURS])),
                *(
                    f"{fmean(line[key] for line in lines):,.0f}"
                    for key in ("calls", "tokens", "tokens_an_input")
                ),
            ]
            for name, lines in found.items()
        ],
    )


def five_tasks(model=GRANITE):
    """A lead is pooled over the tasks that both have been run on."""
    found = defaultdict(dict)
    for line in Journal("five_tasks").find(model=model):
        found[line["program"]][line["task"]] = line
    tasks = list(dict.fromkeys(task for lines in found.values() for task in lines))

    def lead(lines):
        both = [task for task in lines if task in found.get(OURS, ())]
        pooled = [[x for task in both for x in own[task]["scores"]] for own in (lines, found[OURS])]
        return gain(*pooled) if both and lines is not found[OURS] else ""

    return table(
        [
            "Program",
            *(t.replace("_", " ") for t in tasks),
            "Our lead, in points",
            "Calls to compile",
        ],
        [
            [
                code(name),
                *(accuracy(lines[task]["scores"]) if task in lines else "" for task in tasks),
                lead(lines) if OURS in found else "",
                f"{fmean(line['calls'] for line in lines.values()):,.0f}",
            ]
            for name, lines in found.items()
        ],
    )


def chinese_models():
    lines = Journal("chinese").find(stage="choice")
    return table(
        [line["model"].split("/")[-1] for line in lines], [[accuracy(scores(r)) for r in lines]]
    )


def classifying():
    body = []
    for line in (line for line in Journal("classifying").lines if "run" in line):
        alone, ours = scores({"scores": line["regression"]}), scores(line)
        body.append([line["run"], f"{line['train']} and {len(ours)}", accuracy(alone)])
        body[-1] += [accuracy(ours), gain(alone, ours), f"{line['calls']:g}"]
        body[-1].append(line["calls_to_compile"])
    header = ["Run", "Training and test rows", "The regression alone", "Compiled"]
    return table([*header, "Gain, in points", "Calls an input", "Calls to compile"], body)


def cascading():
    journal, body = Journal("cascading"), []
    strong = scores(*journal.find(program="strong"))
    for line in (line for line in journal.lines if "cheap" in line):
        body.append([code(line["program"]), accuracy(scores({"scores": line["cheap"]}))])
        body[-1] += [accuracy(strong), accuracy(scores(line)), gain(strong, scores(line))]
        body[-1].append(f"{line['strong calls']} of {len(strong)}")
    header = ["The cheap module", "Alone", "The strong one alone", "The cascade"]
    return table([*header, "Less the strong one, in points", "Strong calls"], body)


def slot_f1(line, rows):
    right, expected, given = np.array(line["slots"])[rows].sum(axis=0)
    return 200 * right / (expected + given)


def resampled(statistic, count):
    """The statistic of all the rows, and the two ends of its interval."""
    rows = np.arange(count)
    found = bootstrap([rows], statistic, n_resamples=2000, method="percentile", rng=0)
    return statistic(rows), *found.confidence_interval


def extracting():
    journal = Journal("extracting")
    (ours,) = journal.find(program=OURS)

    def cells(line):
        count = len(line["slots"])
        score = resampled(lambda rows: slot_f1(line, rows), count)
        lead = resampled(lambda rows: slot_f1(ours, rows) - slot_f1(line, rows), count)
        return [
            code(line["program"]),
            "{:.0f} ({:.0f} to {:.0f})".format(*score),
            "" if line is ours else "{:+.1f} ({:+.0f} to {:+.0f})".format(*lead),
            f"{line['tokens']:,}",
            line.get("calls_to_compile", ""),
        ]

    header = ["Program", "Slot F1", "Our lead, in points", "Tokens an input", "Calls to compile"]
    return table(header, map(cells, sorted(journal.lines, key=itemgetter("program"))))


def instructions():
    journal, body = Journal("instructions"), []
    (given,) = journal.find(program="As given")
    for line in [given, *(line for line in journal.lines if line is not given)]:
        change = "" if line is given else gain(scores(given), scores(line))
        body.append([code(line["program"]), accuracy(scores(line)), change])
        body[-1] += [line["tokens"], line.get("calls_to_compile", "")]
    header = ["Program", "Right", "Gain, in points", "Tokens an input", "Calls to compile"]
    return table(header, body)


def judging():
    body = []
    for line in Journal("judging").lines:
        count, wrong = line["score"]["n"], line["too_lenient"] + line["too_strict"]
        body.append([line["model"].split("/")[-1], accuracy([0] * wrong + [1] * (count - wrong))])
        body[-1] += [f"{line['kappa']:.2f}", line["too_lenient"], line["too_strict"]]
    header = ["Judge", "Agrees", "Cohen's kappa", "Wrong answers passed", "Right answers failed"]
    return table(header, body)


def estimates():
    body = []
    for name, found in json.loads((RESULTS / "estimates.json").read_text()).items():
        body.append([code(name)])
        for expected, spent in found.values():
            body[-1] += [f"{expected:,} and {spent:,}", f"{expected / spent:.2f}"]
    header = ["Compile", "Calls expected and made", "Ratio", "Tokens expected and spent", "Ratio"]
    return table(header, body)


TABLES = (
    five_tasks,
    compiling,
    compiling_means,
    chinese_models,
    classifying,
    cascading,
    extracting,
    instructions,
    judging,
    estimates,
)
