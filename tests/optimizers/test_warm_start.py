"""`compile(..., start=old)` keeps the instructions that `old` was tuned to."""

import itertools
import json

import dspy
import pytest

import stratagem as sg
from stratagem.data.splitting import split
from stratagem.optimizers.warm_start import with_corrections
from stratagem.testing import ScriptedModel
from support.tasks import LABELS, SIGNATURE, examples, learner

TASK = dspy.Signature(SIGNATURE, "Name the colour.")


def tuned(program):
    for role in program.predictors():
        role.signature = role.signature.with_instructions("Tuned.")
    return program


def instructions_after(student, start):
    lm = ScriptedModel(lambda call: call.valid_reply(label=LABELS[int(call.last[-1])]))
    with dspy.context(lm=lm):
        search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=40))
        program = search.compile(student, trainset=examples(20), start=start)
    (role,) = program.predictors()
    assert all(role.signature.instructions in call.text for call in lm.calls)
    return role.signature.instructions


@pytest.mark.parametrize("kind", [sg.FewShot, sg.ChainOfThought])
@pytest.mark.parametrize("task", [TASK, SIGNATURE])
def test_from_a_loaded_pattern(kind, task, tmp_path):
    sg.save(tuned(kind(TASK)), file := tmp_path / "old.json")
    assert instructions_after(kind(task), sg.load(file)) == "Tuned."


def test_from_a_plain_predictor():
    with dspy.context(adapter=sg.LeanAdapter()):
        assert instructions_after(dspy.Predict(TASK), tuned(dspy.Predict(TASK))) == "Tuned."


def test_instructions_that_the_user_has_rewritten_since_win(caplog):
    student = sg.FewShot(TASK.with_instructions("Name the paint."))
    assert instructions_after(student, tuned(sg.FewShot(TASK))) == "Name the paint."
    assert "its tuned ones are left out" in caplog.text


def test_rows_of_only_a_new_label_keep_the_old_ones_and_check_them():
    old = sg.FewShot(SIGNATURE, demos=examples(30), nearest=4)
    task = SIGNATURE.replace("'blue'", "'blue', 'grey'")
    new = [
        dspy.Example(text=f"thing {n} of kind 3", label="grey").with_inputs("text")
        for n in range(20)
    ]
    search = sg.DemoSearch(sg.metrics.exact_match)
    with dspy.context(lm=ScriptedModel(learner)):
        program = search.compile(sg.FewShot(task), trainset=new, start=old)
        answers = [program(text=f"another of kind {kind}").label for kind in range(4)]
    assert answers == [*LABELS, "grey"]
    assert search.report.after.n > 5  # The new label has only five rows there.


def test_a_new_row_corrects_a_demo():
    old, correction = sg.FewShot(SIGNATURE, demos=examples(6)), examples(1)[0].copy(label="blue")
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=60))
    with dspy.context(lm=(lm := ScriptedModel(learner))):
        search.compile(sg.FewShot(SIGNATURE), trainset=[*examples(30), correction], start=old)
    shown = [pair for call in lm.calls for pair in itertools.pairwise(call.messages)]
    assert {json.loads(b.text)["label"] for a, b in shown if a.text == correction.text} == {"blue"}
    assert old.predict.demos[0].label == "red"


def test_a_demo_that_reasoned_its_way_to_the_old_label_is_removed():
    program, rows = sg.ChainOfThought(SIGNATURE), examples(30)
    (role,) = program.predictors()
    role.demos = [row.copy(reasoning="So it is.") for row in rows[:2]]
    parts = split([*rows, rows[0].copy(label="blue")], seed=0, shown=role.demos)
    notes = with_corrections(parts, program).notes
    assert [demo.text for demo in role.demos] == [rows[1].text]
    assert any(note.kind == "corrections" and rows[0].text in note for note in notes)
