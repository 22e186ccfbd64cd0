"""What a run leaves behind: its steps, why it stopped, and what it spent."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import dspy

from stratagem.runtime.core.display import brief, pairs_table, run_tree, tag, view
from stratagem.signatures.plans import Evidence
from stratagem.signatures.rag import Passage


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent at the model. Cache hits are counted apart and add nothing else.

    Attributes:
        calls: Requests sent, with repairs and retries.
        cache_hits: Replies that came from DSPy's cache.
        prompt_tokens: The tokens that the model read.
        completion_tokens: The tokens that it wrote. `tokens` is the sum of both.
        cached_tokens: The part of `prompt_tokens` that the server's prefix cache held.
        cost: In dollars, or None when the price of a request is unknown.
        estimated: Whether a server reported no token counts. A token is then taken as 3.5 bytes.
    """

    calls: int = 0
    cache_hits: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cost: float | None = 0.0
    estimated: bool = False

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.cache_hits + other.cache_hits,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.estimated or other.estimated,
        )


@dataclass(frozen=True, kw_only=True)
class Step:
    """One thing that happened in a run. A pattern can subclass it for events of its own.

    Attributes:
        role: The role or the tool that it belongs to.
        usage: What it spent.
        within: For a watcher, the roles and tools that the step's run is nested in.
    """

    role: str
    within: tuple[str, ...] = ()
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class ModelRequest:
    """A request's `messages`, each with `role` and `content`, and the raw `reply`, if any."""

    messages: list[dict[str, str]]
    reply: str | None


@dataclass(frozen=True, kw_only=True)
class ModelStep(Step):
    """A call of a predictor or a nested module. `role` is its path in the program.

    Attributes:
        inputs: What it was given.
        outputs: None if it failed, in which case `error` says how.
        run: The record of a nested module.
        requests: What was sent and received. There are several after a repair.
        seconds: How long the call took.
    """

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any] | None = None
    error: str | None = None
    run: "RunRecord | None" = None
    requests: tuple[ModelRequest, ...] = field(default=(), repr=False)
    seconds: float = 0.0

    @property
    def messages(self) -> list[dict[str, str]]:
        """The messages of the last request, here or in the nested run."""
        return self._last_request().messages

    @property
    def reply(self) -> str | None:
        """The raw reply to `messages`."""
        return self._last_request().reply

    def _last_request(self) -> ModelRequest:
        steps = [*(self.run.all_steps() if self.run else ()), self]
        sent = [each for step in steps if isinstance(step, ModelStep) for each in step.requests]
        return sent[-1] if sent else ModelRequest([], None)


@dataclass(frozen=True, kw_only=True)
class ToolStep(Step):
    """A call to the tool that `role` names.

    Attributes:
        args: The arguments that the model gave.
        result: The text that a model is shown.
        error: Why there is no result, if there is none.
        seconds: How long the call took.
        media: The images, audio and files in the result, which its text names.
    """

    args: Mapping[str, Any]
    purpose: str = ""
    result: str | None = None
    error: str | None = None
    seconds: float = 0.0
    media: tuple[Any, ...] = field(default=(), repr=False)

    @property
    def observation(self) -> str:
        return f"Error: {self.error}" if self.result is None else self.result


@dataclass(frozen=True, kw_only=True)
class CodeStep(Step):
    """A piece of code that ran in the sandbox. The tool calls that it made stand before it.

    Attributes:
        code: What the model wrote.
        error: What went wrong, if anything.
        output: What it printed, and the value of its last line.
    """

    code: str
    output: str = ""
    error: str | None = None

    @property
    def observation(self) -> str:
        lines = [self.output and f"Output: {self.output}", self.error and f"Error: {self.error}"]
        return "\n".join(filter(None, lines)) or "It printed nothing."


@dataclass(frozen=True, kw_only=True)
class PlanRecord(Step):
    """Its `evidence` says how each step of a plan went, in the plan's order, skipped ones too."""

    evidence: tuple[Evidence, ...]


@dataclass(frozen=True, kw_only=True)
class Verdict(Step):
    """What an evaluator, or a role that judges, made of an answer.

    Attributes:
        score: What the answer is worth.
        passed: Whether that is enough.
        feedback: What was wrong with it.
        criteria: Whether each criterion was met, where a critic was given some.
        saw_gold: Whether the right answer was known to whoever judged.
        crashed: Whether the answer failed to run, as opposed to giving a wrong result.
    """

    score: float
    passed: bool
    feedback: str = ""
    criteria: Mapping[str, bool] = field(default_factory=dict)
    saw_gold: bool = False
    crashed: bool = False


@dataclass(kw_only=True)
class Node:
    """A step in a search tree.

    Attributes:
        action: What was thought and done, in words.
        calls: The tool calls that it made.
        samples: How many samples proposed it.
        score: The model's or the evaluator's own score for it.
        value: What the search took it to be worth in the end.
        chosen: Whether the returned answer came by way of it.
    """

    action: str
    calls: tuple[ToolStep, ...] = ()
    samples: int = 1
    score: float | None = None
    value: float = 0.0
    visits: int = 1
    chosen: bool = False
    children: list["Node"] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TreeRecord(Step):
    """A search tree as it stood at the end, from its `root`."""

    root: Node


@dataclass(frozen=True)
class RunRecord:
    """A finished run. Steps stand in the order in which they ended, failed ones too.

    Attributes:
        inputs: The task's inputs.
        outputs: The task's outputs, or None if the run gave no answer.
        steps: What happened in it.
        stop_reason: `finished`, `call_limit`, `token_limit`, `time_limit`, `cost_limit`,
            `approval_needed`, `error`, or one of the pattern's own.
        usage: What it spent.
        seconds: How long it took.
        verdict: How the returned answer was judged, if it was.
        saw_gold: Whether an evaluator that knew the right answer had a say, at any depth.
        confidence: How likely the answer is right, from 0 to 1. None if the pattern can't tell.
        probabilities: The same for each possible answer, the likeliest first.
        unsure: Whether the confidence is too low to rely on the answer.
        history: For a task with a `dspy.History` input, the one to pass in the next turn.
        turns_dropped: How many of the oldest turns were left out of the prompt to fit the context
            window. `history` still has them.
        sources: The passages that were retrieved, at any depth. Those that hold the most words of
            the answer come first.
        id: Unique to this run.
        time: When it ended, in UTC.
        version: A hash of the program's instructions, demos and settings. None where a pattern
            was called directly, which doesn't take the time to compute it.
    """

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any] | None
    steps: tuple[Step, ...]
    stop_reason: str
    usage: Usage
    seconds: float
    verdict: Verdict | None = None
    saw_gold: bool = False
    confidence: float | None = None
    probabilities: Mapping[Any, float] | None = field(default=None, repr=False)
    unsure: bool = False
    history: dspy.History | None = field(default=None, repr=False)
    turns_dropped: int = 0
    sources: tuple[Passage, ...] = field(default=(), repr=False)
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    version: str | None = None

    def __repr__(self) -> str:
        return f"RunRecord({self._summary()}, outputs={brief(self.outputs, 80) or None})"

    def _repr_html_(self) -> str:
        fields = [*self.inputs.items(), *(self.outputs or {}).items()]
        table = pairs_table((name, brief(value, 600)) for name, value in fields)
        return view(tag("p", tag("strong", self._summary())), table, run_tree(self))

    def _summary(self) -> str:
        spent = f"{self.usage.calls} calls, {self.usage.tokens:,} tokens, {self.seconds:.2f} s"
        return f"{self.stop_reason}: {len(self.steps)} steps, {spent}"

    def all_steps(self) -> Iterator[Step]:
        """Yield the steps, each after those of its nested run."""
        for step in self.steps:
            if isinstance(step, ModelStep) and step.run:
                yield from step.run.all_steps()
            yield step

    @property
    def usage_by_role(self) -> dict[str, Usage]:
        """What each role or tool spent."""
        totals: dict[str, Usage] = {}
        for step in self.steps:
            totals[step.role] = totals.get(step.role, Usage()) + step.usage
        return totals


def calls_behind(run: RunRecord) -> list[ToolStep]:
    """Return the successful tool calls, and in a tree only those on the answer's path."""
    steps = list(run.all_steps())
    if tree := next((step for step in run.steps if isinstance(step, TreeRecord)), None):
        steps, nodes = [], [tree.root]
        while nodes := [child for child in nodes[0].children if child.chosen]:
            steps += nodes[0].calls
    return [step for step in steps if isinstance(step, ToolStep) and step.error is None]


SHADOWABLE_METHODS = ("inputs", "items", "labels", "values")


class Result(dspy.Prediction):
    """What a pattern returns: a prediction whose `run` is not among its fields.

    A field named like one of `SHADOWABLE_METHODS` hides it. `dict(result)` always works.
    """

    _run: RunRecord

    def __getattribute__(self, name: str) -> Any:
        if name in SHADOWABLE_METHODS and name in self:
            return self[name]
        return super().__getattribute__(name)

    @property
    def run(self) -> RunRecord:
        return self._run

    def _repr_html_(self) -> str:
        return self._run._repr_html_()

    def copy(self, **fields: Any) -> "Result":
        return result({**self, **fields}, self._run)


def result(fields: Mapping[str, Any], run: RunRecord) -> Result:
    prediction = Result(dict(fields))
    prediction._run = run
    return prediction
