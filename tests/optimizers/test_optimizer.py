"""The optimizer is open to a user's proposers and settings, and to DSPy's own optimizers."""

from types import SimpleNamespace

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import LABELS, SIGNATURE, examples, kinds, learner


class Hints(sg.Proposer):
    """Tries each hint as the instruction of every role."""

    def __init__(self, hints):
        self.hints = hints

    def propose(self, study):
        means = {}
        for hint in self.hints:
            if not study.has_budget():
                break
            program = study.best.program.deepcopy()
            for role in program.predictors():
                role.signature = role.signature.with_instructions(hint)
            means[hint] = study.submit(program, f"the hint {hint!r}").mean
        return f"Best hint: {max(means, key=means.get)}"


def right_if(word):
    return lambda call: {"label": LABELS[int(call.last[-1])] if word in call.text else "red"}


def compiled(program, lm, calls=200, **options):
    optimizer = sg.Optimizer(sg.metrics.exact_match, budget=sg.Budget(calls=calls), **options)
    with dspy.context(lm=lm):
        optimizer.compile(program, trainset=examples())
    return optimizer


def test_a_users_proposer_gets_the_budget_resuming_and_a_section():
    hints, lm = [Hints(["Guess.", "Read the digit.", "Hurry."])], ScriptedModel(right_if("digit"))
    first = compiled(sg.ZeroShot(SIGNATURE), lm, 150, proposers=hints).report
    assert (first.after.mean, first.sections) == (1, {"Hints": "Best hint: Read the digit."})
    assert "Best hint" in str(first) and first.usage.calls == len(lm.calls) <= 150
    again = compiled(sg.ZeroShot(SIGNATURE), lm, 150, proposers=hints).report
    assert (again.chosen, again.usage.cache_hits) == (first.chosen, first.usage.calls)


def test_a_proposer_that_never_stops_is_held_to_the_budget():
    class Endless(sg.Proposer):
        def propose(self, study):
            for n in range(10**6):
                study.submit(sg.FewShot(SIGNATURE, instructions=f"Try {n}."), str(n))

    lm = ScriptedModel(right_if("digit"))
    assert compiled(sg.ZeroShot(SIGNATURE), lm, 80, proposers=[Endless()]).report.after.n > 5
    assert len(lm.calls) <= 80


class Inner(dspy.Module):
    def __init__(self):
        self.first, self.second = sg.Tunable(["a", "good"]), sg.Tunable(["b", "c", "luck"])
        self.predict = sg.ZeroShot(SIGNATURE)

    def forward(self, text):
        return self.predict(text=f"{self.first.value} {self.second.value} {text}")


class Outer(dspy.Module):
    def __init__(self):
        self.stages = [Inner()]

    def forward(self, text):
        return self.stages[0](text=text)


def test_tunables_are_searched_jointly_at_any_depth_and_saved(tmp_path):
    student, options = Outer(), [sg.proposers.OptionProposer()]
    optimizer = compiled(student, ScriptedModel(right_if("good luck")), 300, proposers=options)
    assert (optimizer.report.after.mean, student.stages[0].first.value) == (1, "a")
    sg.save(optimizer.best, file := tmp_path / "program.json")
    (inner,) = sg.load(file, into=Outer()).stages
    assert (inner.first.value, inner.second.value) == ("good", "luck")


def test_a_tunable_can_be_a_patterns_option():
    student = sg.FewShot(SIGNATURE, instructions=sg.Tunable(["Guess.", "Read the digit."]))
    optimizer = compiled(student, ScriptedModel(right_if("digit")))
    assert optimizer.report.after.mean == 1
    assert "digit" in optimizer.best.predict.signature.instructions


def test_by_default_every_proposer_that_applies_runs():
    report = compiled(sg.FewShot(SIGNATURE), ScriptedModel(learner)).report
    assert report.after.mean > report.before.mean


@pytest.mark.parametrize("proposers", [[], [Hints], "demos"])
def test_bad_proposers_are_refused(proposers):
    with pytest.raises(sg.InputError):
        sg.Optimizer(sg.metrics.exact_match, proposers=proposers)


def test_better_together_takes_our_optimizers():
    metric, budget = sg.metrics.exact_match, sg.Budget(calls=100)
    together = dspy.BetterTogether(
        metric=metric, d=sg.DemoSearch(metric, budget=budget), o=sg.Optimizer(metric, budget=budget)
    )
    student = sg.FewShot(SIGNATURE)
    student.set_lm(ScriptedModel(learner))
    program = together.compile(student, trainset=examples(), strategy="d -> o")
    assert program.predict.demos


def shop(log, **declared):
    def cancel_order(order: str) -> str:
        log.append(order)
        return "Cancelled."

    return sg.ReAct(SIGNATURE, tools=[sg.Tool(cancel_order, **declared)])


def answers_at_once(call):
    return {"thought": "Easy.", "action": {"label": "red"}}


def test_arguments_are_never_guessed_for_an_undeclared_tool(caplog):
    report = compiled(shop(log := []), ScriptedModel(answers_at_once), 60).report
    assert not log and "undeclared_tools" in kinds(report) and "read_only" in caplog.text


def test_a_tool_with_side_effects_is_refused_before_the_first_request():
    agent, lm = shop([], side_effects=True), ScriptedModel(answers_at_once)
    with pytest.raises(sg.InputError, match="allow_side_effects"):
        compiled(agent, lm)
    with dspy.context(lm=lm), pytest.raises(sg.InputError, match="allow_side_effects"):
        sg.evaluate(agent, examples(), metric=sg.metrics.exact_match)
    assert not lm.calls
    assert compiled(agent, lm, 60, allow_side_effects=True).report.finished


@pytest.mark.parametrize("are_test_data", [False, True])
def test_results_for_provided_values_become_demos_only_if_they_are_test_data(are_test_data):
    @sg.read_only
    def colour(text: str, user: sg.Provided[str]) -> str:
        return f"{user}: {LABELS[int(text[-1])]}"

    def script(call):
        if "alice" in call.last:
            label = next(each for each in LABELS if each in call.last)
            return {"thought": "So.", "action": {"label": label}}
        return {"thought": "Look.", "action": [{"tool": "colour", "args": {"text": call.last[-1]}}]}

    seen = []

    class Watching(sg.Proposer):
        def propose(self, study):
            seen.extend(study.evaluate(study.best.program, study.trainset[:2], mode="trace"))

    options = {"provided_are_test_data": are_test_data, "proposers": [Watching()]}
    with sg.provide(user="alice"):
        report = compiled(
            sg.ReAct(SIGNATURE, tools=[colour]), ScriptedModel(script), **options
        ).report
    assert any("alice" in str(each.demos) for each in seen) == are_test_data
    assert ("provided_values" in kinds(report)) != are_test_data


def test_a_tunable_can_be_assigned_to_an_option():
    student = sg.ReAct(SIGNATURE, tools=[sg.calculator])
    student.max_steps = sg.Tunable([3, 5])
    assert (student.max_steps, student.tunable_options) == (3, {"max_steps": (3, 5)})
    student.max_steps = 4
    assert not student.tunable_options


def test_a_candidate_that_differs_only_in_a_settings_object_is_run():
    class Configured(dspy.Module):
        def __init__(self):
            self.settings, self.predict = SimpleNamespace(word="none"), sg.ZeroShot(SIGNATURE)

        def forward(self, text):
            return self.predict(text=f"{self.settings.word} {text}")

    class Words(sg.Proposer):
        def propose(self, study):
            (program := study.best.program.deepcopy()).settings.word = "digit"
            study.submit(program, "digit")

    lm = ScriptedModel(right_if("digit"))
    assert compiled(Configured(), lm, 80, proposers=[Words()]).report.after.mean == 1
