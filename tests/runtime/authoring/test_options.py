"""An option that is assigned to has the effect of the constructor's, and is saved."""

import inspect

import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import add
from support.catalogue import PATTERNS, TASK, is_42, reply_to
from support.tasks import ask

OTHER_VALUES = {
    "criteria": ["It is a number."],
    "critic": False,
    "descriptions": {"42": "The answer."},
    "extra_modules": {"guess": "Guess."},
    "feedback": "generic",
    "instructions": "Be brief.",
    "nearest": 2,
    "numeric": False,
    "role": "You count.",
    "thoughts": "optional",
    "threshold": 0.5,
    "vote_on": ["answer"],
}
NOT_SAVED_AS_SETTINGS = {"budget", "demos", "embedder", "evaluator", "memory", "structure", "tools"}
HOOKS = {"reset", "restore", "snapshot"}


def other_value(name, default):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(default, bool):
        return not default
    return default / 2 if isinstance(default, float) else default - 1


CHANGES = [
    pytest.param(pattern, name, other_value(name, each.default), id=f"{pattern}-{name}")
    for pattern, entry in PATTERNS.items()
    for name, each in inspect.signature(entry.pattern.__init__).parameters.items()
    if each.kind is each.KEYWORD_ONLY
    and name not in NOT_SAVED_AS_SETTINGS | HOOKS | {"then", "certificate", "last_lm"}
]


def saved(program, file):
    sg.save(program, file)
    return file.read_text("utf-8")


def prompts(program):
    ask(program, lm := ScriptedModel(reply_to))
    return sorted(repr(call.request) for call in lm.calls)


@pytest.mark.parametrize(("pattern", "name", "value"), CHANGES)
def test_every_option_of_every_pattern(pattern, name, value, tmp_path):
    entry, file = PATTERNS[pattern], tmp_path / "program.json"
    supplies = entry.supplies | ({"evaluator": is_42} if name == "critic" else {})
    changed, made_so = entry.make(**supplies), entry.make(**supplies, **{name: value})
    setattr(changed, name, value)
    assert saved(made_so, file) == saved(changed, file)
    loaded = sg.load(file, **supplies)
    assert saved(loaded, tmp_path / "again.json") == file.read_text("utf-8")
    assert prompts(changed) == prompts(loaded) == prompts(made_so)
    if name not in ("critic", "instructions", "role"):
        assert getattr(changed, name) == getattr(loaded, name) == value


def test_what_was_tuned_is_kept_and_a_copy_changes_alone():
    agent = sg.PlanAndExecute(TASK, tools=iter([add]))
    planner, lm = agent.planner, ScriptedModel()
    planner.lm, planner.demos = lm, [planner.demo({"question": "Sum?"}, plan=["Add."])]
    planner.signature = planner.signature.with_instructions("Tuned.")
    copied = agent.deepcopy()
    agent.max_steps = 2
    assert (agent.planner, planner.lm, len(planner.demos)) == (planner, lm, 1)
    assert planner.signature.instructions == "Tuned."
    assert (agent.settings()["max_steps"], copied.settings()["max_steps"]) == (2, 8)


def test_a_bad_value_is_refused_and_changes_nothing():
    agent = sg.ReAct(TASK, tools=[add])
    with pytest.raises(sg.InputError, match="max_steps"):
        agent.max_steps = 0
    assert agent.max_steps == agent.settings()["max_steps"] == 8


def test_an_inner_patterns_option_and_a_list_changed_in_place_are_saved(tmp_path):
    inner = sg.PlanAndExecute("question -> answer, why", tools=[add])
    voter = sg.SelfConsistency(inner)
    inner.executor.max_steps = 1
    voter.vote_on.remove("why")
    sg.save(voter, file := tmp_path / "program.json")
    loaded = sg.load(file, tools=[add])
    assert (loaded.module.executor.max_steps, loaded.vote_on) == (1, ["answer"])


def test_an_attribute_that_only_shares_an_options_name_is_left_as_it_is():
    class Doubling(sg.Pattern):
        def __init__(self, signature, *, rounds=2):
            super().__init__(signature)
            self.rounds = 2 * rounds

    pattern = Doubling(TASK)
    pattern.rounds = 6
    assert (pattern.rounds, pattern.settings()) == (6, {"rounds": 2})
