import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.data import atlas
from stratagem.runtime.tools.sandbox import advice
from stratagem.testing import ScriptedModel
from support.agents import add
from support.tasks import ask

TASK = "question -> answer: int"


def run(*pieces, task=TASK, inputs=None, **options):
    script = [f"```python\n{piece}\n```" if isinstance(piece, str) else piece for piece in pieces]
    lm = ScriptedModel(script)
    return ask(sg.CodeAct(task, **options), lm, **(inputs or {"question": "How many?"})), lm


def test_variables_are_kept_and_the_answer_is_typed():
    out, lm = run("n = len(question)\nprint(n)", "final_answer(str(n + 1))\n1 / 0")
    assert (out.answer, out.run.stop_reason) == (10, "finished")
    assert lm.calls[1].last.startswith("Output: 9")
    assert [s.error for s in out.run.steps if isinstance(s, sg.CodeStep)] == [None, None]


def test_an_answer_of_the_wrong_type_is_sent_back():
    out, lm = run("final_answer('many')", "final_answer(1, 2)", "final_answer(answer=3)")
    assert out.answer == 3
    assert "Bad arguments for final_answer: answer: Input should be a valid int" in lm.calls[1].last
    assert "which takes (answer)" in lm.calls[2].last


def test_user_types_round_trip_through_the_sandbox():
    class Line(pydantic.BaseModel):
        item: str

    task = dspy.Signature("line -> again").with_updated_fields("line", Line)
    task = task.with_updated_fields("again", Line)
    out, _ = run(
        "final_answer({'item': line['item'] * 2})", task=task, inputs={"line": Line(item="茶")}
    )
    assert out.again == Line(item="茶茶")


def test_tools_are_checked_and_recorded():
    code = "try:\n    add('x', 1)\nexcept RuntimeError as e:\n    print(e)\nf = add\nf(40, b='2')"
    out, lm = run(code, "final_answer(42)", tools=[add])
    bad, good = (step for step in out.run.steps if isinstance(step, sg.ToolStep))
    assert bad.error.startswith("Bad arguments for add")
    assert (good.role, good.args, good.result) == ("add", {"a": 40, "b": "2"}, "42")
    assert lm.calls[1].last.startswith(f"Output: {bad.error}\n42")


def test_a_side_effect_is_not_made_twice():
    made = []
    pay = sg.Tool(lambda amount: made.append(amount) or 7, name="pay", side_effects=True)
    out, _ = run("pay(5)\n1 / 0", "final_answer(pay(amount=5))", tools=[pay])
    assert (made, out.answer) == ([5], 7)


def test_invalid_or_shadowing_tool_names_are_renamed():
    tools = [sg.Tool(add, name=name) for name in ("maths/add-up", "sum", "question")]
    code = "final_answer(sum([maths_add_up(1, 1), sum_(1, 1), question_(1, 1)]))"
    out, lm = run(code, tools=tools)
    assert out.answer == 6
    assert "\nmaths_add_up(a: " in lm.calls[0].messages[0].text


@pytest.mark.parametrize(
    "code, told",
    [("while True: pass", "endless loop"), ("while True: add(1, 1)", "200 tool calls")],
)
def test_a_limit_resets_the_variables_but_not_the_inputs(code, told, monkeypatch):
    monkeypatch.setattr(advice, "MAX_SECONDS", 0.3)
    out, lm = run(code, "final_answer(len(question))", tools=[add])
    assert told in lm.calls[1].last
    assert "Your variables are lost." in lm.calls[1].last
    assert out.answer == 9


@pytest.mark.parametrize(
    "second, steps, reason", [("print(41 + 1)", 6, "repeating"), ("print(7)", 2, "step_limit")]
)
def test_a_loop_that_does_not_answer_is_concluded(second, steps, reason):
    out, lm = run("print(41 + 1)", second, {"answer": 42}, max_steps=steps)
    assert (out.answer, out.run.stop_reason) == (42, reason)
    assert "Output: 42" in lm.calls[-1].last


@pytest.mark.parametrize("number", range(4))
def test_a_worked_example_becomes_code_that_runs(number):
    world = atlas()
    worked, tools = world.solutions[number], [world.look_up, sg.calculator]
    (demo,) = sg.CodeAct(TASK, tools=tools, demos=[worked]).act.demos
    assert demo.history == []
    assert str(worked.outputs["answer"]) not in demo.code
    assert run(demo.code, tools=tools)[0].answer == worked.outputs["answer"]


def test_a_value_that_is_read_out_of_a_text_is_printed_first():
    def note(name: str) -> str:
        return "Ask for desk 12."

    step = {"tool": "note", "args": {"name": "a"}, "result": note("a")}
    worked = sg.Worked(inputs={"question": "Which desk?"}, steps=[step], outputs={"answer": 12})
    (demo,) = sg.CodeAct(TASK, tools=[note], demos=[worked]).act.demos
    assert demo.history[0].reply == {"code": 'result_1 = note(name="a")\nprint(result_1)'}
    assert demo.code == "final_answer(12)"


@pytest.mark.parametrize(
    "options, is_tried",
    [({}, False), ({"tools": [sg.python]}, True), ({"patterns": ["code-act"]}, True)],
)
def test_a_pattern_search_tries_it_only_when_asked(options, is_tried):
    assert (sg.CodeAct in sg.proposers.PatternProposer(**options)._classes()) == is_tried


def test_assigning_to_final_answer_submits_and_keeps_the_function():
    assert run("final_answer = 6 * 7")[0].answer == 42
    out, lm = run("final_answer = 'many'", "final_answer = 1\n1 / 0", "final_answer(3)")
    assert out.answer == 3
    assert "Bad arguments for final_answer" in lm.calls[1].last
    assert [bool(call.request.config.temperature) for call in lm.calls] == [False, True, True]


@pytest.mark.parametrize(
    "first", ["def final_answer(x): return x", "add = add(1, 1)", "if False:\n    final_answer = 1"]
)
def test_a_tool_survives_being_shadowed_by_a_variable(first):
    out, lm = run(first, "final_answer(add(1, 2))", tools=[add])
    assert (out.answer, len(lm.calls)) == (3, 2)
    assert "Error" not in lm.calls[1].last


def test_an_answer_may_be_assigned_in_a_branch():
    assert run("if question:\n    final_answer = 4")[0].answer == 4
