"""Counting what every contender sends, at the endpoint, and keeping the replies for a restart."""

import hashlib
import json
import re
import sqlite3
from collections import Counter
from dataclasses import replace

from dspy.lm15 import Message
from shared.common import SCRATCH

from stratagem.runtime.lm.chat import wire

OPENING = '{"label": "'


class Meter:
    """Stands in front of a model. A request that a contender repeats counts once, as DSPy's cache
    would make it free.

    Attributes:
        shortcut: Whether to use `_label_reply`. It suits only our adapter on the embedded model.
    """

    def __init__(self, lm):
        SCRATCH.mkdir(parents=True, exist_ok=True)
        self._store = sqlite3.connect(SCRATCH / "replies.db", check_same_thread=False)
        self._store.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT)")
        self._endpoint, self._server = lm.engine.endpoint, lm.server_id
        self._send, self._endpoint.exchange = self._endpoint.exchange, self._exchange
        self._tokens, self._samples = {}, Counter()
        self.shortcut = lm.embedded

    def take(self):
        """The calls and tokens since it was last read."""
        tokens, self._tokens, self._samples = self._tokens, {}, Counter()
        return {"calls": len(tokens), "tokens": sum(tokens.values())}

    async def _exchange(self, request):
        body = self._endpoint.body(request)
        key = hashlib.sha256(json.dumps([self._server, body]).encode()).hexdigest()
        if body.get("temperature") != 0:
            self._samples[key] += 1
            key += f"/{self._samples[key]}"
        if kept := self._store.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone():
            reply = json.loads(kept[0])
        else:
            reply = await self._reply(request, labels_of(body) if self.shortcut else None)
            with self._store:
                self._store.execute("REPLACE INTO replies VALUES (?, ?)", [key, json.dumps(reply)])
        self._tokens[key] = sum(reply["usage"].values())
        return wire.response(reply, request.model)

    async def _reply(self, request, labels):
        if labels:
            response, text = await self._label_reply(request, labels)
        else:
            text = (response := await self._send(request)).text
        message = {"role": "assistant", "content": text}
        usage = response.usage
        return {
            "choices": [{"message": message, "finish_reason": response.finish_reason}],
            "usage": {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
            },
        }

    async def _label_reply(self, request, labels):
        """Begin the reply for the model, and end it at the word that tells the labels apart.

        The schema would force the rest, so the label is the same, in about half the time.
        """
        stems = {stem(label, labels): label for label in labels}
        self._endpoint.extra_body = {"grammar": f"root ::= {' | '.join(map(json.dumps, stems))}"}
        messages = (*request.messages, Message.assistant(OPENING))
        config = replace(request.config, response_format=None)
        try:
            response = await self._send(replace(request, messages=messages, config=config))
        finally:
            self._endpoint.extra_body = {}
        return response, json.dumps({"label": stems[response.text.removeprefix(OPENING)]})


def labels_of(body):
    """The labels, if the request asks for one and nothing else."""
    fields = body.get("response_format", {}).get("json_schema", {}).get("schema", {})
    fields = fields.get("properties", {})
    return fields["label"].get("enum") if list(fields) == ["label"] else None


def stem(label, labels):
    """The fewest whole words of the label with which no other begins."""
    for word in re.finditer(r"[^\W_]+", label):
        if sum(other.startswith(label[: word.end()]) for other in labels) == 1:
            return label[: word.end()]
    return label + '"'
