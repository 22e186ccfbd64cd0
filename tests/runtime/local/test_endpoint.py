import pytest

from stratagem.runtime.local.endpoint import _as_text


@pytest.mark.parametrize(
    "marker",
    [
        "<|im_end|>",
        "[INST]",
        "<|start_of_role|>",
        "</documents>",
        "<tools>",
        "<schema>",
        "<think_on>",
    ],
)
def test_a_marker_is_broken_by_a_space_that_does_not_show(marker):
    text = _as_text(f"a{marker}b")
    assert marker not in text
    assert text.replace("\N{ZERO WIDTH SPACE}", "") == f"a{marker}b"


def test_other_brackets_are_left_alone():
    assert _as_text("<b>1 < 2</b> [x] <toolshed>") == "<b>1 < 2</b> [x] <toolshed>"
