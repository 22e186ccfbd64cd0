"""Files of format 1, one for each pattern, must load for good and send the same prompts."""

import json
from pathlib import Path

import jsonschema
import pytest

import stratagem as sg
from stratagem.artifact.format import json_schema
from stratagem.testing import ScriptedModel
from support.catalogue import PATTERNS, reply_to
from support.tasks import ask

GOLDEN = Path(__file__).with_name("artifacts")
SCHEMA = Path(__file__).parents[2] / "docs" / "artifact.schema.json"


def test_the_published_schema_is_current():
    assert SCHEMA.read_text("utf-8") == json_schema(), "Run `make schema`."


def test_every_pattern_has_a_file():
    named = {getattr(getattr(sg, name), "pattern_name", None) for name in sg.__all__} - {None}
    assert named - {"rag"} == set(PATTERNS) == {file.stem for file in GOLDEN.glob("*.json")}


@pytest.mark.parametrize("name", PATTERNS)
def test_it_loads_whole(name, tmp_path):
    file = GOLDEN / f"{name}.json"
    jsonschema.validate(json.loads(file.read_bytes()), json.loads(SCHEMA.read_bytes()))
    program = sg.load(file, **PATTERNS[name].supplies)
    lm = ScriptedModel(reply_to)
    assert ask(program, lm, question="六乘七？").answer == 42
    prompts = "\n\n".join(dict.fromkeys(call.text for call in lm.calls))
    assert prompts + "\n" == file.with_suffix(".txt").read_text("utf-8")
    sg.save(program, tmp_path / "again.json")
    again, original = (json.loads(each.read_bytes()) for each in (tmp_path / "again.json", file))
    assert without_new_keys(again, original) == original


def without_new_keys(new, old):
    """A later release may write settings that an earlier one left at their defaults."""
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return new
    return {key: without_new_keys(value, old[key]) for key, value in new.items() if key in old}
