"""What is known of the server behind a model: its pace, and what it refuses.

A model of ours has an endpoint that knows this. For any other it is kept here.
"""

import functools
import weakref
from contextlib import suppress
from dataclasses import dataclass, field

import dspy
from dspy.lm15 import Request

from stratagem.runtime.bridge.calls import ModelCall
from stratagem.runtime.core.errors import FlaggedError, ModelError, ResendError, model_error
from stratagem.runtime.core.quoting import servers_own_words
from stratagem.runtime.core.text import digest
from stratagem.runtime.lm.provider_errors import Meaning, diagnose, says
from stratagem.runtime.lm.rate_limiter import Pace
from stratagem.runtime.lm.reservations import Billing


@dataclass
class Server:
    pace: Pace = field(default_factory=Pace)
    billing: Billing = field(default_factory=Billing)
    refuses_temperature: bool = False

    def fit(self, call: ModelCall) -> None:
        if self.refuses_temperature:
            call.drop_temperature()

    def understood(self, error: dspy.LMError, call: ModelCall) -> dspy.LMError:
        """The error of another engine than ours, as the class that its words call for."""
        if isinstance(error, ModelError):
            return error
        said = f"{error.provider_code or ''} {error}"
        if isinstance(call.prompt, Request):
            said = servers_own_words(said, call.prompt)
        if error.status in (400, 422) and "temperature" in said and says(said, Meaning.AN_OPTION):
            self.refuses_temperature = True
            if call.drop_temperature():
                return ResendError(str(error))
        if says(said, Meaning.BAD_REPLY):
            return FlaggedError(f"{error} The server refused the model's reply.")
        kind, remedy = diagnose(error.status, said) or (type(error), "")
        if isinstance(error, kind):
            return error
        details = {"status": error.status, "retry_after": error.retry_after}
        return model_error(kind, f"{error} {remedy}".strip(), **details)


_of_engines = weakref.WeakKeyDictionary[object, Server]()


def server_of(lm: dspy.BaseLM) -> Server:
    engine = getattr(lm, "engine", None)
    if own := getattr(getattr(engine, "endpoint", None), "server", None):
        known: Server = own
        return known
    if not isinstance(engine, str | None):
        with suppress(TypeError):  # It can't be referred to weakly.
            return _of_engines.get(engine) or _of_engines.setdefault(engine, Server())
    account = [lm.kwargs.get(name) for name in ("api_base", "base_url", "api_key")]
    return _server(lm.model, digest(list(map(str, account))) if any(account) else "")


@functools.lru_cache(maxsize=256)
def _server(model: str, account: str) -> Server:
    return Server()
