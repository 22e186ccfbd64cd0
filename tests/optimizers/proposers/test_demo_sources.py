"""Which demos a search comes by: from large sets, many labels, small windows and strict judges."""

import json
from typing import Literal

import dspy
import pytest

import stratagem as sg
from stratagem.data.labels import closed_set
from stratagem.data.splitting import split
from stratagem.testing import ScriptedModel
from support.tasks import LABELS, SIGNATURE, ask, examples, learner

PIXEL = "data:image/png;base64,iVBORw0KGgo"


def compiled(student, script, trainset, metric=sg.metrics.exact_match, calls=300, **more):
    search = sg.DemoSearch(metric, budget=sg.Budget(calls=calls))
    with dspy.context(lm=(lm := ScriptedModel(script))):
        return search.compile(student, trainset=trainset, **more), search.report, lm


def task_with(labels):
    return dspy.Signature("text -> label").with_updated_fields("label", Literal[tuple(labels)])


def rows_of(labels, count):
    named = [labels[number % len(labels)] for number in range(count)]
    return [
        dspy.Example(text=f"row {number} on {label}", label=label).with_inputs("text")
        for number, label in enumerate(named)
    ]


def knows_only_its_demos(call):
    label = call.last.split()[-1]
    shown = [json.loads(text)["label"] for role, text in call.messages if role == "assistant"]
    return {"label": label} if label in shown else call.valid_reply()


def test_the_nearest_demos_come_from_every_row():
    labels = [f"topic{number:02}" for number in range(40)]
    student = sg.FewShot(task_with(labels))
    program, report, _ = compiled(student, knows_only_its_demos, rows_of(labels, 800), calls=80)
    assert (report.examples["demos"], len(program.predict.demos)) == (600, 800)


def test_a_large_set_goes_mostly_to_the_demos():
    parts = split(examples(9000), seed=0)
    assert (len(parts.train), len(parts.validation), len(parts.test)) == (7900, 600, 500)


@pytest.mark.parametrize("count", [101, 3000])
def test_many_labels_are_a_closed_set(count):
    assert len(closed_set([f"label {number}" for number in range(count)] * 2)) == count


def test_declared_labels_are_labels_however_rare():
    labels = [f"topic{number:02}" for number in range(77)]
    rows = rows_of(labels[:10] * 13 + labels, 200)
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=40))
    with dspy.context(lm=ScriptedModel(knows_only_its_demos)):
        search.compile(sg.FewShot(task_with(labels)), trainset=rows)
    assert search._findings.label_of.names == ["label"]
    pool = split(rows, seed=0, declared={"label"}).train
    assert all(5 <= sum(row.label == label for row in pool) <= 7 for label in labels[:10])


def test_a_new_label_gets_demos_beside_200_old_ones():
    old = sg.FewShot(task_with(["old", "older"]), demos=rows_of(["old", "older"], 200), nearest=4)
    labels = ["old", "older", "new"]
    student, rows = sg.FewShot(task_with(labels)), rows_of(labels, 300)[240:]
    program, report, _ = compiled(student, knows_only_its_demos, rows, start=old)
    assert {demo.label for demo in program.predict.demos} == set(labels)
    assert report.after.mean == 1


def test_it_learns_the_size_that_fits_the_window():
    def small_window(call):
        is_too_long = len(call.messages) > 2 + 2 * 4
        return dspy.ContextWindowExceededError() if is_too_long else learner(call)

    program, report, lm = compiled(sg.FewShot(SIGNATURE), small_window, examples())
    assert sum(len(call.messages) > 10 for call in lm.calls) <= 4
    assert {demo.label for demo in program.predict.demos} == set(LABELS)
    assert report.after.mean == 1


def test_the_best_runs_serve_under_a_judge_that_is_never_satisfied():
    def judge(example, prediction):
        return 0.6 if example.label == prediction.label else 0.1

    def guesses_some(call):
        number = int(call.last.split()[1])
        is_right = number % 2 == 0 or len(call.messages) > 2
        return call.valid_reply(label=LABELS[(number + (not is_right)) % 3])

    program, report, _ = compiled(sg.ChainOfThought(SIGNATURE), guesses_some, examples(), judge)
    (role,) = program.predictors()
    assert role.demos
    assert all(demo.label == LABELS[int(demo.text[-1])] for demo in role.demos)
    assert report.after.mean == pytest.approx(0.6)


@pytest.mark.parametrize(
    "kind, make",
    [
        (dspy.Image, lambda n: dspy.Image(f"{PIXEL}{n:05}")),
        (list[dspy.Image], lambda n: [dspy.Image(f"{PIXEL}{n:05}"), dspy.Image(f"{PIXEL}A")]),
        (dspy.Audio, lambda n: dspy.Audio(data=f"{n:04}", audio_format="wav")),
        (dspy.File, lambda n: dspy.File.from_bytes(b"%d" % n, "a.pdf", "application/pdf")),
    ],
)
def test_a_program_compiled_on_media_is_saved(kind, make, tmp_path):
    task = dspy.Signature("item -> label").with_updated_fields("item", kind)
    rows = [dspy.Example(item=make(n), label="cat").with_inputs("item") for n in range(20)]

    def needs_a_demo(call):
        return {"label": "cat" if len(call.messages) > 2 else "dog"}

    program, _, _ = compiled(sg.FewShot(task), needs_a_demo, rows, calls=60)
    assert program.predict.demos
    sg.save(program, tmp_path / "program.json")
    lm = ScriptedModel(needs_a_demo)
    for each in (program, sg.load(tmp_path / "program.json")):
        ask(each, lm, item=make(99))
    assert lm.calls[0].request == lm.calls[1].request


def test_media_that_cannot_be_saved_are_refused_before_any_call():
    class Film(dspy.Type):
        url: str

        def format(self):
            return [{"type": "video_url", "video_url": {"url": self.url}}]

    task = dspy.Signature("item -> label").with_updated_fields("item", Film)
    rows = [dspy.Example(item=Film(url=f"{n}"), label="cat").with_inputs("item") for n in range(20)]
    with dspy.context(lm=(lm := ScriptedModel())), pytest.raises(sg.InputError, match="Film"):
        sg.DemoSearch(sg.metrics.exact_match).compile(sg.FewShot(task), trainset=rows)
    assert lm.calls == []
