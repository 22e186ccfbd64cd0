import math
from types import SimpleNamespace

import pytest

from stratagem.runtime.lm.adapter.probabilities import label_probabilities


def token(text, chance=1.0, others=None):
    top = [token(other, p) for other, p in (others or {}).items()]
    data = text if isinstance(text, bytes) else text.encode()
    return SimpleNamespace(token="", bytes=tuple(data), logprob=math.log(chance), top=top)


def test_labels_that_begin_alike_and_tokens_of_no_label():
    tokens = [
        token('{"label":'),
        token(' "', 0.5, {" [": 0.5}),
        token("card", 0.4, {"card": 0.4, "top": 0.1, "Sure": 0.5}),
        token("_lost", 0.75, {"_": 0.1, "_ar": 0.25}),
        token('"}'),
    ]
    found = label_probabilities(tokens, "label", ["card_arrival", "card_lost", "top_a", "top_b"], 1)
    assert found == pytest.approx([0.2, 0.6, 0.1, 0.1])


@pytest.mark.parametrize(
    ("labels", "written", "tokens"),
    [
        (["a", "ab"], 0, [token('{"x": "a'), token('"}', 0.7, {"b": 0.3})]),
        ([1, 12], 0, [token('{"x": 1'), token("}", 0.7, {"2": 0.3})]),
        ([1, 12], 0, [token('{"x": '), token("1", 0.7, {"12": 0.3}), token("}")]),
        ([True, False], 0, [token('{"x":'), token(" true", 0.7, {" false": 0.3}), token("}")]),
        (
            ["酒店", "餐馆"],
            0,
            [token(b'{"x": "\xe9'), token(b"\x85\x92", 0.7, {b"\xa4": 0.3}), token('店"}')],
        ),
    ],
)
def test_prefixes_numbers_and_parts_of_characters(labels, written, tokens):
    assert label_probabilities(tokens, "x", labels, written) == pytest.approx([0.7, 0.3])


def test_missing_tokens_give_no_probabilities():
    tokens = [token('{"x": "'), token("店", 0.7, {"馆": 0.3}), token('"}')]
    assert label_probabilities(tokens, "x", ["酒店", "餐馆"], 0) is None
