"""The page's two plots, as data URLs. No text of the user's is drawn in them."""

import base64
import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stratagem.optimizers.findings import Findings

_BLUE, _GREY, _ORANGE = "#1f5fa8", "#9aa3ad", "#c2570c"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "stratagem", "font.family": "sans-serif"}


def quality_against_cost(findings: Findings) -> str:
    axes, whole = _axes("Tokens for each input"), findings.report.examples["selection"]
    dropped = [point for point in findings.candidates if point.score.n < whole]
    finished = [point for point in findings.candidates if point.score.n >= whole]
    chosen = [findings.winner] if findings.winner else []
    for points, style in (
        (dropped, {"label": "dropped early", "marker": "o", "color": _GREY, "fillstyle": "none"}),
        (finished, {"label": "ran on all", "marker": "o", "color": _BLUE}),
        (findings.report.front, {"label": "Pareto front", "color": _BLUE, "linestyle": "-"}),
        (chosen, {"label": "chosen", "marker": "*", "color": _ORANGE, "markersize": 15}),
    ):
        if points:
            tokens, means = [p.tokens for p in points], [p.score.mean for p in points]
            axes.plot(tokens, means, **{"linestyle": "", "drawstyle": "steps-post", **style})  # type: ignore[arg-type]
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize=9)
    return _as_url(axes)


def progress_against_calls(findings: Findings) -> str:
    axes = _axes("Calls")
    calls, best = zip(*findings.progress, strict=True)
    axes.step(calls, best, where="post", color=_BLUE, marker="o", markevery=[0, -1])
    return _as_url(axes)


def _axes(across: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.4), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel="Mean validation score")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _as_url(axes: Axes) -> str:
    axes.set_xlim(left=0)
    figure, svg = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
