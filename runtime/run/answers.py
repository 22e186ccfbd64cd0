"""What a run remembers of its replies: where each came from, and the best answer so far."""

from dataclasses import dataclass
from typing import Any

import dspy

from stratagem.runtime.core.record import Verdict
from stratagem.runtime.run.branches import current_path, joined


@dataclass
class _Origin:
    reply: dspy.Prediction  # Held so that its id stays its own.
    raw: dspy.Prediction  # The same fields under the prompt's names.
    trace: list[Any]


@dataclass
class Offer:
    answer: dspy.Prediction
    rank: tuple[float, ...]
    verdict: Verdict | None
    trace: list[Any]


class Answers:
    def __init__(self) -> None:
        self.best: Offer | None = None
        self._origins: dict[int, _Origin] = {}

    def add(self, reply: dspy.Prediction, raw: dspy.Prediction, trace: list[Any]) -> None:
        self._origins[id(reply)] = _Origin(reply, raw, trace)

    def retrace(self, reply: dspy.Prediction, role: dspy.Module, inputs: dict[str, Any]) -> None:
        """Show it in traces as the role's reply to these inputs."""
        origin = self._origins[id(reply)]
        origin.trace = [(role, inputs, origin.raw)]

    def fields_of(self, reply: dspy.Prediction) -> dict[str, Any]:
        """Return the fields under the prompt's names, so that a role's can't hide the task's."""
        origin = self._origins.get(id(reply))
        if origin is None or origin.raw.keys() == reply.keys():
            return dict(reply)
        return dict(origin.raw)

    def trace_of(self, reply: dspy.Prediction) -> list[Any]:
        return origin.trace if (origin := self._origins.get(id(reply))) else []

    def offer(
        self, answer: dspy.Prediction, rank: tuple[float, ...], verdict: Verdict | None
    ) -> None:
        if self.best is None or rank >= self.best.rank:
            self.best = self._new_offer(answer, rank, verdict)

    def as_offered(self, answer: dspy.Prediction) -> Offer:
        """Return the answer's offer from when it became the best, or else a new one."""
        if self.best and answer is self.best.answer:
            return self.best
        return self._new_offer(answer, (), None)

    def _new_offer(
        self, answer: dspy.Prediction, rank: tuple[float, ...], verdict: Verdict | None
    ) -> Offer:
        return Offer(answer, rank, verdict, joined(current_path(), self.trace_of(answer)))
