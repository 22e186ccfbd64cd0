"""The requests of one run in a search: replayed from the store, or paid for and saved."""

import time
from collections import Counter
from typing import TYPE_CHECKING

from dspy.lm15 import Request

from stratagem.optimizers.storage.fingerprints import model_fingerprint
from stratagem.optimizers.storage.spending import Spending
from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.bridge.converters import (
    request_to_dict,
)
from stratagem.runtime.core.errors import BudgetExceededError
from stratagem.runtime.core.messages import PromptMessage, messages_of
from stratagem.runtime.core.response_cache import StoredReply
from stratagem.runtime.core.text import digest

if TYPE_CHECKING:
    from stratagem.optimizers.storage.store import Store


class RunReplies:
    """What `requests/pipeline.py` asks for stored replies during one run.

    Attributes:
        received: The run's replies so far, stored or new.
        replayed_seconds: How long the stored ones took at the time.
        refusal: Why the search's budget refused the run a request, if it did.
        prompts: The messages of each request.
    """

    def __init__(self, store: "Store", spending: Spending) -> None:
        self.store = store
        self.spending = spending
        self.restart()

    def restart(self) -> None:
        self.received: list[StoredReply] = []
        self.replayed_seconds = 0.0
        self.refusal: BudgetExceededError | None = None
        self.prompts: list[list[PromptMessage]] = []
        self._asked = Counter[str]()

    def entry_for(self, call: ModelCall) -> "_Entry":
        prompt = call.prompt
        if isinstance(prompt, Request):
            self.prompts.append(messages_of(prompt))
            prompt = request_to_dict(prompt)
        request = digest(model_fingerprint(call.lm), prompt, call.options)
        self._asked[request] += 1  # A run that asks the same twice wants two samples.
        self.spending.reservations.note_request(call)
        return _Entry(self, call, digest(request, self._asked[request]))


class _Entry:
    def __init__(self, run: RunReplies, call: ModelCall, key: str) -> None:
        self._run = run
        self._call = call
        self._key = key
        self._unanswered = 0
        self._sent_at = time.monotonic()

    def find(self) -> StoredReply | None:
        if (data := self._run.store.reply(self._key)) is None:
            return None
        reply = StoredReply.from_json(data)
        self._run.replayed_seconds += data["seconds"]
        self._run.spending.count_reply(reply, is_new=False)
        self._run.received.append(reply)
        return reply

    def reserve(self) -> bool:
        spending = self._run.spending
        is_first = spending.in_flight.setdefault(self._key, self) is self
        return is_first and spending.reserve(self, self._call)

    def release(self) -> None:
        if self._unanswered > 0:
            self._run.store.add_failures(self._unanswered)
        self._run.spending.reservations.release(self)
        if self._run.spending.in_flight.get(self._key) is self:
            del self._run.spending.in_flight[self._key]

    def admit(self) -> None:
        try:
            self._run.spending.admit()
        except BudgetExceededError as refusal:
            self._run.refusal = refusal
            raise
        self._unanswered += 1
        self._sent_at = time.monotonic()

    def refund(self) -> None:
        self._unanswered -= 1
        self._run.spending.refund()

    def save(self, reply: StoredReply) -> None:
        self._unanswered -= 1
        seconds = round(time.monotonic() - self._sent_at, 3)
        self._run.spending.count_reply(reply, is_new=True)
        self._run.store.save_reply(self._key, reply.as_json() | {"seconds": seconds})
        self._run.received.append(reply)
