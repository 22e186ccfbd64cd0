import json
import shutil
from html.parser import HTMLParser

import dspy
import pytest
from playwright.sync_api import expect, sync_playwright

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
    for shown in (MARKUP, "1. <b>物流</b>", "Wrong (5)", "Reply in JSON", "within noise"):
        assert shown in page.text


def test_there_is_no_report_before_a_search(tmp_path):
    with pytest.raises(sg.InputError, match="compile"):
        sg.write_report(sg.DemoSearch(sg.metrics.exact_match), tmp_path / "report.html")


class TwoStages(dspy.Module):
    def __init__(self):
        self.translate = dspy.Predict("text -> english")
        self.sort = dspy.Predict("english -> label")

    def forward(self, text):
        return self.sort(english=self.translate(text=text).english)


def script(call):
    if "english" not in call.outputs:
        return {"label": LABELS[0]}
    return dspy.LMServerError("503") if "第3条" in call.last else {"english": "Item {{ 7 * 7 }}"}


def evaluated(examples=None):
    with dspy.context(lm=ScriptedModel(script)):
        return sg.evaluate(TwoStages(), examples or tickets(6), metric=sg.metrics.exact_match)


def tickets(count):
    rows = [dspy.Example(text=f"{MARKUP} 第{n}条", label=LABELS[n % 2]) for n in range(count)]
    return [row.with_inputs("text") for row in rows]


def compared():
    models = ScriptedModel(script), ScriptedModel(lambda call: call.valid_reply(label=LABELS[1]))
    programs = TwoStages(), sg.ZeroShot("text -> label")
    return sg.compare(*programs, tickets(6), metric=sg.metrics.exact_match, models=models)


def test_a_reader_filters_to_the_wrong_answers_and_opens_one(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. .ci/run installs it.")
    sg.write_report(evaluated(), file := tmp_path / "report.html")
    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(file.as_uri())
        numbers = page.locator(".examples > details:visible > summary > :first-child")
        expect(numbers).to_have_count(6)
        page.get_by_label("Not measured").check()
        expect(numbers).to_have_text(["4"])
        page.get_by_label("Wrong").check()
        expect(numbers).to_have_text(["2", "6"])
        numbers.first.click()
        page.locator("strong:visible", has_text="translate").click()
        step = page.locator("details[open] details[open]")
        expect(step).to_contain_text(f"<text>\n{MARKUP} 第1条\n</text>")
        expect(step).to_contain_text("<english>\nItem {{ 7 * 7 }}\n</english>")
        assert requested == [file.as_uri()]

        sg.write_report(compared(), file)
        page.goto(file.as_uri())
        page.get_by_label("Worse in B").check()
        expect(numbers).to_have_text(["1", "3", "5"])


def test_a_report_overwrites_no_other_file(tmp_path):
    (file := tmp_path / "index.html").write_text("<p>Mine</p>")
    with pytest.raises(sg.InputError):
        sg.write_report(evaluated(), file)
    assert file.read_text() == "<p>Mine</p>"


def test_a_large_page_holds_a_repeated_message_once(tmp_path, monkeypatch):
    monkeypatch.setattr("stratagem.report.examples.MAX_INLINE_CHARACTERS", 0)
    monkeypatch.setattr("stratagem.report.examples.MAX_EXAMPLES", 4)
    sg.write_report(evaluated(), tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert page.text.count("produce the fields `english`") == 2  # At its first use, and linked.
    assert {"All (4)", "Wrong (2)"} <= set(map(str.strip, page.text.splitlines()))
    assert all(link.startswith("#message-") for link in page.links)


def test_rows_are_flat_and_tell_wrong_answers_from_failed_requests():
    examples = [each.copy(status=[1]).with_inputs("text") for each in tickets(4)]
    rows = json.loads(json.dumps(evaluated(examples).rows()))
    assert [(row["status"], row["score"], row["label"]) for row in rows] == [
        ("right", 1, "退款"),
        ("wrong", 0, "退款"),
        ("right", 1, "退款"),
        ("unmeasured", None, None),
    ]
    assert (rows[1]["expected_label"], rows[1]["expected_status"]) == (LABELS[1], "[1]")
    assert rows[0].keys() == rows[3].keys()
    changes = [(row["change"], row["b_label"]) for row in compared().rows()]
    assert changes[:4] == [(k, LABELS[1]) for k in ("worse", "better", "worse", "unmeasured")]


def test_both_sides_are_judged_by_one_model():
    def metric(example, prediction):
        return dspy.Predict("answer -> good: bool")(answer=prediction.label).good

    judge, a, b = (ScriptedModel() for _ in range(3))
    program = sg.FewShot("text -> label", demos=tickets(1))
    with dspy.context(lm=judge):
        result = sg.compare(program, program, tickets(3), metric=metric, models=(a, b))
    assert (len(judge.calls), len(a.calls), len(b.calls), result.numbers) == (4, 2, 2, (2, 3))


def test_notebook_views_are_text_and_reprs_are_short():
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=40))
    with dspy.context(lm=ScriptedModel(script)):
        program = search.compile(sg.FewShot("text -> label"), trainset=tickets(16))
    result = evaluated(tickets(40))
    program.predict.demos, report = tickets(40), search.report
    for each in (result, compared(), result.outcomes[0].run, program, report):
        page = Page(each._repr_html_())
        assert len(repr(each)) < 200
        assert not page.tags & {"script", "img", "b"}
        assert each is report or "<script>alert(1)" in page.text
