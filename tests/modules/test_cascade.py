import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.sorting import LABELS, TASK, accuracy, compiled, guessing, knowing, rows, truth
from support.tasks import ask


def cascade(**options):
    cheap = sg.Classifier(TASK, demos=rows(60))
    cheap.set_lm(ScriptedModel(lambda call: "I can't."))
    return sg.Cascade(cheap, then=sg.ZeroShot(TASK), **options)


def test_the_strong_module_runs_only_for_the_unsure():
    program, lm = cascade(), ScriptedModel([{"label": "bird"}])
    sure, unsure = (ask(program, lm, text=text) for text in ("about mango", "qqq"))
    assert (sure.label, sure.run.usage.calls, sure.run.confidence > 0.8) == ("fruit", 0, True)
    assert (unsure.label, unsure.run.confidence, unsure.run.unsure) == ("bird", None, False)


def test_if_the_strong_one_gives_nothing_the_cheap_answer_is_marked_unsure():
    out = ask(cascade(threshold=1.01), ScriptedModel(lambda call: "No."), text="about mango")
    assert (out.label, out.run.unsure, out.run.stop_reason) == ("fruit", True, "bad_reply")


def test_agreement_is_the_confidence_of_self_consistency():
    cheap = sg.SelfConsistency(sg.ZeroShot("question -> answer: int"), samples=3)
    out = ask(cheap, ScriptedModel([{"answer": n} for n in (1, 2, 1)]))
    assert (out.run.probabilities, out.run.unsure) == ({1: 2 / 3, 2: 1 / 3}, True)
    program = sg.Cascade(cheap, then=dspy.Predict("question -> answer: int"))
    assert ask(program, ScriptedModel([{"answer": n} for n in (1, 2, 1, 7)])).answer == 7
    assert ask(program, ScriptedModel([{"answer": 1}] * 2)).answer == 1


def test_what_it_refuses():
    with pytest.raises(sg.InputError, match="must do the task"):
        sg.Cascade(TASK, then=sg.ZeroShot("text -> answer"))
    with pytest.raises(sg.InputError, match="gave no confidence"):
        ask(sg.Cascade(sg.ZeroShot(TASK), then=sg.ZeroShot(TASK)), ScriptedModel(), text="a")


def test_a_compile_finds_where_the_strong_one_is_needed_and_it_loads(tmp_path):
    cheap = sg.Classifier(TASK)
    cheap.set_lm(ScriptedModel(guessing))
    student = sg.Cascade(cheap, then=sg.ZeroShot(TASK))
    search = compiled(student, rows(200, plain=0.7), knowing, calls=600)
    assert len(search.best.module.predict.demos) == 200
    assert not search.best.module._compiled
    sg.save(search.best, file := tmp_path / "program.json")
    score, calls = accuracy(
        sg.load(file, allow_changes=True), rows(100, plain=0.7, first=1000), knowing
    )
    assert score > 0.95
    assert calls < 0.45


def test_min_accuracy_sets_the_threshold_over_self_consistency():
    def wavering(call):
        """Sure and right on even rows, and at random on the others."""
        number = int(call.last.split()[-1])
        drawn = truth(f"{len(cheap_lm.calls) + 5000}")
        return {"label": drawn if number % 2 else truth(call.last)}

    cheap = sg.SelfConsistency(sg.ZeroShot(TASK), samples=9)
    cheap.set_lm(cheap_lm := ScriptedModel(wavering))
    student = sg.Cascade(cheap, then=sg.ZeroShot(TASK))
    search = compiled(student, rows(160), knowing, calls=2500, min_accuracy=0.85, concurrency=1)
    assert 0.4 < search.best.threshold == search.report.promise.threshold <= 1
    assert not search.best.module.module.predict.demos


def test_a_cascade_of_modules_that_are_already_compiled_gets_a_threshold_from_all_spare_rows():
    def wavering(call):
        is_hard = int(call.last.split()[-1]) % 5 == 0
        return {"label": LABELS[len(cheap_lm.calls) % len(LABELS)] if is_hard else truth(call.last)}

    cheap, strong = sg.SelfConsistency(sg.ZeroShot(TASK)), sg.ZeroShot(TASK)
    cheap.set_lm(cheap_lm := ScriptedModel(wavering))
    cheap._compiled = strong._compiled = True
    student = sg.Cascade(cheap, then=strong, threshold=0)
    search = compiled(student, rows(100), knowing, calls=2000, concurrency=1)
    assert 0.4 < search.best.threshold <= 1
    assert len({call.last for call in cheap_lm.calls}) == 100


def test_a_threshold_that_rests_on_few_mistakes_is_said_to():
    cheap, strong = sg.SelfConsistency(sg.ZeroShot(TASK)), sg.ZeroShot(TASK)
    cheap._compiled = strong._compiled = True
    search = compiled(sg.Cascade(cheap, then=strong), rows(40), knowing, calls=1000)
    assert "got 0 of 30 rows wrong" in str(search.report)


@pytest.mark.parametrize("threshold", [None, 0, 0.1])
def test_an_input_unlike_the_training_rows_is_escalated(threshold):
    lm = ScriptedModel([{"label": "bird"}])
    text = "Two dogs run across a snowy field with a mango"
    assert ask(cascade(threshold=threshold), lm, text=text).label == "bird"


def promising(script, **options):
    cheap, strong = sg.Classifier(TASK), sg.ZeroShot(TASK)
    cheap.set_lm(ScriptedModel(lambda call: {"label": "fruit"}))
    student = sg.Cascade(cheap, then=strong)
    return compiled(student, rows(200, plain=0.5), script, calls=600, **options)


@pytest.mark.parametrize("script", [knowing, guessing])
def test_the_strong_modules_answers_are_certified_or_marked(script, tmp_path):
    search = promising(script, min_accuracy=0.85)
    assert (search.report.promise.then.threshold is not None) == (script is knowing)
    sg.save(search.best, file := tmp_path / "program.json")
    program, lm = sg.load(file, allow_changes=True), ScriptedModel(script)
    outs = [(ask(program, lm, text=row.text), row) for row in rows(80, plain=0.5, first=1000)]
    sure = [out.label == row.label for out, row in outs if not out.run.unsure]
    assert sum(sure) / len(sure) >= 0.85
    assert (len(sure) > 65) == (script is knowing)
    assert ask(program, lm, text="Two dogs run across a snowy field 1").run.unsure


def test_min_accuracy_is_kept_by_a_later_compile(tmp_path):
    sg.save(promising(guessing, min_accuracy=0.85).best.deepcopy(), file := tmp_path / "old.json")
    search = promising(guessing, start=sg.load(file, allow_changes=True))
    assert search.report.promise.accuracy == search.best.certificate["min_accuracy"] == 0.85
