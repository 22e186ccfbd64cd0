"""A pattern that is another's tool is tuned and saved with it."""

import json

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, finish
from support.tasks import ask

TASK = "question -> answer"
ROLE = "subagents[clerk].act"


def clerk():
    return sg.Tool(sg.ReAct("request -> answer", tools=[add]), name="clerk")


def reply(request):
    """The clerk always gets an easy request right, and the others only with a demo."""
    if '"clerk"' not in request.messages[0].text:
        return finish("right" if len(request.messages) > 2 or "easy" in request.last else "wrong")
    if request.last.startswith("Result: "):
        return finish(request.last.removeprefix("Result: "))
    return act(call("clerk", request=request.last))


@pytest.fixture(scope="module")
def compiled():
    questions = [f"{'hard' if n % 2 else 'easy'} {n}" for n in range(40)]
    rows = [dspy.Example(question=q, answer="right").with_inputs("question") for q in questions]
    search = sg.DemoSearch(
        sg.metrics.exact_match, budget=sg.Budget(calls=900), max_demos=2, storage=":memory:"
    )
    student = sg.ReAct(TASK, tools=[clerk()])
    with dspy.context(lm=ScriptedModel(reply)):
        program = search.compile(student, trainset=rows)
    assert not any(role.demos for role in student.predictors())
    return program


@pytest.mark.parametrize("tools", [[clerk()], [add]], ids=["given", "made again"])
def test_a_subagent_is_tuned_saved_and_loaded(compiled, tools, tmp_path):
    sg.save(compiled, file := tmp_path / "agent.json")
    for program in (compiled, sg.load(file, tools=tools)):
        assert ask(program, ScriptedModel(reply), question="hard").answer == "right"
    assert json.loads(file.read_bytes())["roles"][ROLE]["demos"]


def test_an_older_file_leaves_the_subagent_unchanged(tmp_path):
    sg.save(agent := sg.ReAct(TASK, tools=[clerk()]), file := tmp_path / "agent.json")
    data = json.loads(file.read_bytes())
    for key in ("patterns", "roles"):
        data[key] = {path: part for path, part in data[key].items() if "subagents" not in path}
    file.write_text(json.dumps(data))
    loaded = sg.load(file, tools=[clerk()])
    loaded.load_state({k: v for k, v in agent.dump_state().items() if "subagents" not in k})
    assert ask(loaded, ScriptedModel(reply), question="easy").answer == "right"
