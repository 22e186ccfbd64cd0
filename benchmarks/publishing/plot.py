"""The README's plot. `tables.py` draws it."""

import matplotlib
from matplotlib.figure import Figure
from publishing.searches import OURS, optimizers
from publishing.speed import cpu_a_call, framework_results

from stratagem.optimizers.statistics import summarize

BLUE, GREY = "#1f5fa8", "#7b8590"
SHORTER = {"openai": "bare openai client"}
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "stratagem", "font.size": 9}


def accuracy_against_calls(axes):
    labelled = {name: lines["labels"] for name, lines in optimizers().items() if "labels" in lines}
    for at, (name, line) in enumerate(labelled.items()):
        score, colour = summarize(line["scores"]), BLUE if name in (OURS, "The default") else GREY
        mean, low, high = (100 * share for share in (score.mean, *score.interval))
        axes.barh(at, mean, xerr=[[mean - low], [high - mean]], color=colour)
    names = [f"{name}, {line['calls']} calls" for name, line in labelled.items()]
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Compiling for 16 labels", xlabel="Test accuracy, %", xlim=(0, 100))


def cpu_of_agents(axes):
    lines = framework_results()["chain"]
    cpu = {name: cpu_a_call(line) for name, line in lines.items() if line["calls"] > 2}
    names = sorted(cpu, key=cpu.get, reverse=True)
    labels = ["Stratagem" if name == "ReAct" else SHORTER.get(name, name) for name in names]
    colours = [BLUE if name == "ReAct" else GREY for name in names]
    axes.bar_label(
        axes.barh(labels, list(map(cpu.get, names)), color=colours), fmt="%.1f", padding=3
    )
    axes.set(title="A ReAct loop", xlabel="Client CPU a call, ms")


def draw(path):
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 3), layout="constrained")
        for axes, plot in zip(
            figure.subplots(1, 2), (accuracy_against_calls, cpu_of_agents), strict=True
        ):
            axes.spines[["top", "right"]].set_visible(False)
            plot(axes)
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
