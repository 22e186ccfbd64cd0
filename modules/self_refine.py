"""Self-Refine (Madaan et al., arXiv 2303.17651), and Basic Reflection."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import dspy

from stratagem.authoring import (
    Attempt,
    Attempts,
    Budget,
    Evaluator,
    InputError,
    Pattern,
    Role,
    Run,
    SignatureLike,
    StopReason,
    Task,
    Toolbox,
    Verdict,
    bulleted,
    check_count,
    check_number,
    readable,
)
from stratagem.modules.few_shot import FewShot
from stratagem.modules.react import ReAct
from stratagem.modules.zero_shot import ZeroShot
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
        criteria: What a good answer does. The critic gives a verdict on each, and the score is the
            share that is met. By default, the answer must do what the task asks.
        feedback: "specific" names what to fix, "generic" is an overall impression, and with
            "none" the reviser is only asked to do better.
        max_rounds: The maximum number of revisions.
        fixed_rounds: Make them all, even after a draft has passed. This is Basic Reflection.
        evaluator: An external check, which ranks drafts ahead of the critic. A draft must pass it,
            and any `criteria` as well. Without those, the critic only explains failures.
        critic: With False, the evaluator's feedback stands in for the critic's.
        threshold: The evaluator's passing score, or without one the critic's, from 0 to 1.
        tools: With these, a ReAct agent checks each draft's facts for the critic.
        solve_first: Whether the critic works out an answer of its own before it sees a draft.
        show_drafts: With False, the reviser is shown the feedback alone and each revision is a
            sample. That is for a small model, which tends to copy a draft that it sees.
    """

    search_settings = (
        {"max_rounds": 1},
        {"max_rounds": 3},
        {"max_rounds": 4, "critic": False, "show_drafts": False},
    )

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
        show_drafts: bool = True,
        budget: Budget | None = None,
    ) -> None:
        judge = None if evaluator is None else Evaluator(evaluator, threshold)
        signature = judge.task_for(signature) if judge else signature
        module = signature if isinstance(signature, dspy.Module) else ZeroShot(signature)
        super().__init__(task := Task(module).signature, budget=budget)
        check_count("max_rounds", max_rounds, least=0)
        if not isinstance(criteria, list | tuple) or not all(
            isinstance(each, str) and each.strip() for each in criteria
        ):
            raise InputError(f"criteria must be a list of texts, not {criteria!r}.")
        self.module = module
        self.criteria = list(criteria)
        self.feedback = feedback
        self.max_rounds = max_rounds
        self.fixed_rounds = fixed_rounds
        self.threshold = threshold
        self.evaluator = judge
        self.show_drafts = show_drafts
        self.tools = Toolbox(tools)
        self._check_options(critic, solve_first)

        direct = isinstance(module, ZeroShot | FewShot | dspy.Predict)
        revise = roles.Revise if direct else roles.ReviseWithReasoning
        self.reviser = Role(task, revise if show_drafts else roles.Rewrite, answers=True)
        self.critic = self.critic_solver = self.fact_checker = None
        if critic and feedback != "none":
            extra_inputs = ["your_answer"] if solve_first else []
            if self.tools:
                extra_inputs.append("facts")
            listed = self._criteria if feedback == "specific" else None
            self.critic = Role(task, roles.critic(listed, extra_inputs), reviews=True)
        if solve_first:
            self.critic_solver = Role(task, Reason, answers=True)
        if self.tools:
            check = Role(task, roles.CheckFacts, reviews=True)
            self._names = check.renamed
            self.fact_checker = ReAct(check.signature, tools=self.tools, max_steps=4)

    async def solve(self, run: Run) -> dspy.Prediction:
        attempts = Attempts(run)
        reviewer = _Reviewer(self, run, attempts)
        draft = await attempts.make(self.module)
        for rounds_left in range(self.max_rounds, -1, -1):
            if draft.error:
                attempts.stop(draft.stop_reason)
                break
            is_repeat = reviewer.has_seen(draft)
            await reviewer.review(draft, is_last=not rounds_left)
            if draft.passed and not self.fixed_rounds:
                break
            if rounds_left and not self.show_drafts:
                feedback = run.fitted(list(reviewer.distinct_feedback))
                draft = await attempts.make(self.reviser, fresh=True, feedback=feedback)
            elif rounds_left:
                # After a repeat the next draft is sampled, so that it can differ.
                drafts = run.fitted(reviewer.drafts_with_feedback)
                draft = await attempts.make(self.reviser, fresh=is_repeat, drafts=drafts)
            elif draft.verdict and not self.fixed_rounds:
                attempts.stop(StopReason.ROUND_LIMIT)
        return attempts.best()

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


class _Reviewer:
    """Reviews the drafts of one run, with the critic, the evaluator, or both.

    Attributes:
        drafts_with_feedback: What the reviser is shown.
        distinct_feedback: What it is shown without the drafts, as keys.
    """

    def __init__(self, pattern: SelfRefine, run: Run, attempts: Attempts) -> None:
        self.drafts_with_feedback: list[str] = []
        self.distinct_feedback: dict[str, None] = {}
        self._pattern = pattern
        self._run = run
        self._attempts = attempts
        self._verdicts: dict[str, Verdict | None] = {}
        self._critics_answer: dspy.Prediction | None = None

    def has_seen(self, draft: Attempt) -> bool:
        return self._outputs_text(draft) in self._verdicts

    async def review(self, draft: Attempt, *, is_last: bool) -> None:
        """Set the draft's verdict, if there is a critic or an evaluator. A repeat reuses one."""
        pattern, outputs = self._pattern, self._outputs_text(draft)
        if outputs in self._verdicts:
            draft.verdict = self._verdicts[outputs]
        elif pattern.evaluator:
            await self._evaluate(pattern.evaluator, draft, is_last=is_last)
        elif pattern.critic:
            self._attempts.rank(draft, await self._criticise(pattern.critic, draft))
        self._verdicts[outputs] = draft.verdict
        text = f"{self._as_text(draft.answer)}\nFeedback: {self._feedback(draft.verdict)}"
        self.drafts_with_feedback.append(text)
        self.distinct_feedback[self._feedback(draft.verdict)] = None

    async def _evaluate(self, evaluator: Evaluator, draft: Attempt, *, is_last: bool) -> None:
        """Rank the draft by the evaluator. Call the critic only if its feedback will be used."""
        pattern = self._pattern
        external = await evaluator.judge(self._run, draft.answer)
        self._attempts.rank(
            draft, replace(external, passed=external.passed and not pattern.criteria)
        )
        will_be_revised = not is_last and (pattern.fixed_rounds or not external.passed)
        if pattern.critic is None or not (pattern.criteria or will_be_revised):
            return
        critique = await self._criticise(pattern.critic, draft, external.feedback)
        both = replace(
            external,
            passed=external.passed and (critique.passed or not pattern.criteria),
            feedback="\n".join(filter(None, [self._from_evaluator(external), critique.feedback])),
            criteria=critique.criteria,
        )
        tie_breaks = [critique.score] if pattern.criteria else []
        self._attempts.rank(draft, both, *tie_breaks)

    async def _criticise(self, critic: Role, draft: Attempt, fault_found: str = "") -> Verdict:
        pattern, run, text = self._pattern, self._run, self._as_text(draft.answer)
        # The critic's helpers run on its model, unless they have been given another.
        with dspy.context(lm=critic.lm or dspy.settings.lm):
            extra_inputs = await self._extra_inputs(text)
        with run.noting(faults_found=[fault_found] if fault_found else []):
            verdict = self._to_verdict(await run.ask(critic, draft=text, **extra_inputs))
        own = self._critics_answer
        if verdict.passed and own is not None and run.outputs(own) == run.outputs(draft.answer):
            run.keep(own)
        if verdict.passed and pattern.evaluator and not pattern.fixed_rounds:
            # The evaluator rejected the draft, so praise would mislead the reviser.
            verdict = replace(verdict, feedback="")
        run.record(verdict)
        return verdict

    async def _extra_inputs(self, draft: str) -> dict[str, str]:
        """Return the critic's extra inputs: its own answer, and checked facts."""
        pattern, run, extra_inputs = self._pattern, self._run, {}
        if pattern.critic_solver:
            if self._critics_answer is None:
                with run.branch():
                    self._critics_answer = await run.ask(pattern.critic_solver)
            extra_inputs["your_answer"] = self._as_text(self._critics_answer)
        if pattern.fact_checker:
            checked = await run.ask(pattern.fact_checker, **{pattern._names["draft"]: draft})
            extra_inputs["facts"] = checked[pattern._names["facts"]]
        return extra_inputs

    def _to_verdict(self, reply: dspy.Prediction) -> Verdict:
        """Convert the critic's reply to a verdict."""
        pattern = self._pattern
        if pattern.feedback == "generic":
            met, score, feedback = {}, (reply.mark - 1) / (roles.TOP_MARK - 1), reply.remark
        else:
            checks = dict(zip(pattern._criteria, reply.checks.values(), strict=True))
            met = {criterion: check.met for criterion, check in checks.items()}
            score = sum(met.values()) / len(met)
            unmet = [
                f"{check.comment} (Required: {criterion})" if pattern.criteria else check.comment
                for criterion, check in checks.items()
                if not check.met
            ]
            feedback = bulleted(unmet) or " ".join(check.comment for check in checks.values())
        passed = score >= (1 if pattern.evaluator else pattern.threshold)
        return Verdict(role="critic", score=score, passed=passed, feedback=feedback, criteria=met)

    def _feedback(self, verdict: Verdict | None) -> str:
        if verdict is None or self._pattern.feedback == "none":
            return _NO_FEEDBACK
        feedback = verdict.feedback if self._pattern.critic else self._from_evaluator(verdict)
        return feedback or _NO_FEEDBACK

    def _from_evaluator(self, verdict: Verdict) -> str:
        if self._pattern.feedback == "specific" and verdict.feedback:
            return verdict.feedback
        return "" if verdict.passed else "That draft did not pass the check."

    def _outputs_text(self, draft: Attempt) -> str:
        return readable(dspy.Prediction(self._run.outputs(draft.answer)))

    def _as_text(self, reply: Any) -> str:
        """Return the outputs as text, after any reasoning."""
        return readable(dspy.Prediction({**reply, **self._run.outputs(reply)}))
