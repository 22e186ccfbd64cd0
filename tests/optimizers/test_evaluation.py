import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import SIGNATURE, examples, learner


def evaluate(script, count=9, program=None, **options):
    options = {"metric": sg.metrics.exact_match, **options}
    with dspy.context(lm=script if isinstance(script, dspy.LM) else ScriptedModel(script)):
        return sg.evaluate(program or sg.ZeroShot(SIGNATURE), examples(count), **options)


def test_a_score_has_its_n_interval_usage_and_outcomes_in_order():
    result = evaluate(learner)
    assert str(result) == "33.3% (95% interval 9.8% to 68.4%, n=9)"
    assert [outcome.example for outcome in result.outcomes] == examples(9)
    assert result.usage.calls == 9


def test_a_failed_request_is_not_a_wrong_answer(caplog):
    result = evaluate(
        lambda call: dspy.LMServerError("down") if "thing 1 " in call.last else learner(call)
    )
    assert (result.score.n, result.score.mean) == (8, 3 / 8)
    assert [outcome.score for outcome in result.failures] == [None]
    assert "1 of 9 examples could not be measured" in caplog.text


def test_retries_that_use_up_a_programs_own_budget_are_not_a_wrong_answer():
    def script(call):
        return dspy.LMServerError("down") if "thing 1 " in call.last else learner(call)

    program = sg.ZeroShot(SIGNATURE, budget=sg.Budget(calls=2))
    assert evaluate(ScriptedModel(script, num_retries=3), program=program).score.n == 8


def test_an_unreadable_reply_is_wrong_and_said_to_be():
    result = evaluate(lambda call: "?" if "thing 0 " in call.text else learner(call))
    assert (result.score.n, result.score.mean) == (9, 2 / 9)
    assert "1 of 9 examples gave no answer" in str(result)


@pytest.mark.parametrize(
    ("error", "calls"), [(dspy.LMAuthError("key"), 1), (dspy.LMServerError("down"), 5)]
)
def test_a_hopeless_evaluation_ends_early(error, calls):
    with pytest.raises(type(error)):
        evaluate(lm := ScriptedModel(lambda call: error), count=50, concurrency=1)
    assert len(lm.calls) == calls


def test_examples_beyond_the_budget_are_left_out():
    result = evaluate(learner, budget=sg.Budget(calls=4))
    assert (result.score.n, len(result.failures), result.usage.calls) == (4, 5, 4)


def test_a_metric_may_ask_a_model_on_the_same_budget():
    judge = sg.ZeroShot("label -> good: bool")
    result = evaluate(
        None, metric=lambda _, out: dspy.Prediction(score=judge(label=out.label).good)
    )
    assert (result.usage.calls, result.outcomes[0].usage.calls) == (18, 1)


def test_mistakes_are_named():
    with pytest.raises(sg.InputError, match="The metric returned None"):
        evaluate(learner, metric=lambda example, prediction: None)
    with pytest.raises(sg.InputError, match="with_inputs"):
        sg.evaluate(sg.ZeroShot(SIGNATURE), [dspy.Example(text="a")], metric=print)
    with pytest.raises(sg.InputError, match="is empty"):
        evaluate(learner, count=0)
