import csv
import io
import json
import re
import runpy
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.cli import main
from support import sorting
from support.agents import act, call, finish
from support.server import completion, failure
from support.tasks import copy_from_demos, examples

BY_DEFAULT = ["compile", "data.csv", "--signature", "text -> label", "-o", "program.json"]
COMPILE = [*BY_DEFAULT, "--pattern", "few-shot"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, server):
    """Runs the command in a folder with a data file, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{example.text},{example.label}\n" for example in examples())
    Path("data.csv").write_text("text,label\n" + rows)
    server.reply = lambda body: {
        "label": copy_from_demos([m["content"] for m in body["messages"][1:]])
    }

    def run(command, *arguments):
        model = [] if command == "inspect" else ["--model", "m", "--base-url", server.url]
        with pytest.raises(SystemExit) as ended:
            main([command, *model, *arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def test_compile_run_eval_and_inspect(cli, monkeypatch):
    status, out, err = cli(*COMPILE)
    assert status == 0
    assert "closed set of 3 labels: blue, green, red" in err
    assert "at most 300 calls" in err
    assert "after   100.0%" in out

    assert cli("run", "program.json", "text=a=b of kind 1") == (0, "label: green\n", "")
    monkeypatch.setattr("sys.stdin", io.StringIO("kind 2\n"))
    assert json.loads(cli("run", "program.json", "text=-", "--json")[1])["outputs"] == {
        "label": "blue"
    }

    _, out, _ = cli("eval", "program.json", "data.csv", "--json")
    assert (
        json.loads(out)["score"]["n"] == 60 - json.loads(out)["demos_excluded"] == 60
    )  # By leave-one-out.

    out = cli("inspect", "program.json", "--demos")[1]
    assert 'output label: "blue" | "green" | "red"' in out
    assert '{"text": "thing' in out
    assert "n=15" in out
    assert json.loads(cli("inspect", "program.json", "--json")[1])["format"] == 1


def test_compile_takes_its_options(cli, server):
    Path("test.jsonl").write_text(
        '{"text": "new 1", "label": "green"}\n{"text": "new 2", "label": "blue"}'
    )
    Path("mine.py").write_text("def right(example, out): return example.label == out.label")
    options = ["--test", "test.jsonl", "--metric", "mine.py:right", "--max-calls", "40", "--json"]
    status, out, err = cli(
        *COMPILE, *options, "--signature", "text -> label: str", "--instructions", "Sort."
    )
    report = json.loads(out)["report"]
    assert (status, report["metric"], report["after"]["n"]) == (0, "right (custom)", 2)
    assert len(server.bodies) <= 40
    assert "closed set" not in err
    assert server.bodies[0]["messages"][0]["content"] == 'Sort.\nReply in JSON: {"label": string}'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "nothing.csv", *COMPILE[2:]], "Can't read nothing.csv"),
        (["compile", "few.csv", *COMPILE[2:]], "Label some more"),
        ([*COMPILE, "--signature", "body -> label"], "no column 'body'"),
        ([*COMPILE, "--signature", "text"], "Write it like"),
        ([*BY_DEFAULT, "--pattern", "magic"], "Choose from"),
        ([*COMPILE, "--metric", "magic"], "Choose from"),
        ([*COMPILE, "--base-url", ""], "There is no model 'm'"),
        ([*COMPILE, "-o", "data.csv"], "one of your inputs"),
        ([*COMPILE, "--max-calls", "9"], "at least 25 calls"),
        ([*COMPILE, "-o", "x" * 300], "too long"),
        ([*COMPILE, "-o", "nowhere/program.json"], "Create it"),
        (["run", "few.csv", "text=a"], "is damaged"),
        (["run", "program.json", "txet=a"], "text=..."),
        (["run", "program.json"], "'text' is missing"),
        (["eval", "nothing.json", "data.csv"], "Check the path"),
        (["inspect", "few.csv"], "compile again"),
    ],
)
def test_bad_input_gets_a_remedy_and_costs_nothing(cli, server, arguments, message):
    sg.save(sg.ZeroShot("text -> label"), "program.json")
    before = Path("program.json").read_bytes()
    Path("few.csv").write_text("text,label\na,b\n")
    status, out, err = cli(*arguments)
    assert (status, out, server.bodies) == (2, "", [])
    assert message in err.splitlines()[-1]
    assert Path("program.json").read_bytes() == before


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (failure(401, "no"), "Check the key"),
        (failure(404, "no"), "model named 'm'"),
        (None, "Can't reach"),
    ],
)
def test_a_failing_server_gets_a_remedy_and_the_artifact_stays(cli, server, reply, message):
    sg.save(sg.ZeroShot("text -> label"), "program.json")
    old = Path("program.json").read_text()
    server.reply = [reply]
    status, out, err = cli(*COMPILE)
    assert (status, out, Path("program.json").read_text()) == (1, "", old)
    assert message in err.splitlines()[-1]


def test_tools_come_from_a_file_and_the_trace_is_drawn(cli, server):
    Path("kit.py").write_text(
        "from os.path import join\n\ndef _hidden(): pass\n\n"
        "def colour(kind: int) -> str:\n    return ['red', 'green', 'blue'][kind]\n"
    )

    def reply(body):
        last = body["messages"][-1]["content"]
        if last.startswith("Result: "):
            return {"thought": "[bold]", "action": {"label": last.split()[1]}}
        return act(call("colour", kind=last[-1]))

    server.reply = reply
    assert cli(*BY_DEFAULT, "--tools", "kit.py")[0] == 0
    assert "Pattern: react" in (shown := cli("inspect", "program.json")[1])
    assert "tool colour (undeclared)" in shown
    status, out, err = cli("run", "program.json", "text=kind 2", "--tools", "kit.py", "--trace")
    assert (status, out) == (0, "label: blue\n")
    for part in (
        "● act",
        "● colour",
        '{"kind": "2"} → blue',
        "thought: [bold]",
        "└ finished: 2 calls",
    ):
        assert part in err
    assert "with the tools ['colour'], not []" in cli("run", "program.json", "text=a")[2]
    assert "takes no tools" in cli(*BY_DEFAULT, "--tools", "kit.py", "--pattern", "few-shot")[2]
    assert "--tools" in cli(*BY_DEFAULT, "--pattern", "react")[2]


def test_text_from_a_model_cannot_steer_the_terminal(cli, server):
    sg.save(sg.ZeroShot("text -> label"), "program.json")
    server.reply = [{"label": "\x1b[2J[red]好"}]
    assert cli("run", "program.json", "text=a")[1] == "label: \\u001b[2J[red]好\n"


def test_a_pattern_of_the_users_own_with_its_options(cli, server):
    debate = str(Path(__file__).parents[2] / "examples" / "debate.py")
    server.reply = [{"case": "Plain.", "label": "red"}]
    assert cli(*BY_DEFAULT, "--pattern", debate, "--set", "agents=1", "--set", "rounds=1")[0] == 0
    assert 'debate {"agents": 1, "rounds": 1}' in cli("inspect", "program.json")[1]
    assert cli("run", "program.json", "text=x", "--pattern", debate)[1] == "label: red\n"
    status, _, err = cli(*BY_DEFAULT, "--pattern", debate, "--set", "judges=2")
    assert (status, "takes no judges" in err) == (2, True)


def test_an_evaluator_from_a_file_and_a_tree_in_the_trace(cli, server):
    Path("check.py").write_text("def check(inputs, out):\n    return out.answer == '对'\n")
    sg.save(sg.LATS("question -> answer", evaluator=print, samples=1, revise=True), "p.json")
    assert "--evaluator" in cli("run", "p.json", "question=x")[2]
    server.reply = [
        finish("错"),
        {"reflection": {"diagnosis": "No.", "plan": "Yes."}},
        finish("对"),
    ]
    _, out, err = cli("run", "p.json", "question=x", "--evaluator", "check.py:check", "--trace")
    assert out == "answer: 对\n"
    assert "│   └─★ [value 0.33, visits 3] Done. Answer: 错\n│      └─★ [value 1.00" in err


def test_auto_races_patterns_and_writes_the_front_and_a_page(cli, server):
    learner = server.reply
    server.reply = lambda body: completion(json.dumps(learner(body) | {"reasoning": "."}), usage={})
    flags = ["--pattern", "few-shot", "--pattern", "chain-of-thought", "--report", "report.html"]
    status, out, _ = cli(*COMPILE, *flags)
    assert status == 0
    assert "Wrote program.json, program.front-1.json" in out
    assert not sg.load("program.front-1.json").predict.demos
    assert "Pareto front" in cli("inspect", "program.json")[1]
    assert "PatternSearch" in Path("report.html").read_text("utf-8")


def test_compile_builds_on_an_artifact_with_a_teacher(cli, server):
    learner = server.reply
    server.reply = lambda body: learner(body) | {"reasoning": body["model"]}
    sg.save(sg.ChainOfThought("text -> label"), "program.json")
    assert cli(*BY_DEFAULT, "--start", "program.json", "--teacher", "big")[0] == 0
    assert isinstance(sg.load("program.json"), sg.ChainOfThought)
    assert {body["model"] for body in server.bodies} == {"m", "big"}


def test_closed_labels_get_a_classifier_that_marks_its_unsure_rows(cli, server):
    lines = "".join(f"{row.text},{row.label}\n" for row in sorting.rows(90, plain=0.8))
    Path("data.csv").write_text("text,label\n" + lines)
    server.reply = [{"label": "fruit"}]
    status, out, _ = cli(*BY_DEFAULT, "--min-accuracy", "0.9", "--report", "report.html")
    assert (
        status,
        "90%" in out,
        json.loads(Path("program.json").read_text())["report"]["calls_per_input"],
    ) == (0, True, [0, 0])
    assert len(cli("inspect", "program.json")[1]) < 10_000

    Path("new.csv").write_text("text\nabout mango\nqqq\n")
    with pytest.raises(SystemExit, match="0"):  # It needs no server.
        main(["run", "program.json", "--input", "new.csv", "-o", "out.csv"])
    sure, unsure = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (sure["label"], sure["unsure"], unsure["unsure"]) == ("fruit", "false", "true")
    assert float(sure["confidence"]) > float(unsure["confidence"])

    Path("data.csv").write_text("text,label\ntrout one,fish\ntrout two,fish\n")
    assert cli(*BY_DEFAULT, "--start", "program.json")[0] == 0
    answers = [cli("run", "program.json", f"text={text}")[1] for text in ("trout", "mango")]
    assert answers == ["label: fish\n", "label: fruit\n"]


def test_min_accuracy_is_refused_for_another_pattern(cli, server):
    status, _, err = cli(*COMPILE, "--min-accuracy", "0.9")
    assert (status, "--min-accuracy" in err, server.bodies) == (2, True, [])


SHOP = """
import stratagem as sg

def _refund(order: int, user: sg.Provided[int]) -> str:
    return f"Refunded {order} to {user + 1}."

tools = [sg.Tool(_refund, name="refund", approval=True)]
"""


def test_chat_remembers_provides_and_asks_for_approval(cli, server, monkeypatch):
    Path("shop.py").write_text(SHOP)
    tools = runpy.run_path("shop.py")["tools"]
    sg.save(sg.ReAct("message, history: dspy.History -> answer", tools=tools), "agent.json")
    server.reply = [finish("Hello."), act(call("refund", order=7)), finish("Done.")]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi.\n\nRefund 7.\nyes\n"))
    status, out, err = cli("chat", "agent.json", "--tools", "shop.py", "--provide", "user=1")
    assert (status, out) == (0, "Hello.\nDone.\n")
    assert 'refund with {"order": 7}' in err
    told = [message["content"] for message in server.bodies[-1]["messages"][1::2]]
    assert told == ["Hi.", "Refund 7.", "Result: Refunded 7 to 2."]


def test_chat_needs_a_history(cli):
    sg.save(sg.ZeroShot("message -> answer"), "plain.json")
    status, _, err = cli("chat", "plain.json")
    assert (status, "holds no conversation" in err) == (2, True)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("program.json", []),
        ("page.html", ["--report", "page.html"]),
        ("program.partial.json", []),
        ("program.front-1.json", ["--pattern", "chain-of-thought"]),
    ],
)
def test_compile_refuses_to_overwrite_a_users_file_before_it_spends(cli, server, name, flags):
    sg.save(sg.ZeroShot("text -> label"), "program.json")
    Path(name).write_text('{"mine": true}')
    status, _, err = cli(*COMPILE, *flags)
    assert (status, name in err, server.bodies) == (2, True, [])
    assert Path(name).read_text() == '{"mine": true}'


def test_compile_overwrites_its_own_program_and_report(cli):
    assert [cli(*COMPILE, "--report", "page.html", "--max-calls", "30")[0] for _ in "12"] == [0, 0]


KINDS = """
from textwrap import dedent
import stratagem as sg

@sg.read_only
def status(order: str) -> str: ...

def note(text: str) -> str: ...

def price(item: str) -> str: ...

def cancel(order: str) -> str: ...

safe_price = sg.read_only(price)
tidy = sg.read_only(dedent)
cancel_tool = sg.Tool(cancel, side_effects=True)
"""


def test_tools_of_each_kind_are_declared_in_their_file(cli, server):
    Path("kit.py").write_text(KINDS)
    server.reply = [{"thought": ".", "action": {"label": "red"}}]
    flags = ["--tools", "kit.py", "--max-calls", "30", "--max-tool-calls", "9"]
    allowed = [*BY_DEFAULT, *flags, "--allow-side-effects", "--provided-are-test-data"]
    for more in (["--dry-run"], ["--max-cost", "1"]):  # The second is refused for want of prices.
        assert re.search(r"note.*read_only", cli(*allowed, *more)[2])
    server.bodies.clear()
    status, _, err = cli(*BY_DEFAULT, *flags, "--max-cost", "1")
    assert (status, "cancel" in err.splitlines()[-1], server.bodies) == (2, True, [])
    assert cli(*allowed)[0] == 0
    assert dict(re.findall(r"tool (\w+) \((.*?)\)", cli("inspect", "program.json")[1])) == {
        **dict.fromkeys(["status", "price", "dedent"], "read-only"),
        "note": "undeclared",
        "cancel": "side effects",
    }

    sg.save(sg.ZeroShot("text -> label"), "plain.json")
    for command in (["eval"], ["compare", "plain.json"]):
        server.bodies.clear()
        arguments = [*command, "program.json", "data.csv", "--tools", "kit.py"]
        assert (cli(*arguments)[0], server.bodies) == (2, [])
        server.reply = lambda body: {"thought": ".", "action": {"label": "red"}, "label": "red"}
        assert cli(*arguments, "--allow-side-effects")[0] == 0


REFUND = """
from typing import Annotated
import dspy, pydantic

def cap(amount):
    return min(amount, 100)

class Refund(dspy.Signature):
    text: str = dspy.InputField()
    amount: Annotated[int, pydantic.AfterValidator(cap)] = dspy.OutputField()
"""


def test_a_program_with_a_validator_needs_its_signature_or_a_waiver(cli, server):
    Path("task.py").write_text(REFUND)
    sg.save(sg.ZeroShot(runpy.run_path("task.py")["Refund"]), "refund.json")
    server.reply = [{"amount": 9999}]
    for command in (["run", "refund.json", "text=a"], [*BY_DEFAULT, "--start", "refund.json"]):
        status, _, err = cli(*command)
        assert (status, "validator cap" in err, server.bodies) == (2, True, [])
    assert (
        cli("run", "refund.json", "text=a", "--signature", "task.py:Refund")[1] == "amount: 100\n"
    )
    assert cli("run", "refund.json", "text=a", "--allow-changes")[1] == "amount: 9999\n"


def test_a_program_is_not_scored_on_its_own_demos(cli, server):
    sg.save(sg.FewShot("text -> label", demos=examples()), "program.json")
    assert (cli("eval", "program.json", "data.csv")[0], server.bodies) == (2, [])


OWN = """
import dspy

class Sorter(dspy.Module):
    def __init__(self, k=1):
        self.k = k
        self.sort = dspy.Predict("text -> label")
        self.check = dspy.Predict("label -> passed: bool")

    def forward(self, text):
        out = self.sort(text=text)
        self.check(label=out.label)
        return out

class Talker(dspy.Module):
    def __init__(self):
        self.talk = dspy.Predict("message, history: dspy.History -> reply")

    def forward(self, message, history):
        return self.talk(message=message, history=history).reply

other = Sorter(k=2)
"""


def test_a_module_of_ones_own_is_compiled_run_and_scored(cli, server):
    Path("own.py").write_text(OWN)
    sort, own = server.reply, ["--program", "own.py:Sorter"]
    server.reply = lambda body: {"passed": True} if "passed" in str(body) else sort(body)
    with dspy.context(adapter=sg.LeanAdapter()):
        assert cli(*BY_DEFAULT, *own, "--max-calls", "150")[0] == 0
    run = json.loads(cli("run", "program.json", "text=kind 1", "--json", *own)[1])
    assert run["outputs"] == {"label": "green"}
    assert [step["role"] for step in run["steps"]] == ["sort", "check"]
    assert cli("run", "program.json", "text=a")[0] == 2
    assert cli("run", "program.json", "text=a", "--program", "own.py:other")[0] == 2
    assert cli("run", "program.json", "text=a", "--program", "own.py:dspy")[0] == 2
    line = cli("run", "program.json", "--input", "data.csv", "--trace", *own)[1].splitlines()[0]
    assert json.loads(line)["run"].keys() == run.keys()

    out = cli("eval", "program.json", "data.csv", "--json", "--report", "page.html", *own)[1]
    assert json.loads(out)["score"]["mean"] == 1
    assert "check" in Path("page.html").read_text("utf-8")
    sg.save(sg.ZeroShot("text -> label"), "plain.json")
    server.bodies.clear()
    sides = ["program.json", "plain.json", "data.csv", "--model-b", "small"]
    assert json.loads(cli("compare", *sides, "--json", *own)[1])["is_worse"]
    assert [server.bodies[at]["model"] for at in (0, -1)] == ["m", "small"]


def test_a_module_of_ones_own_chats(cli, server, monkeypatch):
    Path("own.py").write_text(OWN)
    with dspy.context(adapter=dspy.JSONAdapter()):
        sg.save(runpy.run_path("own.py")["Talker"](), "talker.json")
    server.reply = lambda body: {"reply": f"{len(body['messages'])} messages"}
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nAgain\n"))
    assert cli("chat", "talker.json", "--program", "own.py:Talker")[1] == "2 messages\n4 messages\n"


def test_an_interrupted_eval_resumes_and_a_finished_one_asks_anew(cli, server):
    sg.save(sg.ZeroShot("text -> label"), "plain.json")
    command, answer = ["eval", "plain.json", "data.csv", "--concurrency", "1"], server.reply
    server.reply = lambda body: failure(401, "No.") if len(server.bodies) > 25 else answer(body)
    assert cli(*command)[0] == 1
    server.reply, results = answer, []
    for paid in (35, 60):
        server.bodies.clear()
        results.append(cli(*command)[:2])
        assert len(server.bodies) == paid
    assert results[0] == results[1]


@pytest.mark.parametrize("file", ["rows.csv", "rows.jsonl"])
def test_a_metric_reads_another_column_and_uses_its_own_connection(cli, file):
    Path("rows.csv").write_text("text,label,DB\na,x,1\nb,y,0\n")
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("sql.py").write_text(
        "import sqlite3\nconnection = sqlite3.connect(':memory:')\n"
        "def right(example, out): return connection.execute(f'SELECT {example.db}').fetchone()[0]"
    )
    sg.save(sg.ZeroShot("text -> label"), "plain.json")
    flags = ["--metric", "sql.py:right", "--concurrency", "1", "--json"]
    assert json.loads(cli("eval", "plain.json", file, *flags)[1])["score"]["mean"] == 0.5
