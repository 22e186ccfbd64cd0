"""The short ways for plain text give what DSPy's general ones do."""

import asyncio

import dspy
from dspy.lm15 import Config, Message, Request
from dspy.utils.callback import BaseCallback
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.runtime.lm.server import wire

TEXTS = st.text(min_size=1)
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
FORMATS = [{"type": "json_object"}, SCHEMA, SCHEMA | {"name": "reply", "strict": False}]
OPTIONS = {
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "seed": st.integers(0, 9),
    "max_tokens": st.integers(1, 9),
    "response_format": st.sampled_from(FORMATS),
    "stop": st.just(("END",)),
}


@given(
    st.none() | TEXTS,
    st.lists(TEXTS.map(Message.user) | TEXTS.map(Message.assistant), min_size=1, max_size=4),
    st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_the_body_is_the_same(system, messages, options):
    request = Request(model="m", system=system, messages=tuple(messages), config=Config(**options))
    assert wire.request_body(request) == wire._by_dspy(request)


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
