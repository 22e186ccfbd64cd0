"""A RAG on a real vector database: PostgreSQL with pgvector, started on loopback."""

import os
from pathlib import Path

import dspy
import psycopg
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.postgres import find_binaries, postgres
from support.sorting import WordEmbedder

ITEMS = [
    f"{a}{b}" for a in ("tea", "ink", "oil", "jam") for b in ("pot", "cup", "jar", "can", "box")
]


@pytest.fixture
def connection():
    given = os.environ.get("PGVECTOR_BIN")
    if (binaries := Path(given) if given else find_binaries()) is None:
        pytest.skip("PostgreSQL is not installed. .ci/run installs it.")
    with postgres(binaries) as url, psycopg.connect(url, autocommit=True) as connection:
        try:
            connection.execute("CREATE EXTENSION vector")
        except (psycopg.errors.FeatureNotSupported, psycopg.errors.UndefinedFile):
            pytest.skip("Set PGVECTOR_BIN to the bin folder of a PostgreSQL that has pgvector.")
        yield connection


def test_it_is_compiled_saved_and_run_on_pgvector(connection, tmp_path):
    def vector(text):
        return str(WordEmbedder()([text])[0].tolist())

    def search(query, k):
        rows = connection.execute(
            "SELECT body, file, 1 - (embedding <=> %s::vector) AS score FROM passages "
            "ORDER BY score DESC, file LIMIT %s",
            [vector(query), k],
        )
        return [{"text": body, "source": file, "score": score} for body, file, score in rows]

    def reader(call):
        item = call.last.split()[-1]
        return {"answer": call.last.partition(f"{item} stands on shelf ")[2][:2].strip() or None}

    connection.execute("CREATE TABLE passages (file text, body text, embedding vector(64))")
    rows = []
    for shelf, item in enumerate(ITEMS, 10):
        body = f"{item} stands on shelf {shelf}"
        connection.execute(
            "INSERT INTO passages VALUES (%s, %s, %s)", [f"{item}.md", body, vector(body)]
        )
        rows.append(
            dspy.Example(question=f"shelf of {item}", answer=str(shelf)).with_inputs("question")
        )
    optimizer = sg.DemoSearch(sg.metrics.answer_match, storage=":memory:")
    with dspy.context(lm=ScriptedModel(reader)):
        student = sg.RAG("question -> answer: Quote | None", documents=search)
        sg.save(optimizer.compile(student, trainset=rows), tmp_path / "rag.json")
        out = sg.load(tmp_path / "rag.json", documents=search)(question="shelf of inkjar")
    assert (out.answer, out.answer.source, out.run.unsure) == ("17", "inkjar.md", False)
    assert out.run.sources[0].source == "inkjar.md"
    assert 0 < out.run.sources[0].score < 1
