"""Programs that release b15305b compiled behave as they did under it, and keep their reports."""

import json
from pathlib import Path

import pytest

import stratagem as sg
from stratagem.optimizers.report import report_of
from support.released_programs import SUPPLIES, behaviour

FILES = sorted(Path(__file__).with_name("compiled").glob("*.json"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_it_answers_prompts_and_saves_as_under_the_release(file, tmp_path):
    program = sg.load(file, **SUPPLIES.get(file.stem, {}))
    assert behaviour(program) == json.loads(file.with_suffix(".expected").read_bytes())
    assert report_of(program).after.n
    sg.save(program, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == file.read_bytes()
