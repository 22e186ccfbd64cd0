"""Limits on tokens and dollars hold at any concurrency, since each request reserves its cost."""

import asyncio
import json
import threading
import time
from contextlib import suppress

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.agents import act, add, call
from support.server import completion, failure, stream
from support.tasks import ask

TASK, PRICES = "question -> answer", (1, 100)
QUESTIONS = [dspy.Example(question=f"{n}?", answer="ok").with_inputs("question") for n in range(40)]


class Bill:
    """A server whose model writes so many tokens unless `max_tokens` stops it."""

    def __init__(self, server, writes=1000, *, hidden=0, reports=False, largest=None):
        self.writes, self.hidden, self.reports, self.largest = writes, hidden, reports, largest
        self.charges, self.tokens = [], []
        server.reply = self.reply

    def reply(self, body):
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or 10**9
        if self.largest and self.largest < limit < 10**9:
            return failure(400, f"max_tokens is too large: {limit}.")
        time.sleep(0.002)
        read, written = (
            self.hidden + len(json.dumps(body["messages"])) // 4,
            min(self.writes, limit),
        )
        usage = {"prompt_tokens": read, "completion_tokens": written}
        self.charges.append(cost := (read * PRICES[0] + written * PRICES[1]) / 1e6)
        self.tokens.append(read + written)
        usage |= {"total_tokens": read + written} | ({"cost": cost} if self.reports else {})
        if written < self.writes:
            return completion('{"answer": "o', "length", usage)
        return completion('{"answer": "ok"}', usage=usage)


def all_at_once(lm, count=40):
    async def crowd():
        calls = [sg.ZeroShot(TASK).acall(question=f"{n}?") for n in range(count)]
        return await asyncio.gather(*calls, return_exceptions=True)

    with dspy.context(lm=lm):
        outcomes = asyncio.run(crowd())
    assert all(isinstance(each, dspy.Prediction | sg.BudgetExceededError) for each in outcomes)
    return sum(isinstance(each, dspy.Prediction) for each in outcomes)


@pytest.mark.parametrize("max_tokens", [1000, None])
def test_concurrent_calls_keep_to_a_limit_on_cost(server, max_tokens):
    bill = Bill(server)
    lm = sg.connect("m", base_url=server.url, prices=PRICES, max_tokens=max_tokens)
    with sg.Budget(cost=0.25) as spent:
        assert all_at_once(lm) == 2
    assert sum(bill.charges) == pytest.approx(spent.usage.cost)
    assert sum(bill.charges) <= 0.25


def test_an_evaluation_keeps_to_it_and_says_what_is_missing(server):
    bill = Bill(server)
    with dspy.context(lm=sg.connect("m", base_url=server.url, prices=PRICES, max_tokens=1000)):
        result = sg.evaluate(
            sg.ZeroShot(TASK), QUESTIONS, metric=sg.metrics.exact_match, budget=sg.Budget(cost=0.25)
        )
    assert sum(bill.charges) <= 0.25
    assert (result.score.n, result.score.missing) == (2, 38)


def test_threads_keep_to_a_limit_on_tokens_despite_a_hidden_prompt(server):
    bill = Bill(server, writes=20, hidden=900)
    lm, batch = sg.connect("m", base_url=server.url, max_tokens=20), [{"question": "?"}] * 30
    with dspy.context(lm=lm), sg.Budget(tokens=5000):
        sg.ZeroShot(TASK).batch(batch, num_threads=16, max_errors=99, disable_progress_bar=True)
    assert 4000 < sum(bill.tokens) <= 5000


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 10))
def test_nested_limits_on_tokens_are_never_passed(outer, inner, callers):
    with sg.Budget(tokens=outer) as spent, sg.Budget(tokens=inner):
        all_at_once(ScriptedModel(), callers)
    assert spent.usage.tokens <= min(outer, inner)


def test_a_request_gets_the_max_tokens_that_is_left(server):
    bill = Bill(server, writes=6400)
    lm = sg.connect("m", base_url=server.url, prices=PRICES)
    with sg.Budget(cost=0.05), pytest.raises(sg.BudgetExceededError) as caught:
        ask(sg.ZeroShot(TASK), lm)
    assert caught.value.reason == "cost_limit"
    assert 450 < server.bodies[0]["max_tokens"] < 500
    assert sum(bill.charges) <= 0.05


def test_a_long_reply_is_not_lost_to_a_budget_that_covers_it(server):
    Bill(server, writes=6400, largest=16_384)
    lm = sg.connect("m", base_url=server.url, prices=PRICES)
    with sg.Budget(cost=100):
        assert ask(sg.ZeroShot(TASK), lm).answer == "ok"
        assert ask(sg.ZeroShot(TASK), lm).run.usage.calls == 1


def test_a_large_budget_leaves_requests_concurrent(server):
    everyone = threading.Barrier(8, timeout=10)
    server.reply = lambda body: (
        (len(server.bodies) > 1 and everyone.wait() and 0) or {"answer": "ok"}
    )
    with sg.Budget(cost=100):
        assert all_at_once(sg.connect("m", base_url=server.url, prices=PRICES), 9) == 9


def test_a_cost_that_the_server_reports_serves_as_its_price(server):
    bill = Bill(server, writes=100, reports=True)
    with sg.Budget(cost=0.25):
        assert all_at_once(sg.connect("m", base_url=server.url)) > 15
    assert sum(bill.charges) <= 0.25


def test_dspys_price_table_serves_for_its_own_models(server):
    Bill(server, writes=10**6)
    lm = dspy.LM("openai/gpt-4o", "chat", api_base=server.url, api_key="key", cache=False)
    with sg.Budget(cost=0.01) as spent, pytest.raises(sg.BudgetExceededError):
        ask(sg.ZeroShot(TASK), lm)
    assert 0.005 < spent.usage.cost <= 0.01


def test_a_limit_on_cost_is_refused_without_prices(server):
    Bill(server, writes=5)
    for lm in (sg.connect("m", base_url=server.url), scripted := ScriptedModel()):
        with dspy.context(lm=lm), pytest.raises(sg.InputError, match="prices="):
            sg.evaluate(sg.ZeroShot(TASK), QUESTIONS, metric=lambda *_: 1, budget=sg.Budget(cost=1))
    assert (len(server.bodies), scripted.calls) == (1, [])


def test_an_agent_keeps_back_the_tokens_for_its_answer():
    def loops(request):
        turn = act(call("add", a=len(request.messages), b=1))
        return turn if "action" in request.outputs else {"answer": "so far"}

    agent = sg.ReAct(TASK, tools=[add], max_steps=99, budget=sg.Budget(tokens=5000))
    out = ask(agent, ScriptedModel(loops))
    assert (out.answer, out.run.stop_reason) == ("so far", "token_limit")
    assert 2000 < out.run.usage.tokens <= 5000


def test_a_synchronous_call_never_waits_for_the_loop_that_it_blocks():
    async def blocks():
        await asyncio.sleep(0.01)
        with suppress(sg.BudgetExceededError):
            sg.ZeroShot(TASK)(question="?")

    async def both():
        return await asyncio.gather(sg.ZeroShot(TASK).acall(question="?"), blocks())

    lm = ScriptedModel(lambda _: Reply({"answer": "ok"}, seconds=0.05))
    with dspy.context(lm=lm), sg.Budget(tokens=2000):
        assert asyncio.run(both())[0].answer == "ok"


def test_a_cached_reply_is_free_under_a_limit_on_tokens():
    lm = ScriptedModel(cache=True)
    with sg.Budget(tokens=100_000) as spent:
        for _ in range(2):
            ask(sg.ZeroShot(TASK), lm, question="Is it cached under a limit?")
    assert (spent.usage.calls, spent.usage.cache_hits, len(lm.calls)) == (1, 1, 1)


@pytest.mark.parametrize("how", ["timeout", "cancelled", "deadline"])
def test_an_abandoned_request_keeps_its_reservation(server, how):
    server.reply = lambda _: server.closing.wait(5) and None
    timeout = 0.05 if how == "timeout" else 5
    lm = sg.connect(
        "m", base_url=server.url, prices=PRICES, max_tokens=1000, timeout=timeout, retries=0
    )
    program = sg.ZeroShot(TASK, budget=sg.Budget(seconds=0.05 if how == "deadline" else None))
    with dspy.context(lm=lm), sg.Budget(cost=0.25) as spent:
        for _ in range(6):
            with suppress(sg.StratagemError, TimeoutError):
                answer = program.acall(question="?")
                asyncio.run(asyncio.wait_for(answer, 0.05 if how == "cancelled" else 5))
    assert 0 < spent.usage.calls <= 3
    assert sum(body["max_tokens"] for body in server.bodies) * PRICES[1] / 1e6 <= 0.25


def test_a_broken_stream_is_charged_at_the_listed_prices(server):
    server.reply = [stream({"content": '{"answer": "' + "word " * 400}, finish_reason=None)]
    lm = dspy.LM(
        "openai/gpt-4o", "chat", api_base=server.url, api_key="k", cache=False, num_retries=0
    )
    with dspy.context(lm=lm), sg.Budget(cost=0.02) as spent:
        for _ in range(8):
            with pytest.raises(sg.StratagemError):
                list(sg.stream(sg.ZeroShot(TASK), question="?"))
    assert spent.usage.cost > 0
    assert len(server.bodies) < 8


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n"])
def test_extra_body_cannot_override_a_reservation(server, name):
    with pytest.raises(sg.InputError):
        sg.connect("m", base_url=server.url, extra_body={name: 1000})
