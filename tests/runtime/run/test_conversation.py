import json

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, finish, plan, step
from support.tasks import ask

TASK = "question, history: dspy.History -> answer"
EMPTY = dspy.History(messages=[])


def history(*entries):
    return dspy.History(messages=list(entries))


def turns(count):
    return [{"question": f"Question {n}?", "answer": f"Answer {n}."} for n in range(count)]


def extends(later, earlier):
    return later.messages[: len(earlier.messages)] == earlier.messages


@pytest.mark.parametrize("native", [False, True])
def test_reacts_next_turn_extends_its_last_request_and_has_what_tools_found(native):
    demo = sg.Worked(
        inputs={"question": "1+1?", "history": history(*turns(1))},
        steps=[{"tool": "add", "args": {"a": 1, "b": 1}, "result": 2}],
        outputs={"answer": "Two."},
    )
    agent = sg.ReAct(TASK, tools=[add], demos=[demo], native_tools=native)
    lm = ScriptedModel([act(call("add", a=40, b=2)), finish("Many."), finish("42")])
    first = ask(agent, lm, question="How many?", history=EMPTY)
    kept = json.loads(first.run.history.model_dump_json())
    ask(agent, lm, question="Exactly?", history=kept)
    assert extends(lm.calls[2], lm.calls[1])
    assert [m.text for m in lm.calls[2].messages[-3::2]] == ["Result: 42", "Exactly?"]
    assert "Many." in lm.calls[2].messages[-2].text


def test_a_planner_is_told_the_earlier_answer_and_findings():
    agent = sg.ReWOO(TASK, tools=[add])
    lm = ScriptedModel(
        [plan(step(1, "add", a=40, b=2)), {"answer": "Many."}, plan(), {"answer": ""}]
    )
    first = ask(agent, lm, question="How many?", history=EMPTY)
    ask(agent, lm, question="Exactly?", history=first.run.history)
    assert extends(lm.calls[2], lm.calls[0])
    assert [message.text for message in lm.calls[2].messages[1:]] == [
        "How many?",
        "Many.",
        'For that reply, tools had found:\n- add({"a": 40, "b": 2}) gave: 42\n\nExactly?',
    ]


def test_chat_messages_are_taken_as_they_are_meant():
    chat = history(
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "你好"}]},
        {"role": "assistant", "content": "您好"},
        {"role": "user", "content": "再见"},
    )
    ask(sg.ZeroShot("chat: dspy.History -> reply"), lm := ScriptedModel(), chat=chat)
    system, *messages = lm.calls[0].messages
    assert system.text.endswith("Be brief.")
    assert messages == [("user", "你好"), ("assistant", '{"reply": "您好"}'), ("user", "再见")]


def test_demos_are_set_apart_from_the_conversation():
    program = sg.FewShot(TASK, demos=[{"question": "Demo?", "history": EMPTY, "answer": "Yes."}])
    ask(program, lm := ScriptedModel(), question="Now?", history=history(*turns(1)))
    assert [text for role, text in lm.calls[0].messages if role == "user"] == [
        "An example conversation:\n\nDemo?",
        "The real conversation starts here:\n\nQuestion 0?",
        "Now?",
    ]


@pytest.mark.parametrize("kind", [sg.ZeroShot, sg.SelfConsistency])
def test_the_prompt_loses_the_oldest_turns_and_the_history_does_not(kind):
    def reply(request):
        too_long = dspy.ContextWindowExceededError(message="Too long.")
        return too_long if len(request.messages) > 9 else request.valid_reply()

    rules = {"role": "system", "content": "Be brief."}
    out = ask(kind(TASK), ScriptedModel(reply), question="Now?", history=history(rules, *turns(8)))
    assert out.run.turns_dropped == 6
    assert out.run.history.messages[:-1] == [rules, *turns(8)]
    assert out.run.inputs["history"] == history(rules, *turns(8))


HUGE = "word " * 40_000


@pytest.mark.parametrize("kind", [sg.ZeroShot, sg.SelfConsistency])
@pytest.mark.parametrize("position", [0, 50, 100])
@pytest.mark.parametrize(
    "oversized",
    [
        {"question": HUGE, "answer": "Read."},
        {"question": "List them.", "answer": HUGE.split()},
        {"role": "user", "content": HUGE},
        {"answer": "Read.", "_tool_results": [{"tool": "read", "args": {}, "result": HUGE}]},
    ],
    ids=["input", "output", "message", "tool result"],
)
def test_an_oversized_turn_is_truncated_and_costs_no_other_turn(kind, position, oversized):
    def reply(request):
        too_long = dspy.ContextWindowExceededError(message="Too long.")
        return too_long if len(request.text) > 10_000 else request.valid_reply()

    entries = turns(101)
    entries.insert(position, oversized)
    out = ask(kind(TASK), lm := ScriptedModel(reply), question="Now?", history=history(*entries))
    assert out.run.history.messages[:-1] == entries
    assert all(f"Question {n}?" in lm.calls[-1].text for n in range(101))
    assert "word" in lm.calls[-1].text


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"text": "Hello."}, "neither the task's fields nor a role"),
        ({"role": "robot", "content": "Hello."}, "the role 'robot'"),
        ({"question": "Hello.", "_tool_results": [1]}, "damaged"),
    ],
)
def test_an_entry_that_cannot_be_shown_is_refused(entry, said):
    with pytest.raises(sg.InputError, match=said):
        ask(sg.ZeroShot(TASK), ScriptedModel([]), question="Now?", history=history(entry))


def test_dspys_adapters_are_shown_both_sides_too():
    lm = ScriptedModel([finish("x")])
    with dspy.context(adapter=dspy.JSONAdapter()):
        ask(sg.ReAct(TASK, tools=[add]), lm, question="Now?", history=history(*turns(1)))
    assert "Question 0?" in lm.calls[0].last
    assert "Answer 0." in lm.calls[0].last


def test_an_optional_history_is_still_one_after_loading(tmp_path):
    sg.save(sg.ZeroShot("question, history: dspy.History | None -> answer"), tmp_path / "p.json")
    program, lm = sg.load(tmp_path / "p.json"), ScriptedModel()
    ask(program, lm, question="Next?", history=ask(program, lm, question="First?").run.history)
    assert extends(lm.calls[1], lm.calls[0])


def test_a_search_takes_examples_with_histories_from_a_file(tmp_path):
    rows = [
        {"question": f"Is it {n}?", "history": turns(n % 3), "answer": "yes"} for n in range(24)
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lm = ScriptedModel(lambda request: {"answer": "yes" if "example" in request.text else "no"})
    with dspy.context(lm=lm):
        search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=200))
        program = search.compile(sg.FewShot(TASK), trainset=sg.read_examples(file, TASK))
    sg.save(program, tmp_path / "p.json")
    for each in (program, sg.load(tmp_path / "p.json")):
        assert ask(each, lm, question="Now?", history=EMPTY).answer == "yes"
    assert lm.calls[-1].request == lm.calls[-2].request
