"""CodeAct (Wang et al., arXiv 2402.01030), and Program of Thoughts (Chen et al., 2211.12588)."""

from collections.abc import Iterable, Iterator
from typing import Any

import dspy

from stratagem.authoring import (
    Budget,
    CodeStep,
    Interpreter,
    Pattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Toolbox,
    Worked,
    check_count,
)
from stratagem.signatures.code_act import write_code
from stratagem.signatures.react import AnswerFromFindings
from stratagem.signatures.turns import Turn

_CONTINUE = "Go on, or call final_answer."


class CodeAct(Pattern, name="code-act"):
    """Writes Python that calls the tools, and observes its output, until the code answers.

    The code runs in the sandbox, and keeps its variables from step to step. Without tools, this is
    Program of Thoughts. If the loop ends first, one more call answers from the output so far. The
    stop reason is then `step_limit`, `repeating`, `bad_reply`, or that of the budget.

    Args:
        tools: Functions, `Tool`s, `dspy.Tool`s or modules, which the code calls as functions.
        demos: `Worked` examples, or earlier runs.
        max_steps: The maximum number of code steps.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        tools: Iterable[Any] = (),
        demos: Iterable[Any] = (),
        max_steps: int = 6,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        check_count("max_steps", max_steps)
        self.tools = Toolbox(tools)
        self.max_steps = max_steps
        self._interpreter = Interpreter(self.signature, self.tools)
        self.act = Role(self.signature, write_code(self._interpreter.functions))
        self.conclude = Role(self.signature, AnswerFromFindings, answers=True)
        self.add_demos(demos)

    async def solve(self, run: Run) -> dspy.Prediction:
        history: list[Turn] = []
        findings: list[str] = []
        has_failed = False  # After an error, the next reply is sampled so that it can differ.
        async with (
            run.reserve(calls=1, findings=findings),
            self._interpreter.session(run) as python,
        ):
            for _ in range(self.max_steps):
                # The last request holds the whole trajectory, so it alone becomes a demo.
                with run.branch(fresh=has_failed) as turn:
                    reply = await run.ask(self.act, history=run.fitted(history))
                step = await python.run(reply.code.code)
                if python.answer is not None:
                    run.keep(turn)
                    return python.answer
                if _finding(step) in findings:
                    run.stop_reason = StopReason.REPEATING
                    break
                findings.append(_finding(step))
                history.append(_turn(step))
                has_failed = step.error is not None
            else:
                run.stop_reason = StopReason.STEP_LIMIT
        return await run.ask(self.conclude, findings=run.fitted(findings))

    def demos_from(self, worked: Worked) -> Iterator[tuple[dspy.Predict, dspy.Example]]:
        worked.check(self.signature, self.tools, complete=True)
        *earlier, last = self._interpreter.code_of(worked)
        history = list(map(_turn, earlier))
        yield self.act, self.act.demo(worked.inputs, history=history, code=last.code)


def _turn(step: CodeStep) -> Turn:
    return Turn(reply={"code": step.code}, response=f"{step.observation}\n{_CONTINUE}")


def _finding(step: CodeStep) -> str:
    return f"{step.code}\n{step.observation}"
