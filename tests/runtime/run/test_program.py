import asyncio
import json
import threading

import dspy
import pytest

import stratagem as sg
from stratagem.runtime.run.program import record_json, run_program, version_of
from stratagem.testing import ScriptedModel

TASK = "question -> answer"


@pytest.fixture(autouse=True)
def lm():
    with dspy.context(lm=ScriptedModel(), adapter=sg.LeanAdapter()):
        yield dspy.settings.lm


def run(program, **options):
    return asyncio.run(run_program(program, {"question": "为什么?"}, **options))


class Pipeline(dspy.Module):
    def __init__(self):
        self.first = dspy.Predict(TASK)
        self.middle = [sg.ZeroShot(TASK), dspy.ChainOfThought(TASK)]
        self.last = sg.ZeroShot(TASK)

    def forward(self, question):
        for stage in (self.first, *self.middle):
            stage(question=question)
        return self.last(question=question)


def test_each_stage_is_a_step_with_its_path_and_its_request(lm):
    watched = sg.watch(program := Pipeline(), question="为什么?")
    steps = list(watched)
    assert [step.role for step in steps] == [path for path, _ in program.named_predictors()]
    assert steps == list(watched.result.run.steps)
    for step, call in zip(steps, lm.calls, strict=True):
        assert [tuple(message.values()) for message in step.messages] == call.messages
        assert json.loads(step.reply)["answer"] == step.outputs["answer"]
        assert step.usage.calls == 1
        assert step.seconds > 0


def test_a_plain_module_in_a_pattern_has_a_nested_record():
    out = sg.SelfConsistency(Pipeline(), samples=2)(question="?")
    assert [len(step.run.steps) for step in out.run.steps[:2]] == [4, 4]
    assert out.run.steps[0].reply == out.run.steps[0].run.steps[-1].reply


def test_the_json_form():
    program = Pipeline()
    data, again = (json.loads(json.dumps(record_json(run(program)[1]))) for _ in range(2))
    assert data["id"] != again["id"]
    assert data["version"] == version_of(program.deepcopy())
    assert (data["outputs"], data["usage"]["calls"]) == ({"answer": "text"}, 4)
    assert data["steps"][0]["kind"] == "model"
    assert "为什么" in data["steps"][0]["requests"][0]["messages"][-1]["content"]
    program.first.demos = [dspy.Example(question="a", answer="b")]
    assert version_of(program) != data["version"]


def test_a_budget_ends_the_run_with_its_record():
    with pytest.raises(sg.BudgetExceededError) as raised:
        run(Pipeline(), budget=sg.Budget(calls=2))
    assert (raised.value.run.stop_reason, raised.value.run.usage.calls) == ("call_limit", 2)


def test_a_cancelled_module_makes_no_more_requests(lm):
    cancelled, ended = threading.Event(), threading.Event()

    class Waiting(Pipeline):
        def forward(self, question):
            self.first(question=question)
            cancelled.wait(30)
            try:
                return self.first(question=question)
            finally:
                ended.set()

    for _ in sg.watch(Waiting(), question="?"):
        break
    cancelled.set()
    assert ended.wait(30)
    assert len(lm.calls) == 1


@pytest.mark.parametrize("base", [dspy.Predict, dspy.ChainOfThought, sg.ZeroShot])
def test_an_overridden_forward_is_what_runs(base):
    class Loud(base):
        def forward(self, **inputs):
            return super().forward(**inputs).answer.upper()

    returned, record = run(Loud(TASK))
    assert (returned, record.outputs, len(record.steps)) == ("TEXT", {"output": "TEXT"}, 1)


def test_a_copy_has_the_path_of_its_original():
    best = dspy.BestOfN(dspy.ChainOfThought(TASK), 2, lambda inputs, out: 0.5, threshold=1)
    assert [step.role for step in run(best)[1].steps] == ["module.predict"] * 2


def test_a_direct_model_call_is_a_step():
    class Bare(dspy.Module):
        def forward(self, question):
            return dspy.settings.lm(question)[0]

    returned, record = run(Bare())
    assert [(step.messages[0]["content"], step.reply) for step in record.steps] == [
        ("为什么?", returned)
    ]
