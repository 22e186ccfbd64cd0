"""The content of a LATS node, and its conversion to text and to a run record."""

from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.authoring import Attempt, Node, Toolbox, ToolStep, Tree, Verdict, fold, readable
from stratagem.signatures.turns import ToolCall


@dataclass
class SearchStep:
    """One turn of the actor, and its outcome.

    Attributes:
        reply: Its `action` is a list of tool calls, "go on", or the task's outputs.
        samples: How many samples proposed this action.
        environment: The snapshot after it.
        attempt: Set if the action is an answer.
        scoring: The replies that gave it a score.
    """

    reply: dspy.Prediction = field(default_factory=dspy.Prediction)
    samples: int = 1
    environment: Any = None
    calls: list[ToolStep] = field(default_factory=list)
    attempt: Attempt | None = None
    score: float | None = None
    scoring: list[dspy.Prediction] = field(default_factory=list)

    @property
    def is_answer(self) -> bool:
        return isinstance(self.reply.get("action"), dict)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return action if isinstance(action := self.reply.get("action"), list) else []

    @property
    def verdict(self) -> Verdict | None:
        return self.attempt.verdict if self.attempt else None

    @property
    def passed(self) -> bool:
        return self.attempt is not None and self.attempt.passed

    @property
    def action(self) -> str:
        done = [f"Answer: {readable(self.attempt.answer)}"] if self.attempt else self.tool_calls
        return " ".join([self.reply.get("thought", ""), *map(str, done)]).strip()

    @property
    def response(self) -> str:
        """The observation that the actor gets."""
        if self.verdict:
            return f"That answer did not pass. {self.verdict.feedback}".strip()
        return Toolbox.response(self.calls) if self.calls else "Go on."

    def __str__(self) -> str:
        return f"{self.action}\n{self.response}" if self.calls else self.action


SearchNode = Tree[SearchStep]


def distinct_steps(replies: list[dspy.Prediction]) -> list[SearchStep]:
    """Return a step for each distinct action among the samples, in order of first occurrence."""
    steps: dict[str, SearchStep] = {}
    for reply in replies:
        steps.setdefault(_action_key(reply), SearchStep(reply, samples=0)).samples += 1
    return list(steps.values())


def trajectory(node: SearchNode) -> list[str]:
    """Return the text of each step from the root to this node."""
    return [str(above.content) for above in node.path]


def as_record(node: SearchNode, chosen: list[SearchNode]) -> Node:
    step = node.content
    return Node(
        action=step.action,
        calls=tuple(step.calls),
        samples=step.samples,
        score=step.score,
        value=node.value,
        visits=node.visits,
        chosen=node.parent is None or node in chosen,
        children=[as_record(child, chosen) for child in node.children],
    )


def _action_key(reply: dspy.Prediction) -> str:
    """Return a key for deduplicating samples. Those without an action are keyed by thought."""
    if isinstance(reply.action, list):
        return "calls " + " ".join(map(Toolbox.key, reply.action))
    if isinstance(reply.action, str):
        return f"thought {fold(reply.thought)}"
    return f"answer {readable(reply.action)}"
