"""The README's plot. `tables.py` draws it."""

from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from publishing.cells import scores
from publishing.searches import OURS, optimizers
from publishing.speed import cpu_a_call, framework_results
from shared.common import Journal

from stratagem.optimizers.statistics import summarize

BLUE, GREY = "#1f5fa8", "#7b8590"
SHORTER = {
    "BootstrapFewShotWithRandomSearch": "BootstrapRS",
    "openai": "bare openai client",
}
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "stratagem", "font.size": 9}


def accuracy_against_calls(axes):
    journal = Journal("classifying")
    runs = [journal.find(run=f"banking77, {count} labels")[0] for count in (8, 16)]
    classifier = [line | {"calls": line["calls_to_compile"]} for line in runs]
    for name, lines in (optimizers() | {"Classifier": classifier}).items():
        score, calls = summarize(scores(*lines)), fmean(line["calls"] for line in lines)
        mean, low, high = (100 * share for share in (score.mean, *score.interval))
        colour = BLUE if name in (OURS, "Classifier") else GREY
        axes.errorbar(calls, mean, [[mean - low], [high - mean]], marker="o", color=colour)
        shift, align = ((0, 13), "center") if name == "MIPROv2" else ((6, -3), "left")
        style = {"textcoords": "offset points", "color": colour, "ha": align}
        axes.annotate(SHORTER.get(name, name), (calls, mean), shift, **style)
    axes.set(title="Compiling a classifier", xlabel="Calls to compile", ylabel="Test accuracy, %")
    axes.set_xlim(right=axes.get_xlim()[1] * 1.3)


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
