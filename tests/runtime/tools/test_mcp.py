import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import dspy
import pytest
from mcp.types import CallToolResult, TextContent

import stratagem as sg
from stratagem.runtime.tools.mcp import _value
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish, plan, ref, results, step
from support.tasks import ask

COMMAND = [sys.executable, Path(__file__).parents[2] / "support" / "mcp_server.py"]
TASK = "question -> answer"


@pytest.fixture(scope="module")
def tools():
    with sg.mcp_tools(COMMAND) as started:
        yield started


def test_hints_mark_side_effects(tools):
    assert {tool.name: tool.side_effects for tool in tools} == {
        "add": False,
        "note": True,
        "fail": True,
        "pid": True,
    }


def test_results_keep_their_types_in_a_plan(tools):
    steps = plan(
        step(1, "add", a=1, b=None), step(2, "add", a=ref(1), b=1), step(3, "note", text=ref(2))
    )
    out = ask(sg.ReWOO(TASK, tools=tools), ScriptedModel([steps, {"answer": "x"}]))
    assert results(out) == ["11", "12", '["12"]']


def test_faults_become_observations_under_any_event_loop(tools):
    with dspy.context(lm=ScriptedModel([act(call("add", a="x"), call("fail")), finish("x")])):
        bad, failed = results(asyncio.run(sg.ReAct(TASK, tools=tools).acall(question="?")))
    assert bad == "Error: Bad arguments for add: a: 'x' is not of type 'integer'."
    assert failed.startswith("Error: RuntimeError")


def test_closing_stops_the_server():
    script = [act(call("pid")), finish("x")]
    with sg.mcp_tools(COMMAND) as tools:
        (pid,) = results(ask(program := sg.ReAct(TASK, tools=tools), ScriptedModel(script)))
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    assert "has stopped" in results(ask(program, ScriptedModel(script)))[0]


@pytest.mark.parametrize("command", [["no-such-program-here"], [sys.executable, "-c", "pass"]])
def test_a_server_that_does_not_start_is_named(command):
    with pytest.raises(sg.InputError, match="didn't start"):
        sg.mcp_tools(command)


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number = listener.fileno()
        command = [sys.executable, COMMAND[1].with_name("mcp_http_server.py"), str(number)]
        with subprocess.Popen(command, pass_fds=[number]) as server:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            server.kill()


def test_a_url_with_headers_pages_odd_names_and_resources(url):
    with sg.mcp_tools(url, headers={"Authorization": "Bearer k"}) as remote:
        assert [tool.name for tool in remote] == ["read_file_", "read_file"]
        out = ask(
            sg.ReAct(TASK, tools=remote), ScriptedModel([act(call("read_file_")), finish("x")])
        )
    assert results(out) == ["read file\nThe text.\nThe link: file:///b.txt"]


def test_a_refused_key_is_a_clear_error_that_does_not_show_it(url):
    with pytest.raises(sg.InputError, match="Check the URL and the headers") as raised:
        sg.mcp_tools(f"{url}?key=secret", headers={"Authorization": "Bearer secret"})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "structured", "value"),
    [
        ('{"count": 1}', {"count": 1}, {"count": 1}),
        ("3", {"result": 3}, 3),
        ("It is in Oslo.", {"count": 1}, {"text": "It is in Oslo.", "data": {"count": 1}}),
        ("It is in Oslo.", {}, "It is in Oslo."),
    ],
)
def test_text_is_kept_unless_it_repeats_the_structured_content(text, structured, value):
    content = [TextContent(type="text", text=text)]
    assert _value(CallToolResult(content=content, structured_content=structured)) == value
