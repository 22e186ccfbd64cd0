from typing import Literal

import dspy
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stratagem as sg
from stratagem.optimizers.fingerprints import program_fingerprint
from stratagem.runtime.lm.adapter.partial import PartialReply
from stratagem.runtime.lm.adapter.reply import form_of
from stratagem.testing import Reply, ScriptedModel


class Point(pydantic.BaseModel):
    x: int


def in_text(program):
    (getattr(program, "solver", None) or program.predict).reply_form = "text"
    return program


def thinker(kind=str):
    fields = {"question": (str, dspy.InputField()), "answer": (kind, dspy.OutputField())}
    return in_text(sg.ChainOfThought(dspy.make_signature(fields)))


def ask(program, *replies):
    with dspy.context(lm=(lm := ScriptedModel(replies or None))):
        return program(question="Why?"), lm.calls


@pytest.mark.parametrize(
    ("kind", "ending", "answer"),
    [
        (int, "answer: 51", 51),
        (float, "**Final Answer:** $1,200.50.", 1200.5),
        (bool, "### Answer\nTrue", True),
        (str, "answer\N{FULLWIDTH COLON}北京", "北京"),
        (str, "answer: 007", "007"),
        (str, "answer: One line.\nAnother.", "One line.\nAnother."),
        (str | None, "answer: null", None),
        (Literal["Yes", "No"], "Answer: **no**", "No"),
        (Literal["(A)", "(B)"], "Answer: (B) Paris", "(B)"),
        (Literal["1", "2"], "answer: 2", "2"),
        (list[Point], 'answer: [\n{"x": 1}]', [Point(x=1)]),
    ],
)
def test_the_answer_is_typed_and_the_rest_is_reasoning(kind, ending, answer):
    out, (call,) = ask(thinker(kind), f"First this.\nThen that.\n\n{ending}")
    assert (out.reasoning, out.answer) == ("First this.\nThen that.", answer)
    assert call.request.config.response_format is None


@pytest.mark.parametrize("ending", ["", "\nanswer: 1/2", "\nanswer: 5 million", "\nanswer: 1,2"])
def test_a_repair_keeps_the_reasoning_and_asks_only_for_the_answer(ending):
    out, (first, second) = ask(thinker(int), f"It is 3.{ending}", {"answer": 3})
    assert (out.reasoning, out.answer) == ("It is 3.", 3)
    assert second.outputs == ["answer"]
    assert second.messages[:-2] == first.messages


def test_a_truncated_reply_is_asked_for_again_and_repairs_end():
    out, _ = ask(thinker(int), Reply("Long.\nanswer: 1", cut_off=True), "Short.\nanswer: 12")
    assert (out.reasoning, out.answer) == ("Short.", 12)
    with pytest.raises(sg.ReplyError):
        ask(thinker(int), "Hm.", "Hm.", "Hm.")


TRICKY = st.lists(st.sampled_from(["answer:", "\n", '"', " ", "null", "**", "a", "{", "1"]))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TRICKY.map("".join), TRICKY.map("".join))
def test_a_demo_reads_back_whatever_its_text(reasoning, answer):
    form = form_of(THINKER.predict.signature)
    values = {"reasoning": reasoning.strip(), "answer": answer}
    assert form.read(form.text.write(values)) == values


THINKER = thinker()


def test_text_outputs_are_streamed_as_they_come():
    reply = PartialReply(form_of(THINKER.predict.signature))
    assert reply.feed("So it\nan") == {"reasoning": "So it"}
    assert reply.feed("d so.\n**Answer:** Par") == {"reasoning": "\nand so.", "answer": "Par"}
    assert reply.feed("is") == {"answer": "is"}


def test_a_plan_and_a_structure_are_read_from_their_headings():
    reply = "Variables:\n- a is 1\n**Plan:**\n1. Add\n2. Check\nworking: 1 + 1\nanswer: 2"
    out, _ = ask(in_text(sg.PlanAndSolve("question -> answer: int")), reply)
    assert (out.variables, out.plan, out.working) == (["a is 1"], ["Add", "Check"], "1 + 1")
    solver = in_text(sg.SelfDiscover("question -> answer", structure=["List", "Sort", "Pick"]))
    out, _ = ask(solver, "Step 1: List\n1. b\n2. a\n**Step 2:** a, b\nanswer: a")
    assert out.reasoning == {"List": "1. b\n2. a", "Sort": "a, b", "Pick": ""}


def test_the_form_is_saved_and_shapes_the_demos_and_the_fingerprint(tmp_path):
    program = sg.ChainOfThought("question -> answer: int")
    program.predict.demos = [dspy.Example(question="1 + 1?", reasoning="Add.", answer="2")]
    fingerprint, (_, (in_json,)) = program_fingerprint(program), ask(program)
    _, (call,) = ask(in_text(program))
    assert call.messages[2].text == "Add.\nAnswer: 2"
    assert program_fingerprint(program) != fingerprint
    sg.save(program, tmp_path / "p")
    (restored := sg.ChainOfThought("question -> answer: int")).load_state(program.dump_state())
    for copy in (sg.load(tmp_path / "p"), restored, program.deepcopy()):
        assert ask(copy)[1][0].request == call.request
    program.predict.reply_form = "json"
    assert ask(program)[1][0].request == in_json.request


def test_changing_an_option_keeps_the_form():
    program = in_text(sg.PlanAndSolve("question -> answer"))
    program.plus = False
    assert program.predict.reply_form == "text"


def test_only_a_role_that_reasons_before_its_answers_supports_it():
    task = dspy.Signature("question -> answer")
    assert "text" in sg.Role(task, dspy.Signature("draft -> why, score: int")).reply_forms
    assert "text" in sg.ZeroShot("question -> reasoning, answer").predict.reply_forms
    for role in (
        sg.ZeroShot("text -> name, city").predict,
        sg.ReAct(task, tools=[sg.calculator]).act,
    ):
        assert role.reply_forms == ("json",)
        with pytest.raises(sg.InputError):
            role.reply_form = "text"


def test_the_label_may_follow_the_last_sentence():
    out, _ = ask(thinker(int), "So 4 - 3 = 1. Answer: 1")
    assert (out.reasoning, out.answer) == ("So 4 - 3 = 1.", 1)
