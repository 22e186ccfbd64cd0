"""The Python in the README and the manual runs. `make docs` checks the manual's links."""

import re
import sys
import types
from functools import partial

import dspy
import pytest
from opentelemetry import trace

import stratagem as sg
from stratagem import authoring, testing
from stratagem.testing import ScriptedModel
from support.pages import PAGES, ROOT, code_of
from support.sorting import WordEmbedder


def load_with_embedder(load, path, **options):
    """A file can name the real embedder, but not its stand-in."""
    return load(path, **{"embedder": WordEmbedder()} | options)


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """With scripted models, and without changing a global setting."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sg, "local", lambda *_, **__: ScriptedModel())
    monkeypatch.setattr(sg, "local_embedder", lambda *_: WordEmbedder())
    monkeypatch.setattr(sg, "load", partial(load_with_embedder, sg.load))
    monkeypatch.setattr(dspy, "configure", lambda **_: None)
    monkeypatch.setattr(trace, "set_tracer_provider", lambda _: None)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))

    def run(page):
        with dspy.context(lm=ScriptedModel()):
            exec(compile(code_of(page), page.name, "exec"), vars(module))
        return module

    return run


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, run_page):
    module = run_page(page)
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test()
    assert module.sg is sg


def test_the_agent_in_dspy_answers(run_page):
    module = run_page(ROOT / "docs" / "from-dspy-or-langgraph.md")
    submit = {"tool_calls": [{"name": "submit", "args": {"count": 12}}]}
    lm = ScriptedModel([{"next_thought": "I know.", "tool_calls": submit}])
    with dspy.context(lm=lm, adapter=dspy.JSONAdapter(use_native_function_calling=False)):
        assert module.with_dspy() == 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_output_is_empty(page):
    assert 'title="Output"\n```' not in page.read_text("utf-8")


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "reference")
    listed = set(re.findall(r"^<!-- [\w.]*\.(\w+)[: ]", text, re.MULTILINE))
    names = {
        name for module in (sg, sg.metrics, sg.data, authoring, testing) for name in module.__all__
    }
    modules_and_aliases = {
        "authoring",
        "data",
        "metrics",
        "signatures",
        "Provided",
        "SignatureLike",
    }
    assert names - listed == modules_and_aliases


def test_the_readmes_links_lead_somewhere():
    for file in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text("utf-8")):
        assert (ROOT / file).exists()
