"""Turning what went wrong with a request into a typed error with a remedy and no secret."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

import dspy
import httpx2
import openai
from dspy.lm15 import Request

from stratagem.runtime.common.errors import ModelError, model_error
from stratagem.runtime.common.quoting import servers_own_words

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceeds the context window"  # OpenAI
    r"|maximum context length|longer than the maximum model length|context length is only"  # vLLM
    r"|exceed_context_size|exceeds the available context size|context size has been exceeded",
    re.IGNORECASE,
)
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

    status = error.status_code if isinstance(error, openai.APIStatusError) else None
    own_words = servers_own_words(f"{getattr(error, 'body', '')} {error}", request)
    kind, remedy = _diagnose(status, own_words, request.model)
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    outcome = f"answered {status}" if status else "failed"
    message = f"{server} {outcome}: {said.rstrip('.')}. {remedy}"
    return model_error(kind, message, status=status, retry_after=_retry_after(headers))


def _diagnose(status: int | None, text: str, model: str) -> tuple[type[dspy.LMError], str]:
    if status != 429 and _OVERFLOW.search(text):
        return dspy.ContextWindowExceededError, "Use fewer demos or a shorter input."
    if status in (401, 403):
        return dspy.LMAuthError, "Check the key (OPENAI_API_KEY, or api_key=)."
    if status == 402 or "insufficient_quota" in text:
        return dspy.LMBillingError, "Check the account's credit."
    if status == 404 or "model_not_found" in text:
        return (
            dspy.LMUnsupportedModelError,
            f"Check that it serves a model named {model!r}, and that the URL ends in /v1.",
        )
    if status == 429:
        return dspy.LMRateLimitError, "Lower the concurrency, or try again later."
    if status is None or status in (408, 409) or status >= 500:
        return dspy.LMServerError, "Check the server, or try again later."
    return dspy.LMInvalidRequestError, "Check the model's options."


def _quote(error: Exception, secrets: list[str]) -> str:
    body = getattr(error, "body", None)
    if isinstance(body, Mapping):
        body = body.get("message") or body.get("detail") or body
    text = " ".join(str(body or error).split())
    for word in (word for secret in secrets for word in secret.split()[-1:]):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "***")
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return seconds
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return email.utils.mktime_tz(date) - time.time() if date else None
