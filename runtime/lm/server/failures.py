"""Turning what went wrong with a request into a typed error with a remedy and no secret."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import dspy
import httpx2
import openai
from dspy.lm15 import Request

from stratagem.runtime.core.errors import ModelError, model_error
from stratagem.runtime.core.quoting import servers_own_words
from stratagem.runtime.lm.provider_errors import Meaning, diagnose, says
from stratagem.runtime.lm.server.rate_headers import retry_after, seconds_until_more

_LONGEST_QUOTE = 300
_SHORTEST_SECRET = 6


def translate(error: Exception, url: str, request: Request, secrets: list[str]) -> ModelError:
    parts = urlsplit(url)
    server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    said = _quote(error, [*secrets, parts.password or ""])
    if isinstance(error, TimeoutError | httpx2.TimeoutException):
        message = f"{server} didn't answer in time. Check its load, or raise timeout=."
        return model_error(dspy.LMTimeoutError, message)
    if isinstance(error, httpx2.TransportError | openai.APIConnectionError | OSError):
        message = f"Can't reach {server}. Check that the server is running and the URL is right."
        return model_error(dspy.LMTransportError, message)

    body = getattr(error, "body", None)
    status = error.status_code if isinstance(error, openai.APIStatusError) else _late_status(body)
    own_words = servers_own_words(f"{body or ''} {error}", request)
    kind, remedy = diagnose(status, own_words) or _by_status(status, own_words, request.model)
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    outcome = f"answered {status}" if status else "failed"
    message = f"{server} {outcome}: {said.rstrip('.')}. {remedy}".strip()
    wait = retry_after(headers)
    if wait is None and status == 429:
        wait = seconds_until_more(headers)
    failure = model_error(kind, message, status=status, retry_after=wait)
    failure.should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    return failure


def error_in(body: Any) -> Any:
    """The error of a reply's body. Gemini wraps it in a list."""
    body = body[0] if isinstance(body, list) and body else body
    return body.get("error", body) if isinstance(body, dict) else body


def _late_status(body: Any) -> int | None:
    """OpenRouter has sent 200 before its provider fails, and puts the status in the body."""
    code = str(body.get("code")) if isinstance(body, Mapping) else ""
    return int(code) if re.fullmatch(r"[45]\d\d", code) else None


def _by_status(status: int | None, text: str, model: str) -> tuple[type[dspy.LMError], str]:
    if status in (401, 403):
        return dspy.LMAuthError, "Check the key (OPENAI_API_KEY, or api_key=)."
    if status == 404 or says(text, Meaning.NO_SUCH_MODEL):
        return (
            dspy.LMUnsupportedModelError,
            f"Check that it serves a model named {model!r}, and that the URL ends in /v1.",
        )
    if status == 429:
        return dspy.LMRateLimitError, ""
    if status is None or status in (408, 409) or status >= 500:
        return dspy.LMServerError, "Check the server, or try again later."
    return dspy.LMInvalidRequestError, "Check the model's options."


def _quote(error: Exception, secrets: list[str]) -> str:
    body = getattr(error, "body", None)
    if isinstance(body, Mapping):
        more = body.get("metadata")  # OpenRouter's own message is "Provider returned error".
        cause = more.get("raw") if isinstance(more, Mapping) else None
        body = body.get("message") or body.get("detail") or body
        body = f"{body}: {cause}" if cause else body
    text = " ".join(str(body or error).split())
    for word in (word for secret in secrets for word in secret.split()[-1:]):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "***")
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"
