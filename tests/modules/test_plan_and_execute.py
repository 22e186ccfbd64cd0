import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, echo, results
from support.tasks import ask


def run(script, **options):
    program = sg.PlanAndExecute("question -> answer", tools=[echo], **options)
    return ask(program, lm := ScriptedModel(script), question="Who wrote notes.txt?"), lm.calls


def did(result):
    return {"thought": "Done.", "action": {"result": result}}


def test_the_executor_sees_the_goal_and_earlier_results_and_the_replanner_all_of_it():
    out, calls = run(
        [
            {"plan": ["Open the file.", "Look the name up."]},
            act(call("echo", text="by Q")),
            did("The name is Q"),
            {"decision": ["Look the name up."]},
            did("Q is a robot"),
            {"decision": {"answer": "a robot"}},
        ]
    )
    assert (out.answer, out.run.stop_reason) == ("a robot", "finished")
    assert "echo: Says it back." in calls[0].text
    assert "notes.txt" in calls[1].last
    assert all(
        part in calls[3].last for part in ("notes.txt", "The name is Q", "Look the name up.")
    )
    assert "The name is Q" in calls[4].last


def test_an_empty_plan_gets_a_direct_answer():
    out, calls = run([{"plan": []}, {"answer": "Hello!"}])
    assert (out.answer, out.run.stop_reason, results(out), len(calls)) == (
        "Hello!",
        "finished",
        [],
        2,
    )


def test_the_same_step_again_stops_it_for_lack_of_progress():
    out, calls = run([{"plan": ["Look."]}, did("a clue"), {"decision": ["look."]}, {"answer": "x"}])
    assert (out.answer, out.run.stop_reason) == ("x", "no_progress")
    assert "a clue" in calls[-1].last


def test_a_cycle_of_steps_stops_the_loop():
    circle = [did("a"), {"decision": ["B"]}, did("b"), {"decision": ["A"]}]
    assert (
        run([{"plan": ["A"]}, *circle, *circle, {"answer": "x"}])[0].run.stop_reason
        == "no_progress"
    )


def test_steps_and_replans_have_caps_of_their_own():
    script = [{"plan": ["A"]}, did("a"), {"decision": ["B"]}, {"answer": "x"}]
    assert run(script, max_steps=1)[0].run.stop_reason == "step_limit"
    script = [
        {"plan": ["A"]},
        did("a"),
        {"decision": ["B", "C"]},
        did("b"),
        did("c"),
        {"answer": "x"},
    ]
    assert run(script, max_replans=1)[0].run.stop_reason == "replan_limit"
