"""ReAct (Yao et al., arXiv 2210.03629)."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import dspy

from stratagem.authoring import (
    Budget,
    InputError,
    Pattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Toolbox,
    Worked,
    check_count,
)
from stratagem.signatures.react import AnswerFromFindings, Thought, act, act_natively
from stratagem.signatures.turns import Turn, answer_of, answer_type

_REPEATED = "You have had this result before. Do something else, or answer."
MAX_REPEATS = 2


class ReAct(Pattern, name="react"):
    """Thought, action and real observation in turns, until the action is the answer.

    If the loop ends first, one more call answers from what was found. The stop reason is then
    `step_limit`, `repeating`, `bad_reply`, or that of the budget.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules. The calls of one turn run at once.
        demos: `Worked` examples, or earlier runs.
        max_steps: The maximum number of turns.
        thoughts: With "optional", the model writes a thought only where it wants one.
        native_tools: Whether to use the server's own tool calls, on which hosted models are
            trained. A thought is then whatever the model says beside its calls.
    """

    search_settings = ({}, {"thoughts": "optional"}, {"native_tools": True})

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_steps: int = 8,
        thoughts: Literal["always", "optional"] = "always",
        native_tools: bool = False,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("max_steps", max_steps)
        if thoughts not in ("always", "optional"):
            raise InputError(f"thoughts must be 'always' or 'optional', not {thoughts!r}.")
        self.tools = Toolbox(tools, required=True)
        self.max_steps = max_steps
        self.thoughts = thoughts
        self.native_tools = native_tools
        call, answer = self.tools.call_type, answer_type(self.signature)
        if native_tools:
            turn = act_natively(call, answer, self.tools.declarations)
        else:
            turn = act(call, answer, must_think=thoughts == "always")
        self.act = Role(self.signature, turn)
        self.conclude = Role(self.signature, AnswerFromFindings, answers=True)
        self.add_demos(demos)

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
                steps = await self.tools.call_all(run, thought, findings)
                repeats = 0 if len(findings) > known else repeats + 1
                response = self.tools.response(steps)
                if repeats:
                    response += f"\n{_REPEATED}"
                history.append(thought.as_turn(response, (m for s in steps for m in s.media)))
                if repeats == MAX_REPEATS:
                    run.stop_reason = StopReason.REPEATING
                    break
            else:
                run.stop_reason = StopReason.STEP_LIMIT
        return await run.ask(self.conclude, findings=run.fitted(list(findings)))

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        last = "The results give the answer." if self.thoughts == "always" else None
        history = worked.turns(blank="" if self.thoughts == "always" else None)
        yield (
            self.act,
            self.act.demo(worked.inputs, history=history, thought=last, action=worked.outputs),
        )
        yield self.conclude, self.conclude.demo(worked.fields, findings=worked.findings)
