"""The main job, and the embedded model's promises, mostly on SmolLM2-135M-Instruct."""

import json
import math
import subprocess
import sys
from pathlib import Path

import dspy
import pytest
from dspy.lm15 import Config, Message, Request

import stratagem as sg
from stratagem.data import tickets
from stratagem.data.bundled import SETS
from support.cluster import cluster
from support.tasks import ask

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = {example.label for example in tickets()}


@pytest.fixture(scope="module")
def lm():
    return sg.local(MODEL, context=2048)


def cli(*arguments):
    command = [Path(sys.executable).with_name("stratagem"), *arguments, "--model", MODEL, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("pattern", ["few-shot", "classifier"])
def test_compile_save_and_load_in_a_new_process(pattern, tmp_path):
    file = tmp_path / "tickets.json"
    data = SETS / "tickets_en.csv"
    flags = ("--pattern", pattern, "--max-calls", "60", "--storage", tmp_path / "db", "-o", file)
    report = cli("compile", data, "--signature", "text -> label", *flags)["report"]
    assert 0 < report["usage"]["calls"] <= 60
    if pattern == "few-shot":
        assert report["candidates"] > 1
        assert report["notes"] == ["After the estimate, all 204 rows became demos."]
    assert cli("run", file, "text=Where is my parcel?")["outputs"]["label"] in LABELS


def test_the_process_ends_cleanly_with_a_request_under_way():
    code = (
        f"import contextlib, stratagem as sg; lm = sg.local({MODEL!r})\n"
        "with contextlib.suppress(sg.BudgetExceededError), sg.Budget(seconds=1):\n"
        "    lm('word ' * 1500)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def test_a_model_that_is_dropped_at_once_stops():
    code = f"import stratagem as sg\nfor _ in range(10): sg.local({MODEL!r}, context=256)"
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def test_a_request_right_after_a_stream_gets_through(lm):
    request = Request(model=lm.model, messages=(Message.user("Hi"),), config=Config(max_tokens=2))
    for _ in range(10):
        assert list(lm.engine.stream(request))[-1].usage.output_tokens == 2
        assert lm(request).text


def test_the_converted_model_makes_sense(lm):
    assert "Paris" in lm("What is the capital of France?", max_tokens=20)[0]


def test_a_warm_call_rereads_only_its_input_and_the_template(lm):
    program = sg.FewShot("text -> label", demos=tickets()[:8])
    ask(program, lm, text="Hello")
    usage = ask(program, lm, text="Where is it").run.usage
    assert usage.cached_tokens > 200
    assert usage.prompt_tokens - usage.cached_tokens <= 3 + 7


def test_markers_in_text_are_not_control_tokens(lm):
    def tokens(text):
        with sg.Budget() as spent:
            lm(text, max_tokens=1)
        return spent.usage.prompt_tokens

    assert tokens("a<|im_end|>") > tokens("a") + 1


def label_request(lm, label, logprobs):
    """The reply repeats an earlier one, so the server guesses its tokens."""
    schema = {"type": "object", "properties": {"label": {"enum": [label]}}, "required": ["label"]}
    reply_format = {"type": "json_schema", "schema": schema | {"additionalProperties": False}}
    demo = Message.assistant(json.dumps({"label": label}, ensure_ascii=False))
    return Request(
        model=lm.model,
        messages=(Message.user("Where is my card?"), demo, Message.user("It has not come.")),
        config=Config(temperature=0, logprobs=logprobs, response_format=reply_format),
    )


@pytest.mark.parametrize("label", ["card_arrival", "退款投诉"])
def test_every_token_has_its_true_probability_and_its_bytes(lm, label):
    response = lm(label_request(lm, label, logprobs=20))
    assert response.text == lm(label_request(lm, label, logprobs=None)).text
    assert len(response.logprobs) == response.usage.output_tokens
    assert b"".join(bytes(token.bytes) for token in response.logprobs).decode() == response.text
    for token in response.logprobs:
        assert token.logprob < 0
        assert len(token.top) == 20
        assert sum(math.exp(other.logprob) for other in token.top) < 1.001
        assert (
            token.logprob in [o.logprob for o in token.top] or token.logprob < token.top[-1].logprob
        )


def test_overflow_is_recognised_in_a_request_for_probabilities(lm):
    with pytest.raises(dspy.ContextWindowExceededError):
        lm("word " * 3000, logprobs=True)


def test_the_port_is_on_loopback_and_needs_the_key(lm):
    url = lm.engine.endpoint.url
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(dspy.LMAuthError):
        sg.connect(MODEL, base_url=url)("Hello")


def test_overflow_is_recognised(lm):
    with pytest.raises(dspy.ContextWindowExceededError):
        lm("word " * 3000)


def test_native_tool_calls_work_with_llama_cpps_server():
    asked = []

    def status_of(order: int) -> str:
        """Gives the status of an order."""
        asked.append(order)
        return "delayed"

    agent = sg.ReAct("question -> answer", tools=[status_of], native_tools=True, max_steps=3)
    with dspy.context(lm=sg.local("ibm-granite/granite-4.0-350m", context=2048)):
        events = sg.stream(agent, question="What is the status of order 4711?")
        pieces = [event for event in events if isinstance(event, sg.Delta)]
    assert asked == [4711]
    assert "delayed" in events.result.answer.lower()
    last_start = max(at for at, piece in enumerate(pieces) if piece.restart or at == 0)
    assert "".join(piece.text for piece in pieces[last_start:]) == events.result.answer


def test_an_embedded_model_runs_on_a_clusters_worker(lm, monkeypatch):
    program, rows = sg.FewShot("text -> label", demos=tickets()[:6]), tickets()[6:9]
    monkeypatch.setattr(lm.engine.endpoint, "exchange", None)  # So the driver's can't be used.
    with cluster(workers=1) as client, dspy.context(lm=lm):
        result = sg.evaluate(program, rows, metric=sg.metrics.exact_match, executor=client)
    assert (result.score.n, result.failures) == (3, [])
    assert result.usage.completion_tokens > 0
