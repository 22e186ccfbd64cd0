import io
import pickle
import sys
import zipfile

import bm25s
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.retrieval import index, loaders
from support.sorting import WordEmbedder

LEAVE = """---
owner: people
---
# Leave

## Holidays
Staff get 25 days of holiday.

```sh
# not a heading
```

Sickness
--------
Phone IT before nine.

## Closed on Mondays
"""


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "handbook" / "zh").mkdir(parents=True)
    (root.parent / "leave.md").write_text(LEAVE)
    (root.parent / "travel.txt").write_text("Trains are booked in second class.")
    (root / "报销.md").write_text(
        "出差的住宿费每晚最多报销四百元，发票需要在一个月内提交。", "gb18030"
    )
    return root.parent


def sources(documents, query, k=3, **options):
    return [passage.source for passage in documents.search(query, k, **options)]


def test_a_passage_knows_its_file_heading_and_position(folder):
    documents = sg.Documents(folder)
    (passage,) = documents.search("how many holidays?", k=1)
    assert (passage.source, passage.heading) == ("leave.md", "Leave > Holidays")
    assert LEAVE[passage.start : passage.end] == passage.text
    assert "# not a heading" in passage.text
    assert documents.search("IT", k=1)[0].heading == "Leave > Sickness"
    assert "Mondays" in documents.search("monday", k=1)[0].text
    assert sources(documents, "住宿费能报销多少？") == ["zh/报销.md"]
    assert documents.search("zebra") == documents.search("") == documents.search("the") == []


@given(st.text("ab 。中\n\r#=é😀", min_size=1, max_size=200).filter(lambda text: "a" in text))
def test_passages_are_slices_of_their_text_within_the_size(text):
    documents = sg.Documents({"title": text}, passage_size=20)
    found = documents.search("title", k=500)
    assert len(found) == len(documents)
    assert all(text[p.start : p.end] == p.text and len(p.text) <= 20 for p in found)


@given(st.text("ab 。\n", max_size=200))
def test_splitting_by_blocks_loses_and_repeats_nothing(text):
    parts = loaders.split_text(text, 3)
    assert all(text.startswith(part, at) for at, part in parts)
    assert "".join("".join(part for _, part in parts).split()) == "".join(text.split())


def test_files_may_be_listed_and_a_text_is_no_file(folder):
    for files in ([folder / "leave.md", folder / "travel.txt"], map(str, folder.glob("*.*"))):
        assert sources(sg.Documents(files), "trains") == ["travel.txt"]
    assert sources(sg.Documents(["Trains run.", "Read travel.txt"]), "travel") == ["1"]


def word_file(heading, text):
    def paragraph(words, style=""):
        return f"<w:p><w:pPr>{style}</w:pPr><w:r><w:t>{words}</w:t></w:r></w:p>"

    body = paragraph(heading, '<w:pStyle w:val="Heading1"/>') + paragraph(text)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        xml = f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'
        file.writestr("word/document.xml", xml)
    return content.getvalue()


def pdf_file(*pages):
    import pypdf
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = pypdf.PdfWriter()
    font = names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(200, 200), StreamObject()
        stream.set_data(f"BT /F 9 Tf 9 99 Td ({text}) Tj ET".encode())
        page.update(names(Contents=stream, Resources=names(Font=names(F=font))))
    writer.write(content := io.BytesIO())
    return content.getvalue()


def test_pdf_word_and_html_are_read(tmp_path):
    (tmp_path / "a.PDF").write_bytes(pdf_file("Nothing.", "Badges are blue."))
    (tmp_path / "b.docx").write_bytes(word_file("Parking", "Bicycles stay outside."))
    page = "<title>secret</title><script>secret()</script>"
    page += "<h2>Food</h2><p>Lunch_is <b>free</b> &amp; hot.</p>"
    (tmp_path / "c.html").write_text(page)
    documents = sg.Documents(tmp_path)
    assert [str(*documents.search(query)) for query in ("badge", "bicycle", "lunch secret")] == [
        "a > page 2: Badges are blue.",
        "b > Parking: Bicycles stay outside.",
        "c > Food: Lunch_is free & hot.",
    ]


def test_a_file_that_cant_be_read_is_named_and_costs_no_other(folder, caplog, monkeypatch):
    bad = {"a.pdf": b"%PDF-", "scan.pdf": pdf_file(""), "b.docx": b"no", "c.md": bytes(range(9))}
    bad |= {"d.png": b"", "e.html": b"<p>Hello</p>"}
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    (folder / "loop").symlink_to(folder)
    (folder / ".hidden.md").write_text("Trains.")
    monkeypatch.setitem(sys.modules, "markdownify", None)
    documents = sg.Documents(folder)
    assert documents.skipped.keys() == {*bad, "loop"}
    assert all(name in caplog.text for name in bad)
    assert "[documents]" in documents.skipped["e.html"]
    assert sources(documents, "trains") == ["travel.txt"]


@pytest.mark.parametrize("source", ["no such folder", ["no.md"], [], {}, [" "], [1], None])
def test_it_needs_documents(source):
    with pytest.raises(sg.InputError, match="documents"):
        sg.Documents(source)


@pytest.mark.parametrize("options", [{"k": 0}, {"mix": 2}, {"hops": 3}, {"query": None}])
def test_bad_options_are_refused(options):
    with pytest.raises(sg.InputError):
        sg.Documents(["Text."]).search(**{"query": "text"} | options)


def synonyms(texts):
    return [[any(w in text for w in ("car", "automobile")), "fish" in text, 0.1] for text in texts]


def test_the_mix_weighs_the_embedder_against_bm25():
    documents = sg.Documents({"a": "An automobile.", "b": "A red fish."}, embedder=synonyms)
    assert sources(documents, "red car", 1, mix=0) == ["b"]
    assert sources(documents, "red car", 1, mix=1) == sources(documents, "car", 1) == ["a"]


def test_queries_and_passages_go_to_their_own_embedders():
    embedder = WordEmbedder()
    embedder.for_queries, embedder.for_passages = WordEmbedder(), WordEmbedder()
    sg.Documents(["Some text"], embedder=embedder).search("text")
    assert (embedder.for_queries.seen, embedder.for_passages.seen) == (["text"], ["Some text"])


def test_a_reranker_orders_the_best_passages():
    texts = ["Cats, cats.", "Cats sleep for most of the day.", "Dogs."]
    longest = sg.Documents(texts, reranker=lambda query, texts: list(map(len, texts)))
    assert (sources(sg.Documents(texts), "cats"), sources(longest, "cats", 1)) == (
        ["0", "1"],
        ["1"],
    )
    with pytest.raises(sg.InputError):
        sg.Documents(texts, reranker=lambda query, texts: texts).search("cats")


def test_a_second_hop_follows_a_title_that_the_first_passage_names():
    texts = {
        "Night Ferry (film)": "Night Ferry was directed by Ada Voss.",
        "Ferries": "A night ferry is a ship. One was directed to port, where a child was born.",
        "Ada Voss": "Voss was born in Bremen.",
        "Bo Lind": "Born in Lund.",
    }
    documents, query = sg.Documents(texts), "Where was the one who directed Night Ferry born?"
    assert "Ada Voss" not in sources(documents, query, 2)
    assert "Ada Voss" in sources(documents, query, 3, hops=2)


def test_a_saved_index_finds_the_same_and_embeds_no_passage(folder, tmp_path):
    documents = sg.Documents(folder, embedder=WordEmbedder())
    documents.save(tmp_path / "index")
    loaded = sg.Documents.load(tmp_path / "index", embedder=(embedder := WordEmbedder()))
    assert len(embedder.seen) == 1  # The text that tells which embedder it is.
    for copy in loaded, pickle.loads(pickle.dumps(loaded)):
        for query in "holiday trains", "报销":
            assert copy.search(query, hops=2) == documents.search(query, hops=2) != []
    for other in None, WordEmbedder("another"):
        with pytest.raises(sg.InputError, match="embedder"):
            sg.Documents.load(tmp_path / "index", embedder=other)


def test_a_missing_damaged_or_pickled_index_is_refused(tmp_path):
    file = tmp_path / loaders.INDEX_FILE
    sg.Documents(["Text."]).save(tmp_path)
    pickled = io.BytesIO()
    np.savez(pickled, header=np.array([{}]))
    for content in file.read_bytes()[:-300], b"", pickled.getvalue(), None:
        file.unlink() if content is None else file.write_bytes(content)
        with pytest.raises(sg.InputError):
            sg.Documents.load(tmp_path)


def test_an_update_reads_and_embeds_only_what_changed(folder, monkeypatch):
    sg.Documents(folder, embedder=WordEmbedder()).save(folder / "index")
    documents = sg.Documents.load(folder / "index", embedder=(embedder := WordEmbedder()))
    (folder / "leave.md").write_text(LEAVE.replace("25", "30"))
    (folder / "pets.md").write_text("Dogs are welcome.")
    (folder / "travel.txt").unlink()
    read, own = [], loaders._read
    monkeypatch.setattr(loaders, "_read", lambda file: read.append(file.name) or own(file))
    embedder.seen.clear()
    documents.update()
    assert (read, len(embedder.seen), documents.skipped) == (["leave.md", "pets.md"], 2, {})
    fresh = sg.Documents(folder, embedder=embedder)
    assert documents.search("holiday dogs trains", 9) == fresh.search("holiday dogs trains", 9)


@given(st.lists(st.text("abc 中文", max_size=12), min_size=1), st.text("abc 中文", max_size=12))
def test_the_index_scores_exactly_as_bm25s_does(texts, query):
    """So that a saved program picks the same nearest demos."""
    bm25 = bm25s.BM25()
    bm25.index([index._loose_terms(text) or [" "] for text in texts], show_progress=False)
    expected = bm25.get_scores(index._loose_terms(query) or [" "])
    assert index.Index(texts, loose=True).scores(query).tolist() == expected.tolist()


def test_a_leading_rule_is_no_front_matter_and_a_lock_file_is_no_document(tmp_path):
    (tmp_path / "terms.md").write_text("---\n\n# Refunds\n\nThirty days.\n\n---\n\nEnd.")
    (tmp_path / "~$terms.docx").write_bytes(b"\x05owner")
    documents = sg.Documents(tmp_path)
    assert (documents.search("thirty")[0].heading, documents.skipped) == ("Refunds", {})
