import asyncio
import contextlib
import threading

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import Reply, ScriptedModel
from support.server import completion, failure
from support.tasks import ask

TASK = "question -> answer"


def stock(server, **options):
    options = {"cache": False, **options}
    return dspy.LM("hosted_vllm/m", api_base=server.url, api_key="key", **options)


@given(st.integers(0, 8), st.integers(0, 8), st.integers(1, 12))
def test_nested_call_limits_are_never_passed(outer, inner, callers):
    program, lm = sg.ZeroShot(TASK), ScriptedModel()

    async def crowd():
        calls = [program.acall(question="?") for _ in range(callers)]
        return await asyncio.gather(*calls, return_exceptions=True)

    with dspy.context(lm=lm), sg.Budget(calls=outer) as spent, sg.Budget(calls=inner):
        outcomes = asyncio.run(crowd())
    answered = [out for out in outcomes if not isinstance(out, sg.BudgetExceededError)]
    assert len(answered) == len(lm.calls) == spent.usage.calls == min(outer, inner, callers)


def test_a_pattern_has_its_budget_anew_for_each_call():
    program, lm = sg.ZeroShot(TASK, budget=sg.Budget(calls=1)), ScriptedModel()
    assert [ask(program, lm).run.usage.calls for _ in range(3)] == [1, 1, 1]


def test_repairs_count():
    lm = ScriptedModel(lambda call: "no")
    with pytest.raises(sg.BudgetExceededError, match=r"Budget\(calls=2\)") as caught:
        ask(sg.ZeroShot(TASK, budget=sg.Budget(calls=2)), lm)
    assert len(lm.calls) == caught.value.run.usage.calls == 2


def test_the_fallback_of_a_stock_adapter_counts():
    lm = ScriptedModel(["no markers", {"answer": "yes"}])
    with dspy.context(adapter=dspy.ChatAdapter()):
        out = ask(sg.ZeroShot(TASK), lm)
    assert "[[ ## answer ## ]]" in lm.calls[0].text
    assert (out.answer, out.run.usage.calls) == ("yes", 2)


def test_retries_of_a_stock_model_count_and_the_model_is_unchanged(server):
    server.reply = [failure(503, "busy")]
    lm = stock(server, num_retries=8)
    with pytest.raises(sg.BudgetExceededError, match="busy"):
        ask(sg.ZeroShot(TASK, budget=sg.Budget(calls=3)), lm)
    assert len(server.bodies) == 3
    assert (type(lm), lm.num_retries) == (dspy.LM, 8)


def test_a_stock_model_is_still_retried_and_keeps_its_history(server):
    server.reply = [failure(503, "busy"), {"answer": "yes"}]
    out = ask(sg.ZeroShot(TASK), lm := stock(server))
    assert (out.answer, out.run.usage.calls, out.run.usage.tokens) == ("yes", 2, 15)
    assert len(lm.history) == 1


def test_a_stock_model_that_refuses_the_schema_is_asked_without_it(server):
    class Capable(dspy.LM):
        supports_response_schema = True

    refusal = failure(400, "maxItems is not supported in this schema")
    server.reply = lambda body: refusal if "response_format" in body else {"answer": "yes"}
    lm = Capable("hosted_vllm/m", api_base=server.url, api_key="key", cache=False)
    assert [ask(sg.ZeroShot(TASK), lm).run.usage.calls for _ in range(2)] == [2, 1]


def test_a_stock_error_is_ours_and_still_its_own(server):
    server.reply = [failure(401, "who?")]
    with pytest.raises(dspy.LMAuthError) as caught:
        ask(sg.ZeroShot(TASK), stock(server))
    assert isinstance(caught.value, sg.ModelError)
    assert caught.value.run.stop_reason == "error"


def test_cache_hits_are_free_even_at_the_limit():
    program, lm = sg.ZeroShot(TASK), ScriptedModel(cache=True)
    with dspy.context(lm=lm), sg.Budget(calls=1) as spent:
        first, second = program(question="?"), program(question="?")
    assert second.run.usage == sg.Usage(cache_hits=1)
    assert spent.usage == first.run.usage + second.run.usage
    assert len(lm.calls) == 1


def test_a_block_counts_plain_dspy_wherever_its_model_comes_from():
    lm, plain = ScriptedModel(lambda call: "<answer>yes</answer>"), dspy.Predict(TASK)
    plain.lm = lm
    with dspy.context(lm=lm), sg.Budget(calls=2):
        assert plain(question="?").answer == "yes"
        dspy.settings.lm("directly")
        with pytest.raises(sg.BudgetExceededError):
            plain(question="?")
    assert len(lm.calls) == 2
    assert dspy.settings.adapter is None


def test_a_block_reaches_into_dspy_thread_pools():
    batch = [{"question": f"{number}?"} for number in range(6)]
    with dspy.context(lm=ScriptedModel()), sg.Budget() as spent:
        sg.ZeroShot(TASK).batch(batch, num_threads=3, disable_progress_bar=True)
    assert spent.usage.calls == 6


def test_missing_token_counts_are_estimated(server):
    server.reply = [completion('{"answer": "yes"}', usage=None)]
    usage = ask(sg.ZeroShot(TASK), sg.connect("m", base_url=server.url)).run.usage
    assert usage.estimated
    assert usage.prompt_tokens > usage.completion_tokens > 0


def test_a_synchronous_model_works_and_is_given_up_at_the_deadline():
    released = threading.Event()

    class Blocking:
        def complete(self, request):
            released.wait()
            return ScriptedModel([{"answer": "late"}]).engine.complete(request)

    lm = dspy.LM("blocking", engine=Blocking(), cache=False)
    with pytest.raises(sg.BudgetExceededError, match="time is up"):
        ask(sg.ZeroShot(TASK, budget=sg.Budget(seconds=0.05)), lm)
    released.set()
    assert ask(sg.ZeroShot(TASK), lm).answer == "late"


def test_a_model_that_overrides_its_call_is_called_that_way():
    seen = []

    class Logging(ScriptedModel):
        def __call__(self, prompt, **options):
            seen.append(prompt)
            return super().__call__(prompt, **options)

    assert ask(sg.ZeroShot(TASK), Logging()).run.usage.calls == len(seen) == 1


def test_history_stays_off_when_it_is_turned_off():
    with dspy.context(disable_history=True):
        out = ask(sg.ZeroShot(TASK), lm := ScriptedModel())
    assert out.run.usage.tokens > 0
    assert not lm.history


def test_cancelling_a_call_leaves_no_task():
    async def cancel():
        task = asyncio.create_task(sg.ZeroShot(TASK).acall(question="?"))
        while not lm.calls:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        return task.cancelled(), len(asyncio.all_tasks())

    with dspy.context(lm=(lm := ScriptedModel([Reply({}, seconds=3600)]))):
        assert asyncio.run(cancel()) == (True, 1)


@pytest.mark.parametrize(
    "limits", [{"calls": -1}, {"calls": 1.5}, {"tokens": "9"}, {"seconds": float("nan")}]
)
def test_bad_limits_are_refused(limits):
    with pytest.raises(sg.InputError, match=next(iter(limits))):
        sg.Budget(**limits)


@pytest.mark.parametrize("where", ["block", "evaluation", "pattern"])
def test_a_module_that_sets_its_own_model_and_adapter_keeps_to_the_budget(server, where):
    class Program(dspy.Module):
        def __init__(self):
            self.predict = dspy.Predict(TASK)

        def forward(self, question):
            with dspy.context(lm=stock(server), adapter=dspy.JSONAdapter()):
                return [self.predict(question=question) for _ in range(5)][-1]

    budget, row = sg.Budget(calls=2), dspy.Example(question="?", answer="ok")
    with dspy.context(lm=ScriptedModel()), contextlib.suppress(sg.BudgetExceededError):
        if where == "block":
            with budget:
                Program()(question="?")
        elif where == "pattern":
            sg.SelfConsistency(Program(), budget=budget)(question="?")
        else:
            rows = [row.with_inputs("question")]
            sg.evaluate(Program(), rows, metric=sg.metrics.exact_match, budget=budget)
    assert len(server.bodies) == 2
