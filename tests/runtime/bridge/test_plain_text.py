"""The fast path for plain text does what DSPy's general one does."""

import asyncio

import dspy
from dspy.utils.callback import BaseCallback

import stratagem as sg


def test_callbacks_history_and_usage_see_the_request(server):
    class Listener(BaseCallback):
        heard = []

        def on_lm_end(self, call_id, outputs, exception=None):
            self.heard.append(outputs.text)

    lm = sg.connect("m", base_url=server.url)
    with dspy.context(lm=lm, callbacks=[Listener()]), dspy.track_usage() as tracker:
        out = asyncio.run(sg.ZeroShot("question -> answer").acall(question="Why?"))
    assert Listener.heard == lm.history[0]["outputs"] == ['{"answer": "ok"}']
    assert tracker.get_total_tokens()["m"]["prompt_tokens"] == out.run.usage.prompt_tokens
