"""Hosted servers' own wordings and counts, on our model and on a stock one."""

import json

import dspy
import pytest

import stratagem as sg
from stratagem.runtime.lm.adapter.reply import form_of
from support.server import Raw, completion, failure
from support.tasks import SIGNATURE, ask, examples

PROGRAM, OK = sg.ZeroShot("question -> answer"), {"answer": "ok"}
AZURE = failure(
    400,
    "The response was filtered.",
    code="content_filter",
    innererror={"code": "ResponsibleAIPolicyViolation"},
)
MODERATED = failure(403, "m requires moderation.", code=403, metadata={"reasons": ["violence"]})


def ours(server, **options):
    return sg.connect("m", base_url=server.url, **options)


def stock(server, **options):
    return dspy.LM("groq/m", api_base=server.url, api_key="none", cache=False, **options)


either = pytest.mark.parametrize("model", [ours, stock])


def counted(**usage):
    return completion(json.dumps(OK), usage=usage)


@either
@pytest.mark.parametrize("more", [{}, {"completion_tokens_details": {"reasoning_tokens": 1001}}])
def test_thinking_that_only_the_total_holds_is_counted(server, model, more):
    server.reply = [counted(prompt_tokens=10, completion_tokens=5, total_tokens=1016, **more)]
    usage = ask(PROGRAM, model(server)).run.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.estimated) == (10, 1006, False)


def test_a_reported_cost_is_read_from_a_stream_too(server):
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 9, "cost": 0.25}
    choice = {"delta": {"content": json.dumps(OK)}, "finish_reason": "stop"}
    chunk = json.dumps({"choices": [choice], "usage": usage})
    server.reply = [Raw(200, f"data: {chunk}\n\n", {"Content-Type": "text/event-stream"})]
    with dspy.context(lm=ours(server)):
        list(events := sg.stream(PROGRAM, question="Why?"))
    assert (events.result.run.usage.cost, events.result.run.usage.tokens) == (0.25, 9)


def test_cached_tokens_have_their_own_price(server):
    cached = {"prompt_tokens_details": {"cached_tokens": 900}}
    server.reply = [counted(prompt_tokens=1000, completion_tokens=10, total_tokens=1010, **cached)]
    usage = ask(PROGRAM, ours(server, prices=(2, 8, 0.5))).run.usage
    assert usage.cost == pytest.approx((100 * 2 + 10 * 8 + 900 * 0.5) / 1e6)


@either
@pytest.mark.parametrize(
    "said",
    ["`temperature` is deprecated for this model.", "invalid temperature: only 1 is allowed"],
)
def test_a_refused_temperature_is_left_out(server, model, said):
    server.reply = lambda body: failure(400, said) if "temperature" in body else OK
    program, lm = sg.SelfConsistency(PROGRAM), model(server)
    assert ask(program, lm).answer == "ok"
    server.bodies.clear()
    assert ask(program, lm).run.usage.calls == len(server.bodies) == 3


@either
@pytest.mark.parametrize("flagged", [AZURE, MODERATED])
def test_flagged_examples_fail_alone(server, model, flagged):
    server.reply = lambda body: {"label": "red"} if "thing 9" in str(body) else flagged
    with dspy.context(lm=model(server)):
        result = sg.evaluate(sg.ZeroShot(SIGNATURE), examples(10), metric=sg.metrics.exact_match)
    assert (result.score.n, result.score.mean, len(server.bodies)) == (10, 0.1, 10)
    assert all(isinstance(each.error, sg.ReplyError) for each in result.failures)


@pytest.mark.parametrize(
    ("code", "kind"), [(402, dspy.LMBillingError), (400, dspy.LMInvalidRequestError)]
)
def test_an_error_in_a_200_goes_by_its_code(server, code, kind):
    server.reply = [failure(200, "No.", code=code)]
    with pytest.raises(kind):
        ask(PROGRAM, ours(server))
    assert len(server.bodies) == 1


def test_the_providers_cause_is_learnt_from(server):
    raw = {"raw": '{"error": "response_format is not supported"}'}
    server.reply = [failure(400, "Provider returned error", metadata=raw), OK]
    assert ask(PROGRAM, ours(server)).answer == "ok"
    assert server.bodies[1]["response_format"] == {"type": "json_object"}


@either
def test_a_throttle_is_told_from_spent_credit(server, model):
    link = "Quota exceeded, see model-studio/error-code#token-limit"
    server.reply = [failure(429, link, code="insufficient_quota"), OK]
    assert ask(PROGRAM, model(server)).run.usage.calls == 1
    server.reply = [failure(429, "You exceeded your quota.", code="insufficient_quota")]
    with pytest.raises(dspy.LMBillingError):
        ask(PROGRAM, model(server))
    assert len(server.bodies) == 3


def test_a_reply_that_the_server_refuses_is_repaired(server):
    server.reply = [failure(400, "Failed.", code="json_validate_failed", failed_generation="{"), OK]
    assert ask(PROGRAM, ours(server)).answer == "ok"
    assert server.bodies[1]["messages"][-2] == {"role": "assistant", "content": "{"}


@pytest.mark.parametrize(
    "refusal",
    [
        Raw(400, [{"error": {"message": "The schema has too many states for serving."}}]),
        failure(400, "The compiled grammar is too large."),
    ],
)
def test_one_schema_that_is_too_large_costs_no_other_its_own(server, refusal):
    server.reply, lm = [refusal, OK], ours(server)
    ask(PROGRAM, lm)
    ask(sg.ZeroShot("question -> answer: Literal['ok']"), lm)
    kinds = [body["response_format"]["type"] for body in server.bodies]
    assert kinds == ["json_schema", "json_object", "json_schema"]


@pytest.mark.parametrize(
    ("count", "length", "strict"), [(250, 100, True), (251, 100, False), (200, 700, False)]
)
def test_strict_mode_is_asked_for_within_its_lengths(count, length, strict):
    labels = [f"{number:0{length}}" for number in range(count)]
    signature = dspy.Signature(f"text -> label: Literal{labels}")
    assert bool(form_of(signature).response_format.get("strict")) == strict


@pytest.mark.parametrize(
    ("status", "header", "sent"), [(400, "true", 2), (503, "false", 1), (429, "false", 1)]
)
def test_the_server_may_say_whether_to_retry(server, status, header, sent):
    server.reply = [failure(status, "No.", {"x-should-retry": header})]
    with pytest.raises(sg.ModelError):
        ask(PROGRAM, ours(server, retries=1))
    assert len(server.bodies) == sent


@either
@pytest.mark.parametrize(
    "said",
    [
        "prompt is too long: 9 tokens > 8 maximum",
        "The input token count (9) exceeds the maximum number of tokens allowed (8).",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "This model's maximum prompt length is 8 but the request contains 9 tokens.",
        "Range of input length should be [1, 8]",
        "the prompt is longer than the context length currently available to the model",
        "Please reduce the length of the messages or completion.",
        "Input is too long for requested model.",
    ],
)
def test_every_wording_of_an_overflow(server, model, said):
    server.reply = [failure(400, said)]
    with pytest.raises(dspy.ContextWindowExceededError):
        ask(PROGRAM, model(server))
    assert len(server.bodies) == 1
