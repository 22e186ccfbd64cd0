"""A newcomer's likely mistake gets an error that says what to do."""

import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask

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


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: sg.ReAct(TASK, tools=[sg.calculator], max_iters=3), "Use max_steps="),
        (lambda: sg.ReAct(TASK, [sg.calculator]), "by name: tools="),
        (lambda: sg.Optimizer(sg.metrics.exact_match, auto="light"), "Use budget="),
        (lambda: sg.DemoSearch(sg.metrics.exact_match, max_labeled_demos=4), "Use max_demos="),
        (lambda: sg.evaluate(None, [], metric=None, num_threads=2), "Use concurrency="),
        (lambda: search().compile(TASK, unlabeled=[]), "Use unlabelled="),
        (lambda: range(sg.Tunable([1, 2])), r"`\.value`"),
    ],
)
def test_a_wrong_argument_is_told_its_place(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake()


@pytest.mark.parametrize("use", [lambda reply: reply, lambda reply: reply.label])
def test_a_missing_await_is_named(use):
    class Forgetful(sg.Pattern):
        def __init__(self, signature):
            super().__init__(signature)
            self.writer = sg.Role(self.signature, answers=True)

        async def solve(self, run):
            return use(run.ask(self.writer))

    with pytest.raises(sg.InputError, match="lacks an `await` before its call of ask"):
        ask(Forgetful(TASK), ScriptedModel(), text="Hello.")
