import csv
import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.data import tickets


def read(folder, content, signature="text -> label", name="data.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [dict(example) for example in sg.read_examples(folder / name, signature)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\n007,NA\n"),
        ("a.CSV", "\ufeffid; Label ;TEXT\r\n\r\n1;NA;007;\r\n;;\r\n"),
        ("a.tsv", "text\tlabel\n007\tNA".encode("utf-16")),
        ("a.jsonl", '{"text": "007", "label": "NA", "id": 1}\n\n'),
    ],
)
def test_text_is_unchanged(tmp_path, name, content):
    assert read(tmp_path, content, name=name) == [{"text": "007", "label": "NA"}]


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0")).filter(str.strip),
        min_size=1,
        max_size=5,
    )
)
def test_any_text_round_trips_through_csv(tmp_path_factory, texts):
    csv.writer(file := io.StringIO()).writerows(
        [("text", "label"), *((text, "a") for text in texts)]
    )
    assert [row["text"] for row in read(tmp_path_factory.getbasetemp(), file.getvalue())] == [
        text.replace("\r\n", "\n").replace("\r", "\n") for text in texts
    ]


def test_values_are_converted_to_field_types(tmp_path):
    signature = "n: int, tags: list[str], note: Optional[str] -> ok: bool, stars: Literal[1, 2]"
    assert read(tmp_path, 'n,tags,note,ok,stars\n 3,"[""a""]",,TRUE,2', signature) == [
        {"n": 3, "tags": ["a"], "note": None, "ok": True, "stars": 2}
    ]
    assert read(tmp_path, '{"text": 1, "label": true}', name="a.jsonl") == [
        {"text": "1", "label": "true"}
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,kind\na,1", "no column 'label', only 'text', 'kind'"),
        ("a.csv", "text,label,label\na,1,2", "more than one column 'label'"),
        ("a.csv", 'text,label\n"a\nb",1\nc,x', "line 4, column 'label', holds 'x'"),
        ("a.csv", "text,label\na", "line 2, column 'label', is empty"),
        ("a.csv", "text,label\na,b,1", "line 2, has 3 cells under 2 columns"),
        ("a.csv", 'text,label\n"a,1\nb,2', "line 2, is not valid CSV"),
        ("a.json", '[{"text": "a", "label": 1},', "not valid JSON"),
        ("a.json", '[{"text": "a", "label": 1}, 2]', "item 2, is not a JSON object"),
        ("a.jsonl", '{"label": 1, "text": ' + "[" * 60 + "]" * 60 + "}", "over 50 levels"),
        ("a.json", "[" * 100_000, "over 50 levels"),
        ("a.xlsx", "text,label", "xlsx"),
        ("a.csv", "text,label\n", "holds no examples"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text"', "line 2, is not a JSON object"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1}', "not valid Unicode"),
        ("a.pdf", "", "Can't tell the format"),
    ],
)
def test_errors_name_their_location(tmp_path, name, content, message):
    with pytest.raises(sg.InputError, match=message):
        read(tmp_path, content, "text -> label: int", name)


@pytest.mark.parametrize(("language", "each"), [("en", 34), ("zh", 20)])
def test_the_bundled_tickets_are_balanced_and_distinct(language, each):
    examples = tickets(language)
    assert list(Counter(example.label for example in examples).values()) == [each] * 6
    assert len({example.text for example in examples}) == 6 * each
