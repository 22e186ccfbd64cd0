"""`serve`, `status`, `export` and `label-next`, and the loop from traffic to a better program."""

import csv
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.data import tickets
from stratagem.testing import ScriptedModel
from support.agents import act, add, call, finish
from support.serving import OPERATOR, client, in_process

NEW_KIND = [
    f"{when}{what}"
    for when in ("今天", "明天", "下周", "昨晚")
    for what in (
        "会下雨吗",
        "的气温是多少",
        "有大风预警",
        "天气怎么样",
        "空气质量如何",
        "要带伞吗",
        "紫外线强不强",
        "适合晒被子吗",
        "会不会降温",
        "有没有雾",
    )
]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives its status and stdout."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        out, err = capsys.readouterr()
        return ended.value.code, out if ended.value.code == 0 else err

    return run


def test_a_router_learns_a_new_kind_of_ticket_from_its_traffic(cli, server):
    server.reply = lambda _: {"label": "unknown"}
    model = ["--model", "m", "--base-url", server.url]
    known, weather = tickets(), [(text, "weather") for text in NEW_KIND]
    search = sg.DemoSearch(sg.metrics.exact_match)
    sg.save(search.compile(sg.Classifier("text -> label"), trainset=known[::2]), "old.json")
    usual = [(row.text, row.label) for row in known[1::2]]
    truth = dict([*usual, *weather])

    def send(web, rows):
        return [web.post("/run", json={"inputs": {"text": text}}).json() for text, _ in rows]

    def review(web, runs):
        for run in runs:
            label = {"label": truth[run["inputs"]["text"]]}
            web.post("/feedback", json={"id": run["id"], "outputs": label}).raise_for_status()

    with in_process("old.json", "--log", "runs.db", *model) as (_, url), client(url) as web:
        send(web, usual[:60])
        assert cli("status", "runs.db", "--fail-on-drift")[0] == 0
        send(web, [row for at, row in enumerate(weather) if at % 4])
        assert cli("status", "runs.db", "--fail-on-drift")[0] == 1
        review(web, web.get("/runs", params={"n": 20}, headers=OPERATOR).json()["runs"])
    assert len(sg.read_examples("runs.db", "text -> label")) == 20
    status, said = cli("compile", "runs.db", "--start", "old.json", "-o", "new.json", *model)
    assert status == 0, said

    arguments = ["old.json", "--log", "runs.db", "--shadow", "new.json", *model]
    with in_process(*arguments) as (process, url), client(url) as web:
        replies = send(web, [*weather[::4], *usual[60:70]])
        review(web, [web.get(f"/runs/{each['id']}", headers=OPERATOR).json() for each in replies])
        process.terminate()
        process.wait()
    server.bodies.clear()
    status, out = cli("compare", "old.json", "new.json", "runs.db", "--fail-if-worse", "--json")
    found = json.loads(out)
    assert (status, found["b"]["runs"], server.bodies) == (0, 20, [])
    assert found["difference"]["interval"][0] > 0

    with in_process("new.json", "--log", "runs.db", *model) as (_, url), client(url) as web:
        assert send(web, [("后天会下雨吗", None)])[0]["outputs"] == {"label": "weather"}
    versions = json.loads(cli("status", "runs.db", "--json")[1])["versions"]
    assert [(each["shadow"], each["runs"]) for each in versions] == [
        (False, 110),
        (True, 20),
        (False, 1),
    ]


def test_sigterm_lets_a_request_finish(cli, server):
    arrived, release = threading.Event(), threading.Event()
    server.reply = lambda _: arrived.set() or (release.wait(60) and {"answer": "late"})
    sg.save(sg.ZeroShot("question -> answer"), "program.json")
    with (
        in_process("program.json", "--model", "m", "--base-url", server.url) as (process, url),
        client(url) as web,
        ThreadPoolExecutor() as threads,
    ):
        sent = threads.submit(web.post, "/run", json={"inputs": {"question": "Why?"}})
        arrived.wait(60)
        process.send_signal(signal.SIGTERM)
        threading.Timer(0.3, release.set).start()
        assert sent.result().json()["outputs"] == {"answer": "late"}
        process.wait(60)


def test_another_address_is_refused_without_a_key(cli, monkeypatch):
    monkeypatch.delenv("STRATAGEM_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", pytest.fail)
    for host in ("0.0.0.0", "::", ""):
        status, said = cli("serve", "program.json", "--host", host)
        assert (status, "STRATAGEM_API_KEY" in said) == (2, True)


@pytest.mark.parametrize("pattern", [sg.ZeroShot, sg.FewShot, sg.ChainOfThought])
def test_the_export_is_what_the_program_sends(cli, server, pattern):
    demo = {"text": "要 {{text}}", "count": 1, "label": "a"}
    options = {"demos": [demo]} if pattern is sg.FewShot else {}
    sg.save(pattern("text, count: int -> label: Literal['a', 'b']", **options), "program.json")
    server.reply, inputs = [{"reasoning": "So.", "label": "a"}], {"text": "一\n二", "count": 3}
    with dspy.context(lm=sg.connect("m", base_url=server.url)):
        sg.load("program.json")(**inputs)
    sent = {name: value for name, value in server.bodies[0].items() if name != "model"}
    assert json.loads(cli("export", "program.json", "text=一\n二", "count=3")[1]) == sent
    template = json.loads(cli("export", "program.json")[1])
    for name, value in inputs.items():
        last, indented = template["messages"][-1], str(value).replace("\n", "\n  ")
        last["content"] = last["content"].replace(f"{{{{{name}}}}}", indented)
    assert template == sent


def test_a_program_with_no_fixed_prompt_has_no_template(cli):
    for program in (
        sg.FewShot("text -> label", demos=tickets(), nearest=2),
        sg.SelfRefine("a -> b"),
    ):
        sg.save(program, "program.json")
        assert cli("export", "program.json")[0] == 2


def test_only_confirmed_and_corrected_runs_are_exported_for_fine_tuning(cli):
    def exported(program, script, feedback, *flags):
        sg.save(program, "program.json")
        with sg.RunLog("runs.db") as log, dspy.context(lm=(lm := ScriptedModel(script))):
            for number, given in enumerate(feedback):
                run = log.add(program(question=f"q{number}").run, version=log.register(program))
                given and log.feedback(run, **given)
        lines = cli("export", "program.json", "--runs", "runs.db", *flags)[1].splitlines()
        return [json.loads(line)["messages"] for line in lines], lm.calls

    feedback = [
        {"verdict": "correct"},
        {"outputs": {"answer": "b"}},
        {"verdict": "incorrect"},
        None,
    ]
    script = ["broken", *[{"answer": "a"}] * 4]
    chats, calls = exported(sg.ZeroShot("question -> answer"), script, feedback)
    assert [chat[-1]["content"] for chat in chats] == ['{"answer": "a"}', '{"answer": "b"}']
    assert [tuple(message.values()) for message in chats[0][:-1]] == calls[0].messages

    Path("tools.py").write_text("from support.agents import add")
    agent, turns = (
        sg.ReAct("question -> answer", tools=[add]),
        [act(call("add", a=1, b=2)), finish("3")],
    )
    chats, _ = exported(agent, turns * 4, feedback, "--tools", "tools.py")
    assert [json.loads(chat[-1]["content"]) for chat in chats] == turns


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_label_next_writes_a_file_to_fill_in(cli, suffix):
    sg.save(sg.Classifier("text -> label", demos=tickets()[:60]), "program.json")
    texts = ["=1+1 退款", *(row.text for row in tickets()[55:70])]
    Path("inputs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["label-next", "program.json", "inputs.jsonl", "-o", file := f"next.{suffix}"]
    assert (cli(*command)[0], cli(*command)[0]) == (0, 2)
    with pytest.raises(sg.InputError):
        sg.read_examples(file, "text -> label")
    if suffix == "csv":
        header, *rows = csv.reader(Path(file).read_text("utf-8-sig").splitlines())
        assert not any(row[0].startswith("=") for row in rows)
        with Path(file).open("w", encoding="utf-8", newline="") as filled:
            csv.writer(filled).writerows([header, *([text, "a", rank] for text, _, rank in rows)])
    else:
        Path(file).write_text(Path(file).read_text("utf-8").replace("null", '"a"'), "utf-8")
    assert {row.text for row in sg.read_examples(file, "text -> label")} == {texts[0], *texts[6:]}
