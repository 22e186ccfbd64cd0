import json

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.lm.adapter.fenced import FencedForm
from stratagem.testing import Reply, ScriptedModel
from support.tasks import ask

TASK = "task -> code: dspy.Code"


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nx = 1\n```",
        "Here it is:\r\n```\r\nx = 1\r\n```\r\nUse it so:\n```python\nprint(x)\n```",
        "<think>```python\nx = 0\n```</think>```py\nx = 1```",
        Reply("```python\nx = 1\n```\nThis code sets", cut_off=True),
        {"code": "x = 1"},
    ],
)
def test_the_first_block_is_the_code(reply):
    assert ask(sg.ZeroShot(TASK), ScriptedModel([reply]), task="Set x.").code.code == "x = 1"


def test_a_bare_definition_costs_no_repair():
    code = "import re\n\ndef f():\n    return 1"
    out = ask(sg.ZeroShot(TASK), ScriptedModel([f"{code}\n"]), task="Write f.")
    assert (out.code.code, out.run.usage.calls) == (code, 1)


@pytest.mark.parametrize(
    "reply",
    ["No idea.", "Sorry", *(Reply(text, cut_off=True) for text in ("```\nx =", "def f(): x"))],
)
def test_a_reply_without_a_whole_block_is_sent_back(reply):
    lm = ScriptedModel([reply, "```python\nx = 1\n```"])
    assert ask(sg.ZeroShot(TASK), lm, task="Set x.").code.code == "x = 1"
    assert "JSON" not in lm.calls[1].text


def test_reasoning_stands_before_the_block_in_demos_and_replies():
    program = sg.ChainOfThought(TASK)
    program.predict.demos = [{"task": "a", "reasoning": "So.", "code": "y = 2"}]
    out = ask(program, lm := ScriptedModel(["Thus.\n```python\nx = 1\n```"]), task="Set x.")
    assert (out.reasoning, out.code.code) == ("Thus.", "x = 1")
    assert lm.calls[0].messages[2].text == "So.\n```python\ny = 2\n```"


def test_code_among_other_outputs_stays_in_json():
    ask(sg.ZeroShot(f"{TASK}, lines: int"), lm := ScriptedModel(), task="Set x.")
    assert "Reply in JSON" in lm.calls[0].text


def test_a_program_that_was_saved_with_code_in_json_keeps_it_there(tmp_path):
    sg.save(sg.ZeroShot(TASK), file := tmp_path / "program.json")
    ask(sg.load(file), lm := ScriptedModel(), task="Set x.")
    assert "fenced block" in lm.calls[0].text
    saved = json.loads(file.read_text())
    del saved["roles"]["predict"]["signature"]["outputs"]["code"]["fenced"]
    file.write_text(json.dumps(saved))
    (from_dspy := sg.ZeroShot(TASK)).load_state(sg.load(file).dump_state())
    for program in (sg.load(file), sg.load(file, into=sg.ZeroShot(TASK)), from_dspy):
        ask(program, lm := ScriptedModel(), task="Set x.")
        assert "Reply in JSON" in lm.calls[0].text


@given(st.text("`\n x'").map(str.strip))
def test_what_is_written_is_read_back(code):
    form = FencedForm("code", None, "python")
    assert form.read(form.write({"code": code})) == {"code": code}


def test_dspys_own_predictor_is_left_as_it_was():
    with dspy.context(lm=(lm := ScriptedModel()), adapter=sg.LeanAdapter()):
        dspy.Predict(TASK)(task="Set x.")
    assert "Reply in JSON" in lm.calls[0].text
