"""Instructions are left to DSPy: its optimizers run on our patterns, and the results load."""

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import add
from support.tasks import ask

TASK = "question -> answer: int"
MAGIC = "Count with care."
EXAMPLES = [dspy.Example(question=f"Sum {n}?", answer=7).with_inputs("question") for n in range(6)]


def passes(inputs, prediction):
    return True


PATTERNS = {
    "few-shot": ({}, sg.FewShot),
    "react": ({"tools": [add]}, sg.ReAct),
    "rewoo": ({"tools": [add]}, sg.ReWOO),
    "self-refine": ({"evaluator": passes}, sg.SelfRefine),
    "reflexion": ({"evaluator": passes}, sg.Reflexion),
    "lats": ({"evaluator": passes}, sg.LATS),
    "self-discover": ({}, lambda task: sg.SelfDiscover(task, structure=["Add up"])),
}


def student(call):
    """Right for one question, and for all once it is told the magic words."""
    answer = 7 if MAGIC in call.messages[0][1] or "Sum 0?" in call.last else 0
    reply = call.valid_reply()
    holder = reply.get("action", reply)
    if "answer" in holder:
        holder["answer"] = answer
    return reply


def proposer(call):
    fields = {name: MAGIC for name, value in call.valid_reply().items() if isinstance(value, str)}
    return call.valid_reply(**fields) if call.outputs else f"```\n{MAGIC}\n```"


def bootstrap(program):
    optimizer = dspy.BootstrapFewShot(sg.metrics.exact_match, max_labeled_demos=0)
    return optimizer.compile(program, trainset=EXAMPLES)


def mipro(program):
    optimizer = dspy.MIPROv2(
        sg.metrics.exact_match,
        prompt_model=ScriptedModel(proposer),
        auto=None,
        num_candidates=2,
        num_threads=1,
    )
    options = {"program_aware_proposer": False, "data_aware_proposer": False, "minibatch": False}
    with dspy.context(adapter=sg.LeanAdapter()):
        return optimizer.compile(
            program, trainset=EXAMPLES[:3], valset=EXAMPLES[3:], num_trials=6, **options
        )


def gepa(program):
    def metric(gold, prediction, trace=None, pred_name=None, pred_trace=None):
        return float(sg.metrics.exact_match(gold, prediction))

    optimizer = dspy.GEPA(
        metric, reflection_lm=ScriptedModel(proposer), max_metric_calls=40, num_threads=1
    )
    return optimizer.compile(program, trainset=EXAMPLES[3:], valset=EXAMPLES[3:])


@pytest.mark.parametrize("optimize", [bootstrap, mipro, gepa])
@pytest.mark.parametrize("name", PATTERNS)
def test_it_tunes_and_the_result_loads(name, optimize, tmp_path):
    supplies, make = PATTERNS[name]
    with dspy.context(lm=ScriptedModel(student)):
        compiled = optimize(make(TASK, **supplies))
    sg.save(compiled, tmp_path / "p")
    sent = []
    for program in (compiled, sg.load(tmp_path / "p", **supplies)):
        out = ask(program, lm := ScriptedModel(student))
        sent.append([call.request for call in lm.calls])
    assert sent[0] == sent[1]
    if optimize is bootstrap:
        assert any("Sum 0?" in call.text for call in lm.calls)
    else:
        assert out.answer == 7
