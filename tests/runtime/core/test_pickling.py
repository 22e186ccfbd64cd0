"""Errors and run records cross to another process, as a process pool needs."""

import enum
import pickle
import subprocess
import sys

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.catalogue import PATTERNS, reply_to
from support.server import failure
from support.tasks import ask


def copied(value):
    return pickle.loads(pickle.dumps(value))


def raised(program, lm):
    with pytest.raises(sg.StratagemError) as caught:
        ask(program, lm)
    return caught.value


def assert_survives(error):
    copy = copied(error)
    assert (type(copy), str(copy)) == (type(error), str(error))
    assert repr(copy.run) == repr(error.run)
    assert getattr(copy, "reason", None) == getattr(error, "reason", None)


@pytest.mark.parametrize("name", PATTERNS)
def test_every_patterns_result_and_errors_can_be_pickled(name):
    entry = PATTERNS[name]
    out = ask(entry.make(), ScriptedModel(reply_to))
    assert (copied(out), repr(copied(out).run)) == (out, repr(out.run))
    assert_survives(raised(entry.make(), ScriptedModel(lambda call: "No idea.")))
    assert_survives(raised(entry.make(), ScriptedModel(lambda call: dspy.LMServerError("Down."))))
    assert_survives(raised(entry.make(budget=sg.Budget(tokens=0)), ScriptedModel()))


@pytest.mark.parametrize("kind", [sg.StratagemError, sg.InputError, sg.ModelError, sg.ReplyError])
def test_a_user_made_error_can_be_pickled(kind):
    assert_survives(kind("It went wrong."))


def test_a_servers_error_keeps_its_cause_and_status(server):
    server.reply = [failure(401, "No such key.")]
    error = copied(raised(sg.ZeroShot("question -> answer"), sg.connect("m", base_url=server.url)))
    assert (isinstance(error, dspy.LMAuthError), error.status) == (True, 401)


def test_a_loaded_programs_own_types_reach_a_fresh_process(tmp_path):
    class Size(enum.Enum):
        SMALL = "small"

    class Item(pydantic.BaseModel):
        size: Size

    class Order(dspy.Signature):
        question: str = dspy.InputField()
        item: Item = dspy.OutputField()

    sg.save(sg.ZeroShot(Order), file := tmp_path / "program.json")
    out = ask(sg.load(file), ScriptedModel())
    assert copied(out.run) == out.run
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).outputs['item'].size.value)"
    shown = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(out.run))
    assert shown.strip() == b"small"
