import json

import dspy
import pytest

import stratagem as sg
from support.agents import add, results
from support.server import completion, stream
from support.tasks import ask

SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}


def native(number, name, **args):
    function = {"name": name, "arguments": json.dumps(args)}
    return {"id": f"id{number}", "type": "function", "function": function}


def calling(*calls, **message):
    return completion(None, "tool_calls", tool_calls=list(calls), **message)


def agent(task="question -> answer", tools=(add,), **options):
    return sg.ReAct(task, tools=tools, native_tools=True, **options)


@pytest.mark.parametrize("streams", [False, True])
def test_calls_come_back_with_their_ids_thinking_and_results(server, streams):
    calls = [native(1, "add", a=1, b=2) | SIGNED, native(2, "add", a=3, b=4)]
    deltas = [{"reasoning_content": "Hm."}, *({"tool_calls": [each]} for each in calls)]
    first = stream(*deltas, finish_reason="tool_calls") if streams else calling(*calls, **deltas[0])
    server.reply = [first, "They are 3 and 7."]
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        list(events := (sg.stream if streams else sg.watch)(agent(), question="Sums?"))
    assert events.result.answer == "They are 3 and 7."
    assert "response_format" not in server.bodies[0]
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["add"]
    _, _, said, *told = server.bodies[1]["messages"]
    assert (said["reasoning_content"], said.get("content")) == ("Hm.", None)
    assert [each.get("extra_content") for each in said["tool_calls"]] == [
        SIGNED["extra_content"],
        None,
    ]
    assert [(each["tool_call_id"], each["content"]) for each in told] == [
        ("id1", "3"),
        ("id2", "7"),
    ]


def test_a_typed_answer_is_a_call_and_is_repaired_and_streamed(server):
    arguments = ['{"answer": 3, "why": "It ', 'adds up."}']
    pieces = [{"id": "a", "function": {"name": "final_answer"}}]
    pieces += [{"function": {"arguments": text}} for text in arguments]
    whole = stream(*({"tool_calls": [piece]} for piece in pieces), finish_reason="tool_calls")
    server.reply = [calling(native(1, "final_answer", answer="x")), whole]
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        events = sg.stream(agent("question -> answer: int, why"), question="Sum?")
    assert [e.text for e in events if getattr(e, "field", "") == "why"] == ["It ", "adds up."]
    assert events.result.answer == 3


def test_demos_are_native_calls_also_after_loading(server, tmp_path):
    steps = [{"purpose": "Add.", "tool": "求和", "args": {"a": 1, "b": 1}, "result": 2}]
    demo = sg.Worked(inputs={"question": "1+1?"}, steps=steps, outputs={"answer": "2"})
    tools = [sg.Tool(add, name="求和")]
    sg.save(agent(tools=tools, demos=[demo]), tmp_path / "agent.json")
    server.reply = [calling(native(1, "___1", a=2, b=2)), "4"]
    out = ask(sg.load(tmp_path / "agent.json", tools=tools), sg.connect("m", base_url=server.url))
    assert results(out) == ["4"]
    _, _, said, told, answer, _ = server.bodies[0]["messages"]
    assert (said["content"], told["content"], answer["content"]) == ("Add.", "2", "2")
    assert said["tool_calls"][0]["id"] == told["tool_call_id"] == "call00001"


def test_the_budget_ends_the_loop_and_a_pause_keeps_the_thinking(server):
    program = agent(tools=[sg.Tool(add, approval=True)], budget=sg.Budget(calls=3))
    server.reply = [
        calling(native(1, "add", a=1, b=2) | SIGNED),
        calling(native(2, "sub")),
        {"answer": "3"},
    ]
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        with pytest.raises(sg.ApprovalNeeded) as paused:
            program(question="Sum?")
        out = sg.resume(program, paused.value.state, approve=True)
    assert (out.answer, out.run.stop_reason) == ("3", "call_limit")
    assert SIGNED.items() <= server.bodies[1]["messages"][2]["tool_calls"][0].items()
