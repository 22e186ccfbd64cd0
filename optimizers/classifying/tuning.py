"""Tuning one classifier: cross-validating its regression, and asking the model where it matters."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dspy
import numpy as np

from stratagem.data.splitting import independent
from stratagem.modules.classifier import USUAL_NEAREST, Classifier
from stratagem.modules.classifying.ensemble import Judgement
from stratagem.modules.classifying.state import ALWAYS, Policy
from stratagem.optimizers.classifying.consulting import Consultant, Form
from stratagem.optimizers.classifying.forms import best_form, demo_counts, shortlist_size
from stratagem.optimizers.classifying.policies import Learner
from stratagem.optimizers.classifying.rows import Row, cross_validated, give_examples, rows_of
from stratagem.optimizers.racing.runs import Runs
from stratagem.optimizers.scoring.certifying import Promise, Rated, certify
from stratagem.optimizers.scoring.running import models_of
from stratagem.optimizers.storage.spending import Forecast, Spending
from stratagem.runtime.core.record import Usage

logger = logging.getLogger(__name__)

_SAMPLE = 40  # Rows that the model is asked about however sure the regression is.
_ERRORS_EXPLORED = 0.8  # The unsure rows are those that hold this share of the expected errors.
_BETWEEN_FITS = 32
_PATIENCE = 100  # Replies after which a model that hasn't helped is asked no more.
_ENOUGH_REPLIES = 1000
# Forms are compared only where both the rows and the budget can spare three trials.
_COMPARED_ROWS, _ROWS_FOR_FORMS = 30, 200
# Where each phase ends, as a share of what the tuning may spend.
_FORMS_END, _LEARNING_END, _LEARNING_END_BEFORE_A_TEST = 0.31, 0.85, 0.55


@dataclass(frozen=True)
class Options:
    """Those of the search that bear on a classifier. See `Search` for the meanings."""

    seed: int
    margin: float
    max_tokens_per_input: int | None
    max_demos: int = 24
    min_accuracy: float | None = None


@dataclass(frozen=True)
class Answer:
    """A row's answer under a policy that was not fitted on it, and the regression's alone."""

    row: Row
    judgement: Judgement
    alone: Judgement
    was_asked: bool

    @property
    def confidence(self) -> float:
        """The confidence that the classifier reports."""
        return 0.0 if self.row.is_novel else self.judgement.confidence


class Tuning:
    """Changes the classifier in place. From the start it is fit for use, as a regression alone.

    Args:
        examples: To fit on. Any leading part of them should be stratified.
        test: To estimate on. Without any, the estimate is cross-validated.

    Attributes:
        rows: One for each group of near-duplicates.
        untrained: The declared labels that no example has.
        answers: What the estimate rests on, once `run` has ended.
        sample: The rows that the model was asked about whatever the regression said.
    """

    def __init__(
        self,
        classifier: Classifier,
        examples: Sequence[dspy.Example],
        test: Sequence[dspy.Example],
        runs: Runs,
        spending: Spending,
        options: Options,
    ) -> None:
        self.classifier, self._options = classifier, options
        earlier = classifier.policy.value
        self._min_accuracy = options.min_accuracy or (earlier.min_accuracy if earlier else None)
        self._runs, self._spending = runs, spending
        logger.info("Fitting and cross-validating the regression on %d rows.", len(examples))
        whole = give_examples(classifier, examples)
        self.rows, folds = cross_validated(classifier, whole, examples)
        self.test = rows_of(whole, test, fold=len(folds))
        self.folds, self.untrained = len(folds), whole.untrained
        self.consultant = Consultant(classifier, [*folds, whole], runs, spending)
        self.learner = Learner(whole.labels, whole.frequencies, options.margin)
        self.alone = self.policy = self.learner.without_model(self.rows)
        demos = classifier.nearest or min(USUAL_NEAREST, options.max_demos)
        self.form, self.forms_tried = Form(demos, shortlist_size(self.rows)), 1
        self.answers: list[Answer] = []
        self.sample: list[Row] = []
        self.promise: Promise | None = None
        self._estimated_on = self.rows
        classifier.policy.value = self.policy.model_copy(update=self._safeguards())

    async def run(self, until: float = 1.0) -> None:
        """Spend until this share of the budget is used, or less."""
        used = self._spending.share_used

        def phase(share: float) -> float:
            return used + (until - used) * share

        learning_end = _LEARNING_END_BEFORE_A_TEST if self.test else _LEARNING_END
        if models_of(self.classifier):
            await self._choose_form(phase(_FORMS_END))
            self._runs.doing = "Asking the model"
            halfway = self._part_of_the_rest(1 / 2, phase(learning_end))
            await self.consultant.ask(self.rows[:_SAMPLE], self.form, until=halfway)
            self.sample = [row for row in self.rows if row.was_asked]
            await self._learn(phase(learning_end))
        self._runs.doing = "Estimating"
        await (self._estimate_on_test(until) if self.test else self._cross_validate(until))
        self._give_policy()

    @property
    def tokens_per_call(self) -> float:
        outcomes = [row.outcome for row in self.rows if row.outcome and row.was_asked]
        return statistics.fmean([outcome.uncached.tokens for outcome in outcomes] or [0])

    @property
    def is_regression_enough(self) -> bool:
        """Whether even a perfect model could gain no more than the margin."""
        return not self._unsure_below()

    async def _choose_form(self, until: float) -> None:
        """On unsure rows at the end of the list, which the estimate then leaves out."""
        below = self._unsure_below()
        unsure = [at for at, confidence in enumerate(self._confidences()) if confidence < below]
        compared = unsure[-_COMPARED_ROWS:]
        if (
            len(self.rows) < _ROWS_FOR_FORMS
            or len(compared) < _COMPARED_ROWS
            or compared[0] < len(self.rows) / 2
            or self._spending.share_after(Forecast(Usage(calls=3 * _COMPARED_ROWS))) > until
        ):
            return
        self._runs.doing = "Comparing prompts"
        self.form, self.forms_tried = await best_form(
            self.consultant,
            self.learner,
            self.alone,
            [self.rows[at] for at in compared],
            self.form,
            counts=[] if self.classifier.nearest else demo_counts(self._options.max_demos),
            seed=self._options.seed,
            until=until,
        )
        self._estimated_on = self.rows[: compared[0]]

    async def _learn(self, until: float) -> None:
        """Ask about the unsure rows in their order, and fit the policy anew as replies come."""
        if (most := self._options.max_tokens_per_input) and self.tokens_per_call:
            self.learner = replace(self.learner, most_asked=most / self.tokens_per_call)
        confidences, unsure_below = self._confidences(), self._unsure_below()
        while True:
            self.policy = self.learner.with_model(self.alone, self.rows)
            replies = sum(row.was_asked for row in self.rows)
            below = max(self.policy.ask_below, unsure_below)
            waiting = [
                row
                for row, confidence in zip(self.rows, confidences, strict=True)
                if confidence < below and not row.outcome
            ][: max(_BETWEEN_FITS, replies // 2)]
            enough = _ENOUGH_REPLIES if self.policy.ask_below else _PATIENCE
            if replies >= enough or not self.consultant.affords(len(waiting), until):
                return
            await self.consultant.ask(waiting[: enough - replies], self.form, until=until)

    async def _cross_validate(self, until: float) -> None:
        """Each fold is answered under a policy that the other folds' evidence gave."""
        policies = []
        for fold in range(self.folds):
            others = [row for row in self.rows if row.fold != fold]
            alone = self.learner.without_model(others)
            policies.append(
                self.learner.with_model(alone, others) if self.policy.ask_below else alone
            )
        rows = self._estimated_on if self.policy.ask_below else self.rows
        self.answers = await self._answers(rows, policies, until)
        self._certify(self.answers)

    async def _estimate_on_test(self, until: float) -> None:
        """The promise is made on the training rows, so that the test bears on nothing."""
        if self._min_accuracy:
            await self._cross_validate(self._part_of_the_rest(1 / 3, until))
        if models_of(self.classifier):
            part = self._part_of_the_rest(1 / 2, until)
            await self.consultant.ask(self.test[:_SAMPLE], self.form, until=part)
            self.sample = [row for row in self.test if row.was_asked]
        self.answers = await self._answers(self.test, [self.policy] * (self.folds + 1), until)

    async def _answers(self, rows: list[Row], policies: list[Policy], until: float) -> list[Answer]:
        """Up to the first row whose call the budget can't pay. A failed request's is left out."""
        learner, answers = self.learner, []
        needing = {row: None for row in rows if learner.asks(policies[row.fold], row)}
        await self.consultant.ask(list(needing), self.form, until=until)
        for row in rows:
            if row in needing and not row.outcome:
                break
            if row.was_asked or row not in needing:
                policy = policies[row.fold]
                judgements = learner.answer(policy, row), learner.alone(policy, row)
                answers.append(Answer(row, *judgements, was_asked=row in needing))
        return answers

    def _part_of_the_rest(self, part: float, until: float) -> float:
        """The share of the budget at which this part of what is left before `until` is used."""
        return self._spending.share_used + (until - self._spending.share_used) * part

    def _certify(self, answers: list[Answer]) -> None:
        if self._min_accuracy:
            outputs = list(self.classifier.signature.output_fields)
            counted = set(map(id, independent([a.row.example for a in answers], outputs)))
            rated = [
                Rated(answer.confidence, answer.judgement.chosen == answer.row.target)
                for answer in answers
                if id(answer.row.example) in counted
            ]
            self.promise = certify(rated, self._min_accuracy)

    def _safeguards(self) -> dict[str, Any]:
        """Return the policy's fields that mark answers unsure. Until certified, all of them are."""
        changes: dict[str, Any] = {"untrained": self.untrained or None}
        if self._min_accuracy:
            threshold = self.promise and self.promise.threshold
            changes |= {"min_accuracy": self._min_accuracy, "unsure_below": threshold or ALWAYS}
        return changes

    def _give_policy(self) -> None:
        changes = {"shortlist": self.form.shortlist, "shows_demos": self.form.demos > 0}
        self.policy = self.policy.model_copy(update=changes | self._safeguards())
        self.classifier.policy.value = self.policy
        self.classifier.nearest = self.form.demos or None

    def _confidences(self) -> list[float]:
        return [self.learner.alone(self.alone, row).confidence for row in self.rows]

    def _unsure_below(self) -> float:
        """0 where even a perfect model could gain no more than the margin."""
        confidences = np.sort(self._confidences())
        errors = np.cumsum(1 - confidences)
        if errors[-1] <= self._options.margin * len(confidences):
            return 0.0
        return float(confidences[np.searchsorted(errors, _ERRORS_EXPLORED * errors[-1])]) + 1e-6
