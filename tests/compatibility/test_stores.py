"""Searches that release 5df3df8 stored go on as they would have, and pay for nothing twice."""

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


def assert_as_released(result, released):
    assert result["sent"] == released["sent"]
    assert result["demos"] == released["demos"]
    assert {key: result["report"][key] for key in released["report"]} == released["report"]


@pytest.mark.parametrize("name", EXPECTED["finished"])
@pytest.mark.parametrize("state", EXPECTED)
def test_a_released_store_goes_on(state, name, tmp_path):
    store = shutil.copy(STORES / f"{state}.db", tmp_path)
    result = run_search(name, store)
    assert_as_released(result, EXPECTED[state][name])
    assert result["sent"] < result["report"]["usage"]["calls"]


def test_the_same_rows_go_on_in_postgresql(database, tmp_path):
    """Format 1 has the same tables in both databases."""
    store = shutil.copy(STORES / "interrupted.db", tmp_path)
    with closing(sqlite3.connect(store)) as source, psycopg.connect(database) as target:
        for statement in source.iterdump():
            target.execute(statement)
    assert_as_released(run_search("few-shot", database), EXPECTED["interrupted"]["few-shot"])
