import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

import stratagem as sg
from stratagem.signatures import REASONING_MODULES
from stratagem.testing import Reply, ScriptedModel
from support.tasks import ask

TASK = "question -> answer"
STEPS = ("已知条件", "What follows")


def replies(request):
    reply = request.valid_reply()
    return Reply({"steps": STEPS}, seconds=0.02) if "steps" in reply else reply


def test_there_are_39_modules():
    assert len(REASONING_MODULES) == len(set(REASONING_MODULES.values())) == 39


def test_100_inputs_at_once_take_103_calls_and_none_sees_another():
    program, lm = sg.SelfDiscover(TASK), ScriptedModel(replies)

    async def ten(tens):
        with dspy.context(lm=lm):
            return await asyncio.gather(*(program.acall(question=f"Q{tens}{n}") for n in range(10)))

    with ThreadPoolExecutor(10) as threads:
        outs = [
            out for some in threads.map(lambda t: asyncio.run(ten(t)), range(10)) for out in some
        ]
    assert len(lm.calls) == sum(out.run.usage.calls for out in outs) == 103
    assert [each.text.count("Q") for each in lm.calls] == [0] * 3 + [1] * 100
    assert {tuple(out.reasoning) for out in outs} == {STEPS}


def test_a_blocking_call_does_not_starve_the_discovery_on_its_own_loop():
    program = sg.SelfDiscover(TASK)

    async def both():
        first = asyncio.create_task(program.acall(question="One?"))
        await asyncio.sleep(0.005)
        return program(question="Two?"), await first

    with dspy.context(lm=(lm := ScriptedModel(replies))):
        asyncio.run(both())
    assert len(lm.calls) == 5


def test_a_failed_discovery_is_tried_again():
    program = sg.SelfDiscover(TASK)
    with pytest.raises(sg.ModelError):
        ask(program, ScriptedModel([dspy.LMServerError("Down.")]))
    assert ask(program, ScriptedModel(replies)).run.usage.calls == 4


def test_discovery_sees_examples_without_answers_on_its_own_model():
    program = sg.SelfDiscover(TASK, extra_modules={"draw it": "Sketch the scene."})
    strong = ScriptedModel(
        [
            {"modules": ["nonsense"]},
            {"modules": ["draw it"]},
            {"advice": ["Sketch."]},
            {"steps": STEPS},
        ]
    )
    program.discovery.set_lm(strong)
    structure = program.discover([dspy.Example(question="Which bird?", answer="The quail.")])
    assert (structure.modules, structure.steps) == (("draw it",), STEPS)
    assert all("Which bird?" in each.text for each in strong.calls[:3])
    assert not any("quail" in each.text for each in strong.calls)
    assert "Sketch the scene." in strong.calls[2].last
    assert ask(program, ScriptedModel()).run.usage.calls == 1


def test_the_structure_can_be_edited_in_the_file(tmp_path):
    sg.save(sg.SelfDiscover(TASK, structure=STEPS), file := tmp_path / "p.json")
    assert file.read_text("utf-8").count(STEPS[0]) == 1
    data = json.loads(file.read_bytes())
    data["state"]["discovered"]["steps"].append("Check")
    file.write_text(json.dumps(data))
    assert list(ask(sg.load(file), ScriptedModel()).reasoning) == [*STEPS, "Check"]
    data["state"]["discovered"]["steps"] = []
    file.write_text(json.dumps(data))
    with pytest.raises(sg.InputError, match="at least one step"):
        sg.load(file)


def test_a_reply_that_skips_a_step_is_sent_back():
    whole = {"reasoning": dict.fromkeys(STEPS, "x"), "answer": "a"}
    lm = ScriptedModel([{"reasoning": {STEPS[0]: "x"}, "answer": "a"}, whole])
    assert ask(sg.SelfDiscover(TASK, structure=STEPS), lm).reasoning == whole["reasoning"]
    assert lm.calls[0].request.config.response_format["strict"]


def test_per_input_discovery_keeps_nothing():
    program, lm = sg.SelfDiscover(TASK, per_input=True), ScriptedModel(replies)
    ask(program, lm, question="One?")
    ask(program, lm, question="Two?")
    assert [("One?" in c.text, "Two?" in c.text) for c in lm.calls] == [
        *[(1, 0)] * 2,
        (0, 0),
        (1, 0),
        *[(0, 1)] * 2,
        (0, 0),
        (0, 1),
    ]
    assert program.structure is None


def test_demos_from_dspy_bring_their_structure():
    examples = [dspy.Example(question="Q?", answer="text").with_inputs("question")]
    with dspy.context(lm=ScriptedModel(replies)):
        compiled = dspy.BootstrapFewShot().compile(sg.SelfDiscover(TASK), trainset=examples)
    assert ask(compiled, ScriptedModel()).run.usage.calls == 1
    assert compiled.structure.steps == STEPS


def test_advice_that_solves_an_example_does_not_reach_the_outline():
    advice = {"advice": ["The robin is the second bird.", "Order the things."]}
    with dspy.context(
        lm=(lm := ScriptedModel([{"modules": ["simplify"]}, advice, {"steps": STEPS}]))
    ):
        sg.SelfDiscover(TASK).discover([{"question": "(A) The robin is the second from the left"}])
    assert ("robin" in lm.calls[2].text, "Order the things." in lm.calls[2].text) == (False, True)
