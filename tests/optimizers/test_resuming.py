"""A search that is stopped in any way resumes, and repeats only a few requests as a check."""

import itertools
import sqlite3

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call
from support.tasks import LABELS, SIGNATURE, examples, kinds, noisy

CHECKS = 3  # Replayed runs that are made again, to notice a changed model.


def findings(optimizer):
    return optimizer.report.model_dump(exclude={"usage"})


def search(lm, calls=200, metric=sg.metrics.exact_match, student=None, data=None, **options):
    optimizer = sg.DemoSearch(metric, budget=sg.Budget(calls=calls), **options)
    with dspy.context(lm=lm):
        optimizer.compile(student or sg.FewShot(SIGNATURE), trainset=data or examples())
    return optimizer


def test_a_finished_search_is_replayed_and_says_so():
    first = search(lm := ScriptedModel(noisy))
    paid, second = len(lm.calls), search(lm)
    assert len(lm.calls) - paid == second.report.usage.calls == CHECKS
    assert second.report.usage.cache_hits == paid
    assert findings(first) == findings(second)
    assert first.best.predict.demos == second.best.predict.demos


def test_it_resumes_after_an_outage_within_the_same_budget():
    count, answered = itertools.count(), []

    def flaky(call):
        if 90 <= next(count) < 95:
            return dspy.LMServerError("Down.")
        answered.append(call.text)
        return noisy(call)

    optimizer = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=200), concurrency=1)
    with dspy.context(lm=(lm := ScriptedModel(flaky))):
        with pytest.raises(sg.ModelError):
            optimizer.compile(sg.FewShot(SIGNATURE), trainset=examples())
        assert not optimizer.report.finished
        assert optimizer.report.after is None
        optimizer.compile(sg.FewShot(SIGNATURE), trainset=examples())
    assert len(answered) - len(set(answered)) <= CHECKS
    assert len(lm.calls) <= optimizer.report.usage.calls <= 200
    assert optimizer.report.after.n == 15


@pytest.mark.parametrize("raised", [70, 150, 400])
def test_a_raised_budget_resumes_and_is_the_total(raised):
    first = search(lm := ScriptedModel(noisy), calls=60)
    second = search(lm, calls=raised)
    assert (
        first.report.usage.calls + second.report.usage.calls == len(lm.calls) <= raised + 2 * CHECKS
    )
    assert len(lm.calls) - len({call.text for call in lm.calls}) <= 2 * CHECKS
    assert second.report.after.n >= first.report.after.n


def test_raising_it_again_and_again_loses_nothing():
    lm, data, candidates = ScriptedModel(noisy), examples(120), []
    for calls in (100, 120, 150, 300):
        report = search(lm, calls, data=data).report
        assert report.chosen != "the baseline"
        assert report.after.n >= 13 and not report.after.missing
        candidates.append(report.candidates)
    assert candidates == sorted(candidates) != candidates[:1] * 4
    paid = len(lm.calls)
    assert (search(lm, 300, data=data).report.after, len(lm.calls)) == (report.after, paid + CHECKS)


def test_an_edited_module_has_a_budget_of_its_own():
    class Mine(dspy.Module):
        def __init__(self, prefix):
            self.prefix, self.inner = prefix, sg.FewShot(SIGNATURE)

        def forward(self, text):
            return self.inner(text=self.prefix + text)

    lm = ScriptedModel(noisy)
    assert all(search(lm, 50, student=Mine(prefix)).report.after for prefix in "ab")


def test_a_changed_metric_scores_anew_even_if_its_code_is_the_same():
    wanted = {"equal": True}

    def metric(example, prediction):
        return (example.label == prediction.label) == wanted["equal"]

    lm = ScriptedModel(lambda call: {"label": LABELS[int(call.last[-1])]})
    assert search(lm, metric=metric).report.before.mean == 1
    wanted["equal"] = False
    assert search(lm, metric=metric).report.before.mean == 0


def test_changed_labels_and_another_model_reuse_no_score():
    lm = ScriptedModel(lambda call: {"label": LABELS[int(call.last[-1])]})
    assert search(lm).report.before.mean == 1
    shifted = [e.copy(label=LABELS[int(e.text[-1]) - 1]).with_inputs("text") for e in examples()]
    assert search(lm, data=shifted).report.before.mean == 0
    assert search(ScriptedModel(lambda call: {"label": "red"})).report.before.mean < 0.5


def test_another_server_or_option_is_another_model(server):
    server.reply = [{"label": "red"}]
    for options, paid in (
        ({}, True),
        ({}, False),
        ({"top_p": 0.5}, True),
        ({"extra_body": {"a": 1}}, True),
    ):
        server.bodies.clear()
        search(sg.connect("m", base_url=server.url, api_key="a-secret-key", **options), calls=30)
        assert (len(server.bodies) > CHECKS) == paid


def test_a_programs_own_limit_binds_in_a_replay():
    def loops(request):
        turn = act(call("add", a=len(request.messages), b=1))
        return turn if "action" in request.outputs else {"label": "red"}

    student = sg.ReAct(SIGNATURE, tools=[add], budget=sg.Budget(calls=3))
    first = search(lm := ScriptedModel(loops), student=student)
    paid = len(lm.calls)
    assert findings(search(lm, student=student)) == findings(first)
    assert (len(lm.calls), first.report.calls_per_input[0]) == (paid + 3 * CHECKS, 3)


def test_an_enclosing_budget_sees_what_is_paid():
    with sg.Budget(calls=80) as spent:
        optimizer = search(lm := ScriptedModel(noisy))
    assert spent.usage.calls == len(lm.calls) <= 80
    assert optimizer.report.after.n == optimizer.report.examples["test"] > 10


def test_bad_storage_is_named_and_left_whole(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database, but it matters to somebody.")
    with sqlite3.connect(newer := tmp_path / "newer.db") as database:
        database.execute("CREATE TABLE stratagem_format AS SELECT 99 AS format")
    for storage, cause in (
        (notes, "not a database"),
        (newer, "Upgrade"),
        (tmp_path / "no" / "such.db", "Can't write"),
        ("mysql://me:hunter22@127.0.0.1/x", "postgresql://"),
    ):
        with pytest.raises(sg.InputError, match=cause) as caught:
            search(ScriptedModel([]), storage=storage)
        assert "hunter22" not in str(caught.value)
    assert notes.read_text().endswith("somebody.")


def test_another_embedder_is_another_search(tmp_path):
    class Model:
        def __init__(self, weights):
            self.weights = weights

        def encode(self, texts):
            return [[weight * int(text[-1]) + 1 for weight in self.weights] for text in texts]

    lm, store = ScriptedModel(noisy), tmp_path / "store.db"
    for weights, searches in (([1, 2], 1), ([1, 2], 1), ([5, 0], 2)):
        embedder = dspy.Embedder(Model(weights).encode, caching=False)
        search(lm, 30, student=sg.FewShot(SIGNATURE, nearest=2, embedder=embedder), storage=store)
        with sqlite3.connect(store) as database:
            assert len(database.execute("SELECT * FROM stratagem_spending").fetchall()) == searches


def test_a_model_that_was_swapped_behind_its_name_is_noticed():
    is_broken = False
    lm = ScriptedModel(lambda call: {"label": LABELS[int(call.last[-1]) - is_broken]})
    assert search(lm).report.after.mean == 1
    is_broken = True
    report = search(lm).report
    assert report.after.mean == 0 and "model_changed" in kinds(report)


def test_a_finished_search_leaves_a_later_one_its_whole_budget():
    suffix = [""]

    class Changing(dspy.Module):
        def __init__(self):
            self.inner = sg.FewShot(SIGNATURE)

        def forward(self, text):
            return self.inner(text=suffix[0] + text)

    first = search(lm := ScriptedModel(noisy), 60, student=Changing()).report
    suffix[0] = "Now: "
    second = search(lm, 60, student=Changing()).report
    assert second.after.n == first.after.n and second.usage.calls > 40
