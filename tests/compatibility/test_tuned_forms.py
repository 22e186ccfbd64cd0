"""Programs with the settings that 0.2 added send the prompts that they were saved with."""

from pathlib import Path

import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask

FOLDER = Path(__file__).with_name("tuned_forms")
SUPPLIES = {"rag": {"documents": ["Otters hold hands.", "Herons eat fish."]}}


def prompt_of(name):
    ask(
        sg.load(FOLDER / f"{name}.json", **SUPPLIES.get(name, {})),
        lm := ScriptedModel(),
        question="Do herons eat?",
    )
    return lm.calls[0].text + "\n"


@pytest.mark.parametrize("name", ["covering", "plain-text", "rag", "shortlist"])
def test_it_sends_the_same_prompt(name):
    assert prompt_of(name) == (FOLDER / f"{name}.txt").read_text("utf-8")
