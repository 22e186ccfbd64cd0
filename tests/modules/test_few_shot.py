import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.tasks import ask

DEMOS = [
    {"text": "my parcel is late", "label": "delivery"},
    {"text": "I was charged twice", "label": "billing"},
    {"text": "快递还没有送到", "label": "配送"},
    {"text": "发票抬头写错了", "label": "账单"},
]


def shown(program, text):
    ask(program, lm := ScriptedModel(), text=text)
    return [text for role, text in lm.calls[0].messages[:-1] if role == "user"]


def test_role_instructions_and_demos_stand_in_order():
    task = dspy.Signature("text -> label", "Sort tickets.")
    program = sg.FewShot(task, role="You are a clerk.", instructions="Be brief.", demos=DEMOS[:1])
    ask(program, lm := ScriptedModel(), text="hello")
    assert lm.calls[0].messages == [
        ("system", 'You are a clerk.\nSort tickets.\nBe brief.\nReply in JSON: {"label": string}'),
        ("user", "my parcel is late"),
        ("assistant", '{"label": "delivery"}'),
        ("user", "hello"),
    ]


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("Charged again?", "I was charged twice"),
        ("my charges", "I was charged twice"),
        ("怎么开发票", "发票抬头写错了"),
        ("我的快递呢", "快递还没有送到"),
    ],
)
def test_the_nearest_demo_stands_last(text, nearest):
    demos = shown(sg.FewShot("text -> label", demos=DEMOS, nearest=2), text)
    assert len(demos) == 2
    assert demos[-1] == nearest


def test_the_name_of_a_demos_label_counts_towards_its_likeness():
    program = sg.FewShot(
        "text -> label: Literal['delivery', 'billing']", demos=DEMOS[:2], nearest=1
    )
    assert shown(program, "your bill") == ["I was charged twice"]


def test_a_grade_is_no_name():
    demos = [{"text": "dead", "stars": "1"}, {"text": "superb", "stars": "5"}]
    program = sg.FewShot("text -> stars: Literal['1', '5']", demos=demos, nearest=1)
    assert shown(program, "5 days, 5 calls, dead") == ["dead"]


@pytest.mark.parametrize("text", ["zebra", "", "!!!"])
def test_an_input_like_no_demo_still_gets_some(text):
    assert len(shown(sg.FewShot("text -> label", demos=DEMOS, nearest=2), text)) == 2


def test_an_embedder_sees_the_demos_once():
    batches = []

    def embed(texts):
        batches.append(texts)
        return [[1.0, 0.0] if "charged" in t or "money" in t else [0.0, 1.0] for t in texts]

    embedder = dspy.Embedder(embed, caching=False)
    program = sg.FewShot("text -> label", demos=DEMOS, nearest=1, embedder=embedder)
    assert shown(program, "money") == shown(program, "more money") == ["I was charged twice"]
    assert [len(batch) for batch in batches] == [4, 1, 1]
    assert program.deepcopy().predict.embedder is embedder


def test_replaced_demos_are_indexed_again():
    program = sg.FewShot("text -> label", demos=DEMOS, nearest=1)
    shown(program, "parcel")
    program.predict.demos = [{"text": "a new parcel", "label": "delivery"}]
    assert shown(program, "parcel") == ["a new parcel"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demos": [{"text": "x"}]}, "Demo 1 has no 'label'"),
        ({"demos": [{"text": "x", "label": "c"}]}, "'label' of demo 1 is not valid"),
        ({"demos": ["x"]}, "must be a dict"),
        ({"nearest": 0}, "nearest must be"),
        ({"embedder": print}, "Say how many"),
        ({"budget": 5}, "must be a Budget"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sg.InputError, match=message):
        sg.FewShot("text -> label: Literal['a', 'b']", **options)
