"""What an error quotes of the prompt says nothing about the server."""

import dspy
import pytest

import stratagem as sg
from support.server import failure
from support.tasks import ask

PROGRAM = sg.ZeroShot("question -> answer")


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("is my grammar not supported?", "Input was flagged: is my grammar not supported?"),
        ("Is my grammar\nnot supported here?", 'Flagged: "is my grammar\\nnot suppor..."'),
        ("Check the grammar of this.", "The word 'grammar' was flagged."),
        ("我的grammar不支持吗", "输入被拒绝：我的grammar不支持吗"),
        ("Why is temperature not supported?", "Refused: Why is temperature not supported?"),
        ("Is this an invalid schema or not?", "Refused: Is this an invalid schema or not?"),
        ("What is the maximum context length?", "Refused: What is the maximum context length?"),
        ("I get insufficient_quota all day", "Refused: I get insufficient_quota all day"),
    ],
)
@pytest.mark.parametrize("stock", [False, True])
def test_later_requests_are_as_they_were(server, question, message, stock):
    class WithSchemas(dspy.LM):
        supports_response_schema = True

    lm = sg.connect("m", base_url=server.url)
    if stock:
        lm = WithSchemas("hosted_vllm/m", api_base=server.url, api_key="none", cache=False)
    server.reply = [{"answer": "ok"}, failure(400, message), {"answer": "ok"}]
    ask(PROGRAM, lm)
    with pytest.raises(dspy.LMInvalidRequestError) as caught:
        ask(PROGRAM, lm, question=question)
    assert stock or not isinstance(caught.value, dspy.ContextWindowExceededError)
    ask(PROGRAM, lm)
    first, _, last = server.bodies
    assert first == last
    assert last["response_format"]["type"] == "json_schema"


def test_a_true_refusal_is_learnt_whatever_the_prompt_is_about(server):
    server.reply = [failure(400, "Unsupported parameter: 'temperature'"), {"answer": "ok"}]
    assert ask(PROGRAM, sg.connect("m", base_url=server.url), question="temperature").answer == "ok"
    assert "temperature" not in server.bodies[-1]
