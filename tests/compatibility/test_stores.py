"""The replies that release 5df3df8 stored are still free, whatever a search now decides."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from support.released import run_search

STORES = Path(__file__).with_name("stores")
EXPECTED = json.loads((STORES / "expected.json").read_bytes())


def assert_replays(result):
    usage = result["report"]["usage"]
    assert result["report"]["finished"] and usage["cache_hits"] >= 10
    assert result["sent"] == usage["calls"]


@pytest.mark.parametrize("name", EXPECTED["finished"])
@pytest.mark.parametrize("state", EXPECTED)
def test_a_released_store_is_replayed(state, name, tmp_path):
    assert_replays(run_search(name, shutil.copy(STORES / f"{state}.db", tmp_path)))


def test_the_same_rows_are_replayed_from_postgresql(database, tmp_path):
    """Format 1 has the same tables in both databases."""
    store = shutil.copy(STORES / "interrupted.db", tmp_path)
    with closing(sqlite3.connect(store)) as source, psycopg.connect(database) as target:
        for statement in source.iterdump():
            target.execute(statement)
    assert_replays(run_search("few-shot", database))
