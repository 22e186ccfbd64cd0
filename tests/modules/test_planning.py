"""ReWOO and LLMCompiler."""

import asyncio
import json

import dspy
import pytest

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import add, echo, fail, join, plan, ref, results, step
from support.tasks import ask

TASK = "question -> answer"
# Fits ReWOO's solver and LLMCompiler's joiner alike.
ANSWER = {"answer": "done", "decision": {"answer": "done"}}
REPLAN = {"decision": {"replan": "the second half is missing"}}


def total(numbers: list[int]) -> str:
    return repr(numbers)


@pytest.fixture(params=[sg.ReWOO, sg.LLMCompiler])
def run(request):
    return lambda *script, **options: go(request.param, script, **options)


def go(pattern, script, tools=(add, echo, fail, total), **options):
    lm = script if isinstance(script, dspy.LM) else ScriptedModel(script)
    return ask(pattern(TASK, tools=tools, **options), lm), getattr(lm, "calls", None)


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        (
            [step(1, "add", a=1, b=1), step(2, "echo", text=ref(7))],
            "Step 2 cites step 7, which doesn't exist",
        ),
        (
            [step(1, "echo", text=ref(2)), step(2, "echo", text=ref(1))],
            "Step 1 cites step 2, which comes later",
        ),
        ([step(1, "echo", text=join("a", ref(1)))], "Step 1 cites itself"),
        ([step(1, "echo", text="a"), step(1, "echo", text="b")], "The id 1 is used twice"),
        ([step(1, "nonesuch")], "There is no tool 'nonesuch'"),
        ([step(1, "add", a=1)], "b: Field required"),
        ([step(1, "echo", text="a"), step(2, "add", a=ref(1))], "add takes the arguments a, b"),
    ],
)
def test_plan_errors_are_reported_and_repairs_are_bounded(run, steps, fault):
    with dspy.context(trace=(trace := [])):
        out, calls = run(plan(*steps), plan(step(5, "echo", text="fine")), ANSWER)
    assert out.answer == "done"
    assert fault in calls[1].last
    assert calls[1].messages[:-2] == calls[0].messages
    assert (trace[0][1]["history"], trace[0][2].plan[0]["id"]) == ([], 5)
    with pytest.raises(sg.ReplyError, match=fault):
        run(*[plan(*steps)] * 3)


def test_twelve_steps_each_with_its_own_references(run):
    steps = [step(number, "echo", text=f"<{number}>") for number in range(1, 12)]
    out, calls = run(plan(*steps, step(12, "echo", text=join(ref(1), " and ", ref(10)))), ANSWER)
    expected = [*(f"<{number}>" for number in range(1, 12)), "<1> and <10>"]
    assert sorted(results(out)) == sorted(expected)  # Independent steps end in any order.
    assert len(calls) == 2


def test_text_that_looks_like_a_reference_is_left_alone(run):
    tricky = '$1.50 #E1 {"result_of": 1}'
    out, _ = run(
        plan(step(1, "echo", text=tricky), step(2, "echo", text=join("$100 ", ref(1)))), ANSWER
    )
    assert results(out) == [tricky, "$100 " + tricky]


def test_references_keep_their_type_and_become_text_where_text_is_wanted(run):
    steps = [
        step(1, "add", a=1, b=1),
        step(3, "add", a=1, b=2),
        step(4, "total", numbers=[ref(1), ref(3)]),
    ]
    out, _ = run(plan(*steps, step(9, "echo", text=ref(3))), ANSWER)
    assert sorted(results(out)) == ["2", "3", "3", "[2, 3]"]


def test_results_reach_each_step_whole_and_none_is_no_result(run):
    def listed(texts: list[str] | None = None):
        return repr(texts)

    tools = [
        total,
        listed,
        sg.Tool(lambda: iter([1, 2]), name="make"),
        sg.Tool(lambda xs: xs.clear(), name="wipe"),
    ]
    steps = [step(1, "make"), step(2, "wipe", xs=ref(1)), step(3, "listed", texts=ref(2))]
    steps += [step(4, "total", numbers=ref(1)), step(5, "listed", texts=[ref(1)])]
    out, _ = run(plan(*steps), ANSWER, tools=tools)
    assert [item.text for item in out.run.steps[-2].evidence[2:]] == [
        "It needs step 2, which gave no result.",
        "[1, 2]",
        "['[1, 2]']",
    ]


def test_a_failure_skips_only_its_dependants_and_the_solver_sees_it(run):
    _, calls = run(
        plan(step(1, "fail"), step(2, "echo", text=ref(1)), step(3, "echo", text="fine")), ANSWER
    )
    for told in ("(failed) RuntimeError: broken", "(skipped) It needs step 1", ": fine"):
        assert told in calls[1].last


def test_a_truncated_plan_is_not_accepted_as_complete(run):
    log = []
    tool = sg.Tool(lambda: log.append(1), name="send", side_effects=True)
    with pytest.raises(sg.ReplyError, match="cut off"):
        run(*[Reply(json.dumps(plan(step(1, "send")))[:-2], cut_off=True)] * 3, tools=[tool])
    assert not log


def test_an_empty_plan_is_legal(run):
    out, _ = run(plan(), ANSWER)
    assert (out.answer, results(out)) == ("done", [])


def test_at_the_deadline_the_solver_gets_the_partial_results(run):
    async def hang():
        await asyncio.Event().wait()

    script = plan(step(1, "echo", text="early"), step(2, "hang")), ANSWER
    out, calls = run(*script, tools=[echo, hang], budget=sg.Budget(seconds=1.5))
    assert (out.answer, out.run.stop_reason) == ("done", "time_limit")
    assert "early" in calls[1].last
    assert "(failed) The run reached its limit" in calls[1].last


def test_references_are_allowed_wherever_a_value_is_and_the_schema_is_strict(run):
    _, calls = run(plan(), ANSWER, tools=[total, add])
    assert '{"numbers": [integer | Ref, ...] | Ref}' in calls[0].text
    assert calls[0].request.config.response_format["strict"]


def test_rewoo_has_the_model_as_a_tool():
    steps = plan(
        step(1, "echo", text="born in 1815"),
        step(2, "llm", request=join("Year? ", ref(1))),
        step(3, "add", a=ref(2), b=1),
    )
    with dspy.context(trace=(trace := [])):
        out, calls = go(sg.ReWOO, [steps, {"response": "1815"}, ANSWER])
    assert (calls[1].last, results(out)[-1]) == ("Year? born in 1815", "1816")
    assert sum(out.run.usage_by_role.values(), sg.Usage()) == out.run.usage
    assert [list(outputs.keys()) for _, _, outputs in trace] == [["plan"], ["response"], ["answer"]]


def test_a_replan_sees_results_and_reason_may_cite_them_and_repeats_no_call():
    second = plan(step(2, "add", a=1, b=2), step(3, "add", a=ref(1), b=ref(2)))
    out, calls = go(sg.LLMCompiler, [plan(step(1, "add", a=1, b=2)), REPLAN, second, ANSWER])
    assert (out.answer, out.run.stop_reason, results(out)) == ("done", "finished", ["3", "6"])
    assert calls[2].messages[:-2] == calls[0].messages
    for told in ("numbered from 2", "the second half is missing", ": 3"):
        assert told in calls[2].last


def test_a_request_to_replan_is_never_the_answer():
    both = {"decision": {"answer": "not yet", "replan": "more"}}
    out, calls = go(
        sg.LLMCompiler, [plan(), both, plan(), REPLAN, {"answer": "best"}], max_replans=1
    )
    assert (out.answer, out.run.stop_reason) == ("best", "replan_limit")
    assert calls[-1].outputs == ["answer"]


def test_an_unrepairable_replan_falls_back_to_the_results():
    script = [plan(step(1, "add", a=1, b=2)), REPLAN, plan(step(1, "add", a=1, b=2)), ANSWER]
    assert go(sg.LLMCompiler, script, repairs=0)[0].run.stop_reason == "bad_reply"


def test_a_plan_that_failed_entirely_is_no_demo():
    with dspy.context(trace=(trace := [])):
        go(sg.LLMCompiler, [plan(step(1, "fail")), REPLAN, plan(step(2, "add", a=1, b=2)), ANSWER])
    assert [outputs.plan[0]["call"].tool for _, _, outputs in trace if "plan" in outputs] == ["add"]


def roles(out):
    return [made.role for made in out.run.steps]


def test_reads_start_while_the_plan_is_written_and_side_effects_wait():
    send = sg.Tool(lambda: "sent", name="send", side_effects=True)

    @sg.read_only
    async def look(n: int):
        return n

    steps = plan(
        step(1, "look", n=1), step(2, "look", n=ref(1)), step(3, "send"), step(4, "look", n=4)
    )
    script = [Reply(steps, seconds=0.05), ANSWER]
    early, _ = go(sg.LLMCompiler, script, tools=[look, send])
    late, _ = go(sg.LLMCompiler, script, tools=[look, send], stream=False)
    assert roles(early)[:5] == ["look", "look", "planner", "send", "look"]
    assert roles(late)[:5] == ["planner", "look", "look", "send", "look"]


def test_early_results_are_reused_after_a_repair():
    bad = plan(step(1, "add", a=1, b=2), step(2, "echo", text=ref(7)))
    good = plan(step(4, "add", a=1, b=2), step(5, "echo", text=ref(4)))
    out, _ = go(sg.LLMCompiler, [Reply(bad, seconds=0.05), good, ANSWER])
    assert (roles(out).count("add"), results(out)) == (1, ["3", "3"])


def test_a_cache_hit_and_a_model_that_cannot_stream_give_the_same():
    script = [plan(step(1, "add", a=1, b=2), step(2, "add", a=ref(1), b=1)), ANSWER]
    cached = ScriptedModel(script, cache=True)
    engine = ScriptedModel(script).engine
    whole = dspy.LM("whole", engine=type("Whole", (), {"complete": engine.complete})(), cache=False)
    outs = [go(sg.LLMCompiler, lm)[0] for lm in (cached, cached, whole)]
    assert [results(out) for out in outs] == [["3", "4"]] * 3
    assert outs[1].run.usage == sg.Usage(cache_hits=2)
