import dspy

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish


def test_all_of_a_runs_state_travels_under_one_key():
    def look() -> str:
        seen.extend(dspy.settings.config.keys() - outside)
        return "Seen."

    seen, outside = [], set(dspy.settings.config)
    agent = sg.Reflexion("question -> answer", tools=[look], evaluator=lambda inputs, out: True)
    with dspy.context(lm=ScriptedModel([act(call("look")), finish("Yes")])), sg.Budget(calls=5):
        list(sg.watch(agent, question="Why?"))
    assert seen == ["stratagem"]
