import gguf
import pytest
from gguf import TokenType

from stratagem.runtime.local.markers import escape, markers_of

TOKENS = {
    "@@turn@@": TokenType.CONTROL,
    "</tool_response>": TokenType.USER_DEFINED,
    "<b>": TokenType.USER_DEFINED,
    "\n\n": TokenType.USER_DEFINED,
    "[x]": TokenType.NORMAL,
}


@pytest.fixture
def markers(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_float32("a.number", 1.5)
    writer.add_token_list(list(TOKENS))
    writer.add_token_types(list(TOKENS.values()))
    writer.add_chat_template("{{ result }}</tool_response>\n\n")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return markers_of(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "marker",
    ["@@turn@@", "</tool_response>", "<|im_end|>", "[INST]", "<|turn>", "<turn|>", "[TOOL_CALLS]"],
)
def test_a_marker_is_escaped_by_a_zero_width_space(markers, marker):
    text = escape(f"a{marker}b", markers)
    assert marker not in text
    assert text.replace("\N{ZERO WIDTH SPACE}", "") == f"a{marker}b"


def test_other_text_is_left_alone(markers):
    assert escape(text := "<b>1 < 2</b> [x]\n\n<toolshed>", markers) == text
