"""Telling what a server says in an error from what it merely quotes of the prompt."""

import regex
from dspy.lm15 import Request

from stratagem.runtime.core.messages import messages_of
from stratagem.runtime.core.text import WORD, words

_IN_QUOTATION_MARKS = regex.compile(r"""(?<!\w)["'`“‘「]([^"'`”’」]+)["'`”’」]""")
_ESCAPE = regex.compile(r"\\+(?:[nrt]|u[0-9a-fA-F]{4})")
_WORDS_IN_A_ROW = 3
_LONGEST_MESSAGE = 5000
# A server that names one of these in quotation marks means its option, whatever the prompt holds.
_OPTIONS = frozenset({"max_tokens", "response_format", "stream", "stream_options", "temperature"})


def servers_own_words(message: str, request: Request) -> str:
    """The message, with blanks where it quotes the request.

    A quotation is three words in a row from a prompt's text, or fewer in quotation marks.
    """
    message = _ESCAPE.sub(" ", message[:_LONGEST_MESSAGE])
    prompt = "\n".join(_spaced_words(each.text) for each in messages_of(request))
    spans = [
        marked.span()
        for marked in _IN_QUOTATION_MARKS.finditer(message)
        if marked[1] not in _OPTIONS and _spaced_words(marked[1]) in prompt
    ]
    found = list(WORD.finditer(message))
    for first, last in zip(found, found[_WORDS_IN_A_ROW - 1 :], strict=False):
        if _spaced_words(message[first.start() : last.end()]) in prompt:
            spans.append((first.start(), last.end()))
    characters = list(message)
    for start, end in spans:
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def _spaced_words(text: str) -> str:
    return f" {' '.join(words(text))} "
