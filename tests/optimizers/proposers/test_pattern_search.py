import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, add, call
from support.tasks import LABELS, SIGNATURE, examples, kinds, learner

NAMES = [getattr(getattr(sg, each), "pattern_name", None) for each in sg.__all__]
BUILT_IN = [name for name in NAMES if name not in (None, "classifier")]  # It would win every time.


def search(script, student=SIGNATURE, calls=1500, patterns=BUILT_IN, **options):
    optimizer = sg.PatternSearch(
        sg.metrics.exact_match, budget=sg.Budget(calls=calls), patterns=patterns, **options
    )
    with dspy.context(lm=(lm := ScriptedModel(script))):
        optimizer.compile(student, trainset=examples())
    assert optimizer.report.usage.calls == len(lm.calls) <= calls
    return optimizer


def needs_the_tool(request):
    reply = request.valid_reply()
    if isinstance(reply.get("action"), dict) and "add" in request.messages[0][1]:
        kind = int(request.text.rpartition("of kind ")[2][0])
        used = request.last.startswith("Result")
        return reply | {"action": {"label": LABELS[kind]}} if used else act(call("add", a=1, b=2))
    return reply


def test_it_picks_the_pattern_that_the_task_needs_and_keeps_the_front(tmp_path):
    optimizer = search(needs_the_tool, tools=[add])
    assert isinstance(optimizer.best, sg.ReAct)
    assert optimizer.report.after.mean == 1
    cheap, *_, dear = optimizer.front
    assert dear.program is optimizer.best
    assert cheap.tokens < dear.tokens
    assert cheap.score.mean < dear.score.mean
    sg.save(cheap.program, tmp_path / "cheap")
    assert isinstance(sg.load(tmp_path / "cheap"), sg.FewShot)


def test_a_cap_on_calls_keeps_to_one_call_and_loading_tolerates_unused_tools(tmp_path):
    optimizer = search(needs_the_tool, tools=[add], max_calls_per_input=1)
    assert optimizer.report.calls_per_input == (1, 1)
    sg.save(optimizer.best, tmp_path / "p")
    assert isinstance(sg.load(tmp_path / "p", tools=[add]), sg.FewShot)


def test_survivors_get_demos():
    def script(request):
        return learner(request) if request.outputs == ["label"] else request.valid_reply()

    optimizer = search(script, patterns=["few-shot", "chain-of-thought", "self-discover"])
    assert isinstance(optimizer.best, sg.FewShot)
    assert optimizer.report.after.mean == 1


def test_users_patterns_race_too_and_one_that_crashes_is_left_out():
    class Lucky(sg.Pattern, name="lucky-for-a-test"):
        search_settings = ({"luck": 0}, {"luck": 1})

        def __init__(self, signature, *, luck=0, budget=None):
            super().__init__(signature, budget=budget)
            self.luck, self.guess = luck, sg.Role(self.signature, answers=True)

        async def solve(self, run):
            await run.ask(self.guess)
            return dspy.Prediction(label=LABELS[int(run.inputs["text"][-1]) * self.luck])

    class Broken(Lucky):
        async def solve(self, run):
            return 1 / 0

    optimizer = search(None, patterns=[Broken, "lucky-for-a-test"])
    assert optimizer.report.chosen.startswith("lucky-for-a-test (luck=1)")
    (note,) = (each for each in optimizer.report.notes if each.kind == "candidate_failed")
    assert note.startswith("Broken") and note.endswith("division by zero")
    assert Lucky in sg.proposers.PatternProposer()._classes()


def test_a_small_budget_says_what_was_not_tried():
    assert "no room to try" in str(search(None, calls=100).report)


@pytest.mark.parametrize("patterns", ["react", ["no-such"], [int]])
def test_bad_patterns_are_refused(patterns):
    with pytest.raises(sg.InputError):
        sg.PatternSearch(sg.metrics.exact_match, patterns=patterns)


@pytest.mark.parametrize("cap", [None, 1])
def test_a_perfect_program_gives_way_to_a_cheaper_one(cap):
    def right(request):
        return request.valid_reply(label=LABELS[int(request.last[-1])])

    student = sg.SelfConsistency(SIGNATURE)
    optimizer = search(right, student, 300, ["few-shot"], max_calls_per_input=cap)
    assert optimizer.report.calls_per_input == (3, 1)


def test_a_pattern_that_is_too_expensive_leaves_the_budget_to_the_others():
    class Dear(sg.SelfRefine):
        search_settings = ({"max_rounds": 30, "fixed_rounds": True},)

    report = search(None, calls=300, patterns=[Dear, "chain-of-thought"]).report
    assert "too_expensive" in kinds(report)
    assert not any("chain-of-thought." in note for note in report.notes)
    assert report.after.n == 15
