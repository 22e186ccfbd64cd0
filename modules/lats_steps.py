"""What a node of LATS's tree holds, and how it is put in words."""

from dataclasses import dataclass, field
from typing import Any

import dspy

from stratagem.authoring import Attempt, Node, Toolbox, ToolStep, Tree, Verdict, fold, readable
from stratagem.signatures.turns import ToolCall


@dataclass
class SearchStep:
    """One turn of the actor, and what came of it.

    Attributes:
        reply: Its `action` is a list of tool calls, "go on", or the task's outputs.
        samples: How many samples proposed this action.
        world: The snapshot after it.
        attempt: Set if the action is an answer.
        scoring: The replies that gave it a score.
    """

    reply: dspy.Prediction = field(default_factory=dspy.Prediction)
    samples: int = 1
    world: Any = None
    calls: list[ToolStep] = field(default_factory=list)
    attempt: Attempt | None = None
    score: float | None = None
    scoring: list[dspy.Prediction] = field(default_factory=list)

    @property
    def is_answer(self) -> bool:
        return isinstance(self.reply.get("action"), dict)

    @property
    def asks_for(self) -> list[ToolCall]:
        return action if isinstance(action := self.reply.get("action"), list) else []

    @property
    def verdict(self) -> Verdict | None:
        return self.attempt.verdict if self.attempt else None

    @property
    def passed(self) -> bool:
        return self.attempt is not None and self.attempt.passed

    @property
    def action(self) -> str:
        done = [f"Answer: {readable(self.attempt.answer)}"] if self.attempt else self.asks_for
        return " ".join([self.reply.get("thought", ""), *map(str, done)]).strip()

    @property
    def response(self) -> str:
        """What the actor is told of it."""
        if self.verdict:
            return f"That answer did not pass. {self.verdict.feedback}".strip()
        return Toolbox.response(self.calls) if self.calls else "Go on."

    def __str__(self) -> str:
        return f"{self.action}\n{self.response}" if self.calls else self.action


SearchNode = Tree[SearchStep]


def distinct_steps(replies: list[dspy.Prediction]) -> list[SearchStep]:
    """A step for each distinct action among the actor's samples, in the order of the first."""
    steps: dict[str, SearchStep] = {}
    for reply in replies:
        steps.setdefault(_action_key(reply), SearchStep(reply, samples=0)).samples += 1
    return list(steps.values())


def trajectory(node: SearchNode) -> list[str]:
    """The steps from the root to this node, in words."""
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
    """The same for samples that do the same. Where they only think, their thoughts are compared."""
    if isinstance(reply.action, list):
        return "calls " + " ".join(map(Toolbox.key, reply.action))
    if isinstance(reply.action, str):
        return f"thought {fold(reply.thought)}"
    return f"answer {readable(reply.action)}"
