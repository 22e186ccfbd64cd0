"""Small datasets bundled with the library. All are model-written and model-labelled."""

from pathlib import Path
from typing import Literal

import dspy

from stratagem.data.reading import read_examples
from stratagem.runtime.core.errors import InputError

SETS = Path(__file__).with_name("sets")


def tickets(language: Literal["en", "zh"] = "en") -> list[dspy.Example]:
    """Return support tickets of a fictional web shop, as `text -> label` with six labels."""
    if language not in ("en", "zh"):
        raise InputError(f"The tickets come in 'en' and 'zh', not in {language!r}.")
    return read_examples(SETS / f"tickets_{language}.csv", "text -> label")
