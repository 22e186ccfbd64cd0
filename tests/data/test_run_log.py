"""The log of runs, in SQLite and in PostgreSQL."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import dspy
import pytest

import stratagem as sg
from stratagem.data import tickets
from stratagem.data.run_log import RUNS
from stratagem.data.traffic import status
from stratagem.testing import ScriptedModel

TASK = "text -> label"


def run_of(text, task=TASK):
    with dspy.context(lm=ScriptedModel(lambda _: {"label": "a"})):
        return sg.ZeroShot(task)(text=text).run


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "runs.db"
    with sg.RunLog(url := request.getfixturevalue("database")) as log, log._transaction() as db:
        db.execute(RUNS.delete())
    return url


def test_writers_share_a_log_and_text_stays_text(location):
    texts = ["退款", "a\0b", "'); DROP TABLE stratagem_runs; --", *map(str, range(9))]

    def write(text):
        with sg.RunLog(location) as log:
            log.feedback(log.add(run_of(text)), outputs={"label": f"for {text}"})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, texts))
    examples = sg.read_examples(location, TASK)
    assert {row.text: row.label for row in examples} == {text: f"for {text}" for text in texts}


def test_old_runs_expire_unless_they_have_a_label(location):
    with sg.RunLog(location, max_age_days=1000) as log:
        runs = [replace(run := run_of(text), time=run.time - timedelta(31)) for text in "ab"]
        log.feedback(next(iter(list(map(log.add, runs)))), verdict="correct")
    with sg.RunLog(location) as log:
        assert len(log.examples(labelled=False)) == 1  # Reading deletes nothing.
        log.add(run_of("c"))
        assert log.examples(labelled=False) == [{"text": "c"}]
        assert log.examples(labelled=True) == [{"text": "a", "label": "a"}]
        assert status(log)[0]["runs"] == 2


def test_an_erased_run_is_gone_from_the_disk(tmp_path):
    with sg.RunLog(tmp_path / "runs.db") as log:
        log.erase(run_id := log.add(run_of("My card is 4111.")))
        assert not any(b"card is" in file.read_bytes() for file in tmp_path.iterdir())
        with pytest.raises(sg.InputError):
            log.feedback(run_id, verdict="correct")
    assert (tmp_path / "runs.db").stat().st_mode & 0o077 == 0


def test_an_image_is_read_back(tmp_path):
    image, task = dspy.Image("data:image/png;base64,AAAA"), "text: dspy.Image -> label"
    with sg.RunLog(tmp_path / "runs.db") as log:
        log.feedback(log.add(run_of(image, task)), verdict="correct")
    assert sg.read_examples(tmp_path / "runs.db", task)[0].text == image


def test_other_files_and_later_formats_are_refused_unchanged(tmp_path):
    text, own, later = (tmp_path / name for name in ("notes.txt", "own.db", "later.db"))
    text.write_text("These are my notes.")
    sg.RunLog(later).close()
    for file, change in {
        own: "CREATE TABLE t (a)",
        later: "UPDATE stratagem_log SET format = 2",
    }.items():
        with closing(sqlite3.connect(file)) as database, database:
            database.execute(change)
    for file in (text, own, later):
        before = file.read_bytes()
        with pytest.raises(sg.InputError):
            sg.RunLog(file)
        assert file.read_bytes() == before


def test_a_log_with_no_label_gives_no_examples(tmp_path):
    with sg.RunLog(tmp_path / "runs.db") as log:
        log.add(run_of("a"))
    with pytest.raises(sg.InputError):
        sg.read_examples(tmp_path / "runs.db", TASK)


def test_an_error_shows_no_password(database):
    with pytest.raises(sg.InputError) as raised:
        sg.read_examples(database.replace("tester@", "tester:hunter2@") + "_missing", TASK)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("has_drifted", [False, True])
def test_drift_is_found_and_repeats_are_no_drift(has_drifted):
    program, run = sg.FewShot(TASK, demos=tickets()[::2]), run_of("a")
    novel = [f"{a}{b}" for a in ("今天", "明天", "下周", "昨晚") for b in "雨雪风雷雾霜晴阴冷热"]
    texts = [row.text for row in tickets()[1::2]] + (novel if has_drifted else ["zzz"] * 40)
    with sg.RunLog(None) as log:
        version = log.register(program)
        for number, text in enumerate(texts):
            log.add(replace(run, id=f"{number:x}", inputs={"text": text}), version=version)
        (summary,) = status(log)
    assert (summary["runs"], summary["drift"]["drifted"]) == (len(texts), has_drifted)
