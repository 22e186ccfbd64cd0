"""What a server turned out not to accept."""

import json
import logging
import re
from typing import Any

import dspy
from dspy.lm15 import Request

from stratagem.runtime.core.errors import FlaggedError, ModelError, ResendError
from stratagem.runtime.core.logprobs import after_refusal, is_about_logprobs
from stratagem.runtime.core.quoting import servers_own_words
from stratagem.runtime.lm.provider_errors import Meaning, says

logger = logging.getLogger(__name__)

_FORMATS = ("json_schema", "json_object", "text")
_OPTIONAL = re.compile(r"\b(max_tokens|temperature|stream_options|stream)(?:ing)?\b", re.I)


class Dialect:
    """Fits requests to one server, and learns from its refusals."""

    def __init__(self) -> None:
        self._format = 0  # An index into _FORMATS: the best that the server may take.
        self._refused_schemas: set[str] = set()
        self._refused_options: set[str] = set()
        self._most_alternatives: int | None = None

    def fit(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._most_alternatives == 0:
            body.pop("logprobs", None)
            body.pop("top_logprobs", None)
        elif self._most_alternatives and body.get("top_logprobs"):
            body["top_logprobs"] = min(body["top_logprobs"], self._most_alternatives)
        for option in self._refused_options & body.keys():
            value = body.pop(option, None)
            if option == "stream":
                body.pop("stream_options", None)
            elif option == "max_tokens":
                body["max_completion_tokens"] = value
        asked = _level(body)
        level = max(asked, self._format)
        if level == 0 and self._refused_schemas and _schema(body) in self._refused_schemas:
            level = 1
        if level != asked:
            del body["response_format"]
            if _FORMATS[level] != "text":
                body["response_format"] = {"type": _FORMATS[level]}
        return body

    def learn(self, request: Request, body: dict[str, Any], failure: ModelError) -> ModelError:
        """Return the error to raise: a request to resend, if `fit` would now change the body."""
        if failure.status not in (400, 403, 415, 422, 500, 501) or isinstance(
            failure, dspy.ContextWindowExceededError | dspy.LMBillingError | FlaggedError
        ):
            return failure
        _, _, quoted = failure.message.partition(f"answered {failure.status}")
        said = servers_own_words(quoted, request)
        level = _level(body)
        if body.get("logprobs") and is_about_logprobs(said):
            fewer = after_refusal(said, body.get("top_logprobs") or 0)
            self._most_alternatives = 0 if self._most_alternatives == 0 else fewer
        elif failure.status == 403:  # OpenAI answers so for a model without log probabilities.
            return failure
        elif level == 0 and says(said, Meaning.THIS_SCHEMA):
            self._refused_schemas.add(_schema(body))
        elif _FORMATS[level] != "text" and says(said, Meaning.ANY_SCHEMA):
            self._format = max(self._format, level + 1)
        elif says(said, Meaning.AN_OPTION):
            self._refused_options.update(map(str.lower, _OPTIONAL.findall(said)))
        if self.fit(dict(body)) == body:
            return failure
        logger.warning("Sending a simpler request from now on, since %s", failure.message)
        return ResendError(failure.message)


def _level(body: dict[str, Any]) -> int:
    kind = (body.get("response_format") or {}).get("type")
    return _FORMATS.index(kind if kind in _FORMATS else "text")


def _schema(body: dict[str, Any]) -> str:
    return json.dumps(body["response_format"])
