"""The reader of retrieval-augmented generation, and the passages that it is shown."""

from dataclasses import dataclass

import dspy


class Read(dspy.Signature):
    """Answer from the passages, in as few words as will do."""


@dataclass(frozen=True)
class Passage:
    """A part of a document. `str(passage)` is its text after its title and heading.

    Attributes:
        source: The file's path within its folder, the text's title, or its position in a list.
        start: The offset of `text` in the document's text, in characters. `end` follows from it.
        score: How well it matches the query. Higher is better.
        title: The document's title. That of a file is its path without the suffix.
        heading: The headings above it, joined by " > ", or the page of a PDF.
    """

    text: str
    source: str = ""
    start: int = 0
    score: float = 0.0
    title: str = ""
    heading: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def __str__(self) -> str:
        label = " > ".join(filter(None, [self.title, self.heading]))
        return f"{label}: {self.text}" if label else self.text
