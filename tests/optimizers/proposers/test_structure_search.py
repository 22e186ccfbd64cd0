import dspy
import pytest

import stratagem as sg
from stratagem.signatures import REASONING_MODULES
from stratagem.testing import ScriptedModel
from support.tasks import LABELS, SIGNATURE, examples

OWN = ["simplify", "urgency"]


def thinker(is_right):
    """Advice and steps repeat the modules' descriptions."""

    def reply(call):
        if call.outputs == ["modules"]:
            return {"modules": OWN}
        if call.outputs[0] in ("advice", "steps"):
            return {call.outputs[0]: [t for t in REASONING_MODULES.values() if t in call.last] * 2}
        wrong = not is_right(call, int(call.last.split()[1]))
        return call.valid_reply(label=LABELS[int(call.last[-1]) - wrong])

    return ScriptedModel(reply)


def search(lm, student=None, **options):
    optimizer = sg.StructureSearch(sg.metrics.exact_match, budget=sg.Budget(calls=300), **options)
    with dspy.context(lm=lm):
        program = optimizer.compile(student or sg.SelfDiscover(SIGNATURE), trainset=examples())
    return program, optimizer.report


def simplifying_helps(call, number):
    system = call.messages[0].text
    helped, harmed = (REASONING_MODULES[name] in system for name in OWN)
    return helped and number % (2 if harmed else 9) > 0


def test_it_drops_the_module_that_harms_and_says_which_earned_its_place(tmp_path):
    program, report = search(
        lm := thinker(simplifying_helps), student := sg.SelfDiscover(SIGNATURE), max_demos=0
    )
    assert program.structure.modules == ("simplify",)
    assert student.structure is None
    assert "earned their place in validation: simplify (+" in str(report)
    assert report.after.mean > report.before.mean
    adapted = [call.last for call in lm.calls if call.outputs == ["advice"]]
    assert len(adapted) == len(set(adapted)) <= 7
    assert [call.outputs for call in lm.calls].count(["modules"]) == 1
    sg.save(program, tmp_path / "p")
    assert sg.load(tmp_path / "p").structure == program.structure


def test_plain_chain_of_thought_can_win():
    program, report = search(thinker(lambda call, _: "step by step before" in call.text))
    assert isinstance(program, sg.ChainOfThought)
    assert report.after.mean == 1


def test_a_structure_that_needs_demos_and_the_text_form_gets_both():
    def is_right(call, number):
        is_plain = "step by step before" in call.text
        in_text, has_demos = not call.request.config.response_format, len(call.messages) > 2
        return number % 4 < (2 if is_plain else 1 + in_text + 2 * (in_text and has_demos))

    program, report = search(thinker(is_right))
    assert program.solver.reply_form == "text"
    assert tuple(program.solver.demos[0].reasoning) == program.structure.steps
    assert report.after.mean == 1


def test_it_finds_the_pattern_inside_another_module():
    student = sg.SelfConsistency(sg.SelfDiscover(SIGNATURE), samples=1)
    program, _ = search(thinker(simplifying_helps), student, max_demos=0)
    assert program.module.structure.modules == ("simplify",)


def test_it_needs_a_self_discover():
    with pytest.raises(sg.InputError, match="SelfDiscover"):
        search(ScriptedModel([]), sg.FewShot(SIGNATURE))


def test_a_handwritten_structure_stands_if_discovery_fails():
    def reply(call):
        return call.valid_reply() if "label" in call.outputs else "?"

    _, report = search(
        ScriptedModel(reply), sg.SelfDiscover(SIGNATURE, structure=["Think"]), max_demos=0
    )
    assert report.candidates == 4  # It and chain of thought, in both forms.
