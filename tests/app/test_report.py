from html.parser import HTMLParser

import dspy
import pytest

import stratagem as sg
from stratagem.testing import ScriptedModel

MARKUP = '<script>alert(1)</script><img src="x">{{ 7 * 7 }}'
LABELS = ["退款", "<b>物流</b>"]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_data_stays_text(tmp_path):
    examples = [
        dspy.Example(text=f"{MARKUP} 第{n}条", label=LABELS[n % 2]).with_inputs("text")
        for n in range(40)
    ]
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=80))
    with dspy.context(lm=ScriptedModel(lambda call: {"label": LABELS[0]})):
        search.compile(sg.FewShot("text -> label"), trainset=examples)
    sg.write_report(search, tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "link"}
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 2
    for shown in (MARKUP, "1. <b>物流</b>", "5 of 10 held-out", "Reply in JSON", "within noise"):
        assert shown in page.text


def test_there_is_no_report_before_a_search(tmp_path):
    with pytest.raises(sg.InputError, match="compile"):
        sg.write_report(sg.DemoSearch(sg.metrics.exact_match), tmp_path / "report.html")
