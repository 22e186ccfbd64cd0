"""Write the manual's tables and its plot from the raw results."""

import json
import re
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median

from publishing import pattern_tables
from publishing.cells import accuracy, code, gain, scores, table, tally
from shared.common import LARGER_MODEL, RESULTS, SMALL_MODEL, Journal

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
OURS = "DemoSearch"


def costs(line):
    return [line["calls"], f"{line['tokens']:,}", f"{line['seconds']:.0f}"]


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
        ["Optimizer", *(f"{r['labels']} labels, seed {r['seed']}" for r in found[OURS])],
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


def chinese_models():
    lines = Journal("chinese").find(stage="choice")
    return table(
        [line["model"].split("/")[-1] for line in lines], [[accuracy(scores(r)) for r in lines]]
    )


def chinese():
    journal = Journal("chinese")
    after = journal.find(stage="after")[0]
    before = journal.find(stage="before", model=after["model"], n=after["n"])[0]
    header = ["Before", "After", "Gain, in points", "Chosen", "Calls to compile"]
    figures = [accuracy(scores(before)), accuracy(scores(after))]
    figures += [gain(scores(before), scores(after)), after["chosen"], after["calls_to_compile"]]
    tokens = f"{before['tokens']} and {after['tokens']}"
    return table([*header, "Tokens an input, before and after"], [[*figures, tokens]])


def four_banking_runs():
    return [line for line in Journal("classifying").lines if ", seed " in line.get("run", "")]


def classifying():
    lines = [line for line in Journal("classifying").lines if "run" in line]
    four = four_banking_runs()
    pooled = {key: "".join(line[key] for line in four) for key in ("scores", "regression")}
    pooled |= {key: fmean(line[key] for line in four) for key in ("calls", "calls_to_compile")}
    pooled |= {"run": "banking77, the four runs", "train": four[0]["train"]}
    body = []
    for line in [pooled, *(line for line in lines if line not in four)]:
        alone, ours = scores({"scores": line["regression"]}), scores(line)
        body.append([line["run"], f"{line['train']} and {len(ours)}", accuracy(alone)])
        body[-1] += [accuracy(ours), gain(alone, ours), f"{line['calls']:g}"]
        body[-1].append(f"{line['calls_to_compile']:.0f}")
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


def framework_results():
    return json.loads((RESULTS / "frameworks.json").read_text())


def cpu_a_call(line):
    return 1000 * median(line["cpu"]) / line["calls"]


def frameworks(task):
    header = ["Agent", "Calls", "CPU a call, ms", "CPU a task, ms", "Wall time, s"]
    return table(
        [*header, "Characters of messages", "Of schemas"],
        [
            [
                code(name),
                line["calls"],
                f"{cpu_a_call(line):.1f}",
                f"{1000 * median(line['cpu']):.0f}",
                f"{median(line['wall']):.2f}",
                f"{line['characters']:,}",
                f"{line['schema_characters']:,}",
            ]
            for name, line in framework_results()[task].items()
            if name != "dspy.Predict"
        ],
    )


def overhead():
    body = []
    for task in ("independent", "chain"):
        lines = framework_results()[task]
        bare, *agents = (cpu_a_call(lines[n]) for n in ("dspy.Predict", "ReAct", "dspy.ReAct"))
        ours, theirs = (each - bare for each in agents)
        body.append(
            [task.title(), *(f"{x:.1f}" for x in (bare, ours, theirs)), f"{ours / theirs:.2f}"]
        )
    return table(["Task", "`dspy.Predict`, ms", "`ReAct` adds", "`dspy.ReAct` adds", "Ratio"], body)


def imports():
    seconds = framework_results()["imports"]
    names = [name for name in seconds if name not in ("ReWOO", "LLMCompiler", "dspy.Predict")]
    return table(list(map(code, names)), [[f"{seconds[name]:.1f}" for name in names]])


def patterns(task):
    lines = Journal("patterns").find(model=LARGER_MODEL, task=task)
    kinds = {"Bridge": 0, "Comparison": 1} if task == "hotpotqa" else {}
    return table(
        ["Program", "Right", *kinds, "Calls", "Tokens", "Seconds"],
        [
            [
                code(line["program"]),
                accuracy(tally(line)),
                *(f"{sum(scores(line)[at::2])} of {line['n'] // 2}" for at in kinds.values()),
                *costs(line),
            ]
            for line in lines
        ],
    )


def compiling_tools():
    journal, body = Journal("compiling_tools"), []
    for line in sorted(journal.find(model=LARGER_MODEL), key=lambda line: line["program"]):
        key = {name: line[name] for name in ("model", "program", "n")}
        before = journal.find(**key, stage="before")[0]
        change = "" if line is before else gain(scores(before), scores(line))
        body.append([code(line["program"]), line["stage"].title(), accuracy(scores(line)), change])
        body[-1] += costs(line)
    return table(["Agent", "Stage", "Right", "Gain, in points", "Calls", "Tokens", "Seconds"], body)


def estimates():
    body = []
    for name, found in json.loads((RESULTS / "estimates.json").read_text()).items():
        body.append([code(name)])
        for expected, spent in found.values():
            body[-1] += [f"{expected:,} and {spent:,}", f"{expected / spent:.2f}"]
    header = ["Compile", "Calls expected and made", "Ratio", "Tokens expected and spent", "Ratio"]
    return table(header, body)


def first_text():
    delays, body = json.loads((RESULTS / "first_text.json").read_text()), []
    for name, milliseconds in delays.items():
        bare = delays["openai, async" if "async" in name else "openai"]
        body.append([code(name), milliseconds, f"{milliseconds / bare:.2f}"])
    return table(["Client", "Milliseconds", "Over the bare client's"], body)


TABLES = (
    compiling,
    compiling_means,
    classifying,
    cascading,
    chinese_models,
    chinese,
    frameworks,
    overhead,
    imports,
    patterns,
    compiling_tools,
    estimates,
    first_text,
    *pattern_tables.TABLES,
)


def rewritten(page):
    """The page with the table below each `<!-- name arguments -->` made anew."""

    def anew(match):
        name, *arguments = match[1].split()
        return f"<!-- {match[1]} -->\n" + {f.__name__: f for f in TABLES}[name](*arguments)

    return re.sub(r"<!-- ([\w ]+) -->\n(?:\|.*\n)*", anew, page)


if __name__ == "__main__":
    from plot import draw

    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
    draw(PAGE.with_name("headline.svg"))
