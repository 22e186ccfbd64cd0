"""Keeping what a loop has gathered inside the model's context window.

No server tells the window's size, so a list is shrunk when a request overflows. It stays that way,
and the requests after it extend one another again.
"""

from typing import Any

from stratagem.runtime.core.text import shorten
from stratagem.runtime.run.conversation import Conversation
from stratagem.signatures.turns import Turn

MIN_TEXT_LENGTH = 100
_DROPPED = "[Earlier steps are left out.]"


def make_room(conversation: Conversation, lists: list[list[Any]]) -> bool:
    """Shorten the conversation or these lists, whichever is longer. False if neither can be."""
    gathered = sum(len(_text(item)) for items in lists for item in items)
    if conversation.size > gathered and conversation.shrink():
        return True
    return any(map(shrink, lists)) or conversation.shrink()


def shrink(items: list[Any]) -> bool:
    """Halve a list of texts or turns in place, with a mark at each cut. False if it can't be."""
    sizes = [len(_text(item)) for item in items]
    goal, limit = sum(sizes) // 2, max(sizes, default=0)
    # The newest turn is what the model must act on, so it is cut only if it is most of the bulk.
    spares_last = items and isinstance(items[-1], Turn) and sizes[-1] < goal
    cut = len(items) - 1 if spares_last else len(items)
    while (
        limit > MIN_TEXT_LENGTH
        and sum(min(size, limit) for size in sizes[:cut]) + sum(sizes[cut:]) > goal
    ):
        limit = max(int(limit * 0.8), MIN_TEXT_LENGTH)
    shorter = [_with_text(item, shorten(_text(item), limit)) for item in items[:cut]]
    if sum(len(_text(item)) for item in shorter) < 0.9 * sum(sizes[:cut]):
        items[:cut] = shorter
    elif len(items) > 1:
        del items[: len(items) // 2]
        items[0] = _with_text(items[0], f"{_DROPPED} {_text(items[0])}")
    else:
        return False
    return True


def _text(item: Turn | str) -> str:
    return item.response if isinstance(item, Turn) else item


def _with_text(item: Turn | str, text: str) -> Turn | str:
    return item.model_copy(update={"response": text}) if isinstance(item, Turn) else text
