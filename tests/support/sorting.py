"""Sorting tasks whose words give the label away for only some rows, and models for them."""

import itertools
import json
import math
import random
import zlib

import dspy
import numpy as np

import stratagem as sg
from stratagem.testing import ScriptedModel
from support.server import completion

TASK = "text -> label: Literal['fruit', 'tool', 'bird']"
WORDS = {
    "fruit": ["apple", "mango", "cherry", "melon"],
    "tool": ["hammer", "wrench", "pliers", "chisel"],
    "bird": ["sparrow", "falcon", "puffin", "heron"],
}
LABELS = list(WORDS)


def example(**fields):
    return dspy.Example(fields).with_inputs(*(name for name in fields if name != "label"))


def truth(text):
    """A model may know this from the row's number, which tells a regression nothing."""
    return random.Random(int(text.split()[-1])).choice(LABELS)


def rows(count, *, plain=1.0, first=0):
    """`plain` is the share that have a word of their label."""
    made = []
    for position in range(first, first + count):
        number = (rng := random.Random(position)).randrange(10**6)
        label = truth(str(number))
        word = rng.choice(WORDS[label]) if rng.random() < plain else "something"
        made.append(example(text=f"about {word} {number}", label=label))
    return made


def sentences(count, *, chinese=False, seed=0):
    """Rows of random words with random labels, so that only a leak can beat chance."""
    rng = random.Random(seed)
    if chinese:
        vocabulary, space = [chr(0x4E00 + at) for at in range(600)], ""
    else:
        vocabulary, space = ["".join(rng.choices("abdeiklmnorstu", k=5)) for _ in range(600)], " "
    return [
        example(text=space.join(rng.sample(vocabulary, 12)), label=rng.choice(LABELS))
        for _ in range(count)
    ]


def copies(examples, *forms):
    """Each row in each form, such as "Re: {text}". `{number}` differs in every copy."""
    pairs = itertools.product(forms, examples)
    return [
        row.copy(text=form.format(text=row.text, number=10_000 + at))
        for at, (form, row) in enumerate(pairs)
    ]


def knowing(call):
    return {"label": truth(call.last)}


def guessing(call):
    return {"label": LABELS[zlib.crc32(call.last.encode()) % 3]}


def accuracy(program, examples, script=None):
    """And the calls for each input."""
    with dspy.context(lm=ScriptedModel(script)):
        result = sg.evaluate(program, examples, metric=sg.metrics.exact_match)
    return result.score.mean, result.usage.calls / len(examples)


def compiled(student, trainset, script, *, calls=200, testset=None, start=None, **options):
    search = sg.DemoSearch(sg.metrics.exact_match, budget=sg.Budget(calls=calls), **options)
    with dspy.context(lm=(lm := script and ScriptedModel(script))):
        search.compile(student, trainset=trainset, testset=testset, start=start)
    assert not lm or len(lm.calls) <= search.report.usage.calls <= calls
    return search


class WordEmbedder:
    """Counts words into 64 buckets, and remembers what it was asked."""

    def __init__(self, salt=""):
        self.salt, self.seen = salt, []

    def __call__(self, texts):
        self.seen += texts
        vectors = np.zeros((len(texts), 64))
        for row, text in enumerate(texts):
            for word in filter(str.isalpha, text.split()):
                vectors[row, zlib.crc32(f"{self.salt}{word}".encode()) % 64] += 1
        return vectors


def with_probabilities(chances):
    """A server's reply that gives the likeliest label as one token, and lists the others."""
    top = [{"token": label, "logprob": math.log(p)} for label, p in chances.items()]
    label = max(chances, key=chances.get)
    tokens = [
        {"token": '{"label": "', "logprob": 0, "top_logprobs": []},
        {"token": label, "logprob": math.log(chances[label]), "top_logprobs": top},
        {"token": '"}', "logprob": 0, "top_logprobs": []},
    ]
    reply = completion(json.dumps({"label": label}))
    reply.body["choices"][0]["logprobs"] = {"content": tokens}
    return reply
