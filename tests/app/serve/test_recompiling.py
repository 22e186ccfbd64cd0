"""What `serve` and `compile --start` keep of a saved program, and what they read from its log."""

import json
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.data import tickets
from stratagem.runtime.run.program import version_of
from support.serving import client, in_process


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stratagem.cli.models.local", pytest.fail)


def run(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(arguments))
    assert ended.value.code == 0


def test_a_classifier_that_needs_no_model_learns_from_a_log_with_an_empty_input(server):
    search, rows = sg.DemoSearch(sg.metrics.exact_match), tickets()
    sg.save(old := search.compile(sg.Classifier("text -> label"), trainset=rows[:60]), "old.json")
    with sg.RunLog("runs.db") as log:
        for row in rows[60:80]:
            log.feedback(log.add(old(text=row.text).run), outputs={"label": row.label})
        for text in ("", *(row.text for row in rows[80:84])):
            log.add(old(text=text).run)
    server.reply = lambda _: {"label": rows[0].label}
    teacher = ["--teacher", "t", "--teacher-url", server.url]
    run("compile", "runs.db", "--start", "old.json", "-o", "new.json", *teacher)
    assert len(sg.load("new.json").predict.demos) >= 80
    assert server.bodies
    run("label-next", "old.json", "runs.db", "-o", "next.jsonl")
    assert len(Path("next.jsonl").read_text("utf-8").splitlines()) == 4


def test_a_plain_module_keeps_its_adapter(server):
    Path("own.py").write_text("import dspy\nprogram = dspy.Predict('text -> label')")
    with dspy.context(adapter=dspy.XMLAdapter()):
        sg.save(dspy.Predict("text -> label"), "old.json")
    server.reply = lambda _: "<label>a</label>"
    flags = ["--program", "own.py:program", "--model", "m", "--base-url", server.url]
    with in_process("old.json", "--log", "runs.db", *flags) as (_, url), client(url) as web:
        for row in tickets()[:12]:
            reply = web.post("/run", json={"inputs": {"text": row.text}}).json()
            web.post("/feedback", json={"id": reply["id"], "verdict": "correct"})
    run("compile", "runs.db", "--start", "old.json", "-o", "new.json", *flags)
    assert all("<text>" in body["messages"][-1]["content"] for body in server.bodies)
    assert json.loads(Path("new.json").read_text("utf-8"))["adapter"] == "XMLAdapter()"


def test_programs_that_send_other_prompts_have_other_versions(capsys):
    versions, descriptions = set(), set()
    changes = [
        ("'a', 'b'", {}),
        ("'a', 'b', 'c'", {}),
        ("'a', 'b'", {"reply_form": "text"}),
        ("'a', 'b'", {"nearest": 2}),
        ("'a', 'b'", {"nearest": 2, "covering": True}),
        ("'a', 'b'", {"nearest": 2, "shortlist": True}),
    ]
    for labels, settings in changes:
        program = sg.ChainOfThought(f"text -> label: Literal[{labels}]")
        for name, value in settings.items():
            setattr(program.predict, name, value)
        sg.save(program, "program.json")
        assert version_of(sg.load("program.json")) == version_of(program)
        run("inspect", "program.json")
        versions.add(version_of(program))
        descriptions.add(capsys.readouterr().out)
    assert len(versions) == len(descriptions) == len(changes)
