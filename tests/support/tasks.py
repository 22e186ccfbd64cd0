"""A classification task, and a model that gets better at it with demos."""

import json
import zlib

import dspy

LABELS = ["red", "green", "blue"]
SIGNATURE = "text -> label: Literal['red', 'green', 'blue']"


def examples(count=60):
    return [
        dspy.Example(text=f"thing {n} of kind {n % 3}", label=LABELS[n % 3]).with_inputs("text")
        for n in range(count)
    ]


def copy_from_demos(texts):
    """The label of a demo of the input's kind. `texts` are the turns after the system message."""
    for question, answer in zip(texts[:-1:2], texts[1::2], strict=True):
        if question[-1] == texts[-1][-1]:
            return json.loads(answer)["label"]
    return "red"


def learner(call):
    return call.valid_reply(label=copy_from_demos([text for _, text in call.messages[1:]]))


def noisy(call):
    """Right for two prompts in three, whatever their demos."""
    right = zlib.crc32(call.text.encode()) % 3 > 0
    return call.valid_reply(label=LABELS[(int(call.last[-1]) + (not right)) % 3])


def ask(program, lm, **inputs):
    with dspy.context(lm=lm):
        return program(**(inputs or {"question": "Why?"}))


def kinds(report):
    return {note.kind for note in report.notes}
