"""A rate limit changes how long a job takes, and nothing else. A second here is a hundredth."""

import json
import random
import time
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.runtime.lm.chat.failures import seconds_until_reset
from stratagem.runtime.lm.rate_limiter import waiting_in_words
from support.rate_limits import Limited, Sliding
from support.server import failure
from support.tasks import SIGNATURE, ask, copy_from_demos, examples

PROGRAM = sg.ZeroShot("question -> answer")


def learner(body):
    return {"label": copy_from_demos([each["content"] for each in body["messages"][1:]])}


def ours(server, **options):
    return sg.connect("m", base_url=server.url, **options)


def stock(server):
    return dspy.LM("groq/m", api_base=server.url, api_key="none", cache=False)


@pytest.mark.parametrize("with_headers", [False, True])
@pytest.mark.parametrize("model", [ours, stock])
def test_a_search_gives_the_same_artifact(server, model, with_headers, tmp_path):
    def artifact():
        search = sg.DemoSearch(
            sg.metrics.exact_match, budget=sg.Budget(calls=80), storage=":memory:"
        )
        with dspy.context(lm=model(server)):
            program = search.compile(sg.FewShot(SIGNATURE), trainset=examples())
        sg.save(program, tmp_path / "a.json")
        return (tmp_path / "a.json").read_text()

    server.reply = learner
    unlimited = artifact()
    server.reply = limited = Limited(learner, Sliding(2, 0.05), with_headers)
    assert artifact() == unlimited
    assert any(limited.refused)


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text(
        "text,label\n" + "".join(f"{e.text},{e.label}\n" for e in examples())
    )

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([*arguments, "--model", "m", "--base-url", server.url])
        return ending.value.code

    return run


def test_a_batch_loses_no_row(server, command):
    sg.save(sg.FewShot(SIGNATURE, demos=examples(3)), "a.json")
    server.reply = limited = Limited(learner, Sliding(2, 0.05))
    assert command("run", "a.json", "--input", "data.csv", "-o", "out.jsonl") == 0
    assert limited.refused.count(False) == 60 < len(limited.refused)


def test_a_search_whose_calls_fail_is_unfinished_and_keeps_its_replies(server, command):
    arguments = ["compile", "data.csv", "--signature", SIGNATURE, "--pattern", "few-shot"]
    arguments += ["-o", "a.json", "--concurrency", "1", "--max-calls"]
    server.reply = lambda body: failure(500, "Down.") if len(server.bodies) % 2 else learner(body)
    assert command(*arguments, "80") == 1
    assert json.loads(Path("a.json").read_text())["report"]["finished"] is False
    answered, sent = server.bodies[1::2], len(server.bodies)
    server.reply = learner
    assert command(*arguments, "300") == 0
    # A few are sent again, to check that the model hasn't changed.
    assert len([body for body in server.bodies[sent:] if body in answered]) < len(answered) / 4


def test_a_refusal_is_no_call_and_no_retry(server):
    server.reply = [failure(429, "Slow down.")] * 5 + [{"answer": "ok"}]
    program = sg.ZeroShot("question -> answer", budget=sg.Budget(calls=1))
    assert ask(program, ours(server, retries=0)).run.usage.calls == 1


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "86400"}])
def test_waiting_has_a_limit(server, headers):
    server.reply = [failure(429, "Slow down.", headers)]
    with sg.Budget() as spent, pytest.raises(dspy.LMRateLimitError, match="max_wait"):
        ask(PROGRAM, ours(server, max_wait=0.1))
    assert spent.usage.calls == 0
    assert (len(server.bodies) == 1) == bool(headers)


def test_waiting_ends_at_a_deadline_and_is_shown(server, monkeypatch):
    shown, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda s: (shown.append(waiting_in_words()), sleep(s)))
    lm = ours(server, requests_per_minute=1)
    lm("Hi")
    with sg.Budget(seconds=0.2) as spent, pytest.raises(sg.BudgetExceededError, match="time is up"):
        lm("Hi")
    assert (spent.usage.calls, len(server.bodies)) == (0, 1)
    assert "waiting for a rate limit, at 1 requests a minute" in shown
    assert not waiting_in_words()


@pytest.mark.parametrize(
    ("remaining", "reset", "seconds"),
    [
        ("0", "9ms", 0.009),
        ("0", "1m30.5s", 90.5),
        ("0", "2", 2),
        ("3", "1s", None),
        ("0", "x", None),
    ],
)
def test_the_headers_say_when_there_is_more(remaining, reset, seconds):
    headers = {"x-ratelimit-remaining-tokens": remaining, "x-ratelimit-reset-tokens": reset}
    assert seconds_until_reset(headers) == pytest.approx(seconds)


def test_a_deadline_that_the_wait_used_up_is_no_wrong_answer(server):
    server.reply = lambda body: learner(body) if "thing 0 " in str(body) else failure(429, "No.")
    program = sg.ZeroShot(SIGNATURE, budget=sg.Budget(seconds=1))
    with dspy.context(lm=ours(server)):
        result = sg.evaluate(program, examples(3), metric=sg.metrics.exact_match)
    assert (result.score.n, result.score.mean) == (1, 1)
    assert "rate limit" in str(result.failures[0].error)


def test_a_smaller_budget_on_a_healthy_search_is_no_failure(server, command):
    server.reply = learner
    arguments = ["compile", "data.csv", "--signature", SIGNATURE, "--pattern", "few-shot", "-o"]
    assert [command(*arguments, "a.json", "--max-calls", most) for most in ("200", "60")] == [0, 0]


def test_every_row_is_done_when_half_of_all_requests_are_refused(server):
    rng = random.Random(0)
    server.reply = lambda body: failure(429, "Busy.") if rng.random() < 0.5 else learner(body)
    with dspy.context(lm=ours(server)), sg.Budget() as spent:
        result = sg.evaluate(sg.ZeroShot(SIGNATURE), examples(60), metric=sg.metrics.exact_match)
    assert result.score.n == spent.usage.calls == 60


def test_anthropics_limits_on_input_and_output_are_read():
    headers = {
        "anthropic-ratelimit-output-tokens-remaining": "0",
        "anthropic-ratelimit-output-tokens-reset": "2100-01-01T00:00:00Z",
    }
    assert seconds_until_reset(headers) > 3600


def test_the_cli_takes_a_rate_and_a_longest_wait(server, command):
    sg.save(sg.FewShot(SIGNATURE, demos=examples(3)), "a.json")
    server.reply = limited = Limited(learner, Sliding(30, 0.1))
    assert command("eval", "a.json", "data.csv", "--requests-per-minute", "6000") == 0
    assert not any(limited.refused)
    server.reply = [failure(429, "Slow down.")]
    assert command("eval", "a.json", "data.csv", "--max-wait", "0") != 0
