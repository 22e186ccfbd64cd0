import json
import re
from pathlib import Path

import pytest

import stratagem as sg
from stratagem.cli import main
from stratagem.cli.documents import open_documents
from support.sorting import WordEmbedder

ITEMS = [a + b for a in ("tea", "ink", "oil", "jam") for b in ("pot", "cup", "jar", "can", "box")]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, server):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    rows = ["question,answer", "Who painted the shelf in Rome?,", "Why are violins so costly?,"]
    for shelf, item in enumerate(ITEMS, 10):
        Path("docs", f"{item}.md").write_text(f"The {item} stands on shelf {shelf}.")
        rows.append(f"Which shelf has the {item}?,{shelf}")
    Path("data.csv").write_text("\n".join(rows))
    server.reply = lambda body: {
        "answer": [*re.findall(r"shelf (\d+)", body["messages"][-1]["content"]), "0"][0]
    }

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, "--model", "m", "--base-url", server.url])
        return ended.value.code, *capsys.readouterr()

    return run


def test_compile_run_and_eval_with_documents(cli):
    task = ["--signature", "question -> answer: str | None", "--max-calls", "40"]
    assert cli("compile", "data.csv", *task, "--documents", "docs", "-o", "rag.json")[0] == 0
    sg.Documents("docs").save("index")
    ask = ["run", "rag.json", "question=Which shelf has the inkjar?"]
    status, out, err = cli(*ask, "--documents", "docs", "--trace")
    assert (status, out) == (0, "answer: 17\n")
    assert "inkjar.md" in err
    run = json.loads(cli(*ask, "--documents", "index", "--json")[1])
    assert (run["sources"][0]["source"], run["unsure"]) == ("inkjar.md", False)
    assert "100.0%" in cli("eval", "rag.json", "data.csv", "--documents", "docs")[1]
    for _ in range(2):  # The second resumes.
        assert cli(*ask[:2], "--documents", "docs", "--input", "data.csv", "-o", "o.jsonl")[0] == 0
    assert json.loads(Path("o.jsonl").read_text().splitlines()[-1])["sources"] == ["jambox.md"]
    status, _, err = cli(*ask)
    assert status == 2
    assert "--documents" in err


def test_a_folder_is_embedded_only_once(cli):
    embedders = WordEmbedder(), WordEmbedder()
    for embedder in embedders:
        assert len(open_documents(Path("docs"), embedder, None)) == len(ITEMS)
    assert [len(each.seen) for each in embedders] == [len(ITEMS) + 1, 1]
