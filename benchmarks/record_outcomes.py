"""Record how 40 demo sets do on 120 banking77 rows, for `replay.py`. Goes on if interrupted.

It sends FewShot's prompts to the embedded model. To halve the time, each reply is begun for the
model and ended at the first token that tells the eight labels apart.
"""

import json
import logging
import random
from dataclasses import replace
from typing import Literal

import dspy
from common import BANKING_LABELS, RESULTS, SMALL_MODEL, parser, rows
from dspy.clients.requests import build_request
from dspy.lm15 import Message

import stratagem as sg

SETS, EXAMPLES = 40, 120
TABLE = RESULTS / "outcomes.jsonl"

train = rows(parser(__doc__).parse_args().data / "banking77" / "train.jsonl")
rng = random.Random(0)
# A row's id is its line in the file, from 0. The rows that are scored are never demos.
by_label = [[at for at, row in enumerate(train) if row["label"] == name] for name in BANKING_LABELS]
by_label = [rng.sample(ids, len(ids)) for ids in by_label]
each = EXAMPLES // len(BANKING_LABELS)
scored = [ids[turn] for turn in range(each) for ids in by_label]

task = dspy.Signature("text -> label").with_updated_fields("label", type_=Literal[BANKING_LABELS])
lm = sg.local(SMALL_MODEL)
lm.engine.endpoint.extra_body["grammar"] = f"root ::= {' | '.join(map(json.dumps, BANKING_LABELS))}"
logging.getLogger("dspy").setLevel(logging.ERROR)  # It warns of every reply that is cut off.
OPENING = '{"label": "'


def demo_set(number):
    """One, two or three demos to a label, grouped by label or with the labels taking turns."""
    groups = [rng.sample(ids[each:], 1 + number % 3) for ids in by_label]
    return [at for group in (zip(*groups, strict=True) if number % 2 else groups) for at in group]


def outcome(demos, row):
    """Whether the label is right, and the prompt's tokens."""
    prompt = sg.LeanAdapter().format(task, [train[at] for at in demos], {"text": row["text"]})
    prompt = replace(prompt, messages=(*prompt.messages, Message.assistant(OPENING)))
    for tokens in (1, 8):
        reply = lm(build_request(lm, prompt, {"max_tokens": tokens}))
        begun = reply.text.removeprefix(OPENING)
        if len(fitting := [name for name in BANKING_LABELS if name.startswith(begun)]) == 1:
            return int(fitting == [row["label"]]), reply.usage.input_tokens
    raise SystemExit(f"Can't tell the label from {reply.text!r}.")


sets = [demo_set(number) for number in range(SETS)]
for demos in sets[len(rows(TABLE)) if TABLE.exists() else 0 :]:
    scores, tokens = zip(*(outcome(demos, train[at]) for at in scored), strict=True)
    line = {"demos": demos, "examples": scored, "scores": scores, "tokens": tokens}
    with TABLE.open("a") as file:
        print(json.dumps(line, separators=(",", ":")), file=file)
    print(len(demos), "demos:", sum(scores), "right", flush=True)
