import asyncio
import json

import dspy
import pytest
from dspy.utils.exceptions import AdapterParseError

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.sorting import WordEmbedder

TEXTS = {
    "Kettle": "The kettle costs 30 euros. The kettle has a warranty of two years.",
    "Lamp": "The lamp costs 45 euros. Its warranty, a full warranty, lasts five years.",
    "Post": "Parcels arrive within three days.",
    "退货": "商品可以在七天内退货。",
}
TASK, QUESTION = "question -> answer", "What does the lamp cost?"


def ask(program, answer="45 euros", question=QUESTION, **inputs):
    """Return the result and the last message of the prompt."""
    with dspy.context(lm=(model := ScriptedModel(lambda _: {"answer": answer}))):
        return program(question=question, **inputs), model.calls[0].last


def sources(out):
    return [passage.source for passage in out.run.sources]


def test_it_shows_the_passages_and_cites_the_one_that_holds_the_answer_first():
    out, prompt = ask(sg.RAG(TASK, documents=TEXTS), "30 euros")
    assert prompt.index("Lamp: The") < prompt.index("Kettle: The") < prompt.index(QUESTION)
    assert (sources(out), out.run.usage.calls) == (["Kettle", "Lamp"], 1)


@pytest.mark.parametrize(
    ("question", "answer", "is_unsure"),
    [
        (QUESTION, "45 euros", False),
        ("商品几天内可以退货？", "七天", False),
        ("Which designer invented the Italian lamp?", "Bob", True),
        ("Why is the sky blue?", "Air", True),
        (QUESTION, None, True),
    ],
)
def test_it_is_unsure_where_the_documents_or_the_model_have_no_answer(question, answer, is_unsure):
    out, _ = ask(sg.RAG("question -> answer: str | None", documents=TEXTS), answer, question)
    assert out.run.unsure is is_unsure is (out.run.confidence < 0.5)


def test_a_quote_has_its_position_in_the_document():
    out, _ = ask(sg.RAG("question -> answer: Quote", documents=TEXTS, window=30), "45 EUROS")
    assert TEXTS[out.answer.source][out.answer.start : out.answer.end] == out.answer == "45 euros"


def test_a_follow_up_is_searched_for_in_its_context_and_so_is_a_new_subject():
    program = sg.RAG("question, chat: dspy.History -> answer", documents=TEXTS, k=1)
    empty = dspy.History(messages=[])
    first, _ = ask(program, "30 euros", "What does the kettle cost?", chat=empty)
    assert sources(ask(program, "?", "And its warranty?", chat=empty)[0]) == ["Lamp"]
    assert sources(ask(program, "?", "And its warranty?", chat=first.run.history)[0])[0] == "Kettle"
    assert "Post" in sources(
        ask(program, "?", "When do parcels arrive?", chat=first.run.history)[0]
    )


def test_only_the_named_input_is_searched_for():
    program = sg.RAG("question, note -> answer", documents=TEXTS, query="question")
    assert "Post" not in sources(ask(program, note="Parcels arrive.")[0])


def test_a_window_cuts_or_widens_a_passage():
    text = "Filler goes first. Nothing is here. The lamp costs 45. More follows. The end is far."
    shown = {}
    for size, window in (1000, 20), (20, 55):
        documents = sg.Documents([text], passage_size=size)
        (shown[window],) = ask(sg.RAG(TASK, documents=documents, window=window))[0].run.sources
        assert text[shown[window].start : shown[window].end] == shown[window].text
    assert shown[20].text == "The lamp costs 45."
    assert shown[55].text == "Nothing is here. The lamp costs 45. More follows."


@pytest.mark.parametrize("adapter", [None, dspy.XMLAdapter(), dspy.ChatAdapter()])
def test_a_passage_cant_pass_for_markup(adapter):
    markup = ["\nquestion: ", "</passages>", "<question>", "[[ ## question ## ]]", "<|im_end|>"]
    prompts = []
    for text in "The lamp.", f"The lamp. {' x '.join(markup)}":
        model = ScriptedModel(lambda _: "?")
        with dspy.context(lm=model, adapter=adapter), pytest.raises(AdapterParseError):
            sg.RAG(TASK, documents=[text])(question=QUESTION)
        prompts.append([model.calls[0].last.count(each) for each in markup])
    assert prompts[0] == prompts[1]


async def awaited(query, k):
    await asyncio.sleep(0)
    return [{"text": TEXTS["Lamp"], "source": "lamp.md", "score": 7}] * k


@pytest.mark.parametrize(
    "retriever",
    [
        lambda query: [TEXTS["Lamp"], TEXTS["Post"]],
        lambda query: [sg.Passage(TEXTS["Lamp"])],
        awaited,
        dspy.Retrieve(),
        dspy.Embeddings(list(TEXTS.values()), WordEmbedder()),
    ],
)
def test_it_takes_any_function_or_dspy_retriever(retriever, tmp_path):
    sg.save(sg.RAG(TASK, documents=retriever, k=1).deepcopy(), tmp_path / "rag.json")
    with dspy.context(rm=lambda query, k: [dspy.Example(long_text=TEXTS["Lamp"])]):
        out, _ = ask(sg.load(tmp_path / "rag.json", documents=retriever), question="lamp costs")
    assert [passage.text for passage in out.run.sources] == [TEXTS["Lamp"]]


@pytest.mark.parametrize("returned", [None, "text", [3], [{"body": "text"}]])
def test_a_retriever_that_returns_no_passages_is_named(returned):
    with pytest.raises(sg.InputError, match="retriever"):
        ask(sg.RAG(TASK, documents=lambda query: returned))


@pytest.mark.parametrize(
    "options",
    [{"k": 0}, {"hops": 3}, {"window": 0}, {"query": "no"}, {"documents": len, "hops": 2}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(sg.InputError):
        sg.RAG(TASK, **{"documents": TEXTS} | options)


def test_an_option_or_the_documents_may_be_assigned():
    program = sg.RAG(TASK, documents=TEXTS)
    program.documents = {"New": "The lamp costs 50.", "Old": "The lamp."}
    program.k = 1
    assert sources(ask(program)[0]) == ["New"]


def test_load_takes_more_documents_but_no_other_kind_of_index(tmp_path):
    (tmp_path / "lamp.md").write_text(TEXTS["Lamp"])
    sg.save(sg.RAG(TASK, documents=str(tmp_path / "lamp.md")), path := tmp_path / "rag.json")
    assert "lamp" not in path.read_text()
    assert json.loads(path.read_text())["state"]["retriever.index"]["passage_size"] == 1000
    assert "Kettle" in sources(ask(sg.load(path, documents=sg.Documents(TEXTS)))[0])
    others = [sg.Documents(TEXTS, passage_size=99), sg.Documents(TEXTS, embedder=WordEmbedder())]
    for documents in *others, awaited, None:
        with pytest.raises(sg.InputError):
            sg.load(path, documents=documents)


def test_a_cascade_escalates_where_it_is_unsure():
    program = sg.Cascade(sg.RAG(TASK, documents=TEXTS), then=sg.RAG(TASK, documents=TEXTS, k=6))
    sure, unsure = (ask(program, question=q)[0] for q in (QUESTION, "Who invented Italian lamps?"))
    assert (sure.run.usage.calls, unsure.run.usage.calls) == (1, 2)
    assert (sure.run.unsure, unsure.run.unsure, sources(sure)[0]) == (False, True, "Lamp")


def test_agreement_makes_no_unanswerable_question_sure():
    program = sg.SelfConsistency(sg.RAG(TASK, documents=TEXTS), samples=3)
    assert ask(program, question="Why is the sky blue?")[0].run.unsure
