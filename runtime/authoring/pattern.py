"""The base of every pattern."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import dspy

from stratagem.runtime.adapter.lean import LeanAdapter
from stratagem.runtime.authoring.registry import register
from stratagem.runtime.budget.budget import Budget, check_budget, spending
from stratagem.runtime.common.errors import (
    BudgetExceededError,
    InputError,
    ReplyError,
    StratagemError,
)
from stratagem.runtime.common.loops import run_sync
from stratagem.runtime.common.record import Result
from stratagem.runtime.common.task import SignatureLike, as_signature, checked_inputs
from stratagem.runtime.common.text import is_data
from stratagem.runtime.requests.metering import chosen_adapter, metered_adapter
from stratagem.runtime.requests.retention import add_to_trace
from stratagem.runtime.requests.telemetry import span
from stratagem.runtime.run.branches import opening_settings
from stratagem.runtime.run.run import Run

if TYPE_CHECKING:
    from stratagem.runtime.authoring.worked import Worked

# What `load` is given, or restores by itself.
_NOT_SETTINGS = frozenset({"budget", "demos", "tools", "embedder"})
_DEFAULT_ADAPTER = metered_adapter(LeanAdapter())


class Pattern(dspy.Module):
    """A module whose one loop, `solve`, runs both synchronously and asynchronously.

    A subclass makes its roles in `__init__`, which takes the task's signature and then keyword
    options. With a `name`, `load` and the CLI can find it:

        class DraftAndCheck(Pattern, name="draft-and-check"): ...

    Attributes:
        signature: The user's task.
        budget: The limits of each call.
        search_settings: The sets of options that `PatternSearch` tries, the likeliest first.
    """

    pattern_name: ClassVar[str | None] = None
    search_settings: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    _options: dict[str, Any]

    def __init_subclass__(cls, *, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.pattern_name = name
        cls.search_settings = vars(cls).get("search_settings", Pattern.search_settings)
        if name is not None:
            register(name, cls)

    def __new__(cls, *args: Any, **options: Any) -> Self:
        pattern: Self = super().__new__(cls)
        # Only data is held on to: `deepcopy` must not clone a model or a tool by way of this.
        pattern._options = {k: v if is_data(v) else NotImplemented for k, v in options.items()}
        if len(args) > 1:
            pattern._options["positional options"] = NotImplemented
        return pattern

    def __init__(self, signature: SignatureLike, *, budget: Budget | None = None) -> None:
        super().__init__()
        check_budget(budget)
        self.signature = as_signature(signature)
        self.budget = budget

    async def solve(self, run: Run) -> dspy.Prediction:
        """The pattern's loop. Return a prediction that holds the task's outputs."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `async def solve(self, run)`."
        )

    def settings(self) -> dict[str, Any]:
        """The options to save, as JSON data, with which `load` makes the pattern again.

        By default these are the constructor's keyword options, so that an artifact keeps its
        meaning when a default changes. Of one that isn't data, such as an evaluator, only the name
        is saved, and `load` asks for it. Demos and instructions are saved with the roles.
        """
        defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(type(self).__init__).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        options = defaults | self._options
        return {k: v for k, v in options.items() if k not in _NOT_SETTINGS | {"signature"}}

    def demos_from(self, worked: "Worked") -> Iterable[tuple[dspy.Predict, dspy.Example]]:
        """The demos that a worked example gives, each with its role. Tool patterns define this."""
        return ()

    def add_demos(self, examples: Iterable["Worked"]) -> None:
        """Give each role the demos that these worked examples make for it."""
        for worked in examples:
            for role, demo in self.demos_from(worked):
                role.demos = [*role.demos, demo]

    def forward(self, *args: Any, **inputs: Any) -> Result:
        return run_sync(self.aforward(*args, **inputs))

    async def aforward(self, *args: Any, **inputs: Any) -> Result:
        if args:
            example = ", ".join(f"{name}=..." for name in self.signature.input_fields)
            raise InputError(f"Pass the inputs by name: program({example}).")
        inputs = checked_inputs(self.signature, inputs)
        name = self.pattern_name or type(self).__name__
        with span("invoke_agent", "gen_ai.agent.name", name) as agent:
            outcome, trace = await self._drive(inputs)
            agent.set_usage(outcome.run.usage)
            agent.set({"stratagem.stop_reason": outcome.run.stop_reason})
        add_to_trace(trace)
        return outcome

    async def _drive(self, inputs: dict[str, Any]) -> tuple[Result, list[Any]]:
        with spending(
            self.budget,
            adapter=chosen_adapter() or _DEFAULT_ADAPTER,
            warn_on_type_mismatch=False,  # They have been checked, and by content.
            **opening_settings(),
        ) as ledger:
            ledger.open_run()
            run = Run(self, inputs, ledger)
            try:
                try:
                    async with ledger.on_time():
                        answer = await self.solve(run)
                except (BudgetExceededError, ReplyError, dspy.ContextWindowExceededError) as error:
                    if run.best is None:
                        raise
                    answer, run.stop_reason = run.best, getattr(error, "reason", "context_limit")
                return run._finish(answer)
            except StratagemError as error:
                run.stop_reason = (
                    error.reason if isinstance(error, BudgetExceededError) else "error"
                )
                error.run = run._record()
                raise
