import asyncio
import contextlib
import functools
import subprocess
import sys
import threading

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, echo, finish, results
from support.tasks import ask

TASK = "question -> answer"


def observe(tool, /, **args):
    program = sg.ReAct(TASK, tools=[tool])
    (only,) = program.tools
    return results(ask(program, ScriptedModel([act(call(only.name, **args)), finish("x")])))[0]


class Place(pydantic.BaseModel):
    name: str
    within: "Place | None" = None


def visit(place: Place, days: int = 2):
    return f"{type(place).__name__} {place.name} {days}"


async def later(a: int):
    return a + 1


def top(query: str = pydantic.Field(description="words"), k: int = pydantic.Field(3, ge=1)):
    return [query, k]


async def gives_up():
    raise asyncio.CancelledError


class Counter:
    count = 0

    def __call__(self, by: int):
        self.count += by
        return self.count


@pytest.mark.parametrize(
    ("tool", "args", "result"),
    [
        (add, {"a": "1", "b": 2}, "3"),
        (later, {"a": 1}, "2"),
        (top, {"query": "a"}, '["a", 3]'),
        (top, {}, "Error: Bad arguments for top: query: Field required."),
        (gives_up, {}, "Error: The tool cancelled itself."),
        (sg.Tool(lambda: next(iter([])), name="first"), {}, "Error: RuntimeError: StopIteration()"),
        (
            dspy.Tool(lambda n: n, name="raw", args={"n": {"type": "integer"}}),
            {"n": "x"},
            "Error: Bad arguments for raw: n: 'x' is not of type 'integer'.",
        ),
        (visit, {"place": {"name": "港"}, "days": None}, "Place 港 2"),
        (functools.partial(add, b=5), {"a": 1}, "6"),
        (Counter(), {"by": 2}, "2"),
        (dspy.Tool(add, name="plus"), {"a": 1, "b": 2}, "3"),
        (
            dspy.Tool(lambda **kw: kw, name="raw", args={"n": {"type": "integer"}}),
            {"n": 1},
            '{"n": 1}',
        ),
        (sg.Tool(lambda: b"\xff", name="odd"), {}, r"b'\xff'"),
        (sg.Tool(echo, max_chars=20), {"text": "x" * 99}, "x" * 12 + " [… cut]"),
        (sg.Tool(lambda: sys.exit(3), name="quit"), {}, "Error: SystemExit: 3"),
        (
            add,
            {"a": 1, "b": 2, "c": 3},
            "Error: Bad arguments for add: c: Extra inputs are not permitted.",
        ),
    ],
)
def test_the_model_sees_each_tools_name_description_and_schema(tool, args, result):
    assert observe(tool, **args) == result


def test_an_error_is_short_and_has_no_traceback():
    def noisy():
        raise OSError("no disk " * 99 + 'Traceback (most recent call last):\n File "a.py"')

    assert len(text := observe(noisy)) < 320
    assert "Traceback" not in text


def test_a_sync_tool_does_not_block_the_loop():
    released = threading.Event()

    async def release():
        await asyncio.sleep(0)
        released.set()

    tools = [sg.Tool(lambda: released.wait(30), name="wait"), release]
    out = ask(
        sg.ReAct(TASK, tools=tools),
        ScriptedModel([act(call("wait"), call("release")), finish("x")]),
    )
    assert "true" in results(out)


def test_a_hung_tool_blocks_neither_the_run_nor_the_exit():
    code = (
        "import threading, dspy, stratagem as sg, stratagem.testing as t\n"
        "tool = sg.Tool(lambda: threading.Event().wait(), name='hang', timeout=0.05)\n"
        f"dspy.configure(lm=t.ScriptedModel({[act(call('hang')), finish('x')]}))\n"
        f"print(sg.ReAct({TASK!r}, tools=[tool])(question='?').run.steps[1].error)"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert out == "No result within 0.05 seconds.\n"


def test_a_tool_that_ignores_its_cancellation_is_abandoned():
    released = threading.Event()

    async def stubborn():
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    assert observe(sg.Tool(stubborn, timeout=0.02)) == "Error: No result within 0.02 seconds."
    released.set()


def test_a_pattern_is_a_tool_on_its_parents_budget():
    helper = sg.Tool(sg.ZeroShot("word -> meaning"), name="define")
    script = [act(call("define", word="ken")), {"meaning": "range"}, finish("x")]
    with dspy.context(trace=(trace := [])):
        out = ask(sg.ReAct(TASK, tools=[helper]), ScriptedModel(script))
    assert (results(out), out.run.usage_by_role["define"].calls, len(trace)) == (["range"], 1, 2)
    program = sg.ReAct(TASK, tools=[helper], budget=sg.Budget(calls=2))
    out = ask(program, lm := ScriptedModel([script[0], {"answer": "x"}]))
    assert (out.run.stop_reason, len(lm.calls)) == ("call_limit", 2)


def test_a_pattern_has_the_side_effects_of_its_tools():
    assert sg.Tool(sg.ReAct(TASK, tools=[sg.Tool(echo, side_effects=True)])).side_effects
    assert not sg.Tool(sg.ReAct(TASK, tools=[echo])).side_effects


def test_a_copy_of_a_program_acts_on_the_same_object():
    program = sg.ReAct(TASK, tools=[sg.Tool((counter := Counter()).__call__, name="count")])
    ask(program.deepcopy(), ScriptedModel([act(call("count", by=3)), finish("x")]))
    assert counter.count == 3


def takes_a_lock(lock: threading.Thread):
    return lock


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([], "needs a tool"),
        (add, "must be a list"),
        (["add"], "must be a function"),
        ([lambda: 1], "name="),
        ([add, add], "Two tools are named 'add'"),
        ([takes_a_lock], "types that JSON can carry"),
    ],
)
def test_bad_tools_are_refused(tools, message):
    with pytest.raises(sg.InputError, match=message):
        sg.ReAct(TASK, tools=tools)
