"""The promises that every pattern keeps, as tests."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import dspy
import pydantic

from stratagem.artifact.loading import load
from stratagem.artifact.saving import save
from stratagem.optimizers.presets import DemoSearch
from stratagem.runtime.authoring.pattern import Pattern
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.errors import BudgetExceededError, InputError, ModelError, ReplyError
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.stop_reason import StopReason
from stratagem.runtime.core.text import as_text
from stratagem.testing.customers import CustomerContract
from stratagem.testing.scripted import Reply, ScriptedModel

_TASK = "question -> answer: int"


class _Item(pydantic.BaseModel):
    name: str
    size: Literal["小", "大"]


class _Order(dspy.Signature):
    """List what the customer orders."""

    message: str = dspy.InputField()
    stock: list[_Item] = dspy.InputField(desc="what can be ordered")
    goods: list[_Item] = dspy.OutputField(min_length=1)
    urgent: bool = dspy.OutputField()


class PatternContract(CustomerContract):
    """Subclass this under a name that pytest collects, and define `make`.

    class TestDebate(PatternContract):
        def make(self, signature, **options):
            return Debate(signature, rounds=2, **options)
    """

    def test_answers_and_records_the_run(self) -> None:
        out = self._ask(self.make(_TASK), model := ScriptedModel(self.reply))
        assert isinstance(out.answer, int)
        assert "run" not in out
        assert out.run.stop_reason == StopReason.FINISHED
        assert out.run.usage.calls == len(model.calls) > 0
        assert sum(out.run.usage_by_role.values(), Usage()) == out.run.usage

    def test_takes_any_types_and_keeps_chinese(self) -> None:
        model, stock = ScriptedModel(self.reply), [_Item(name="茶壶", size="大")]
        out = self._ask(self.make(_Order), model, message="要一个茶壶", stock=stock)
        assert isinstance(out.goods[0], _Item)
        assert isinstance(out.urgent, bool)
        assert any(
            "要一个茶壶" in call.text and _Order.instructions in call.text for call in model.calls
        )
        assert not any("\\u" in call.text for call in model.calls)

    def test_takes_fields_named_like_its_own(self) -> None:
        roles = self.make(_TASK).predictors()
        names = {name for role in roles for name in role.signature.fields} - {"question", "answer"}
        for name in sorted(names):
            out = self._ask(self.make(f"question -> {name}: Literal['mine']"))
            assert out[name] == "mine"
            model = ScriptedModel(self.reply)
            self._ask(self.make(f"{name} -> answer: int"), model, **{name: "my own input"})
            assert any("my own input" in call.text for call in model.calls)

    def test_refuses_a_reserved_field(self) -> None:
        try:
            self.make("question -> run")
        except InputError:
            return
        raise AssertionError("A field named 'run' was accepted.")

    def test_sync_and_async_send_the_same(self) -> None:
        program = self.make(_TASK)
        expected = self._prompts(program)

        async def both() -> tuple[list[str], list[str]]:
            with dspy.context(lm=(model := ScriptedModel(self.reply))):
                await program.acall(question="How many?")
            return sorted(repr(call.request) for call in model.calls), self._prompts(program)

        awaited, inside_a_loop = asyncio.run(both())
        assert awaited == inside_a_loop == expected

    def test_calls_share_no_state(self) -> None:
        program, questions = self.make(_TASK), [f"Question {number}?" for number in range(6)]
        alone = [self._prompts(self.make(_TASK), question=question) for question in questions]
        with ThreadPoolExecutor(len(questions)) as threads:
            together = list(threads.map(lambda q: self._prompts(program, question=q), questions))
        assert together == alone

    def test_keeps_the_input_out_of_the_system_message(self) -> None:
        self._ask(self.make(_TASK), model := ScriptedModel(self.reply), question="Only mine?")
        assert not any("Only mine?" in call.messages[0].text for call in model.calls)

    def test_never_passes_a_call_limit(self) -> None:
        needed = self._ask(self.make(_TASK)).run.usage.calls
        for limit in range(needed):
            model = ScriptedModel(self.reply)
            try:
                out = self._ask(self.make(_TASK, budget=Budget(calls=limit)), model)
                assert isinstance(out.answer, int)
                run = out.run
            except BudgetExceededError as error:
                run = error.run
            assert run.stop_reason == "call_limit"
            assert run.usage.calls == len(model.calls) <= limit

    def test_ends_at_its_deadline(self) -> None:
        stalled = ScriptedModel(lambda call: Reply(self.reply(call), seconds=3600))
        program = self.make(_TASK, budget=Budget(seconds=0.05))
        assert self._error(BudgetExceededError, program, stalled).run.stop_reason == "time_limit"

    def test_invents_no_answer(self) -> None:
        for kind, reply in ((ReplyError, "No idea."), (ModelError, dspy.LMServerError("Down."))):
            model = ScriptedModel(lambda call, reply=reply: reply)  # type: ignore[misc]
            error = self._error(kind, self.make(_TASK), model)
            assert error.run.usage.calls == len(model.calls)

    def test_gives_each_role_its_own_model(self) -> None:
        program, unused = self.make(_TASK), ScriptedModel([])
        models = [ScriptedModel(self.reply) for _ in program.predictors()]
        for role, model in zip(program.predictors(), models, strict=True):
            role.lm = model
        out = self._ask(program, unused)
        assert not unused.calls
        assert sum(len(model.calls) for model in models) == out.run.usage.calls

    def test_traces_its_own_predictors(self) -> None:
        program, trace = self.make(_TASK), list[Any]()
        with dspy.context(trace=trace):
            self._ask(program)
        assert trace
        for role, inputs, outputs in trace:
            assert any(role is own for own in program.predictors())
            assert inputs.keys() <= role.signature.input_fields.keys()
            assert set(outputs.keys()) == role.signature.output_fields.keys()

    def test_survives_dspy_bootstrapping_copying_and_saving(self) -> None:
        optimizer = dspy.BootstrapFewShot(max_bootstrapped_demos=2, max_labeled_demos=0)
        with dspy.context(lm=ScriptedModel(self.reply)):
            compiled = optimizer.compile(self.make(_TASK), trainset=_examples(2))
        assert any(role.demos for role in compiled.predictors())
        self._ask(compiled)
        with tempfile.TemporaryDirectory() as folder:
            compiled.save(Path(folder, "dspy.json"))
            (fresh := self.make(_TASK)).load(Path(folder, "dspy.json"))
            save(compiled, Path(folder, "ours.json"))
            into = None if compiled.pattern_name else self.make(_TASK)
            loaded = load(Path(folder, "ours.json"), into=into, **self.supplies())
        for copied in (fresh, loaded, compiled.deepcopy()):
            assert self._prompts(copied) == self._prompts(compiled)

    def test_compiles_and_loads_inside_another_module(self) -> None:
        def showed_a_demo(example: dspy.Example, prediction: Any, trace: Any = None) -> bool:
            return trace is not None or "Sum " in prediction.shown.replace(example.question, "")

        class Outer(dspy.Module):
            def __init__(self, inner: Pattern) -> None:
                self.inner = inner

            def forward(self, question: str) -> dspy.Prediction:
                shown = as_text([role.demos for role in self.predictors()])
                return dspy.Prediction(answer=self.inner(question=question).answer, shown=shown)

        student = Outer(self.make(_TASK))
        with dspy.context(lm=ScriptedModel(self.reply)):
            search = DemoSearch(
                showed_a_demo, budget=Budget(calls=5000), max_demos=2, storage=":memory:"
            )
            compiled = search.compile(student, trainset=_examples(10))
        assert self._prompts(compiled) != self._prompts(student) == self._prompts(self.make(_TASK))
        with tempfile.TemporaryDirectory() as folder:
            save(compiled, Path(folder, "program.json"))
            loaded = load(Path(folder, "program.json"), into=Outer(self.make(_TASK)))
        assert self._prompts(loaded) == self._prompts(compiled)


def _examples(count: int) -> list[dspy.Example]:
    return [
        dspy.Example(question=f"Sum {number}?", answer=0).with_inputs("question")
        for number in range(count)
    ]
