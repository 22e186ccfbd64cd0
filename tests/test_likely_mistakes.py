"""A newcomer's likely mistake gets an error that says what to do."""

import pytest

import stratagem as sg

TASK = "text -> label"


def search():
    return sg.DemoSearch(sg.metrics.exact_match, storage=":memory:")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: sg.Classifier(TASK, embedder=sg.local_embedder), "Call local_embedder"),
        (lambda: sg.Classifier(TASK, embedder="MiniLM"), "such as local_embedder"),
        (lambda: sg.FewShot(TASK, nearest=2, embedder="MiniLM"), "such as local_embedder"),
        (lambda: sg.Reflexion(TASK, evaluator=sg.unit_tests), "Call unit_tests"),
        (lambda: sg.SelfRefine(TASK, evaluator=sg.oracle), "Call oracle"),
        (lambda: sg.DemoSearch(sg.metrics.judge), "Call judge"),
        (lambda: setattr(sg.ZeroShot(TASK), "budget", 2), r"such as Budget\(calls"),
        (lambda: sg.Classifier(TASK).batch(["a", "b"]), r"\[\{'text': ...\}\]"),
        (lambda: search().compile(sg.FewShot(TASK), trainset="rows.csv"), "read_examples"),
    ],
)
def test_the_error_says_what_to_do(mistake, advice):
    with pytest.raises(sg.InputError, match=advice):
        mistake()
