"""`run --input`, and `eval --min-score`."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stratagem as sg
from stratagem.cli import main
from support.server import failure


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, server):
    monkeypatch.chdir(tmp_path)
    sg.save(sg.ZeroShot("text, n: int -> echo"), "p.json")
    Path("in.csv").write_text(
        "text,n,echo\n" + "".join(f"第{n}行,{n},第{n}行\n" for n in range(1, 7)), "utf-8"
    )
    server.reply = lambda body: {"echo": body["messages"][-1]["content"].split()[1]}

    def run(command, *arguments):
        with pytest.raises(SystemExit) as ended:
            main([command, "p.json", "--model", "m", "--base-url", server.url, *arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_without_a_file_the_results_go_to_stdout(cli):
    status, out, _ = cli("run", "--input", "in.csv")
    assert status == 0
    assert {line["row"]: line["outputs"]["echo"] for line in lines(out)} == {
        n: f"第{n}行" for n in range(1, 7)
    }


def test_a_failed_row_costs_no_other_and_is_retried(cli, server):
    Path("in.csv").write_text(Path("in.csv").read_text("utf-8").replace(",2,", ",two,"), "utf-8")
    echo = server.reply
    server.reply = lambda body: failure(400, "No.") if "第4" in str(body) else echo(body)
    status, _, err = cli("run", "--input", "in.csv", "-o", "out.jsonl")
    assert status == 1
    for said in ("line 3, column 'n'", "line 5, failed", "2 of 6 rows failed"):
        assert said in err
    assert ["error" in line for line in lines(Path("out.jsonl").read_text("utf-8"))] == [
        0,
        1,
        0,
        1,
        0,
        0,
    ]

    Path("in.csv").write_text(Path("in.csv").read_text("utf-8").replace("two", "2"), "utf-8")
    server.reply, paid = echo, len(server.bodies)
    assert cli("run", "--input", "in.csv", "-o", "out.jsonl")[0] == 0
    assert len(server.bodies) == paid + 2
    assert [line["inputs"]["n"] for line in lines(Path("out.jsonl").read_text("utf-8"))] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


def test_it_writes_as_it_goes_and_goes_on_after_a_torn_line(cli, server):
    echo, seen = server.reply, []
    server.reply = lambda body: seen.append(Path("out.jsonl").read_bytes()) or echo(body)
    cli("run", "--input", "in.csv", "-o", "out.jsonl", "--concurrency", "1")
    assert [each.count(b"\n") for each in seen] == [0, 1, 2, 3, 4, 5]
    whole = Path("out.jsonl").read_bytes()
    Path("out.jsonl").write_bytes(seen[3][:-20])
    assert cli("run", "--input", "in.csv", "-o", "out.jsonl")[0] == 0
    assert (len(server.bodies), Path("out.jsonl").read_bytes()) == (10, whole)


@pytest.mark.parametrize("content", ["My notes.", '{"id": "of another program"}\n'])
def test_another_file_is_not_written_over(cli, content):
    Path("out.jsonl").write_text(content)
    assert cli("run", "--input", "in.csv", "-o", "out.jsonl")[0] == 2
    assert Path("out.jsonl").read_text() == content


def test_no_cell_can_be_a_formula(cli):
    Path("in.csv").write_text("Message,n\n=1+1,-3\n@x,1\n 退款,2\n", "utf-8")
    assert cli("run", "--input", "in.csv", "--column", "text=Message", "-o", "out.csv")[0] == 0
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row[:3] for row in csv.reader(file)]
    assert rows[1:] == [["'=1+1", "-3", "'=1+1"], ["'@x", "1", "'@x"], [" 退款", "2", "退款"]]


def test_min_score_gates(cli, server):
    assert cli("eval", "in.csv", "--min-score", "1")[0] == 0
    echo = server.reply
    server.reply = lambda body: {"echo": "?"} if "第4" in str(body) else echo(body)
    assert [cli("eval", "in.csv", "--min-score", least)[0] for least in ("0.8", "0.9")] == [0, 1]
    server.reply = lambda body: failure(400, "No.") if "第4" in str(body) else echo(body)
    status, _, err = cli("eval", "in.csv", "--min-score", "0.5")
    assert (status, "1 examples weren't measured" in err) == (1, True)


def test_a_table_of_the_users_and_another_models_results_are_refused(cli):
    Path("mine.csv").write_text("a,b")
    assert (cli("run", "--input", "in.csv", "-o", "mine.csv")[0], Path("mine.csv").read_text()) == (
        2,
        "a,b",
    )
    assert cli("run", "--input", "in.csv", "-o", "out.jsonl")[0] == 0
    assert cli("run", "--input", "in.csv", "-o", "out.jsonl", "--model", "other")[0] == 2


def test_a_forbidden_row_costs_no_other(cli, server):
    echo = server.reply
    server.reply = lambda body: failure(403, "Flagged.") if "第2" in str(body) else echo(body)
    assert "1 of 6 rows failed" in cli("run", "--input", "in.csv", "--concurrency", "1")[2]


def test_a_value_is_not_taken_for_the_header(cli):
    sg.save(sg.ZeroShot("text -> echo"), "p.json")
    Path("in.csv").write_text("id,message,type\n1,hi,text\n2,yo,video\n")
    assert "no column 'text'" in cli("run", "--input", "in.csv")[2]


def test_a_killed_batch_pays_again_only_for_the_row_in_flight(cli, server):
    flags, echo = ["--input", "in.csv", "-o", "out.jsonl", "--concurrency", "1"], server.reply
    command = [Path(sys.executable).with_name("stratagem"), "run", "p.json", "--model", "m"]
    server.reply = lambda body: ("第4" in str(body) and process.kill()) or echo(body)
    with subprocess.Popen([*command, "--base-url", server.url, *flags]) as process:
        assert process.wait() == -signal.SIGKILL
    server.reply = echo
    assert cli("run", *flags)[0] == 0
    assert len(server.bodies) == 7
    assert len(lines(Path("out.jsonl").read_text("utf-8"))) == 6
