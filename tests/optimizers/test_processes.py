"""The command in processes of its own, which are interrupted, killed, and share a search."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy

import stratagem as sg
from stratagem.optimizers.store import open_store
from support.tasks import LABELS, examples

CALLS, AT_ONCE, CHECKS = 240, 2, 3


class Workers:
    def __init__(self, folder, server):
        self.folder, self.server, self.processes = folder, server, []
        self.on_request = lambda worker: None
        rows = "".join(f"{example.text},{example.label}\n" for example in examples())
        (folder / "data.csv").write_text("text,label\n" + rows)
        server.reply = self.reply

    def reply(self, body):
        self.on_request(self.server.key_of(body))
        right = zlib.crc32(json.dumps(body["messages"]).encode()) % 4 > 0
        right &= len(body["messages"]) > 2  # Only with demos.
        return {"label": LABELS[int(body["messages"][-1]["content"][-1]) - (not right)]}

    def start(self, *flags):
        name = f"worker-{len(self.processes)}"
        command = [Path(sys.executable).with_name("stratagem"), "compile", "data.csv"]
        command += ["--signature", "text -> label", "--model", "m", "--base-url", self.server.url]
        command += [
            "--pattern",
            "few-shot",
            "--max-calls",
            str(CALLS),
            "--concurrency",
            str(AT_ONCE),
        ]
        process = subprocess.Popen(
            [*command, "-o", f"{name}.json", *flags],
            cwd=self.folder,
            env=os.environ | {"OPENAI_API_KEY": name},
            stdout=subprocess.DEVNULL,
            # A shell hands a background job an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes.append(process)
        return process

    def artifact(self, number):
        return json.loads((self.folder / f"worker-{number}.json").read_bytes())

    @property
    def repeats(self):
        return sum(count - 1 for count in Counter(map(json.dumps, self.server.bodies)).values())


@pytest.fixture
def workers(tmp_path, server):
    made = Workers(tmp_path, server)
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


def test_ctrl_c_writes_the_best_so_far_and_kill_loses_only_what_is_in_flight(workers, server):
    stops = {100: signal.SIGINT, 150: signal.SIGKILL}

    def stop(worker):
        if sent := stops.pop(len(server.bodies), None) or stops.pop(len(server.bodies) - 1, None):
            workers.processes[-1].send_signal(sent)

    workers.on_request = stop
    assert workers.start().wait(120) == 130
    assert not workers.artifact(0)["report"]["finished"]
    assert sg.load(workers.folder / "worker-0.json").predict.demos
    assert workers.start().wait(120) == -signal.SIGKILL
    assert workers.start().wait(120) == 0
    report = workers.artifact(2)["report"]
    assert workers.repeats <= 2 * (AT_ONCE + CHECKS)
    assert len(server.bodies) <= report["usage"]["calls"] <= CALLS
    assert report["after"]["n"] == 15


def test_on_postgresql_a_second_process_waits_and_takes_over_from_a_killed_one(
    workers, server, database
):
    seen = Counter()

    def kill_the_first(worker):
        seen[worker] += 1
        if len(server.bodies) == 15:
            workers.processes[int(worker[-1])].kill()

    workers.on_request = kill_the_first
    processes = [workers.start("--storage", database, "--max-calls", "80") for _ in range(2)]
    assert sorted(process.wait(180) for process in processes) == [-signal.SIGKILL, 0]
    assert len(seen) == 2 and workers.repeats <= AT_ONCE + 2 * CHECKS
    assert len(server.bodies) <= 80


def test_two_processes_on_one_sqlite_file_pay_once(workers, server):
    workers.on_request = lambda worker: time.sleep(0.01)
    processes = [workers.start("--storage", "store.db", "--max-calls", "80") for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert workers.repeats <= CHECKS  # The second checks a few of the replayed replies.
    first, second = map(workers.artifact, range(2))
    assert (
        first["roles"] == second["roles"] and first["report"]["after"] == second["report"]["after"]
    )
    assert not list(workers.folder.glob(".*.lock"))


def test_a_database_that_refuses_is_named_without_its_password(database):
    url = database.replace("tester@", "tester:hunter22@") + "_missing"
    search = sg.DemoSearch(sg.metrics.exact_match, storage=url)
    with pytest.raises(sg.InputError, match="does not exist") as caught:
        search.compile(sg.FewShot("text -> label"), trainset=examples())
    assert "hunter22" not in str(caught.value)


def test_the_users_own_migrations_and_idle_timeout_do_no_harm(database):
    url = database.replace("://", "+psycopg://")
    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
        connection.exec_driver_sql("ALTER ROLE CURRENT_USER SET idle_session_timeout = '1h'")
    engine.dispose()
    with open_store(database, "a search") as store:
        assert store.scalar("SHOW idle_session_timeout") == "0"
        assert store.scalar("SELECT version_num FROM alembic_version") == "theirs"
