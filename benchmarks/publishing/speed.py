"""The manual's tables on what running a program costs."""

import json
from statistics import median

from publishing.cells import code, table
from shared.common import RESULTS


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


def first_text():
    delays, body = json.loads((RESULTS / "first_text.json").read_text()), []
    for name, milliseconds in delays.items():
        bare = delays["openai, async" if "async" in name else "openai"]
        body.append([code(name), milliseconds, f"{milliseconds / bare:.2f}"])
    return table(["Client", "Milliseconds", "Over the bare client's"], body)


TABLES = (frameworks, overhead, imports, first_text)
