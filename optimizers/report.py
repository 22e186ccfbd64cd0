"""What a search found, in a form that can be printed and stored."""

import weakref
from typing import Any

import dspy
import pydantic

from stratagem.optimizers import metrics
from stratagem.optimizers.statistics import Gain, Score
from stratagem.runtime.record import Usage


class SearchReport(pydantic.BaseModel, frozen=True):
    """Scores are on held-out examples, which were neither demos nor used to choose.

    Attributes:
        embedded: Whether the models ran in the process, not on a server.
        chosen: The winning candidate, in words.
        examples: How many served as a source of demos, for selection, and for the test.
        tokens_per_input: What a call of the program took on the test, before and after.
        usage: All that the search spent.
    """

    metric: str
    models: list[str]
    embedded: bool
    seed: int
    before: Score
    after: Score
    gain: Gain
    chosen: str
    candidates: int
    examples: dict[str, int]
    tokens_per_input: tuple[float, float]
    usage: Usage
    notes: list[str]

    def __str__(self) -> str:
        counts = self.examples
        lines = [
            f"Held-out {self.metric} on {', '.join(self.models)}",
            f"  before  {self.before}",
            f"  after   {self.after}",
            f"  gain    {self.gain}",
            f"Chose {self.chosen}, out of {self.candidates} candidates.",
            f"Examples: {counts['demos']} for demos, {counts['selection']} for selection, "
            f"{counts['test']} held out.",
            "Tokens for each input: {:,.0f} before, {:,.0f} after.".format(*self.tokens_per_input),
            f"The search took {self.usage.calls:,} calls and {self.usage.tokens:,} tokens.",
        ]
        return "\n".join([*lines, *self.notes])


def metric_name(metric: Any) -> str:
    """Marked unless it is one of ours as it stands, so that nobody takes it for that."""
    function = getattr(metric, "func", metric)
    name = getattr(function, "__name__", type(function).__name__)
    return name if metric is getattr(metrics, name, None) else f"{name} (custom)"


# Kept beside the program, not on it: a copy that is tuned further must not inherit the score.
_reports: weakref.WeakKeyDictionary[dspy.Module, tuple[SearchReport, object]] = (
    weakref.WeakKeyDictionary()
)


def attach(program: dspy.Module, report: SearchReport) -> None:
    _reports[program] = report, _prompts(program)


def report_of(program: dspy.Module) -> SearchReport | None:
    """The program's report, unless its prompts or options have changed since."""
    report, prompts = _reports.get(program, (None, None))
    return report if report and prompts == _prompts(program) else None


def _prompts(program: dspy.Module) -> object:
    return [
        (
            role.signature.dump_state(),
            dict(role.config),
            getattr(role, "nearest", None),
            list(map(dict, role.demos)),
        )
        for _, role in program.named_sub_modules(type_=dspy.Predict)
    ]
