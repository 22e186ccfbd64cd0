"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
from functools import partial
from pathlib import Path

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.sorting import WordEmbedder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def load_with_embedder(load, path, **options):
    """A file can name the real embedder, but not its stand-in."""
    return load(path, **{"embedder": WordEmbedder()} | options)


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sg, "local", lambda *_: ScriptedModel())
    monkeypatch.setattr(sg, "local_embedder", lambda *_: WordEmbedder())
    monkeypatch.setattr(sg, "load", partial(load_with_embedder, sg.load))
    monkeypatch.setattr(dspy, "configure", lambda **_: None)
    names = {"__name__": __name__}
    with dspy.context(lm=ScriptedModel()):
        exec(compile(code_of(page), page.name, "exec"), names)
    for name, test in names.items():
        if name.startswith("test_"):
            test()
    assert names["sg"] is sg


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
