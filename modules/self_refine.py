"""Self-Refine (Madaan et al., arXiv 2303.17651), and Basic Reflection."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import dspy

from stratagem.modules.few_shot import FewShot
from stratagem.modules.react import ReAct
from stratagem.modules.zero_shot import ZeroShot
from stratagem.runtime.authoring.judging import Evaluator
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget.budget import Budget
from stratagem.runtime.common.errors import InputError, check_count, check_number, check_texts
from stratagem.runtime.common.record import Verdict
from stratagem.runtime.common.task import SignatureLike, signature_of
from stratagem.runtime.common.text import bulleted, fields_text
from stratagem.runtime.run.role import Role
from stratagem.runtime.run.run import Run
from stratagem.runtime.tools.toolbox import Toolbox
from stratagem.signatures import self_refine as roles
from stratagem.signatures.chain_of_thought import Reason

_DEFAULT_CRITERION = "The draft is correct and does all that the task asks."
_NO_FEEDBACK = "None. Make it better."


class SelfRefine(Pattern, name="self-refine"):
    """Drafts, gets feedback and revises, until a draft passes. Returns the best draft.

    If none passes, the stop reason is `round_limit` (with `fixed_rounds`, `finished`), `bad_reply`,
    or that of the budget.

    Args:
        signature: A signature, or a module that writes the first draft.
        criteria: What a good answer does. The critic gives a verdict on each.
        feedback: "specific" names what to mend, "generic" is an overall impression, and with
            "none" the reviser is only asked to do better.
        max_rounds: The most revisions.
        fixed_rounds: Make them all, even after a draft has passed. This is Basic Reflection.
        evaluator: An outside check, which ranks drafts ahead of the critic. A draft must pass it,
            and any `criteria` as well.
        critic: With False, the evaluator's feedback stands in for the critic's.
        threshold: The evaluator's passing score, or without one the critic's, from 0 to 1.
        tools: For the critic to check facts with.
        solve_first: Whether the critic works out an answer of its own before it sees a draft.
    """

    search_settings = ({"max_rounds": 1}, {"max_rounds": 3})

    def __init__(
        self,
        signature: SignatureLike | dspy.Module,
        *,
        criteria: Sequence[str] = (),
        feedback: Literal["specific", "generic", "none"] = "specific",
        max_rounds: int = 3,
        fixed_rounds: bool = False,
        evaluator: Callable[..., Any] | None = None,
        critic: bool = True,
        threshold: float = 1.0,
        tools: Iterable[Any] = (),
        solve_first: bool = False,
        budget: Budget | None = None,
    ) -> None:
        module = signature if isinstance(signature, dspy.Module) else ZeroShot(signature)
        super().__init__(task := signature_of(module), budget=budget)
        check_count("max_rounds", max_rounds, least=0)
        check_texts("criteria", criteria)
        self.module = module
        self.criteria = list(criteria)
        self.feedback = feedback
        self.max_rounds = max_rounds
        self.fixed_rounds = fixed_rounds
        self.threshold = threshold
        self.evaluator = None if evaluator is None else Evaluator(evaluator, threshold)
        self.tools = Toolbox(tools)
        self._check_options(critic, solve_first)

        direct = isinstance(module, ZeroShot | FewShot | dspy.Predict)
        self.reviser = Role(
            task, roles.Revise if direct else roles.ReviseWithReasoning, answers=True
        )
        self.critic = self.critic_solver = self.fact_checker = None
        if critic and feedback != "none":
            aids = ["your_answer"] * solve_first + ["facts"] * bool(self.tools)
            listed = self._criteria if feedback == "specific" else None
            self.critic = Role(task, roles.critic(listed, aids), reviews=True)
        if solve_first:
            self.critic_solver = Role(task, Reason, answers=True)
        if self.tools:
            check = Role(task, roles.CheckFacts, reviews=True)
            self._names = check.renamed
            self.fact_checker = ReAct(check.signature, tools=self.tools, max_steps=4)

    async def solve(self, run: Run) -> dspy.Prediction:
        drafts: list[str] = []
        verdicts: dict[str, Verdict | None] = {}
        own: list[dspy.Prediction] = []  # The critic's own answer, once it has one.
        repeated = False
        for left in range(self.max_rounds, -1, -1):
            # A draft is a demo only if it is returned. After a repeat, the next one is sampled.
            with run.branch(fresh=repeated):
                draft = await (
                    run.ask(self.reviser, drafts=run.fitted(drafts))
                    if drafts
                    else run.ask(self.module)
                )
            run.offer(draft)
            text = fields_text(run.outputs(draft))
            if not (repeated := text in verdicts):
                verdicts[text] = await self._review(run, draft, own, last=not left)
            if (verdict := verdicts[text]) and verdict.passed and not self.fixed_rounds:
                break
            drafts.append(f"{_in_words(run, draft)}\nFeedback: {self._feedback(verdict)}")
        else:
            if verdict and not self.fixed_rounds:
                run.stop_reason = "round_limit"
        return run.best

    async def _review(
        self, run: Run, draft: dspy.Prediction, own: list[dspy.Prediction], *, last: bool
    ) -> Verdict | None:
        """Score a draft and offer it. The critic is asked only if its words can matter."""
        if self.evaluator is None:
            if self.critic is None:
                return None
            verdict = await self._criticise(run, self.critic, draft, own)
            run.offer(draft, verdict.score, verdict)
            return verdict

        outside = await self.evaluator.judge(run, draft)
        whole = replace(outside, passed=outside.passed and not self.criteria)
        run.offer(draft, (whole.passed, outside.passed, outside.score), whole)
        goes_on = not last and (self.fixed_rounds or not outside.passed)
        if self.critic is None or not (self.criteria or goes_on):
            return outside
        inside = await self._criticise(run, self.critic, draft, own, outside.feedback)
        whole = replace(
            outside,
            passed=outside.passed and (inside.passed or not self.criteria),
            feedback="\n".join(filter(None, [self._from_evaluator(outside), inside.feedback])),
            criteria=inside.criteria,
        )
        tie_break = [inside.score] * bool(self.criteria)
        run.offer(draft, (whole.passed, outside.passed, outside.score, *tie_break), whole)
        return whole

    async def _criticise(
        self,
        run: Run,
        critic: Role,
        draft: dspy.Prediction,
        own: list[dspy.Prediction],
        found: str = "",
    ) -> Verdict:
        text = _in_words(run, draft)
        # The critic's helpers run on its model, unless they have been given another.
        with dspy.context(lm=critic.lm or dspy.settings.lm):
            if self.critic_solver and not own:
                with run.branch():
                    own.append(await run.ask(self.critic_solver))
            aids = {"your_answer": _in_words(run, own[0])} if own else {}
            if self.fact_checker:
                checked = await run.ask(self.fact_checker, **{self._names["draft"]: text})
                aids["facts"] = checked[self._names["facts"]]
        with run.noting(faults_found=[found] * bool(found)):
            reply = await run.ask(critic, draft=text, **aids)

        if self.feedback == "generic":
            met, score, feedback = {}, (reply.mark - 1) / (roles.TOP_MARK - 1), reply.remark
        else:
            checks = dict(zip(self._criteria, reply.checks.values(), strict=True))
            met = {criterion: check.met for criterion, check in checks.items()}
            score = sum(met.values()) / len(met)
            unmet = [
                f"{check.comment} (Required: {criterion})" if self.criteria else check.comment
                for criterion, check in checks.items()
                if not check.met
            ]
            feedback = bulleted(unmet) or " ".join(check.comment for check in checks.values())
        passed = score >= (1 if self.evaluator else self.threshold)
        if passed and own and run.outputs(own[0]) == run.outputs(draft):
            run.keep(own[0])
        if passed and self.evaluator and not self.fixed_rounds:
            feedback = ""  # Beside the evaluator's objection, praise would mislead the reviser.
        verdict = Verdict(
            role="critic", score=score, passed=passed, feedback=feedback, criteria=met
        )
        run.record(verdict)
        return verdict

    def _from_evaluator(self, verdict: Verdict) -> str:
        if self.feedback == "specific" and verdict.feedback:
            return verdict.feedback
        return "" if verdict.passed else "That draft did not pass the check."

    def _feedback(self, verdict: Verdict | None) -> str:
        if verdict is None or self.feedback == "none":
            return _NO_FEEDBACK
        return (verdict.feedback if self.critic else self._from_evaluator(verdict)) or _NO_FEEDBACK

    @property
    def _criteria(self) -> list[str]:
        return list(dict.fromkeys(self.criteria)) or [_DEFAULT_CRITERION]

    def _check_options(self, critic: bool, solve_first: bool) -> None:
        if self.feedback not in ("specific", "generic", "none"):
            raise InputError(
                f"feedback must be 'specific', 'generic' or 'none', not {self.feedback!r}."
            )
        if self.evaluator is None:
            check_number("Without an evaluator, threshold", self.threshold, least=0, most=1)
            if not critic:
                raise InputError("critic=False needs an evaluator to stand in for the critic.")
        if self.criteria and not (critic and self.feedback == "specific"):
            raise InputError("criteria are for a critic that gives specific feedback.")
        if (self.tools or solve_first) and not (critic and self.feedback != "none"):
            raise InputError("tools and solve_first are for the critic, and here there is none.")


def _in_words(run: Run, reply: dspy.Prediction) -> str:
    """The outputs, with any reasoning before them."""
    return fields_text({**reply, **run.outputs(reply)})
