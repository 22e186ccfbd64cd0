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


def without_thinking(text: str) -> str:
    """The reply less any leading blocks. The first one's opening may have been in the prompt."""
    if text.lstrip().startswith(("{", "```")):
        return text
    end = 0
    while block := next(filter(None, (each.match(text, end) for each in _BLOCKS)), None):
        end = block.end()
    if not end and (closing := _CLOSING.search(text)):
        end = closing.end()
    return text[end:]


def may_open_thinking(text: str) -> bool:
    """Whether a reply that is still being written could yet turn out to open a block."""
    return any(opening.casefold().startswith(text.casefold()) for opening, _ in _MARKS)
