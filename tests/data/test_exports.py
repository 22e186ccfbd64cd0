"""Files that other tools write."""

import csv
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


def test_unreadable_parquet_names_the_cause(tmp_path, monkeypatch):
    (file := tmp_path / "a.parquet").write_bytes(b"PAR1 cut off")
    with pytest.raises(sg.InputError, match="Parquet"):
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


def test_label_studio_json(tmp_path):
    tasks = [labelled(row["text"], [row["label"]], [row["label"]]) for row in CLEAN]
    undone = [labelled("new"), labelled("skipped", ["billing"], was_cancelled=True)]
    assert read(tmp_path, "a.json", tasks + undone, skip_unlabelled=True) == CLEAN
    several = [labelled("a", ["y", "x"]), labelled("b", ["x, z"])]
    found = read(tmp_path, "a.json", several, "text -> tags: list[str]")
    assert [row["tags"] for row in found] == [["x", "y"], ["x, z"]]
    with pytest.raises(sg.InputError, match="item 1, has annotations that disagree"):
        read(tmp_path, "a.json", [labelled("a", ["x"], ["y"])])


def test_only_the_requested_split_is_read(tmp_path):
    splits = {"train": [list(row.values()) for row in CLEAN], "test": [["new", "other"]]}
    assert read(tmp_path, "a.json", splits) == CLEAN
    assert read(tmp_path, "a.json", splits, split="test") == [{"text": "new", "label": "other"}]
    with pytest.raises(sg.InputError, match="no split 'dev', only 'train', 'test'"):
        read(tmp_path, "a.json", splits, split="dev")
    with pytest.raises(sg.InputError, match="'train', item 1, has 2 values for the fields a, b, c"):
        read(tmp_path, "a.json", splits, "a, b -> c")


@pytest.mark.parametrize(
    ("present", "requested"), [("train", "test"), ("test", "train"), ("validation", "test")]
)
def test_missing_split_is_an_error(present, requested, tmp_path):
    rows = [["label", "text"], *([row["label"], row["text"]] for row in CLEAN)]
    with pytest.raises(sg.InputError, match=f"'{requested}'.*'{present}'"):
        read(tmp_path, "a.json", {present: rows}, split=requested)
    assert read(tmp_path, "a.json", {present: rows}, split=[requested, present]) == CLEAN


def test_differing_system_messages_need_an_input(tmp_path):
    chats = [chat("open?", "yes", system=["It is 9."]), chat("open?", "no", system=["It is 23."])]
    with pytest.raises(sg.InputError, match=r"line 2,.*'system'"):
        read(tmp_path, "a.jsonl", chats)
    found = read(tmp_path, "a.jsonl", chats, "system, text -> label")
    assert found[1] == {"system": "It is 23.", "text": "open?", "label": "no"}


def test_nested_keys_are_named_by_dotted_paths(tmp_path):
    rows = [{"fields": {"input": row["text"]}, "answers": [row["label"]]} for row in CLEAN]
    columns = {"text": "fields.input", "label": "answers.0"}
    assert read(tmp_path, "a.jsonl", rows, columns=columns) == CLEAN
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "a.parquet")
    assert list(map(dict, sg.read_examples(file, TASK, columns=columns))) == CLEAN
    with pytest.raises(sg.InputError, match=r"'fields\.other'"):
        read(tmp_path, "a.jsonl", rows, columns=columns | {"text": "fields.other"})


def test_nan_is_a_missing_label(tmp_path):
    rows = [*CLEAN, {"text": "new", "label": float("nan")}]
    assert read(tmp_path, "a.jsonl", rows, skip_unlabelled=True) == CLEAN


def test_batch_results(tmp_path):
    lines = [
        {"row": 1, "id": "a-1", "inputs": {"id": "-7"}, "outputs": {"label": "x"}},
        {"row": 2, "id": "a-2", "inputs": {"id": "8"}, "error": "timed out"},
        {"row": 3, "id": "a-3", "error": "is empty"},
    ]
    expected = [{"id": "-7", "label": "x"}]
    assert read(tmp_path, "a.jsonl", lines, "id -> label", skip_unlabelled=True) == expected
    (file := tmp_path / "a.csv").write_text("id,label,row,stop_reason,error\n'-7,x,1,finished,\n")
    assert list(map(dict, sg.read_examples(file, "id -> label"))) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_label_studio_flat_exports(name, tmp_path):
    cells = [{"choices": ["a, b", "c"]}, "c", [{"taxonomy": [["x", "y"], ["z"]]}], None]
    rows = [
        {"text": f"t{n}", "annotator": 1, "annotation_id": n} | ({"tags": cell} if cell else {})
        for n, cell in enumerate(cells, 1)
    ]
    rows.append({"text": "not annotated"})
    with (tmp_path / "a.csv").open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    (tmp_path / "a.json").write_text(json.dumps(rows))
    found = sg.read_examples(tmp_path / name, "text -> tags: list[str]", skip_unlabelled=True)
    assert [row.tags for row in found] == [["a, b", "c"], ["c"], ["x / y", "z"], []]


def test_label_studio_taxonomies_spans_and_empty_selections(tmp_path):
    def task(kind, *values):
        results = [{"from_name": "found", "type": kind, "value": value} for value in values]
        return {"data": {"text": "t"}, "annotations": [{"result": results}]}

    tasks = [task("taxonomy", {"taxonomy": [["a", "b"], ["c"]]}), task("taxonomy")]
    found = read(tmp_path, "a.json", tasks, "text -> tags: list[str]")
    assert [row["tags"] for row in found] == [["a / b", "c"], []]
    spans = [{"start": start, "end": start + 3, "labels": ["X"]} for start in (10, 2)]
    (row,) = read(tmp_path, "a.json", [task("labels", *spans)], "text -> spans: list[dict]")
    assert row["spans"] == spans[::-1]


def test_parquet_nanoseconds_maps_and_class_labels(tmp_path):
    nanoseconds, label = pyarrow.timestamp("ns"), {"names": ["neg", "pos"], "_type": "ClassLabel"}
    counts = pyarrow.map_(pyarrow.string(), pyarrow.int64())
    features = {"label": label, "tags": {"feature": label, "_type": "Sequence"}}
    columns = {
        "at": pyarrow.array([1_000_001_001] * 2, nanoseconds),
        "times": pyarrow.array([[1_000_001_001]] * 2, pyarrow.list_(nanoseconds)),
        "counts": pyarrow.array([[("a", 1)], []], counts),
        "label": [1, -1],
        "tags": [[0, 1], []],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pyarrow.table(columns, metadata=metadata), file := tmp_path / "a.parquet")
    task = "at: datetime, times: list[datetime], counts: dict[str, int] -> label, tags: list[str]"
    (row,) = sg.read_examples(file, task, skip_unlabelled=True)
    at = datetime.datetime(1970, 1, 1, 0, 0, 1, 1)
    assert row.values() == [at, [at], {"a": 1}, "pos", ["neg", "pos"]]
    (row,) = sg.read_examples(file, "tags: list[int] -> label: int", skip_unlabelled=True)
    assert row.values() == [[0, 1], 1]
