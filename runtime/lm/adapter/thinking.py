"""The block of thinking that some models write before their reply."""

import re

# Its opening and closing marks, as the families of models spell them.
_MARKS = (
    *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "thought", "reasoning")),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
)
_BLOCKS = [
    re.compile(rf"\s*{re.escape(opening)}.*?(?:{re.escape(closing)}|\Z)", re.IGNORECASE | re.DOTALL)
    for opening, closing in _MARKS
]
_CLOSING = re.compile("|".join(re.escape(closing) for _, closing in _MARKS), re.IGNORECASE)
_CLOSING_OF = {opening.lower(): closing.lower() for opening, closing in _MARKS}
_CLOSINGS = tuple(_CLOSING_OF.values())
_MAX_MARK_LENGTH = max(map(len, _CLOSINGS))
_NEVER_THINKING = ("{", "```")


def without_thinking(text: str) -> str:
    """Return the reply without leading thinking, whose opening mark may be in the prompt."""
    if text.lstrip().startswith(_NEVER_THINKING):
        return text
    end = 0
    while block := next(filter(None, (each.match(text, end) for each in _BLOCKS)), None):
        end = block.end()
    if not end and (closing := _CLOSING.search(text)):
        end = closing.end()
    return text[end:]


class ThinkingFilter:
    """Removes the thinking and leading whitespace from a streamed reply, in linear time."""

    def __init__(self) -> None:
        self._start: str | None = ""  # Held back while it may be an opening mark.
        self._closing: str | None = None  # The mark that ends the current block.
        self._may_be_thinking = True  # The opening mark may have been in the prompt.
        self._tail = ""

    def feed(self, chunk: str) -> tuple[str, bool]:
        """Return the chunk's part of the reply, and whether all text before it was thinking."""
        kept: list[str] = []
        restart = False
        for char in chunk:
            if self._closing or self._may_be_thinking:
                self._tail = self._tail[-_MAX_MARK_LENGTH:] + char.lower()
                if self._tail.endswith(self._closing or _CLOSINGS):
                    kept, restart = [], restart or not self._closing
                    self._start, self._closing, self._may_be_thinking = "", None, False
                    continue
            if not self._closing:
                kept.append(char if self._start is None else self._read_start(self._start + char))
        return "".join(kept), restart

    def _read_start(self, start: str) -> str:
        start = self._start = start.lstrip()
        self._closing = _CLOSING_OF.get(start.lower())
        if start in _NEVER_THINKING:
            self._may_be_thinking = False
        elif any(mark.startswith(start.lower()) for mark in (*_CLOSING_OF, *_NEVER_THINKING)):
            return ""
        self._start = None
        return start
