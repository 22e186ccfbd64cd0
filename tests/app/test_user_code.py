"""The Python files that a command names."""

from pathlib import Path

import pytest

from stratagem.cli import main
from stratagem.cli.user_code import function_in_file, signature_from
from support.tasks import examples

TASK = """
import enum
import dspy

Kind = enum.Enum("Kind", {"RED": "red"})

class Sort(dspy.Signature):
    text: str = dspy.InputField()
    label: Kind = dspy.OutputField()

def kind():
    return Kind
"""


def test_a_signature_and_a_function_from_one_file_share_its_classes(tmp_path):
    (file := tmp_path / "task.py").write_text(TASK)
    annotation = signature_from(f"{file}:Sort").output_fields["label"].annotation
    assert function_in_file(f"{file}:kind")() is annotation


def test_a_cap_on_cost_is_refused_if_a_judge_has_no_prices(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{example.text},{example.label}\n" for example in examples())
    Path("data.csv").write_text("text,label\n" + rows)
    model = f"sg.connect('judge', base_url={server.url!r})"
    Path("own.py").write_text(
        f"import stratagem as sg\njudge = sg.metrics.judge('Ok.', lm={model})"
    )
    command = ["compile", "data.csv", "--signature", "text -> label", "-o", "a.json"]
    command += ["--model", "m", "--base-url", server.url, "--metric", "own.py:judge"]
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--max-cost", "1", "--prices", "1,1"])
    assert "prices= on the judge's model" in capsys.readouterr().err
    assert len(server.bodies) == 1
