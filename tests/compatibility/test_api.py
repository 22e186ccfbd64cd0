"""Every name, argument and flag of release 5df3df8 is still there, and is called as it was."""

import json
from pathlib import Path

from support.released import public_api, public_flags

RELEASED = json.loads(Path(__file__).with_name("api.json").read_bytes())
ANY_NUMBER = ("VAR_POSITIONAL", "VAR_KEYWORD")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Only a pattern makes a Run.
NOT_CALLED = {"stratagem.Run"}


def breaks(old, new):
    """The ways in which a call that fitted the old parameters might not fit the new."""
    for position, parameter in enumerate(old):
        alike = [parameter, parameter | {"kind": "POSITIONAL_OR_KEYWORD"}]
        now = new[position : position + 1] if parameter["kind"] in BY_POSITION else new
        if not any(each | one == each for each in now for one in alike):
            yield f"{parameter['name']} has gone, moved or changed its default"
    for parameter in new:
        is_optional = "default" in parameter or parameter["kind"] in ANY_NUMBER
        if not is_optional and parameter not in old:
            yield f"{parameter['name']} is now required"


def test_no_name_has_gone():
    assert RELEASED["names"].keys() <= public_api().keys()


def test_every_call_still_fits():
    now = public_api()
    broken = [
        f"{name}: {problem}"
        for name, parameters in RELEASED["names"].items()
        if parameters is not None and name not in NOT_CALLED
        for problem in breaks(parameters, now[name])
    ]
    assert broken == []


def test_the_check_notices_a_break():
    first, second = ({"name": name, "kind": "POSITIONAL_OR_KEYWORD"} for name in "ab")
    assert not list(breaks([first], [first, second | {"default": "1"}]))
    assert list(breaks([first], [first, second]))
    assert list(breaks([first, second], [second, first]))
    assert list(breaks([first | {"default": "1"}], [first | {"default": "2"}]))


def test_no_flag_has_gone_or_become_required():
    now = public_flags()
    assert RELEASED["flags"].keys() <= now.keys()
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    required = [flag for flag in now if now[flag] and flag.split()[0] in commands]
    assert all(RELEASED["flags"].get(flag) for flag in required)
