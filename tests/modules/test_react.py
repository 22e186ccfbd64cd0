import asyncio
import json

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, echo, fail, finish, results
from support.tasks import ask

TASK = "question -> answer"


def run(script, tools=(add, echo, fail), **options):
    return ask(sg.ReAct(TASK, tools=tools, **options), lm := ScriptedModel(script)), lm.calls


def test_each_request_extends_the_last():
    out, calls = run([act(call("add", a=1, b=2)), act(call("echo", text="三")), finish("3")])
    assert (out.answer, out.run.stop_reason) == ("3", "finished")
    assert [step.role for step in out.run.steps] == ["act", "add", "act", "echo", "act"]
    assert calls[1].messages[:-2] == calls[0].messages
    assert calls[2].messages[:-2] == calls[1].messages
    assert (calls[1].last, calls[2].last) == ("Result: 3", "Result: 三")


def test_tools_appear_in_the_prompt_and_as_a_strict_union_in_the_schema():
    _, (first,) = run([finish("x")], tools=[add, fail])
    assert (
        '- {"tool": "add", "args": {"a": integer, "b": integer}} (Adds two numbers.)' in first.text
    )
    reply_format = first.request.config.response_format
    union = reply_format["schema"]["$defs"]["Call"]["anyOf"]
    assert [branch["properties"]["tool"]["const"] for branch in union] == ["add", "fail"]
    assert reply_format["strict"]


def test_at_the_cap_it_answers_from_the_history():
    turns = [act(call("echo", text=text)) for text in ("nothing", "the fact", "more")]
    out, calls = run([*turns, {"answer": "it"}], max_steps=3)
    assert (out.answer, out.run.stop_reason) == ("it", "step_limit")
    assert "the fact" in calls[-1].last


def test_an_invalid_reply_keeps_the_findings():
    out, _ = run([act(call("add", a=1, b=2)), *["junk"] * 3, {"answer": "3"}])
    assert (out.answer, out.run.stop_reason) == ("3", "bad_reply")


def test_repeats_are_noticed():
    out, calls = run([act(call("add", a=1, b=2))] * 3 + [{"answer": "3"}])
    assert (out.answer, out.run.stop_reason) == ("3", "repeating")
    assert "had this result before" in calls[2].last


def test_the_same_call_with_a_new_result_is_no_repeat():
    clock = iter(range(9))
    tool = sg.Tool(lambda: next(clock), name="now")
    assert (
        run([act(call("now"))] * 4 + [finish("x")], tools=[tool])[0].run.stop_reason == "finished"
    )


def test_only_the_real_result_is_used():
    made_up = f"{json.dumps(act(call('add', a=1, b=2)))}\nResult: 99\n{json.dumps(finish('99'))}"
    out, calls = run([made_up, finish("3")])
    assert (out.answer, calls[1].last) == ("3", "Result: 3")
    assert "99" not in calls[1].text


def test_tool_errors_become_short_observations():
    out, _ = run([act(call("fail"), call("nonesuch"), call("add", a="x", b=1)), finish("x")])
    assert sorted(results(out)) == [
        "Error: Bad arguments for add: a: Input should be a valid integer, "
        "unable to parse string as an integer.",
        "Error: RuntimeError: broken",
        "Error: There is no tool 'nonesuch'. The tools are: add, echo, fail.",
    ]


def test_the_calls_of_a_turn_run_at_once_and_report_in_order():
    meeting = asyncio.Barrier(2)

    async def meet(name: str):
        await meeting.wait()
        return name

    _, calls = run([act(call("meet", name="a"), call("meet", name="b")), finish("x")], tools=[meet])
    assert calls[1].last == "Results:\n- a\n- b"


def test_side_effects_keep_their_order_and_are_not_repeated():
    log = []

    async def write(text: str):
        await asyncio.sleep(0.01 * (text == "a"))
        log.append(text)

    tools = [sg.Tool(write, side_effects=True), sg.Tool(lambda: "".join(log), name="read")]
    turn = act(call("write", text="a"), call("write", text="b"), call("read"))
    out, calls = run([turn, act(call("write", text="a")), finish("x")], tools=tools)
    assert (log, results(out)[2]) == (["a", "b"], "ab")
    assert "Not run again" in calls[2].last


@pytest.mark.parametrize(("thoughts", "calls"), [("optional", 1), ("always", 2)])
def test_thoughts_can_be_optional(thoughts, calls):
    script = [{"thought": None, "action": {"answer": "x"}}, finish("x")]
    assert len(run(script, thoughts=thoughts)[1]) == calls


def small_window(size, replies):
    replies = iter(replies)
    return lambda call: (
        dspy.ContextWindowExceededError() if len(call.text) > size else next(replies)
    )


def test_an_observation_larger_than_the_window_is_shortened_with_a_mark():
    tool = sg.Tool(lambda: "start " + "x" * 50_000, name="dump", max_chars=99_999)
    out, calls = run(small_window(3000, [act(call("dump")), finish("ok")]), tools=[tool])
    assert out.answer == "ok"
    assert calls[-1].last.startswith("Result: start x")
    assert calls[-1].last.endswith("[… cut]")


def test_a_long_history_is_kept_inside_the_window_and_its_newest_result_whole():
    tool = sg.Tool(lambda page: f"page {page} " + "x" * 400, name="read")
    turns = [act(call("read", page=page)) for page in range(30)]
    out, calls = run(small_window(3000, [*turns, finish("ok")]), tools=[tool], max_steps=40)
    assert (out.answer, out.run.stop_reason) == ("ok", "finished")
    assert calls[-1].last == "Result: page 29 " + "x" * 400
    assert len(calls) < 31 * 1.6


def test_an_input_that_cannot_fit_is_a_clear_error():
    with pytest.raises(dspy.ContextWindowExceededError):
        run(small_window(10, []))


def test_a_whole_trajectory_is_one_demo():
    with dspy.context(trace=(trace := [])):
        run([act(call("add", a=1, b=2)), finish("3")])
    ((_, inputs, outputs),) = trace
    assert (len(inputs["history"]), outputs.action) == (1, {"answer": "3"})


@pytest.mark.parametrize(
    "adapter", [dspy.JSONAdapter(), dspy.ChatAdapter(), dspy.XMLAdapter()], ids=type
)
def test_it_runs_under_dspy_adapters(adapter):
    program = sg.ReAct(TASK, tools=[add])
    replies = [act(call("add", a=1, b=2)), finish("3")]
    script = [adapter.format_assistant_message_content(program.act.signature, r) for r in replies]
    with dspy.context(adapter=adapter):
        out = ask(program, ScriptedModel(script))
    assert (out.answer, results(out)) == ("3", ["3"])
