"""Parsing a server's error messages: quotations of the prompt, and rejected logprobs."""

import re

import regex
from dspy.lm15 import Request

from stratagem.runtime.core.messages import messages_of
from stratagem.runtime.core.text import WORD, words

_IN_QUOTATION_MARKS = regex.compile(r"""(?<!\w)["'`“‘「]([^"'`”’」]+)["'`”’」]""")
_ESCAPE = regex.compile(r"\\+(?:[nrt]|u[0-9a-fA-F]{4})")
MIN_QUOTED_WORDS = 3
MAX_MESSAGE_LENGTH = 5000
# These names in quotation marks refer to request options, even if the prompt contains them.
_OPTIONS = frozenset({"max_tokens", "response_format", "stream", "stream_options", "temperature"})
MAX_TOP_LOGPROBS = 20
FALLBACK_TOP_LOGPROBS = 5  # The limit of Azure and DashScope.


def without_quotations(message: str, request: Request) -> str:
    """Return the error message, with its quotations of the request blanked out.

    A quotation is three words in a row from a prompt's text, or fewer in quotation marks.
    """
    message = _ESCAPE.sub(" ", message[:MAX_MESSAGE_LENGTH])
    prompt = "\n".join(_spaced_words(each.text) for each in messages_of(request))
    spans = [
        marked.span()
        for marked in _IN_QUOTATION_MARKS.finditer(message)
        if marked[1] not in _OPTIONS and _spaced_words(marked[1]) in prompt
    ]
    found = list(WORD.finditer(message))
    for first, last in zip(found, found[MIN_QUOTED_WORDS - 1 :], strict=False):
        if _spaced_words(message[first.start() : last.end()]) in prompt:
            spans.append((first.start(), last.end()))
    characters = list(message)
    for start, end in spans:
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def _spaced_words(text: str) -> str:
    return f" {' '.join(words(text))} "


def is_about_logprobs(message: str) -> bool:
    return bool(re.search(r"log.?prob", message, re.IGNORECASE))


def fallback_top_logprobs(message: str, asked: int) -> int:
    """Return the `top_logprobs` to request after `asked` was rejected. 0 means no logprobs."""
    is_about_the_count = re.search(
        r"top.logprobs|greater than|less than|range", message, re.IGNORECASE
    )
    return FALLBACK_TOP_LOGPROBS if is_about_the_count and asked > FALLBACK_TOP_LOGPROBS else 0
