"""A file of release b15305b whose program had a validator and a model of its own."""

from pathlib import Path

import pytest

import stratagem as sg

FILE = Path(__file__).with_name("incomplete") / "validator-and-model.json"


def test_it_opens_when_the_losses_are_accepted_and_saves_alike(tmp_path):
    with pytest.raises(sg.InputError, match=r"at_most_100.*private"):
        sg.load(FILE)
    sg.save(sg.load(FILE, allow_changes=True), tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == FILE.read_bytes()
