import copy
import pickle

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.agents import act, call, finish

TEXT = "Alice met Al at the  Café “Zur Straße” for 1,250 euros.\n会议在北京，共 3 天。"


class Person(pydantic.BaseModel):
    name: sg.Quote
    city: sg.Quote | None = pydantic.Field(max_length=20)


class Find(dspy.Signature):
    texts: list[str] = dspy.InputField()
    people: list[Person] = dspy.OutputField()


def ask(program, *replies, **inputs):
    with dspy.context(lm=ScriptedModel(replies)):
        return program(**inputs)


def quoted(reply, text=TEXT):
    return ask(sg.ZeroShot("text -> name: Quote | None"), {"name": reply}, text=text).name


@pytest.mark.parametrize(
    ("reply", "original"),
    [
        ("alice MET", "Alice met"),
        ('the cafe\u0301 "zur strasse"', "the  Café “Zur Straße”"),
        ("'1,250 euros'", "1,250 euros"),
        ("北京,共3天", "北京，共 3 天"),
    ],
)
def test_spacing_case_and_quotation_marks_are_forgiven(reply, original):
    quote = quoted(reply)
    assert (quote, quote.source) == (original, "text")
    assert TEXT[quote.start : quote.end] == quote


@pytest.mark.parametrize("reply", ["Bob", "Ali", "250", "1", "", " ", '""', "上海"])
def test_what_isnt_there_is_none_where_that_is_allowed(reply):
    assert quoted(reply) is None


def test_a_whole_word_is_found_after_a_part_of_one():
    assert quoted("Al").start == TEXT.index("Al at")


@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1))
def test_any_words_of_the_input_can_be_quoted(words):
    quote = quoted(words[-1], text := " ".join(words))
    assert text[quote.start : quote.end] == quote == words[-1].strip()


def test_what_isnt_there_is_repaired_or_else_an_error():
    program = sg.ChainOfThought("text -> name: Quote")
    wrong, right = ({"reasoning": "Bob.", "name": name} for name in ("Bob", "Alice"))
    out = ask(program, wrong, right, text=TEXT)
    assert (out.name.start, out.run.usage.calls) == (0, 2)
    with pytest.raises(sg.ReplyError):
        ask(program, wrong, wrong, wrong, text=TEXT)


def test_quotes_in_records_are_checked_also_after_loading(tmp_path):
    sg.save(program := sg.ZeroShot(Find), tmp_path / "find.json")
    reply, prompts = {"people": [{"name": "al", "city": "Paris"}]}, []
    for each in program, sg.load(tmp_path / "find.json"):
        with dspy.context(lm=(model := ScriptedModel([reply]))):
            (person,) = each(texts=["Nobody.", TEXT]).people
        prompts.append(repr(model.calls[0].request))
        for name in (
            person.name,
            copy.deepcopy(person).name,
            pickle.loads(pickle.dumps(person.name)),
        ):
            assert (name, name.source, name.start, person.city) == ("Al", "texts[1]", 10, None)
    assert prompts[0] == prompts[1]


def test_a_demo_and_an_earlier_answer_cant_be_quoted():
    demos = [{"text": "Bob left.", "chat": dspy.History(messages=[]), "name": "Bob"}]
    program = sg.FewShot("text, chat: dspy.History -> name: Quote | None", demos=demos)
    chat = dspy.History(messages=[{"text": "I am Eve.", "name": "Mallory"}])
    found = [
        ask(program, {"name": n}, text="Who?", chat=chat).name for n in ("Bob", "Mallory", "Eve")
    ]
    assert found == [None, None, "Eve"]


def test_an_agent_quotes_and_cites_the_passages_that_it_found():
    search = sg.document_search(
        {"Returns": "# Time\nSend it back within 30 days.", "Post": "Free."}
    )
    program = sg.ReAct("question -> answer: Quote", tools=[search])
    replies = act(call("search", query="returns")), finish("60 days"), finish("30 days")
    out = ask(program, *replies, question="How long?")
    assert (out.answer, out.answer.source, out.answer.start) == ("30 days", "Returns", 27)
    assert [passage.source for passage in out.run.sources] == ["Returns"]


def test_a_plain_predictor_checks_quotes_against_its_inputs():
    with dspy.context(adapter=sg.LeanAdapter()):
        out = ask(dspy.Predict(Find), {"people": [{"name": "Al", "city": "Rome"}]}, texts=[TEXT])
    assert (out.people[0].name.start, out.people[0].city) == (10, None)
