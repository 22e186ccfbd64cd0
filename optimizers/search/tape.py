"""The requests of one run in a search: replayed from the store, or paid for and recorded."""

import time
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import dspy
from dspy.clients.call_result import response_from_dict, response_to_dict
from dspy.clients.execution import request_to_dict
from dspy.lm15 import Request, Response

from stratagem.optimizers.search.account import Account
from stratagem.optimizers.search.fingerprints import digest, model_mark
from stratagem.runtime.common.errors import BudgetExceededError, model_error
from stratagem.runtime.common.record import Usage
from stratagem.runtime.common.text import text_of
from stratagem.runtime.requests.pipeline import Recording


class Tape:
    """What a run has used, and whether it was refused.

    Attributes:
        used: What the run's replies cost, whenever that was paid.
        replayed_seconds: How long the stored ones took at the time.
        refusal: Why the search's budget refused the run a request, if it did.
        prompts: Each request as the roles and texts of its messages.
    """

    def __init__(self, account: Account) -> None:
        self.used = Usage()
        self.replayed_seconds = 0.0
        self.refusal: BudgetExceededError | None = None
        self.prompts: list[list[tuple[str, str]]] = []
        self.account = account
        self._seen = Counter[str]()

    def slot(self, lm: dspy.BaseLM, prompt: Any, options: dict[str, Any]) -> "_Slot":
        if isinstance(prompt, Request):
            system = [("system", str(prompt.system))] if prompt.system else []
            self.prompts.append(system + [(m.role, m.text or "") for m in prompt.messages])
            prompt = request_to_dict(prompt)
        request = digest(model_mark(lm), prompt, options)
        self._seen[request] += 1  # A run that asks the same twice wants two samples.
        return _Slot(self, digest(request, self._seen[request]))


class _Slot:
    def __init__(self, tape: Tape, request: str) -> None:
        self._tape = tape
        self._account = tape.account
        self._request = request
        self._sent = time.monotonic()

    def find(self) -> Recording | None:
        if (stored := self._account.store.reply(self._request)) is None:
            return None
        reply = stored.get("outputs")
        if "response" in stored:
            reply = response_from_dict(stored["response"])
        elif "overflow" in stored:
            reply = model_error(dspy.ContextWindowExceededError, stored["overflow"])
        recording = Recording(reply, Usage(**stored["usage"]), stored["cached"], stored["cut_off"])
        self._tape.replayed_seconds += stored["seconds"]
        self._count(recording, paid=False)
        return recording

    def admit(self) -> None:
        try:
            self._account.admit()
        except BudgetExceededError as refusal:
            self._tape.refusal = refusal
            raise
        self._sent = time.monotonic()

    def keep(self, recording: Recording) -> None:
        reply, usage, cached, cut_off = recording
        stored = {"usage": asdict(usage), "cached": cached, "cut_off": cut_off}
        stored["seconds"] = round(time.monotonic() - self._sent, 3)
        if isinstance(reply, Response):
            stored["response"] = response_to_dict(reply)
        elif isinstance(reply, Exception):
            stored["overflow"] = str(reply)
        else:
            stored["outputs"] = [each if isinstance(each, str) else text_of(each) for each in reply]
        self._account.store.keep(self._request, stored, Usage() if cached else usage)
        self._count(recording, paid=not cached)

    def _count(self, recording: Recording, *, paid: bool) -> None:
        self._tape.used += replace(recording.usage, calls=1)
        self._account.ledger.charge(recording.usage, cached=not paid, cut_off=False)
