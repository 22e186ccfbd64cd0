from collections import Counter

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stratagem as sg
from stratagem.data import atlas, tickets
from stratagem.data.labels import closed_set
from stratagem.data.splitting import distinct, near_duplicate_groups, split
from support.sorting import copies, example, sentences
from support.tasks import examples


@given(st.integers(12, 90), st.integers(0, 99))
def test_parts_are_disjoint_whole_and_stratified(count, seed):
    data = examples(count)
    shouted = [row.copy(text=row.text.upper()) for row in data[::2]]
    parts = split(data + shouted, seed=seed)
    texts = [row.text for row in parts.train + parts.validation + parts.test]
    assert sorted(texts) == sorted(row.text for row in data)
    for part in (parts.train, parts.validation, parts.test, parts.test[:6]):
        counts = Counter(row.label for row in part)
        assert max(counts.values()) - min(counts.values()) <= 2
    assert parts == split(data + shouted, seed=seed)


def test_rare_labels_are_neither_favoured_nor_left_out():
    labels = ["big"] * 70 + [f"rare {number}" for number in range(10)] * 3
    data = [
        dspy.Example(text=at, label=label).with_inputs("text") for at, label in enumerate(labels)
    ]
    for size in (10, 25):
        tests = [row for seed in range(40) for row in split(data, seed=seed).test[:size]]
        assert 0.66 < sum(row.label == "big" for row in tests) / len(tests) < 0.74


def test_labels_are_told_from_free_answers():
    assert closed_set(["b", "a"] * 10 + ["rare"]) == ["a", "b", "rare"]
    assert closed_set([str(number) for number in range(20)] + ["1"] * 30) is None
    assert closed_set(["same"] * 20) is None


NUMBERED = ["Ticket #{number}: {text}"] * 3


def sizes(parts):
    return len(parts.train), len(parts.validation), len(parts.test)


@pytest.mark.parametrize("chinese", [False, True])
@pytest.mark.parametrize(
    "forms",
    [
        NUMBERED,
        ["{text}", "Re: {text}", "FWD: re: {text}!"],
        ["{text}", "回复：{text}", "工单{number}：{text}"],
        ["{text}", "{text} (ref AB-{number}, 2024-01-03)", "Hello, {text} Sent from my phone"],
        ["{text}", "{text} typpo", "{text}"],
    ],
)
def test_near_duplicates_are_one_group(forms, chinese):
    groups = near_duplicate_groups(copies(sentences(40, chinese=chinese), *forms))
    assert groups == list(range(40)) * 3


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_group_stays_in_one_part_and_is_scored_once(language):
    originals = tickets(language)[:120]
    parts = split(data := copies(originals, *NUMBERED), seed=0)
    pool, selection, test = (
        {row.text.partition(": ")[2] for row in part}
        for part in (parts.train, parts.validation, parts.test)
    )
    assert len(pool | selection | test) == len(pool) + len(selection) + len(test) == 120
    assert sizes(parts) == (3 * 54, 36, 30)
    assert sorted(row.text for row in parts.all_training_rows) == sorted(row.text for row in data)
    assert any("240" in note for note in parts.notes)


def test_given_sets_and_demos_keep_their_near_duplicates_to_themselves():
    data = sentences(60)
    testset, valset = copies(data[:15], *NUMBERED), copies(data[10:30], "Re: {text}")
    parts = split(data, valset, testset, seed=0, shown=[{"text": f"Fwd: {data[0].text}"}])
    assert sizes(parts) == (31, 15, 14)
    assert {row.text for row in parts.train} == {row.text for row in [data[0], *data[30:]]}
    assert not any(row.text in kept.text for row in data[1:15] for kept in parts.all_training_rows)


def word_problems():
    text = "Ann has {} apples in her basket and buys {} more. How many does she have now?"
    return [example(text=text.format(a, b), label=a + b) for a in range(8) for b in range(8)]


@pytest.mark.parametrize(
    "data",
    [
        atlas().examples,
        word_problems(),
        [row.inputs() for row in word_problems()],
        [example(text=f"Is the number {n} a multiple of 9?", label=not n % 9) for n in range(64)],
        [example(passage="word " * 9, text=row.text, label="yes") for row in sentences(64)],
        [
            example(image=dspy.Image(f"https://example.com/a/b/c/{n % 2}/{n}.png"), label=n % 2)
            for n in range(64)
        ],
    ],
)
def test_templated_rows_that_differ_where_it_matters_get_full_splits(data):
    assert near_duplicate_groups(data) == list(range(64))
    assert sizes(split(data, seed=0)) == (29, 19, 16)


@pytest.mark.parametrize("forms", [NUMBERED, ["{text}", "Re: {text}", "Fwd: {text}"]])
def test_copies_within_a_template_are_still_found(forms):
    assert near_duplicate_groups(copies(word_problems(), *forms)) == list(range(64)) * 3


def test_a_few_texts_are_too_few_unless_they_are_templates():
    with pytest.raises(sg.InputError, match="Only 6"):
        split(copies(sentences(6), *NUMBERED), seed=0)
    parts = split(copies(sentences(3), *NUMBERED * 7), seed=0)
    assert sum(sizes(parts)) == 63
    assert any("variants" in note for note in parts.notes)


def test_the_later_label_wins_and_the_notes_say_so():
    data = examples(30)
    correction = data[0].copy(text=data[0].text.upper(), label="blue")
    assert distinct([*data, correction]) == [correction, *data[1:]]
    parts = split([*data, correction], seed=0)
    assert correction in parts.all_training_rows
    assert data[0] not in parts.all_training_rows
    assert any("corrected" in note and data[0].text in note for note in parts.notes)
