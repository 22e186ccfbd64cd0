import runpy
from pathlib import Path

from stratagem.data import atlas
from stratagem.testing import ScriptedModel

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_atlas(capsys):
    plans = {worked.inputs["question"]: worked.plan.steps for worked in atlas().solutions}
    lm = ScriptedModel(lambda call: call.valid_reply(plan=plans.get(call.last)))
    runpy.run_path(EXAMPLES / "atlas.py")["main"](lm)
    assert f"-> {atlas().examples[15].answer}\n  answer" in capsys.readouterr().out
