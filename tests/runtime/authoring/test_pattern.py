import asyncio
import contextlib
import itertools
import pickle
import signal
import threading

import dspy
import pytest

import stratagem as sg
from stratagem.testing import PatternContract, Reply, ScriptedModel
from support.tasks import ask

TASK = "question -> answer"


class Note(dspy.Signature):
    """Add one note."""

    notes: list[str] = dspy.InputField()
    note: str = dspy.OutputField()


class Conclude(dspy.Signature):
    """Answer from the notes."""

    notes: list[str] = dspy.InputField()


class Ponder(sg.Pattern, name="test-ponder"):
    def __init__(self, signature, *, rounds=2, budget=None):
        super().__init__(signature, budget=budget)
        self.rounds = rounds
        self.think = sg.Role(self.signature, Note)
        self.conclude = sg.Role(self.signature, Conclude, answers=True)

    async def solve(self, run):
        notes = []
        async with run.reserve(calls=1):
            for _ in range(self.rounds):
                notes.append((await run.ask(self.think, notes=notes)).note)
        return await run.ask(self.conclude, notes=notes)


class Scripted(sg.Pattern):
    """A pattern whose loop the test supplies."""

    def __init__(self, loop, *, inner=None, budget=None):
        super().__init__(TASK, budget=budget)
        self.loop = loop
        self.draft = inner or sg.Role(self.signature, answers=True)

    async def solve(self, run):
        return await self.loop(run, self.draft)


class TestAUsersPattern(PatternContract):
    def make(self, signature, **options):
        return Ponder(signature, **options)


def counting(**options):
    numbers = itertools.count()
    return ScriptedModel(lambda call: {"answer": str(next(numbers))}, **options)


def traced(program, lm):
    with dspy.context(trace=(trace := [])):
        out = ask(program, lm)
    return out, trace


def test_the_record_has_typed_steps_and_usage_by_role():
    run = ask(Ponder(TASK), ScriptedModel()).run
    assert [step.role for step in run.steps] == ["think", "think", "conclude"]
    assert run.steps[1].outputs == {"note": "text"}
    assert {role: usage.calls for role, usage in run.usage_by_role.items()} == {
        "think": 2,
        "conclude": 1,
    }


def test_no_traced_input_shows_its_own_future():
    _, trace = traced(Ponder(TASK), ScriptedModel())
    assert [len(inputs["notes"]) for _, inputs, _ in trace] == [0, 1, 2]


@pytest.mark.parametrize(
    ("budget", "reason"),
    [(sg.Budget(calls=3), "call_limit"), (sg.Budget(tokens=900), "token_limit")],
)
def test_the_final_answer_is_kept_back(budget, reason):
    out = ask(Ponder(TASK, rounds=99, budget=budget), ScriptedModel())
    assert (out.answer, out.run.stop_reason, out.run.steps[-1].role) == ("text", reason, "conclude")
    assert out.run.usage.tokens <= 900


def test_time_is_kept_back_too():
    lm = ScriptedModel(lambda call: Reply(call.valid_reply(), 3600 * ("note" in call.outputs)))
    out = ask(Ponder(TASK, budget=sg.Budget(seconds=1.5)), lm)
    assert (out.answer, out.run.stop_reason) == ("text", "time_limit")


def test_runs_under_one_budget_cannot_take_each_others_final_call():
    async def crowd():
        return await asyncio.gather(
            *(Ponder(TASK, rounds=99).acall(question="?") for _ in range(4))
        )

    with dspy.context(lm=(lm := ScriptedModel())), sg.Budget(calls=11):
        assert [out.answer for out in asyncio.run(crowd())] == ["text"] * 4
    assert len(lm.calls) == 11


def test_what_was_kept_back_and_not_used_is_given_back():
    async def loop(run, draft):
        async with run.reserve(calls=2):
            return await run.ask(draft)

    with sg.Budget(calls=4):
        answers = [ask(Scripted(loop), ScriptedModel()).answer for _ in range(2)]
    assert answers == ["text", "text"]


def test_at_the_limit_the_best_offer_is_returned_with_its_own_trace():
    async def loop(run, draft):
        for score in itertools.cycle([60, 75, 40]):
            run.offer((await run.sample(draft, 1))[0], score)

    out, trace = traced(Scripted(loop, budget=sg.Budget(calls=3)), counting())
    assert (out.answer, out.run.stop_reason, len(out.run.steps)) == ("1", "call_limit", 3)
    assert [outputs.answer for _, _, outputs in trace] == ["1"]


@pytest.mark.parametrize("nested", [False, True])
def test_samples_are_distinct_with_the_cache_on(nested):
    async def loop(run, draft):
        samples = await run.sample(draft, 3) + await run.sample(draft, 2)
        return dspy.Prediction(answer=sorted(sample.answer for sample in samples))

    program = Scripted(loop, inner=sg.ZeroShot(TASK) if nested else None)
    lm = counting(cache=True, temperature=0, seed=7)
    assert ask(program, lm).answer == list("01234")
    assert {call.request.config.temperature for call in lm.calls} == {0.7}
    assert len({call.request.config.seed for call in lm.calls}) == 5
    assert ask(program, lm).run.usage == sg.Usage(cache_hits=5)


def test_samples_are_concurrent():
    class Meeting:
        def __init__(self):
            self.barrier = asyncio.Barrier(4)

        async def complete(self, request):
            await self.barrier.wait()
            return ScriptedModel([{"answer": "met"}]).engine.complete(request)

    async def loop(run, draft):
        return (await run.sample(draft, 4))[0]

    lm = dspy.LM("meeting", engine=None, async_engine=Meeting(), cache=False)
    assert ask(Scripted(loop, budget=sg.Budget(seconds=30)), lm).answer == "met"


def test_failed_and_refused_samples_are_left_out_but_recorded():
    async def loop(run, draft):
        return dspy.Prediction(answer=len(await run.sample(draft, 5)))

    lm = ScriptedModel([dspy.LMServerError("down"), {"answer": "a"}, {"answer": "b"}])
    out = ask(Scripted(loop, budget=sg.Budget(calls=3)), lm)
    assert (out.answer, out.run.stop_reason) == (2, "call_limit")
    assert sum("down" in (step.error or "") for step in out.run.steps) == 1


def test_only_kept_branches_are_traced():
    async def loop(run, draft):
        for attempt in range(3):
            with run.branch(fresh=True) as branch:
                reply = await run.ask(draft)
            if attempt == 2:
                run.keep(branch)
        return dspy.Prediction(answer=reply.answer)

    _, trace = traced(Scripted(loop), counting())
    assert [outputs.answer for _, _, outputs in trace] == ["2"]


def test_traces_keep_the_order_of_the_arguments_not_of_completion():
    async def loop(run, draft):
        return (await run.gather(run.ask(draft, question="slow"), run.ask(draft, question="fast")))[
            0
        ]

    lm = ScriptedModel(lambda call: Reply({"answer": call.last}, 0.05 * (call.last == "slow")))
    _, trace = traced(Scripted(loop), lm)
    assert [inputs["question"] for _, inputs, _ in trace] == ["slow", "fast"]


def test_a_failed_run_leaves_no_trace():
    with dspy.context(trace=(trace := [])), pytest.raises(sg.ModelError):
        ask(Ponder(TASK), ScriptedModel([{"note": "a"}, dspy.LMAuthError("no")]))
    assert trace == []


def test_a_nested_pattern_shares_the_budget_and_shows_its_record():
    program = Scripted(
        lambda run, draft: run.ask(draft), inner=Ponder(TASK), budget=sg.Budget(calls=2)
    )
    out = ask(program, ScriptedModel())
    assert out.run.stop_reason == "call_limit"
    assert [step.role for step in out.run.steps[0].run.steps] == ["think", "conclude"]


def test_a_module_that_is_only_synchronous_nests():
    class Plain(dspy.Module):
        def __init__(self):
            self.inner = sg.ZeroShot(TASK)

        def forward(self, question):
            return self.inner(question=question)

    out, trace = traced(Scripted(lambda run, draft: run.ask(draft), inner=Plain()), ScriptedModel())
    assert (out.run.usage_by_role["draft"].calls, len(trace)) == (1, 1)


def test_a_reply_cut_off_is_refused_under_a_stock_adapter_too():
    lm = ScriptedModel([Reply('{"answer": ["a", "b', cut_off=True)])
    with dspy.context(adapter=dspy.JSONAdapter()), pytest.raises(sg.ReplyError, match="cut off"):
        ask(sg.ZeroShot("question -> answer: list[str]"), lm)


def test_a_stock_adapters_parse_error_is_ours():
    with dspy.context(adapter=dspy.JSONAdapter()), pytest.raises(sg.ReplyError) as caught:
        ask(sg.ZeroShot(TASK), ScriptedModel(["junk"]))
    assert caught.value.run.usage.calls == 1


def test_an_interrupt_under_a_running_loop_cancels_the_run():
    cancelled = []

    async def loop(run, draft):
        try:
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(3600)
        finally:
            cancelled.append(True)

    async def notebook_cell():
        with pytest.raises(KeyboardInterrupt):
            Scripted(loop)(question="?")

    with contextlib.closing(asyncio.new_event_loop()) as notebook:
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        notebook.run_until_complete(notebook_cell())
        signal.signal(signal.SIGINT, before)
    assert cancelled


def test_a_result_and_an_error_can_be_copied():
    out = ask(sg.ZeroShot(TASK), ScriptedModel())
    assert pickle.loads(pickle.dumps(out)).run == out.copy(answer="other").run == out.run
    with pytest.raises(sg.ModelError) as caught:
        ask(sg.ZeroShot(TASK), ScriptedModel([dspy.LMAuthError("no")]))
    copied = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copied, dspy.LMAuthError)
    assert str(copied) == str(caught.value)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("question", "exactly one '->'"),
        ("a b -> c", "Can't read"),
        ("a -> b: Nonesuch", "Nonesuch"),
        ("a -> b: Literal['x, y', email]", "Put quotes"),
        ("instructions -> b", "DSPy uses the name"),
        ("-> b", "at least one input"),
        ("a -> keys", "can't be named 'keys'"),
        ("demos -> b", "can't be named 'demos'"),
        (3, "Expected a signature"),
    ],
)
def test_bad_signatures_are_refused(signature, message):
    with pytest.raises(sg.InputError, match=message):
        sg.ZeroShot(signature)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"text": "a"}, "'count' is missing"),
        ({"text": "a", "count": 1, "cuont": 1}, "no input 'cuont'"),
        ({"text": "a", "count": "many"}, "'count' is not valid"),
        ({"text": "\ud800", "count": 1}, "not valid Unicode"),
        ({"text": object(), "count": 1}, "can't be written as JSON"),
    ],
)
def test_bad_inputs_cost_nothing(inputs, message):
    with pytest.raises(sg.InputError, match=message):
        ask(sg.ZeroShot("text, count: int -> answer"), lm := ScriptedModel(), **inputs)
    assert not lm.calls


def test_other_mistakes_name_their_remedy():
    with pytest.raises(sg.InputError, match=r"dspy\.configure"):
        sg.ZeroShot(TASK)(question="?")
    with pytest.raises(sg.InputError, match="by name"):
        sg.ZeroShot(TASK)("?")
    with pytest.raises(sg.InputError, match="returned no 'answer'"):
        ask(Scripted(lambda run, draft: asyncio.sleep(0)), ScriptedModel())
    with pytest.raises(sg.InputError, match="taken"):
        type("Mine", (sg.Pattern,), {}, name="few-shot")
