import json

import dspy
import pytest

import stratagem as sg
from stratagem.data import atlas
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, fail, finish, plan, ref, results, step
from support.tasks import ask

TASK = "question -> answer: int"
STEPS = [
    {"purpose": "First.", **call("add", a=1, b=2), "result": 3},
    {"purpose": "Second.", **call("add", a=ref(1), b=4), "result": 7},
]
WORKED = {"inputs": {"question": "1+2+4?"}, "steps": STEPS, "outputs": {"answer": 7}}
PATTERNS = [sg.ReAct, sg.PlanAndExecute, sg.ReWOO, sg.LLMCompiler]


def prompts(program):
    ask(program, lm := ScriptedModel())
    return [call.messages for call in lm.calls]


def test_react_renders_a_worked_example_as_turns():
    (messages,) = prompts(sg.ReAct(TASK, tools=[add], demos=[WORKED]))
    assert [text for _, text in messages[1:]] == [
        "1+2+4?",
        json.dumps(act(call("add", a=1, b=2), thought="First.")),
        "Result: 3",
        json.dumps(act(call("add", a=3, b=4), thought="Second.")),
        "Result: 7",
        json.dumps({"thought": "The results give the answer.", "action": {"answer": 7}}),
        "Why?",
    ]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_every_role_gets_demos_and_they_are_saved(pattern, tmp_path):
    program = pattern(TASK, tools=[add], demos=[sg.Worked(**WORKED)])
    assert all(role.demos for name, role in program.named_predictors() if name != "llm")
    sg.save(program, tmp_path / "a.json")
    assert prompts(sg.load(tmp_path / "a.json", tools=[add])) == prompts(program)


def test_a_bare_plan_serves_a_planner_only():
    bare = {"inputs": WORKED["inputs"], "steps": [call("add", a=1, b=2)]}
    program = sg.ReWOO(TASK, tools=[add], demos=[bare])
    assert (len(program.planner.demos), len(program.solver.demos)) == (1, 0)
    with pytest.raises(sg.InputError, match="each step's result"):
        sg.ReAct(TASK, tools=[add], demos=[bare])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": [call("plus")]}, "no tool 'plus'"),
        ({"steps": [call("add", a="x", b=1)]}, "Bad arguments for add"),
        ({"steps": [call("add", a=ref(2), b=1)]}, "cites step 2"),
        ({"steps": [{"args": {}}]}, "steps.0.tool: Field required"),
        ({"inputs": {"text": "?"}}, "no input 'text'"),
        ({"outputs": {"answer": "seven"}}, "'answer' of it is not valid"),
    ],
)
def test_a_worked_example_is_validated_against_the_task_and_the_tools(change, message):
    with pytest.raises(sg.InputError, match=message):
        sg.ReWOO(TASK, tools=[add], demos=[WORKED | change])


def test_from_run_omits_failed_calls():
    steps = plan(step(2, "fail"), step(5, "add", a=1, b=2), step(9, "add", a=ref(5), b=4))
    planned = ask(sg.ReWOO(TASK, tools=[add, fail]), ScriptedModel([steps, {"answer": 7}]))
    assert [s.args for s in sg.Worked.from_run(planned.run).steps] == [s["args"] for s in STEPS]
    script = [act(call("fail")), act(call("add", a=3, b=4)), finish(7)]
    acted = ask(sg.ReAct(TASK, tools=[add, fail]), ScriptedModel(script))
    program = sg.ReAct(TASK, tools=[add], demos=[acted, planned.run])
    assert [len(demo.history) for demo in program.act.demos] == [1, 2]


def test_a_vote_gives_one_winning_sample_with_typed_results():
    def script(request):
        steps = plan(step(1, "add", a=1, b=2), step(2, "add", a=ref(1), b=4))
        return steps if "plan" in request.outputs else {"answer": 7}

    out = ask(sg.SelfConsistency(sg.ReWOO(TASK, tools=[add])), ScriptedModel(script))
    assert [each.args for each in sg.Worked.from_run(out.run).calls] == [
        {"a": 1, "b": 2},
        {"a": 3, "b": 4},
    ]


def test_worked_examples_are_training_data_and_never_test_data():
    world = atlas()

    def script(call):  # Knows the answers, but only once it has seen a demo.
        known = {example.question: example.answer for example in world.examples}
        return finish(known[call.last] if len(call.messages) > 2 else -1)

    search = sg.DemoSearch(sg.metrics.numeric, budget=sg.Budget(calls=150))
    student = sg.ReAct(TASK, tools=[world.look_up, sg.calculator])
    with dspy.context(lm=(lm := ScriptedModel(script))):
        program = search.compile(student, trainset=world.examples, demos=world.solutions[:6])
    given = {worked.inputs["question"] for worked in world.solutions[:6]}
    assert {demo.question for demo in program.act.demos if demo.history} <= given
    assert given & {text for call in lm.calls for _, text in call.messages[:-1]}
    assert not given & {call.last for call in lm.calls[-search.report.after.n :]}
    assert search.report.after.mean == 1


def test_the_atlas_answers_follow_from_its_tools():
    world = atlas()
    program = sg.LLMCompiler(TASK, tools=[world.look_up, sg.calculator], max_replans=0)
    assert len({example.question for example in world.examples}) == 64
    for worked in world.solutions:
        out = ask(program, ScriptedModel([{"plan": worked.plan.steps}, {"answer": 0}]))
        assert results(out)[-1] == str(worked.outputs["answer"])
