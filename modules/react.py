"""ReAct (Yao et al., arXiv 2210.03629)."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import dspy

from stratagem.runtime.budget import Budget
from stratagem.runtime.errors import InputError, check_count
from stratagem.runtime.pattern import Pattern
from stratagem.runtime.role import Role
from stratagem.runtime.run import Run
from stratagem.runtime.task import SignatureLike
from stratagem.runtime.text import as_text, text_of
from stratagem.runtime.tools.toolbox import some_tools
from stratagem.runtime.worked import Worked, as_worked
from stratagem.signatures.react import AnswerFromFindings, Thought, act
from stratagem.signatures.turns import ToolCall, Turn, answer_of, answer_type

_REPEATED = "You have had this result before. Do something else, or answer."
_MOST_REPEATS = 2


class ReAct(Pattern, name="react"):
    """Thought, action and real observation in turns, until the action is the answer.

    If the loop ends first, one more call answers from what was found. The stop reason is then
    `step_limit`, `repeating`, or that of the budget.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules. The calls of one turn run at once.
        demos: `Worked` examples, or earlier runs.
        max_steps: The most turns.
        thoughts: With "optional", the model writes a thought only where it wants one.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_steps: int = 8,
        thoughts: Literal["always", "optional"] = "always",
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("max_steps", max_steps)
        if thoughts not in ("always", "optional"):
            raise InputError(f"thoughts must be 'always' or 'optional', not {thoughts!r}.")
        self.tools = some_tools(tools)
        self.max_steps = max_steps
        self.thoughts = thoughts
        turn = act(
            self.tools.call_type, answer_type(self.signature), must_think=thoughts == "always"
        )
        self.act = Role(self.signature, turn)
        self.conclude = Role(self.signature, AnswerFromFindings, answers=True)
        self.add_demos(as_worked(demos))

    async def solve(self, run: Run) -> dspy.Prediction:
        history: list[Turn] = []
        seen, repeats = _Seen(), 0
        async with run.reserve(calls=1):
            for _ in range(self.max_steps):
                # The last request holds the whole trajectory, so it alone becomes a demo.
                with run.branch() as turn:
                    reply = await run.ask(self.act, history=run.fitted(history))
                if not isinstance(reply.action, list):
                    run.keep(turn)
                    return answer_of(self.signature, reply.action)
                thought, known = Thought(text=reply.thought, calls=reply.action), len(seen.findings)
                results = await self._observe(run, thought, seen)
                repeats = 0 if len(seen.findings) > known else repeats + 1
                response = "\n".join([_observation(results), *[_REPEATED] * bool(repeats)])
                history.append(Turn(reply=thought.as_reply(), response=response))
                if repeats == _MOST_REPEATS:
                    run.stop_reason = "repeating"
                    break
            else:
                run.stop_reason = "step_limit"
        return await run.ask(self.conclude, findings=run.fitted(list(seen.findings)))

    async def _observe(self, run: Run, thought: Thought, seen: "_Seen") -> list[str]:
        """Reads run together; a call with side effects runs alone, in its place in the order."""
        earlier_writes = dict(seen.writes)

        async def observe(call: ToolCall) -> str:
            if (result := earlier_writes.get(_written(call))) is None:
                purpose = (thought.text or "") if call is thought.calls[0] else ""
                step, _ = await self.tools.call(run, call, purpose=purpose)
                result = step.observation
                seen.findings[_finding(call, result)] = None
                return result
            return f"Not run again. It gave: {result}"

        results: list[str] = []
        for writes, calls in itertools.groupby(thought.calls, self.tools.has_side_effects):
            if not writes:
                results += await run.gather(*map(observe, calls))
                continue
            for call in list(calls):
                results.append(await observe(call))
                seen.writes.setdefault(_written(call), results[-1])
        return results

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        blank = "" if self.thoughts == "always" else None
        results = [text_of(step.result) for step in worked.steps]
        history = [
            Turn(
                reply=Thought(text=step.purpose or blank, calls=[call]).as_reply(),
                response=_observation([result]),
            )
            for step, call, result in zip(worked.steps, worked.calls, results, strict=True)
        ]
        last = "The results give the answer." if self.thoughts == "always" else None
        yield (
            self.act,
            self.act.demo(worked.inputs, history=history, thought=last, action=worked.outputs),
        )
        findings = list(map(_finding, worked.calls, results))
        yield self.conclude, self.conclude.demo(worked.fields, findings=findings)


class _Seen:
    """Each distinct call with its result, and the results of the calls with side effects."""

    def __init__(self) -> None:
        self.findings: dict[str, None] = {}
        self.writes: dict[str, str] = {}


def _written(call: ToolCall) -> str:
    return f"{call.tool}({json.dumps(call.args, ensure_ascii=False, sort_keys=True)})"


def _finding(call: ToolCall, result: str) -> str:
    return f"{_written(call)} gave: {result}"


def _observation(results: list[str]) -> str:
    return f"Result: {results[0]}" if len(results) == 1 else f"Results: {as_text(results)}"
