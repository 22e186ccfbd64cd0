import re

import dspy
import pydantic
import pytest

import stratagem as sg
from stratagem.data.splitting import split
from stratagem.testing import ScriptedModel
from support.tasks import LABELS, SIGNATURE, examples, kinds, learner, noisy


def search(script=learner, student=None, sets=None, **options):
    optimizer = sg.DemoSearch(sg.metrics.exact_match, **options)
    with dspy.context(lm=(lm := ScriptedModel(script))):
        program = optimizer.compile(
            student or sg.FewShot(SIGNATURE), **(sets or {"trainset": examples()})
        )
    return program, optimizer.report, lm


def test_it_finds_demos_and_leaves_the_student_alone():
    program, report, lm = search(student=(student := sg.FewShot(SIGNATURE)))
    assert program.predict.demos
    assert not student.predict.demos
    assert (report.before.mean, report.after.mean) == (pytest.approx(1 / 3), 1)
    assert not report.gain.within_noise
    assert report.usage.calls == len(lm.calls)


@pytest.mark.parametrize("script", [learner, noisy])
@pytest.mark.parametrize("calls", [30, 61, 150])
def test_the_budget_covers_the_final_measurement(calls, script):
    _, report, lm = search(script, budget=sg.Budget(calls=calls))
    assert len(lm.calls) <= calls
    assert report.candidates > 1
    assert report.after.n >= 4 and not report.after.missing


def test_a_budget_of_tokens_covers_it_too():
    _, report, _ = search(noisy, budget=sg.Budget(tokens=40_000))
    assert report.usage.tokens <= 40_000
    assert report.after.n == 15


def test_the_test_set_is_never_shown_and_nothing_is_paid_twice():
    _, report, lm = search(noisy, sets={"trainset": examples() + examples(20)})
    asked = [call.last for call in lm.calls]
    shown = {text for call in lm.calls for role, text in call.messages[:-1] if role == "user"}
    assert not shown & set(asked[-report.after.n :])
    assert len(set(asked)) == report.examples["selection"] + report.examples["test"]
    assert len({call.text for call in lm.calls}) == len(lm.calls)


def test_given_sets_keep_their_roles():
    data = examples(70)
    _, report, lm = search(sets={"trainset": data, "valset": data[:12], "testset": data[12:21]})
    assert report.examples == {"demos": 49, "selection": 12, "test": 9}
    assert {call.last for call in lm.calls} == {example.text for example in data[:21]}


def test_the_students_own_demos_are_not_tested_on():
    _, _, lm = search(noisy, sg.FewShot(SIGNATURE, demos=examples(20)))
    assert not {call.last for call in lm.calls} & {example.text for example in examples(20)}


def test_the_seed_decides_not_the_concurrency():
    first, again, other = (
        search(noisy, seed=seed, concurrency=concurrency, budget=sg.Budget(calls=80))[
            0
        ].predict.demos
        for seed, concurrency in ((1, 1), (1, 8), (2, 8))
    )
    assert first == again != other


def test_demos_that_harm_are_dropped_early_and_not_kept():
    def script(call):
        return noisy(call) if len(call.messages) == 2 else {"label": LABELS[int(call.last[-1]) - 1]}

    program, report, _ = search(script)
    assert not program.predict.demos
    assert (report.chosen, report.gain.mean, report.gain.within_noise) == (
        "the baseline",
        0,
        True,
    )
    assert report.usage.calls < report.candidates * report.examples["selection"] * 0.7


def test_a_role_that_labels_cannot_fill_gets_traces_of_right_runs():
    def helped(call):
        right = call.valid_reply(label=LABELS[int(call.last[-1])])
        return right if len(call.messages) > 8 else noisy(call)

    program, _, _ = search(helped, sg.ChainOfThought(SIGNATURE), seed=1)
    assert program.predict.demos
    assert all(d.reasoning and d.label == LABELS[int(d.text[-1])] for d in program.predict.demos)


def test_it_says_when_no_run_succeeds():
    _, report, _ = search(None, sg.ChainOfThought("text -> label"))
    assert "no_demos" in kinds(report)


def test_it_compiles_a_plain_predictor():
    with dspy.context(adapter=sg.LeanAdapter()):
        program, report, _ = search(student=dspy.Predict(SIGNATURE))
    assert program.demos
    assert report.after.mean == 1


def test_too_little_to_go_on_is_refused():
    with pytest.raises(sg.InputError, match="Only 5 distinct examples"):
        search(sets={"trainset": examples(5) * 4})
    with pytest.raises(sg.BudgetExceededError, match="needs at least 20"):
        search(budget=sg.Budget(tokens=1000))


def test_a_warm_cache_does_not_mislead_the_plan():
    lm = ScriptedModel(learner, cache=True)
    for calls in (40, 100, 100):
        optimizer = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=calls))
        with dspy.context(lm=lm):
            optimizer.compile(sg.FewShot(SIGNATURE), trainset=examples(400))
        assert optimizer.report.after.mean == 1
        assert min(optimizer.report.tokens_per_input) > 0


def test_it_says_when_there_was_nothing_to_gain():
    _, report, _ = search(lambda call: {"label": LABELS[int(call.last[-1])]})
    assert "baseline_perfect" in kinds(report)


def test_a_teacher_makes_the_demos_and_is_not_kept():
    teacher = ScriptedModel(lambda c: {"reasoning": "Taught.", "label": LABELS[int(c.last[-1])]})
    program, report, lm = search(student=sg.ChainOfThought(SIGNATURE), teacher=teacher)
    assert {demo.reasoning for demo in program.predict.demos} == {"Taught."}
    assert program.predict.lm is None
    assert report.usage.calls == len(lm.calls) + len(teacher.calls)


def test_failed_examples_are_sampled_again_for_demos():
    def script(call):
        helped = call.request.config.temperature or len(call.messages) > 2
        return call.valid_reply(label=LABELS[int(call.last[-1]) - (not helped)])

    _, report, _ = search(script, sg.ChainOfThought(SIGNATURE), budget=sg.Budget(calls=400))
    assert (report.before.mean, report.after.mean) == (0, 1)


def test_errors_propose_demos_for_the_label_that_is_missed():
    def script(call):
        """Blue takes four demos, which no even set of six has."""
        label = LABELS[int(call.last[-1])]
        return {"label": "red" if label == "blue" and call.text.count('"blue"}') < 4 else label}

    program, report, _ = search(script, max_demos=6)
    assert [demo.label for demo in program.predict.demos].count("blue") >= 4
    assert report.after.mean == 1


def test_it_builds_on_a_live_classifier_when_a_label_is_added():
    old = sg.FewShot("text -> label", demos=[*examples(2), {"text": "gone", "label": "mauve"}])
    old.predict.signature = old.predict.signature.with_instructions("Tuned words.")
    program, report, lm = search(sets={"trainset": examples(), "start": old})
    assert report.before.mean == pytest.approx(2 / 3, abs=0.1)
    assert program.predict.demos[:2] == examples(2)
    assert [demo.label for demo in program.predict.demos] == LABELS
    assert "Tuned words." in lm.calls[-1].text
    assert report.usage.calls < 100


def test_a_cap_on_tokens_for_each_input_binds_or_is_an_error():
    _, report, _ = search(max_tokens_per_input=80)
    assert report.tokens_per_input[0] < report.tokens_per_input[1] <= 80
    with pytest.raises(sg.InputError, match="The cheapest took"):
        search(max_tokens_per_input=5)


def test_the_artifact_is_the_same_at_any_concurrency(tmp_path):
    for concurrency in (1, 8):
        program, _, _ = search(noisy, sg.ChainOfThought(SIGNATURE), concurrency=concurrency)
        sg.save(program, tmp_path / str(concurrency))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "8").read_bytes()


def test_no_request_is_sent_twice():
    _, _, lm = search(noisy)
    assert len({call.text for call in lm.calls}) == len(lm.calls)


def test_a_kept_memory_is_left_out_of_the_search():
    memory = ["Mine."]
    student = sg.Reflexion(SIGNATURE, evaluator=lambda *_: False, max_trials=2, memory=memory)
    program, _, lm = search(None, student, budget=sg.Budget(calls=100))
    assert not any("Mine." in call.text for call in lm.calls)
    assert program.memory is memory
    assert memory == ["Mine."]


def test_a_run_that_never_stopped_teaches_react_to_stop():
    def model(call):
        number = int(re.findall(r"Double (\d+)", call.text)[-1])
        if "action" not in call.outputs:
            return {"answer": 2 * number * (number % 2)}
        if "give the answer." in call.text and call.last.startswith("Result"):
            return {"thought": "Done.", "action": {"answer": 2 * number}}
        doubling = {"tool": "calculator", "args": {"expression": f"2 * {number}"}}
        return {"thought": "Multiply.", "action": [doubling, doubling]}

    agent = sg.ReAct("question -> answer: float", tools=[sg.calculator])
    train = [dspy.Example(question=f"Double {n}", answer=2 * n) for n in range(1, 61)]
    sets = {"trainset": [each.with_inputs("question") for each in train]}
    program, report, _ = search(model, agent, sets, budget=sg.Budget(calls=300), max_demos=2)
    assert (report.calls_per_input, report.after.mean) == ((4, 2), 1)
    assert {len(demo.history) for demo in program.act.demos} == {1}


def test_a_lucky_start_on_few_examples_does_not_end_the_search():
    def lucky(call):
        number = int(re.search(r"\d+", call.last)[0])
        return learner(call) if number not in first else {"label": labels[number]}

    valset = split(examples(), seed=0).validation
    sets = {"trainset": examples(), "valset": valset}
    labels = {int(re.search(r"\d+", each.text)[0]): each.label for each in examples()}
    first = [int(re.search(r"\d+", e.text)[0]) for e in split(**sets, seed=0).validation[:7]]
    program, report, _ = search(lucky, sets=sets, budget=sg.Budget(calls=60))
    assert report.examples["selection"] > 7
    assert program.predict.demos


def test_a_small_budget_reaches_nearest_demos_where_there_are_labels():
    def copy_the_last(call):
        return call.messages[-2][1] if len(call.messages) > 2 else {"label": "red"}

    data = [each.copy(text=f"{each.label} {each.text}") for each in examples(100)]
    sets = {"trainset": [each.with_inputs("text") for each in data]}
    program, report, _ = search(copy_the_last, sets=sets, budget=sg.Budget(calls=60))
    assert (program.predict.nearest, report.after.mean) == (8, 1)


def test_reasoning_that_breaks_off_is_not_shown_where_other_reasoning_is_whole():
    def script(call):
        stop = "." if int(call.last.split()[1]) % 2 else ""
        reasoning = f"One must look at the last digit, and so to find out which label it has{stop}"
        is_right = len(call.messages) > 2 or call.last[-1] != "0"
        return {"reasoning": reasoning, "label": LABELS[int(call.last[-1]) if is_right else 1]}

    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=150))
    with dspy.context(lm=ScriptedModel(script)):
        demos = search.compile(sg.ChainOfThought(SIGNATURE), trainset=examples()).predict.demos
    assert demos
    assert all(str(demo.reasoning).endswith(".") for demo in demos)


def test_a_wide_race_is_the_same_at_any_concurrency_and_within_its_budget():
    def report(concurrency):
        options = {"budget": sg.Budget(calls=600), "storage": ":memory:"}
        search = sg.DemoSearch(sg.metrics.exact_match, concurrency=concurrency, **options)
        with dspy.context(lm=(lm := ScriptedModel(noisy))):
            search.compile(sg.FewShot(SIGNATURE), trainset=examples(400))
        assert len(lm.calls) == search.report.usage.calls <= 600
        return search.report

    assert (alone := report(1)) == report(64)
    assert alone.examples["selection"] >= 96
    assert alone.candidates > 1


@pytest.mark.parametrize("fields", [2, 12])
def test_a_record_of_many_fields_is_shown_covering_demos(fields):
    slots = {f"slot{n}": (str | None, None) for n in range(fields)}
    record = pydantic.create_model("Record", **slots)
    task = dspy.Signature("text -> record").with_updated_fields("record", record)
    rows = [
        dspy.Example(text=f"row {n}", record=record(slot0=str(n))).with_inputs("text")
        for n in range(60)
    ]
    options = {"student": sg.FewShot(task), "sets": {"trainset": rows}}

    def script(call):
        return {"record": {"slot0": call.last.split()[-1]} if len(call.messages) > 2 else {}}

    program, *_ = search(script, budget=sg.Budget(calls=30), **options)
    assert program.predict.nearest and program.predict.covering == (fields > 3)
