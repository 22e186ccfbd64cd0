"""Searches, evaluations and batches on the worker processes of a real Dask cluster."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.testing import ScriptedModel
from support import sorting
from support.catalogue import PATTERNS, reply_to
from support.cluster import cluster, wait_for, where
from support.server import failure
from support.tasks import SIGNATURE, copy_from_demos, examples

KEY = "sk-test-0123456789"
METRIC = sg.metrics.exact_match


@pytest.fixture(scope="module")
def client():
    with cluster() as running:
        yield running


def learner(body):
    return {"label": copy_from_demos([each["content"] for each in body["messages"][1:]])}


@pytest.fixture
def lm(server):
    server.reply = learner
    return sg.connect("m", base_url=server.url, api_key=KEY)


def artifact(lm, folder, calls=80, **options):
    search = sg.DemoSearch(METRIC, budget=sg.Budget(calls=calls), storage=":memory:", **options)
    with dspy.context(lm=lm):
        sg.save(search.compile(sg.FewShot(SIGNATURE), trainset=examples()), folder / "a.json")
    return json.loads((folder / "a.json").read_text())


def test_a_distributed_search_matches_a_local_one(client, server, lm, tmp_path):
    alone = artifact(lm, tmp_path)
    server.bodies.clear()
    assert artifact(lm, tmp_path, executor=client) == alone
    assert len(server.bodies) == alone["report"]["usage"]["calls"] <= 80


def test_a_distributed_classifier_fit_matches_a_local_one(client):
    def report(**options):
        student, rows = sg.Classifier(sorting.TASK), sorting.rows(60, plain=0.5)
        return sorting.compiled(student, rows, sorting.knowing, calls=60, **options).report

    assert report(executor=client) == report()


def test_every_pattern_spends_the_same_as_in_one_process(client):
    rows = [dspy.Example(question="Why?", answer=42).with_inputs("question")]
    for name, entry in PATTERNS.items():
        with dspy.context(lm=ScriptedModel(reply_to)):
            here, there = (
                sg.evaluate(entry.make(), rows, metric=METRIC, executor=executor)
                for executor in (None, client)
            )
        assert (there.score.mean, there.usage) == (1, here.usage), name
        assert there.outcomes[0].prediction.run.usage == here.usage, name


def test_runs_are_made_on_workers_that_never_see_the_key(client, server, lm):
    stock = dspy.LM("groq/m", api_base=server.url, api_key=KEY, cache=False)

    def has_no_key(example, prediction):
        assert "sk-test" not in repr([vars(model) for model in (dspy.settings.lm, lm, stock)])
        return where(example, prediction)

    for model in (lm, stock):
        with dspy.context(lm=model):
            result = sg.evaluate(
                sg.ZeroShot(SIGNATURE), examples(12), metric=has_no_key, executor=client
            )
        assert result.score.mean == pytest.approx(1 / 3)
        assert str(os.getpid()) not in {outcome.feedback for outcome in result.outcomes}
    assert {server.key_of(body) for body in server.bodies} == {KEY}


def test_an_evaluation_keeps_its_budget(client, server, lm):
    options = {"metric": METRIC, "executor": client, "budget": sg.Budget(calls=5)}
    with dspy.context(lm=lm):
        result = sg.evaluate(sg.ZeroShot(SIGNATURE), examples(12), **options)
    assert result.score.n == result.usage.calls == len(server.bodies) == 5


@pytest.mark.parametrize(("status", "kind"), [(401, dspy.LMAuthError), (500, dspy.LMServerError)])
def test_a_failing_server_ends_the_evaluation(client, server, lm, status, kind):
    server.reply = [failure(status, "No.")]
    with dspy.context(lm=lm), pytest.raises(kind):
        sg.evaluate(sg.ZeroShot(SIGNATURE), examples(), metric=METRIC, executor=client)
    assert len(server.bodies) < 60


def test_an_unpicklable_object_gives_a_clear_error(client, lm):
    lock = threading.Lock()
    with dspy.context(lm=lm), pytest.raises(sg.InputError, match=r"can't be sent.*lock"):
        sg.evaluate(sg.ZeroShot(SIGNATURE), examples(), metric=lambda *_: lock, executor=client)
    with pytest.raises(sg.InputError, match="Client"):
        sg.DemoSearch(METRIC, executor="tcp://127.0.0.1:1")


def test_a_model_that_a_worker_opens_is_refused(client, server, lm):
    url = server.url

    def metric(example, prediction):
        return bool(sg.connect("judge", base_url=url)("Right?"))

    with dspy.context(lm=lm), pytest.raises(sg.InputError, match="opened on a worker"):
        sg.evaluate(sg.ZeroShot(SIGNATURE), examples(1), metric=metric, executor=client)


def test_loaded_types_and_user_errors_survive_serialization(client, tmp_path):
    class Total(pydantic.BaseModel):
        value: int

    class Refused(Exception):
        def __init__(self, code, why):
            super().__init__(why)

    class Crashing(dspy.Module):
        def forward(self, text):
            raise Refused(1, "No.")

    task = dspy.Signature("text -> total").with_updated_fields("total", Total)
    sg.save(sg.ZeroShot(task), tmp_path / "a.json")
    loaded = sg.load(tmp_path / "a.json")
    rebuilt = loaded.signature.output_fields["total"].annotation
    rows = [dspy.Example(text="a", total=rebuilt(value=1)).with_inputs("text")]
    options = {"metric": lambda example, out: example.total == out.total, "executor": client}
    with dspy.context(lm=ScriptedModel([{"total": {"value": 1}}])):
        assert sg.evaluate(loaded, rows, **options).score.mean == 1
        assert str(sg.evaluate(Crashing(), rows, **options).failures[0].error) == "No."


def flags(server, client, folder):
    rows = "".join(f"{example.text},{example.label}\n" for example in examples())
    (folder / "data.csv").write_text("text,label\n" + rows)
    return ["--model", "m", "--base-url", server.url, "--scheduler", client.scheduler.address]


def test_eval_and_run_take_a_scheduler(client, server, lm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sg.save(sg.FewShot(SIGNATURE, demos=examples(3)), "a.json")
    Path("own.py").write_text("def half(example, prediction):\n    return 0.5\n")
    for command in (
        ["eval", "a.json", "data.csv", "--metric", "own.py:half"],
        ["run", "a.json", "--input", "data.csv", "-o", "out.jsonl"],
    ):
        with pytest.raises(SystemExit, match="0"):
            main([*command, *flags(server, client, tmp_path)])
    assert "50.0%" in capsys.readouterr().out
    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [line["outputs"]["label"] for line in lines] == [row.label for row in examples()]


def test_a_killed_driver_resumes_from_its_store(client, server, tmp_path):
    def reply(body):
        if len(server.bodies) == 30:
            first.kill()
        return learner(body)

    server.reply = reply
    command = [Path(sys.executable).with_name("stratagem"), "compile", "data.csv", "-o", "a.json"]
    command += ["--signature", SIGNATURE, "--pattern", "few-shot", "--max-calls", "80"]
    command += flags(server, client, tmp_path)
    options = {"cwd": tmp_path, "env": os.environ | {"OPENAI_API_KEY": KEY}}
    first = subprocess.Popen(command, **options)
    assert first.wait(120) == -signal.SIGKILL
    second = subprocess.run(command, capture_output=True, timeout=120, check=True, **options)
    assert json.loads((tmp_path / "a.json").read_text())["report"]["after"]["mean"] == 1
    repeated = sum(count - 1 for count in Counter(map(json.dumps, server.bodies)).values())
    assert repeated <= 4 + 3  # Those in flight, and those that check for a changed model.
    store = Path(os.environ["STRATAGEM_CACHE"], "searches", "store.db")
    assert KEY.encode() not in second.stdout + second.stderr + store.read_bytes()


def test_a_killed_worker_costs_only_its_requests_in_flight(client, server, lm, tmp_path):
    alone, victim = artifact(lm, tmp_path), min(client.run(os.getpid).values())
    server.bodies.clear()

    def reply(body):
        if len(server.bodies) > 20 and body is server.bodies[20]:
            os.kill(victim, signal.SIGKILL)
        return learner(body)

    server.reply = reply
    found = artifact(lm, tmp_path, executor=client)
    assert found["roles"] == alone["roles"]
    assert 0 <= len(server.bodies) - alone["report"]["usage"]["calls"] <= 2
    wait_for(lambda: len(client.nthreads()) == 2)
    assert victim not in client.run(os.getpid).values()
