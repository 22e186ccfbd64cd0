"""Files that other tools write."""

import datetime
import json
import sys

import pyarrow
import pytest
from pyarrow import parquet

import stratagem as sg

TASK = "text -> label"
CLEAN = [{"text": "包裹, late", "label": "delivery"}, {"text": "007", "label": "billing"}]


def read(folder, name, data, task=TASK, **options):
    lines = data if name.endswith("jsonl") else [data]
    (folder / name).write_text("\n".join(map(json.dumps, lines)))
    return [dict(example) for example in sg.read_examples(folder / name, task, **options)]


def chat(*texts, system=()):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [*({"role": "system", "content": text} for text in system), *turns]}


def labelled(text, *choices, **more):
    def annotation(chosen):
        value = {"choices": chosen}
        return {"result": [{"from_name": "topic", "type": "choices", "value": value}], **more}

    return {"id": 1, "data": {"ticket": text}, "annotations": list(map(annotation, choices))}


def test_parquet_keeps_its_types(tmp_path):
    rows = [{"Text": "a", "day": datetime.date(2024, 3, 4), "tags": ["x"], "n": None, "blob": b"0"}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "a.parquet")
    (example,) = sg.read_examples(file, "text, n: Optional[int] -> day: date, tags: list[str]")
    assert dict(example) == {"text": "a", "n": None, "day": rows[0]["day"], "tags": ["x"]}
    with pytest.raises(sg.InputError, match="no column 'label'"):
        sg.read_examples(file, TASK)


def test_parquet_that_cannot_be_read_says_why(tmp_path, monkeypatch):
    (file := tmp_path / "a.parquet").write_bytes(b"PAR1 cut off")
    with pytest.raises(sg.InputError, match="not a whole Parquet file"):
        sg.read_examples(file, TASK)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(sg.InputError, match=r"pip install '.\[parquet\]'"):
        sg.read_examples(file, TASK)


def test_chats_give_the_last_message_and_its_reply(tmp_path, caplog):
    chats = [chat(*row.values(), system=["Sort it."]) for row in CLEAN]
    assert read(tmp_path, "a.jsonl", chats) == CLEAN
    assert "system messages" in caplog.text
    assert read(tmp_path, "a.json", chats[0]) == CLEAN[:1]


def test_a_reply_in_json_fills_several_outputs(tmp_path):
    found = read(tmp_path, "a.jsonl", [chat("hi", '{"a": 1, "b": "x"}')], "q -> a: int, b")
    assert found == [{"q": "hi", "a": 1, "b": "x"}]


def test_earlier_turns_need_a_history(tmp_path):
    chats = [chat("hi", "hello", "where?", "here")]
    with pytest.raises(sg.InputError, match="item 1, has earlier turns"):
        read(tmp_path, "a.jsonl", chats)
    (row,) = read(tmp_path, "a.jsonl", chats, "text, history: dspy.History -> label")
    assert (row["text"], row["label"]) == ("where?", "here")
    assert row["history"].messages == chats[0]["messages"][:2]


def test_a_label_studio_export(tmp_path):
    tasks = [labelled(row["text"], [row["label"]], [row["label"]]) for row in CLEAN]
    undone = [labelled("new"), labelled("skipped", ["billing"], was_cancelled=True)]
    assert read(tmp_path, "a.json", tasks + undone, skip_unlabelled=True) == CLEAN
    several = [labelled("a", ["y", "x"]), labelled("b", ["x, z"])]
    found = read(tmp_path, "a.json", several, "text -> tags: list[str]")
    assert [row["tags"] for row in found] == [["x", "y"], ["x, z"]]
    with pytest.raises(sg.InputError, match="item 1, has annotations that disagree"):
        read(tmp_path, "a.json", [labelled("a", ["x"], ["y"])])


def test_splits_are_never_mixed(tmp_path, caplog):
    splits = {"train": [list(row.values()) for row in CLEAN], "test": [["new", "other"]]}
    assert read(tmp_path, "a.json", splits) == CLEAN
    assert "and not 'test'" in caplog.text
    assert read(tmp_path, "a.json", splits, split="test") == [{"text": "new", "label": "other"}]
    with pytest.raises(sg.InputError, match="no split 'dev', only 'train', 'test'"):
        read(tmp_path, "a.json", splits, split="dev")
    with pytest.raises(sg.InputError, match="'train', item 1, has 2 values for the fields a, b, c"):
        read(tmp_path, "a.json", splits, "a, b -> c")


def test_a_missing_split_is_told_and_a_header_is_no_row(tmp_path, caplog):
    rows = [["label", "text"], *([row["label"], row["text"]] for row in CLEAN)]
    assert read(tmp_path, "a.json", {"train": rows, "test": []}, split="test") == CLEAN
    assert "no rows under 'test'" in caplog.text
