from collections import Counter

import dspy
from hypothesis import given
from hypothesis import strategies as st

from stratagem.data.labels import closed_set
from stratagem.data.splitting import split
from support.tasks import examples


@given(st.integers(12, 90), st.integers(0, 99))
def test_parts_are_disjoint_whole_and_stratified(count, seed):
    data = examples(count)
    shouted = [example.copy(text=example.text.upper()) for example in data[::2]]
    parts = split(data + shouted, seed=seed)
    texts = [example.text for example in parts.pool + parts.selection + parts.test]
    assert sorted(texts) == sorted(example.text for example in data)
    for part in (parts.pool, parts.selection, parts.test, parts.test[:6]):
        counts = Counter(example.label for example in part)
        assert max(counts.values()) - min(counts.values()) <= 2
    assert parts == split(data + shouted, seed=seed)


def test_rare_labels_are_neither_favoured_nor_left_out():
    labels = ["big"] * 70 + [f"rare {number}" for number in range(10)] * 3
    data = [
        dspy.Example(text=at, label=label).with_inputs("text") for at, label in enumerate(labels)
    ]
    for size in (10, 25):
        tests = [example for seed in range(40) for example in split(data, seed=seed).test[:size]]
        assert 0.66 < sum(example.label == "big" for example in tests) / len(tests) < 0.74


def test_labels_are_told_from_free_answers():
    assert closed_set(["b", "a"] * 10 + ["rare"]) == ["a", "b", "rare"]
    assert closed_set([str(number) for number in range(20)] + ["1"] * 30) is None
    assert closed_set(["same"] * 20) is None
