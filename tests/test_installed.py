"""The wheel, and an install from a git URL, in a clean environment outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.pages import code_of
from support.server import completion
from support.tasks import copy_from_demos, examples

pytestmark = pytest.mark.installed

ROOT = Path(__file__).parents[1]
SOURCE = ("app", "data", "modules", "optimizers", "runtime", "signatures")


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a git repository of the source, and an environment that has its wheel."""
    folder = tmp_path_factory.mktemp("installed")
    for name in SOURCE:
        shutil.copytree(ROOT / name, folder / "repo" / name, ignore=shutil.ignore_patterns("__py*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "repo")
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Source"]):
        run("git", *command, cwd=folder / "repo")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./repo", cwd=folder)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    pins = ("--constraint", ROOT / "constraints.txt")
    run("env/bin/pip", "install", "--no-compile", *pins, *folder.glob("*.whl"), cwd=folder)
    rows = "".join(f"{example.text},{example.label}\n" for example in examples())
    (folder / "data.csv").write_text("text,label\n" + rows)
    return folder


def compile_with(folder, *flags, status=0):
    task = ("data.csv", "--signature", "text -> label", "-o", "p.json", "--max-calls", "80")
    return run("env/bin/stratagem", "compile", *task, *flags, cwd=folder, status=status)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_compiles_saves_and_loads(source, folder, server):
    if source == "git":
        run("env/bin/pip", "uninstall", "--yes", "stratagem", cwd=folder)
        run("env/bin/pip", "install", "--no-deps", f"git+{(folder / 'repo').as_uri()}", cwd=folder)
    server.reply = lambda body: {
        "label": copy_from_demos([each["content"] for each in body["messages"][1:]])
    }
    model = ("--model", "m", "--base-url", server.url)
    compile_with(folder, *model, "--report", "report.html")
    out = run("env/bin/stratagem", "run", "p.json", "text=kind 2", "--json", *model, cwd=folder)
    assert json.loads(out.stdout)["outputs"] == {"label": "blue"}
    code = "from stratagem.data import tickets; print(len(tickets('zh')))"
    assert run("env/bin/python", "-c", code, cwd=folder).stdout == "120\n"


def test_a_missing_extra_is_named_with_its_command(folder, server):
    storage = ("--model", "m", "--base-url", server.url, "--storage", "postgresql://127.0.0.1/x")
    assert "pip install '.[local]'" in compile_with(folder, status=2).stderr
    assert "pip install '.[postgres]'" in compile_with(folder, *storage, status=2).stderr
    code = "import stratagem\nwith stratagem.mcp_tools(['x']): pass"
    assert "pip install '.[mcp]'" in run("env/bin/python", "-c", code, cwd=folder, status=1).stderr


def test_the_manuals_agent_in_langgraph_answers(folder, server):
    pins = ("--constraint", ROOT / "benchmarks" / "peers" / "requirements.txt")
    peers = ("--no-compile", "--target", "peers", "langchain", "langchain-openai")
    run("env/bin/pip", "install", *pins, *peers, cwd=folder)
    code = code_of(ROOT / "docs" / "from-dspy-or-langgraph.md")
    code = code[: code.index("import dspy")] + code[code.index("def with_langgraph") :]
    function = {"name": "Answer", "arguments": '{"count": 12}'}
    call = {"id": "1", "type": "function", "function": function}
    server.reply = [completion(None, "tool_calls", tool_calls=[call])]
    environment = "import os; os.environ.update(OPENAI_API_KEY='none', LANGSMITH_TRACING='false')"
    script = f"{environment}\n{code}\nprint(with_langgraph({server.url!r}))"
    assert run("../env/bin/python", "-c", script, cwd=folder / "peers").stdout == "12\n"
