"""`run --input`, and `eval --min-score`."""

import csv
import json
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.cli.results import ResultFiles
from support.agents import finish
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


def test_it_writes_incrementally_and_resumes_after_a_torn_line(cli, server):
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


TOOLS = """
import stratagem as sg

def orders(user: sg.Provided[str]) -> str:
    return user
"""


@pytest.fixture
def as_user(cli, server):
    """Runs an agent whose tool takes a provided value, and gives the status."""
    Path("kit.py").write_text(TOOLS)
    sg.save(sg.ReAct("text -> answer", tools=[runpy.run_path("kit.py")["orders"]]), "p.json")
    server.reply = [finish("Done.")]
    flags = ["--input", "in.csv", "-o", "out.csv", "--tools", "kit.py"]
    return lambda user, *more: cli("run", *flags, "--provide", f"user={user}", *more)[0]


def written():
    return {file.name: file.read_bytes() for file in Path().glob("out.*")}


def test_one_users_results_are_never_anothers_and_name_no_one(as_user, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    assert as_user("alice") == 0
    before = written()
    assert [as_user("bob"), as_user("bob", "--keep-results"), as_user("alice")] == [2, 2, 0]
    assert (written(), len(server.bodies)) == (before, 6)
    assert not re.search(rb"alice|secret|127\.0", b"".join(before.values()))


@pytest.mark.parametrize("change", ["tools", "--temperature", "--max-tokens", "--base-url"])
def test_results_under_other_settings_are_kept_only_when_asked(as_user, server, change):
    assert as_user("alice") == 0
    before = written()
    flags = [change, f"{server.url}/other" if change == "--base-url" else "1"]
    if change == "tools":
        flags = []
        Path("kit.py").write_text(TOOLS.replace("return user", "return user.upper()"))
    assert [as_user("alice", *flags), as_user("alice", *flags, "--keep-results")] == [2, 0]
    assert (written(), len(server.bodies)) == (before, 6)


def test_a_module_that_the_tools_import_counts_as_tools(as_user):
    Path("kit_prices.py").write_text("PRICE = 1")
    Path("kit.py").write_text(f"import kit_prices{TOOLS}")
    assert as_user("alice") == 0
    Path("kit_prices.py").write_text("PRICE = 2")
    assert as_user("alice") == 2


def test_results_that_record_no_user_are_kept_only_when_asked(as_user, server):
    as_user("alice")
    journal = Path("out.csv.jsonl")
    journal.write_bytes(re.sub(rb'"settings": "[^"]*", ', b"", journal.read_bytes()))
    assert [as_user("bob"), as_user("alice", "--keep-results"), len(server.bodies)] == [2, 0, 6]


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [*rows[:2], rows[2].replace("finished", "checked"), *rows[3:]],
        lambda rows: [f"{row},note" for row in rows],
        lambda rows: [*rows, "mine"],
        lambda rows: rows[:-1],
        lambda rows: [rows[0], *reversed(rows[1:])],
    ],
)
def test_an_edited_table_is_kept_and_can_be_made_again_for_nothing(cli, server, edit):
    command, table = ["run", "--input", "in.csv", "-o", "out.csv"], Path("out.csv")
    cli(*command)
    whole = table.read_bytes()
    table.write_text(edited := "\n".join(edit(whole.decode().splitlines())), "utf-8")
    assert (cli(*command)[0], table.read_text("utf-8")) == (2, edited)
    table.unlink()
    assert (cli(*command)[0], table.read_bytes(), len(server.bodies)) == (0, whole, 6)
    table.write_bytes(whole.replace(b'"', b"").replace(b"\r", b"")[3:])  # Only saved again.
    assert cli(*command)[0] == 0


def test_a_table_that_is_written_during_the_batch_is_kept(cli, server):
    echo = server.reply
    server.reply = lambda body: Path("out.csv").write_text("mine") and echo(body)
    assert cli("run", "--input", "in.csv", "-o", "out.csv")[0] == 2
    assert Path("out.csv").read_text() == "mine"
    assert len(lines(Path("out.csv.jsonl").read_text("utf-8"))) == 6


def test_a_table_resumes_from_the_files_that_a_crash_leaves(cli, server):
    command = ["run", "--input", "in.csv", "-o", "out.csv", "--concurrency", "1"]
    echo, seen = server.reply, []
    server.reply = lambda body: (
        failure(400, "No.") if re.search("第[25]", str(body)) else echo(body)
    )
    assert cli(*command)[0] == 1
    server.reply = lambda body: seen.append(written()) or echo(body)
    assert cli(*command)[0] == 0
    whole = written()
    for name, content in seen[1].items():
        Path(name).write_bytes(content)
    assert (cli(*command)[0], written(), len(seen)) == (0, whole, 3)


@pytest.mark.parametrize("second", ["out.csv", "out.csv.jsonl"])
def test_a_second_batch_on_the_same_output_is_refused(cli, server, second):
    with ResultFiles.locked(Path("out.csv")):
        assert (cli("run", "--input", "in.csv", "-o", second)[0], server.bodies) == (2, [])
    assert cli("run", "--input", "in.csv", "-o", second)[0] == 0


def test_another_input_does_not_replace_a_table_but_an_edited_one_does(cli):
    cli("run", "--input", "in.csv", "-o", "out.csv")
    before = written()
    Path("other.csv").write_text("text,n\nnew,1\n")
    assert (cli("run", "--input", "other.csv", "-o", "out.csv")[0], written()) == (2, before)
    Path("in.csv").write_text(Path("in.csv").read_text("utf-8").replace("第2", "二"), "utf-8")
    assert cli("run", "--input", "in.csv", "-o", "out.csv")[0] == 0
    assert len(lines(Path("out.csv.jsonl").read_text("utf-8"))) == 7


def test_a_correction_in_the_last_line_is_kept_without_its_line_break(cli, server):
    cli("run", "--input", "in.csv", "-o", "out.jsonl")
    file = Path("out.jsonl")
    file.write_text(file.read_text("utf-8").replace('echo": "第6行', 'echo": "六').strip(), "utf-8")
    assert (cli("run", "--input", "in.csv", "-o", "out.jsonl")[0], len(server.bodies)) == (0, 6)
    assert lines(file.read_text("utf-8"))[-1]["outputs"] == {"echo": "六"}


@pytest.mark.parametrize("command", [["eval"], ["compare", "p.json"]])
def test_no_score_is_shown_without_the_share_that_is_missing(cli, server, command):
    echo = server.reply
    server.reply = lambda body: (
        failure(400, "No.") if re.search("第[25]", str(body)) else echo(body)
    )
    scored = [line for line in cli(*command, "in.csv")[1].splitlines() if "n=" in line]
    assert scored
    assert all("2 of 6" in line for line in scored)
    data = json.loads(cli(*command, "in.csv", "--json")[1])
    scores = [data["score"]] if "score" in data else [data["a"]["score"], data["difference"]]
    assert {(score["n"], score["missing"]) for score in scores} == {(4, 2)}
