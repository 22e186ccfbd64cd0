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
from stratagem.runtime.text import bulleted, text_of
from stratagem.runtime.tools.toolbox import some_tools
from stratagem.runtime.worked import Worked, as_worked
from stratagem.signatures.react import AnswerFromFindings, Thought, act
from stratagem.signatures.turns import ToolCall, Turn, answer_of, answer_type

_REPEATED = "You have had this result before. Do something else, or answer."
_MOST_REPEATS = 2


class ReAct(Pattern, name="react"):
    """Thought, action and real observation in turns, until the action is the answer.

    If the loop ends first, one more call answers from what was found. The stop reason is then
    `step_limit`, `repeating`, `bad_reply`, or that of the budget.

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
        findings: dict[str, None] = {}  # Each distinct call with its result, in order.
        repeats = 0
        async with run.reserve(calls=1, findings=findings):
            for _ in range(self.max_steps):
                # The last request holds the whole trajectory, so it alone becomes a demo.
                with run.branch() as turn:
                    reply = await run.ask(self.act, history=run.fitted(history))
                if not isinstance(reply.action, list):
                    run.keep(turn)
                    return answer_of(self.signature, reply.action)
                thought, known = Thought(text=reply.thought, calls=reply.action), len(findings)
                results = await self._observe(run, thought, findings)
                repeats = 0 if len(findings) > known else repeats + 1
                response = "\n".join([_observation(results), *[_REPEATED] * bool(repeats)])
                history.append(Turn(reply=thought.as_reply(), response=response))
                if repeats == _MOST_REPEATS:
                    run.stop_reason = "repeating"
                    break
            else:
                run.stop_reason = "step_limit"
        return await run.ask(self.conclude, findings=run.fitted(list(findings)))

    async def _observe(self, run: Run, thought: Thought, findings: dict[str, None]) -> list[str]:
        """Reads run together; a call with side effects runs alone, in its place in the order."""

        async def observe(call: ToolCall) -> str:
            purpose = (thought.text or "") if call is thought.calls[0] else ""
            result = self.tools.cut_short(call)
            try:
                result = (await self.tools.call(run, call, purpose=purpose))[0].observation
            finally:
                findings[_finding(call, result)] = None
            return result

        results: list[str] = []
        for writes, group in itertools.groupby(thought.calls, self.tools.has_side_effects):
            calls = list(group)
            results += (
                [await observe(c) for c in calls]
                if writes
                else await run.gather(*map(observe, calls))
            )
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


def _finding(call: ToolCall, result: str) -> str:
    return (
        f"{call.tool}({json.dumps(call.args, ensure_ascii=False, sort_keys=True)}) gave: {result}"
    )


def _observation(results: list[str]) -> str:
    return f"Result: {results[0]}" if len(results) == 1 else f"Results:\n{bulleted(results)}"
