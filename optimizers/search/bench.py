"""Running programs for a search: each (program, example) pair once, among all its workers."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import dspy

from stratagem.optimizers.demos.salvage import salvaged
from stratagem.optimizers.running import Metric, Outcome, Runner, all_of, concurrency_for
from stratagem.optimizers.search.account import Account
from stratagem.optimizers.search.fingerprints import digest, program_mark
from stratagem.optimizers.search.tape import Tape
from stratagem.runtime.common.errors import BudgetExceededError, InputError, StratagemError
from stratagem.runtime.common.record import Usage
from stratagem.runtime.common.text import jsonable, text_of

_SECONDS_BETWEEN_LOOKS = 0.05


class Bench:
    """An outcome's `usage` is here what its replies cost, those to the metric too.

    Attributes:
        outcomes: Of every run so far.
    """

    def __init__(
        self, metric: Metric, account: Account, concurrency: int | None, on_run: Callable[[], None]
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._runner = Runner(metric)
        self._account = account
        self._concurrency = concurrency
        self._on_run = on_run

    async def run(
        self,
        program: dspy.Module,
        examples: Sequence[dspy.Example],
        *,
        purpose: str = "score",
        sample: str | None = None,
    ) -> list[Outcome]:
        """Raises `BudgetExceededError` unless the budget paid for them all.

        Args:
            purpose: "score"; "demos", to keep traces; "test", to keep prompts and to leave what
                isn't paid for unmeasured; or "outputs", to leave the metric out.
            sample: Makes the requests samples, apart from those under any other name.
        """
        mark, store = program_mark(program), self._account.store
        slots = asyncio.Semaphore(concurrency_for(program, self._concurrency))
        refusals: list[BudgetExceededError] = []

        async def outcome_of(example: dspy.Example) -> Outcome:
            run = digest(mark, dict(example), purpose, sample)
            while run not in self.outcomes:
                async with slots:
                    with store.claim(run) as mine:
                        if shared := store.outcome(run):
                            self._note(run, _from_json(shared, example))
                        elif mine:
                            outcome, refusal = await self._make(program, example, purpose, sample)
                            if refusal:
                                refusals.append(refusal)
                                return replace(outcome, score=None, error=refusal)
                            self._note(run, outcome)
                            store.share(run, lambda: _as_json(self.outcomes[run]))
                if run not in self.outcomes:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            return self.outcomes[run]

        outcomes = await all_of(map(outcome_of, examples))
        if refusals and purpose != "test":
            raise refusals[0]
        return outcomes

    def _note(self, run: str, outcome: Outcome) -> None:
        self.outcomes[run] = outcome
        self._account.used += outcome.usage
        self._on_run()

    async def _make(
        self, program: dspy.Module, example: dspy.Example, purpose: str, sample: str | None
    ) -> tuple[Outcome, BudgetExceededError | None]:
        tape, ledger = Tape(self._account), self._account.ledger
        # The run has ledgers of its own, so that its limits bind in a replay as they did at first.
        settings = {"stratagem_ledger": None, "stratagem_tape": tape, "stratagem_sample": sample}
        try:
            async with ledger.on_time():
                with dspy.context(disable_history=True, **settings):
                    outcome = await self._runner.one(
                        program, example, traced=purpose == "demos", scored=purpose != "outputs"
                    )
        except BudgetExceededError as refusal:
            return Outcome(example, None, None, refusal, Usage(), Usage(), 0.0), refusal
        return replace(
            outcome,
            demos=outcome.demos + (salvaged(program, outcome) if purpose == "demos" else []),
            usage=tape.used,
            seconds=outcome.seconds + tape.replayed_seconds,
            prompts=tape.prompts if purpose == "test" else [],
        ), tape.refusal


def _as_json(outcome: Outcome) -> dict[str, Any]:
    def plain(fields: Any) -> dict[str, Any]:
        return {name: _plain(value) for name, value in fields.items()}

    return {
        "prediction": None if outcome.prediction is None else plain(outcome.prediction),
        "score": outcome.score,
        "error": outcome.error and (str(outcome.error) or repr(outcome.error)),
        "usage": asdict(outcome.usage),
        "uncached": asdict(outcome.uncached),
        "seconds": outcome.seconds,
        "saw_gold": outcome.saw_gold,
        "demos": [(role, plain(fields)) for role, fields in outcome.demos],
        "prompts": outcome.prompts,
    }


def _plain(value: Any) -> Any:
    try:
        return jsonable(value)
    except InputError:
        return text_of(value)


def _from_json(data: dict[str, Any], example: dspy.Example) -> Outcome:
    def own(fields: dict[str, Any]) -> dict[str, Any]:
        """An input such as an image must stay the object that it is."""
        same = {k: v for k, v in example.items() if k in fields and fields[k] == _plain(v)}
        return fields | same

    rebuilt: dict[str, Any] = {
        "prediction": None if data["prediction"] is None else dspy.Prediction(data["prediction"]),
        "error": data["error"] and StratagemError(data["error"]),
        "usage": Usage(**data["usage"]),
        "uncached": Usage(**data["uncached"]),
        "demos": [(role, own(fields)) for role, fields in data["demos"]],
    }
    return Outcome(example=example, **data | rebuilt)
