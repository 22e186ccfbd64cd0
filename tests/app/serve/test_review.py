"""The review page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import stratagem as sg
from stratagem.serve import create_app
from stratagem.testing import ScriptedModel
from support.serving import KEYS, client, in_thread

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script><b>退款</b>"
TEXTS = [MARKUP, "Where is my parcel?", "I forgot my password.", "The kettle leaks."]
TASK = "text -> label: Literal['a', 'b'], order: int"
ORDER = 2**60 + 1


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. .ci/run installs it.")
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page()


def test_a_person_reviews_from_the_keyboard_and_text_stays_text(page, tmp_path):
    lm, log = ScriptedModel(lambda _: {"label": "a", "order": ORDER}), tmp_path / "runs.db"
    with (
        in_thread(create_app(sg.ZeroShot(TASK), lm=lm, log=log, **KEYS)) as url,
        client(url) as web,
    ):
        for text in TEXTS:
            web.post("/run", json={"inputs": {"text": text}})
        page.goto(f"{url}/review")
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type("operator-key\n")
        shown = []
        for number, keys in enumerate(["s\n", "eb\n", "enew\n\n", "x"], 1):
            expect(page.locator("#about")).to_contain_text(f"{number} of 4")
            expect(page.locator("#steps")).to_contain_text("predict")
            shown.append(page.locator("#inputs dd").inner_text())
            assert page.locator("main img, main b").count() == 0
            page.keyboard.type(keys)
        expect(page.locator("#about")).to_contain_text("marked incorrect")
        assert (sorted(shown), page.title()) == (sorted(TEXTS), "Review runs")

        page.goto("about:blank")
        page.goto(f"{url}/review#operator-key")
        expect(page.locator("#about")).to_contain_text("1 of 1")
    rows = sg.read_examples(log, "text -> label, order: int")
    assert [(row.text, row.label, row.order) for row in rows] == [
        (text, label, ORDER) for text, label in zip(shown, ["a", "b", "new"], strict=False)
    ]


def test_another_sites_page_runs_nothing(page):
    apps = [create_app(sg.ZeroShot(TASK), lm=(lm := ScriptedModel())) for _ in range(2)]
    with in_thread(apps[0]) as other_site, in_thread(apps[1]) as url:
        page.goto(f"{other_site}/health")
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {})"
        with page.expect_response(f"{url}/run") as sent:
            page.evaluate(post, f"{url}/run")
        assert (sent.value.status, lm.calls) == (403, [])
