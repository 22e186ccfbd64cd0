"""Self-Discover (Zhou et al., arXiv 2402.03620)."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import dspy

from stratagem.authoring import (
    Budget,
    BudgetExceededError,
    InputError,
    Once,
    Pattern,
    ReplyError,
    Role,
    Run,
    SignatureLike,
    Task,
    Tuned,
    readable,
    words,
)
from stratagem.signatures import self_discover as roles
from stratagem.signatures.reasoning_modules import REASONING_MODULES
from stratagem.signatures.self_discover import ReasoningStructure

_MAX_EXAMPLES = 3
_MAX_EXAMPLE_LENGTH = 2000
_MIN_QUOTE_WORDS = 4  # Words in a row that make a quotation.


class SelfDiscover(Pattern, name="self-discover"):
    """Three calls make a reasoning structure for the task. Each input then takes one call, which
    fills it in as `reasoning` and answers.

    Without a structure it discovers one on first use, from the signature alone. To show it
    examples, call `discover` or compile it.

    Args:
        structure: A `ReasoningStructure`, or a list of its steps.
        extra_modules: Reasoning modules of your own, as `{name: description}`.
        per_input: Whether to discover a structure for each input, at four calls an input.

    Attributes:
        discovery: The roles that discover. `discovery.set_lm(lm)` gives them their own model.
    """

    def __init__(
        self,
        signature: SignatureLike,
        *,
        structure: ReasoningStructure | Iterable[str] | None = None,
        extra_modules: Mapping[str, str] | None = None,
        per_input: bool = False,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(signature, budget=budget)
        if extra_modules is not None and not (
            isinstance(extra_modules, dict)
            and all(
                isinstance(t, str) and t.strip() for pair in extra_modules.items() for t in pair
            )
        ):
            raise InputError(f"extra_modules must be {{name: description}}, not {extra_modules!r}.")
        self.per_input = per_input
        self.discovery = _Discovery(
            {**REASONING_MODULES, **(extra_modules or {})}, per_input=per_input
        )
        self.solver = Role(self.signature, roles.Follow, answers=True)
        self.discovered = Tuned(ReasoningStructure, "The reasoning structure")
        self.structure = structure
        self._once = Once()

    @property
    def structure(self) -> ReasoningStructure | None:
        """Assign to it to edit it, or None to drop it and its demos."""
        return self.discovered.value

    @structure.setter
    def structure(self, structure: ReasoningStructure | Iterable[str] | None) -> None:
        if structure is not None and self.per_input:
            raise InputError("With per_input=True, no structure is kept. Leave one of them out.")
        if structure is None:
            self.solver.demos = []
        is_whole = structure is None or isinstance(structure, dict | ReasoningStructure)
        self.discovered.load_state(structure if is_whole else {"steps": structure})

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings().items() if name != "structure"}

    def discover(self, examples: Iterable[Any] = ()) -> ReasoningStructure:
        """Make and keep a structure from the inputs of the first three examples."""
        self.structure = structure = self.discovery(**self.discovery_inputs(examples)).structure
        assert isinstance(structure, ReasoningStructure)
        return structure

    def discovery_inputs(
        self, examples: Iterable[Any] = (), chosen: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Return the inputs for `discovery`, which hold no answer. `chosen` modules skip Select."""
        inputs = self.signature.input_fields
        shown = []
        for example in islice(examples, _MAX_EXAMPLES):
            if not (isinstance(example, Mapping | dspy.Example) and inputs.keys() & example.keys()):
                raise InputError(f"Each example must hold the inputs: {', '.join(inputs)}.")
            given = dspy.Example({name: example[name] for name in inputs if name in example})
            shown.append(readable(given, _MAX_EXAMPLE_LENGTH))
        task = Task(self.signature).in_words()
        return {"task": task, "examples": shown or None, "chosen": list(chosen) or None}

    async def solve(self, run: Run) -> dspy.Prediction:
        async def discover(*examples: Any) -> Any:
            return (await run.ask(self.discovery, **self.discovery_inputs(examples))).structure

        async def discover_for_all() -> None:
            with run.branch(notes=False):  # Notes are one caller's.
                try:
                    self.structure = self.structure_of_demos() or await discover()
                except BudgetExceededError as limit:
                    remedy = "First use takes three more calls, unless discover() has been called."
                    raise BudgetExceededError(f"{limit} {remedy}", limit.reason) from None

        if self.per_input:
            structure = await discover(run.inputs)
        else:
            await self._once.until(lambda: self.structure is not None, discover_for_all)
            structure = self.structure
        narrowed = self.solver.narrowed(reasoning=roles.filled_in(structure))
        return await run.ask(self.solver, signature=narrowed)

    def structure_of_demos(self) -> ReasoningStructure | None:
        """Return the structure that the demos fill in. DSPy's optimizers hand over only demos."""
        name = self.solver.renamed["reasoning"]
        for demo in self.solver.demos:
            if isinstance(steps := demo.get(name), dict) and steps:
                return ReasoningStructure(steps=tuple(steps))
        return None


class _Discovery(Pattern):
    """Select, adapt and implement. Given `chosen` modules, it skips the first."""

    def __init__(self, modules: dict[str, str], *, per_input: bool) -> None:
        super().__init__(_Discover)
        self.modules = modules
        self.per_input = per_input
        self.select = dspy.Predict(roles.select(modules))
        self.adapt = dspy.Predict(roles.Adapt)
        self.implement = dspy.Predict(roles.Implement)

    async def solve(self, run: Run) -> dspy.Prediction:
        names = tuple(dict.fromkeys(run.inputs["chosen"] or (await run.ask(self.select)).modules))
        modules = [self.modules[name] for name in names]
        advice = (await run.ask(self.adapt, modules=modules)).advice
        if not self.per_input:  # A small model tends to solve the examples instead.
            quotes = _phrases("\n".join(run.inputs["examples"] or ())) - _phrases(
                run.inputs["task"]
            )
            advice = [line for line in advice if not _phrases(line) & quotes] or modules
        outline = (await run.ask(self.implement, advice=advice)).steps
        if not any(map(str.strip, outline)):
            raise ReplyError(
                "The model's reply can't be used: the outline is blank. "
                "Add demos, or use a stronger model.",
                self.implement.signature,
            )
        return dspy.Prediction(structure=ReasoningStructure(steps=outline, modules=names))


def _phrases(text: str) -> set[tuple[str, ...]]:
    found = words(text)
    return {
        tuple(found[at : at + _MIN_QUOTE_WORDS]) for at in range(len(found) - _MIN_QUOTE_WORDS + 1)
    }


class _Discover(dspy.Signature):
    task: str = dspy.InputField()
    examples: list[str] | None = dspy.InputField()
    chosen: list[str] | None = dspy.InputField()
    structure: ReasoningStructure = dspy.OutputField()
