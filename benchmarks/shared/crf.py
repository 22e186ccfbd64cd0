"""A linear-chain CRF that tags slots, as the baseline that needs no language model."""

import re
import tempfile
from pathlib import Path

import dspy
import pycrfsuite

TOKEN = re.compile(r"\w+|[^\w\s]")


def features(tokens):
    words = ["<s>", "<s>", *(token[0] for token in tokens), "</s>", "</s>"]
    return [
        [
            *(f"{offset}:{words[at + offset].lower()}" for offset in range(-2, 3)),
            *(f"shape {offset}:{shape(words[at + offset])}" for offset in range(-1, 2)),
            f"prefix:{words[at][:3].lower()}",
            f"suffix:{words[at][-3:].lower()}",
        ]
        for at in range(2, len(words) - 2)
    ]


def shape(word):
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1{2,}", r"\1\1", "".join(kinds))


def tags(example, tokens):
    found = ["O"] * len(tokens)
    for name, value in example.slots.model_dump(exclude_none=True).items():
        if match := re.search(rf"(?<!\w){re.escape(value)}(?!\w)", example.text):
            inside = [at for at, t in enumerate(tokens) if match.start() <= t.start() < match.end()]
            for at in inside:
                found[at] = f"{'B' if at == inside[0] else 'I'}-{name}"
    return found


class SlotTagger(dspy.Module):
    def __init__(self, train):
        trainer = pycrfsuite.Trainer(params={"c1": 0.05, "c2": 0.05}, verbose=False)
        for example in train:
            tokens = list(TOKEN.finditer(example.text))
            trainer.append(features(tokens), tags(example, tokens))
        with tempfile.TemporaryDirectory() as folder:
            trainer.train(str(path := Path(folder) / "model"))
            self.weights, self.record = path.read_bytes(), type(train[0].slots)

    def forward(self, text):
        tokens, spans, tagger = list(TOKEN.finditer(text)), [], pycrfsuite.Tagger()
        with tagger.open_inmemory(self.weights):
            for token, tag in zip(tokens, tagger.tag(features(tokens)), strict=True):
                if tag.startswith("I") and spans and spans[-1][0] == tag[2:]:
                    spans[-1][2] = token.end()
                elif tag != "O":
                    spans.append([tag[2:], token.start(), token.end()])
        slots = {name: text[start:end] for name, start, end in reversed(spans)}
        return dspy.Prediction(slots=self.record(**slots))
