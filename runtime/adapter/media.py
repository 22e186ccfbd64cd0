"""Which media an artifact can hold."""

from typing import Any

import dspy

from stratagem.runtime.adapter.prompt import is_media
from stratagem.runtime.common.errors import InputError

SAVED_KINDS = ("Audio", "File", "Image")  # By name, since DSPy imports each when it is first used.


def check_can_be_saved(value: Any) -> None:
    for item in filter(is_media, value if isinstance(value, list) else [value]):
        kind = type(item).__name__
        if kind not in SAVED_KINDS or type(item) is not getattr(dspy, kind):
            raise InputError(
                f"A demo holds a {kind}, which an artifact can't. "
                "Use dspy.Image, dspy.Audio or dspy.File."
            )
