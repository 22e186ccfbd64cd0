"""Random graphs, with random delays, failures and side effects."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import plan, ref, step
from support.tasks import ask

ANSWER = {"answer": "done", "decision": {"answer": "done"}}


@st.composite
def graphs(draw):
    ids, nodes = draw(st.lists(st.integers(0, 99), unique=True, max_size=12)), {}
    for number in ids:
        nodes[number] = {
            "needs": draw(st.lists(st.sampled_from(list(nodes)), max_size=3)) if nodes else [],
            "delay": draw(st.integers(0, 20)),
            "fails": draw(st.integers(0, 5)) == 0,
            "writes": draw(st.integers(0, 5)) == 0,
        }
    return nodes


@given(graphs(), st.sampled_from([1, 2, 16]), st.booleans())
def test_concurrent_execution_matches_sequential_execution(nodes, concurrency, stream):
    events = []

    async def work(me: int, inputs: list[int]) -> int:
        events.append(("start", me))
        for _ in range(nodes[me]["delay"]):
            await asyncio.sleep(0)
        events.append(("end", me))
        if nodes[me]["fails"]:
            raise ValueError
        return me + sum(inputs)

    steps = [
        step(me, "write" if node["writes"] else "work", me=me, inputs=list(map(ref, node["needs"])))
        for me, node in nodes.items()
    ]
    tools = [work, sg.Tool(work, name="write", side_effects=True)]
    program = sg.LLMCompiler(
        "question -> answer", tools=tools, concurrency=concurrency, stream=stream
    )
    out = ask(program, ScriptedModel([plan(*steps), ANSWER]))

    values, expected = {}, []
    for me, node in nodes.items():
        if not all(other in values for other in node["needs"]):
            expected.append("skipped")
        elif node["fails"]:
            expected.append("failed")
        else:
            values[me] = me + sum(values[other] for other in node["needs"])
            expected.append(str(values[me]))
    (record,) = [made for made in out.run.steps if isinstance(made, sg.PlanRecord)]
    assert [e.text if e.status == "done" else e.status for e in record.evidence] == expected

    ran = [me for me, outcome in zip(nodes, expected, strict=True) if outcome != "skipped"]
    assert sorted(me for kind, me in events if kind == "start") == sorted(ran)
    for at, later in enumerate(ran):
        for earlier in ran[:at]:
            if concurrency == 1 or nodes[earlier]["writes"] or nodes[later]["writes"]:
                assert events.index(("end", earlier)) < events.index(("start", later))
    flying = [
        sum(1 if kind == "start" else -1 for kind, _ in events[:at]) for at in range(len(events))
    ]
    assert max(flying, default=0) <= concurrency


def test_a_step_waits_for_its_own_inputs_not_for_its_level():
    opened = asyncio.Event()

    async def slow():
        await opened.wait()

    async def open_gate(after: int = 0):
        if after:
            opened.set()
        return 1

    steps = plan(step(1, "slow"), step(2, "open_gate"), step(3, "open_gate", after=ref(2)))
    program = sg.LLMCompiler(
        "question -> answer", tools=[slow, open_gate], budget=sg.Budget(seconds=30)
    )
    assert ask(program, ScriptedModel([steps, ANSWER])).run.stop_reason == "finished"


def run_rounds(*plans):
    made = []

    def read(fails: bool = False):
        made.append("read")
        return 1 / (not fails)

    def write(fails: bool = False):
        made.append("write")
        return 1 / (not fails)

    script = [reply for each in plans for reply in (each, {"decision": {"replan": "more"}})]
    tools = [read, sg.Tool(write, side_effects=True)]
    program = sg.LLMCompiler("question -> answer", tools=tools, max_replans=9)
    ask(program, ScriptedModel([*script[:-1], ANSWER]))
    return made


def test_the_same_call_twice_in_one_plan_is_made_twice():
    assert run_rounds(plan(step(1, "read"), step(2, "read"))) == ["read", "read"]


def test_a_failed_read_may_be_tried_again_but_never_a_write():
    rounds = [plan(step(n, "write", fails=True), step(n + 1, "read", fails=True)) for n in (1, 3)]
    assert run_rounds(*rounds) == ["write", "read", "read"]


def test_a_read_is_made_again_after_a_write():
    assert run_rounds(plan(step(1, "read")), plan(step(2, "write"), step(3, "read"))) == [
        "read",
        "write",
        "read",
    ]


def test_a_step_can_declare_what_must_succeed_first():
    assert run_rounds(plan(step(1, "read", fails=True), step(2, "write") | {"after": [1]})) == [
        "read"
    ]
