import asyncio
import os
import signal
import subprocess
import sys

import dspy
import pytest
from sandbox_exit import SCRIPTS

import stratagem as sg
from stratagem.runtime.tools.sandbox import advice
from stratagem.runtime.tools.sandbox.session import Session
from stratagem.testing import ScriptedModel
from support.agents import call


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(advice, "MAX_SECONDS", 0.5)


def observed(code):
    turns = [{"thought": "", "action": [call("python", code=code)]}]
    with dspy.context(lm=ScriptedModel([*turns, {"thought": "", "action": {"answer": "done"}}])):
        out = sg.ReAct("question -> answer", tools=[sg.python])(question="?")
    assert out.answer == "done"
    return next(step for step in out.run.steps if isinstance(step, sg.ToolStep)).observation


@pytest.mark.parametrize(
    "code, output",
    [
        ("print('茶', 2 ** 10)", "茶 1024"),
        ("import math\nprint(1)\n[math.floor(2.5), 'a']", "1\n[2, 'a']"),
        ("0", "0"),
        ("class A:\n    n = 1\nclass B(A): pass\nB().n", "1"),
        ("x = 1", "It printed nothing. Use print() to see a value."),
        ("import time\ntime.sleep(3600)\n'awake'", "awake"),
    ],
)
def test_it_gives_what_is_printed_and_the_last_value(code, output):
    assert observed(code) == output


@pytest.mark.parametrize(
    "code, told",
    [
        (
            "print('so far')\n1 / 0",
            "ZeroDivisionError: division by zero\nIn the line: 1 / 0\nBefore",
        ),
        ("x = (", "SyntaxError"),
        ("while True: pass", "ran for over 0.5 seconds. Look for an endless loop"),
        ("'x' * 10 ** 10", "over 200 MB of memory. Keep less"),
        ("def f(): f()\nf()", "Check the base case"),
        ("import heapq", "The sandbox lacks that module"),
        ("def f():\n    yield 1", "does not support yield expressions"),
        ("class E(ValueError): pass", "does not support subclassing"),
        ("import socket", "The sandbox lacks that module"),
        ("import os\nos.environ", "has no files, network, environment"),
        ("input()", "has no files, network, environment"),
        ("a = [1]\nfor _ in range(45): a = [a, a]\na", "too large or too deep"),
        ("10 ** 5000", "too large or too deep"),
    ],
)
def test_a_failure_is_an_observation_that_says_what_to_do(code, told):
    assert (observation := observed(code)).startswith("Error: ")
    assert told in observation


def test_output_is_truncated():
    observation = observed("for n in range(5000): print(n)")
    assert len(observation) <= 4000
    assert observation.endswith("[… cut] Print less.")


def test_files_can_be_neither_read_nor_written(tmp_path):
    (file := tmp_path / "note.txt").write_text("private")
    assert "has no files" in observed(f"print(open({str(file)!r}).read())")
    assert "has no files" in observed(f"open({str(file)!r}, 'w').write('changed')")
    assert file.read_text() == "private"


def test_a_crash_costs_only_the_variables():
    async def crash():
        async with Session({"given": 1}) as session:
            await session.run("own = 2")
            os.kill(session._worker.pid, signal.SIGKILL)
            return [await session.run(code) for code in ("own", "own", "given")]

    crashed, lost, kept = asyncio.run(crash())
    assert (crashed.error, crashed.was_reset) == (advice.CRASHED, True)
    assert "NameError" in lost.error
    assert kept.value == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Monty has a CPU clock only on Linux.")
def test_time_without_the_cpu_does_not_count():
    async def preempted():
        async with Session(seconds=0.5) as session:
            await session.run("1")
            process = session._worker.pid
            code = "print(0)\nfor n in range(500_000): pass\nn"
            running = asyncio.create_task(session.run(code))
            while not (session.printed or running.done()):  # noqa: ASYNC110
                await asyncio.sleep(0)
            os.kill(process, signal.SIGSTOP)
            await asyncio.sleep(0.6)
            os.kill(process, signal.SIGCONT)
            return await running

    assert asyncio.run(preempted()).value == 499_999


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_that_ends_just_after_using_the_sandbox_exits_cleanly(name):
    ended = subprocess.run([sys.executable, "-c", SCRIPTS[name]], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_cancelled_run_leaves_no_process():
    async def cancel():
        async with Session(seconds=3600) as session:
            await session.run("1")
            process = session._worker.pid
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.run("while True: pass"), 0.05)
        with pytest.raises(ProcessLookupError):
            for _ in range(1000):
                os.kill(process, 0)
                await asyncio.sleep(0.01)

    asyncio.run(cancel())


@pytest.mark.parametrize(
    "make",
    [lambda: sg.ReAct("a -> b", tools=[sg.python]), lambda: sg.CodeAct("a -> b"), sg.unit_tests],
)
def test_without_the_extra_the_error_names_the_command(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(sg.InputError, match=r"pip install '\.\[sandbox\]'"):
        make()
