"""The results of batches that release b15305b ran (format 1) resume, and lose nothing."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from stratagem.cli import main

BATCHES = Path(__file__).with_name("batches")
TEXTS = ["第1行", "=1+1", "第1行", "fourth", "fifth", "sixth"]
ROWS_LEFT = {
    "finished.jsonl": 0,
    "finished.csv": 0,
    "killed.jsonl": 3,
    "interrupted.csv": 3,
    "killed.csv": 1,  # Killed while it resumed, so the table is behind its journal.
}


@pytest.fixture
def run(tmp_path, monkeypatch, server):
    monkeypatch.chdir(shutil.copytree(BATCHES, tmp_path / "batches"))
    server.reply = lambda body: {"echo": body["messages"][-1]["content"].split()[1]}

    def run(output, *flags):
        model = ["--model", "m", "--base-url", server.url]
        with pytest.raises(SystemExit) as ended:
            main(["run", "program.json", *model, "--input", "input.csv", "-o", output, *flags])
        return ended.value.code

    return run


def results(journal):
    lines = map(json.loads, journal.read_text("utf-8").splitlines())
    return [line for line in lines if "outputs" in line]


@pytest.mark.parametrize("name", ROWS_LEFT)
def test_a_released_batch_resumes(name, run, server):
    assert (run(name), len(server.bodies)) == (0, ROWS_LEFT[name])
    journal = name if name.endswith(".jsonl") else f"{name}.jsonl"
    now = results(Path(journal))
    assert [line["outputs"]["echo"] for line in now] == TEXTS
    for line in results(BATCHES / journal):
        assert line.items() <= now[line["row"] - 1].items()
    if name.endswith(".csv"):
        assert table(Path(name)) == table(BATCHES / "finished.csv")
    assert (run(name), len(server.bodies)) == (0, ROWS_LEFT[name])


def table(file):
    return list(csv.reader(file.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("name", ["finished.csv", "interrupted.csv", "killed.csv"])
@pytest.mark.parametrize(
    ("old", "new"),
    [('1,"第1行"', '1,"Mine"'), ('"echo"', '"mine"'), ('"fourth",4,"', '"fourth",4,"Mine')],
)
def test_a_released_table_that_was_edited_is_kept(name, old, new, run, server):
    Path(name).write_bytes(edited := Path(name).read_bytes().replace(old.encode(), new.encode()))
    assert (run(name), server.bodies, Path(name).read_bytes()) == (2, [], edited)
