"""Incremental parsers for a reply that is still being streamed.

Each reads a character once, so a reply takes linear time. They validate nothing: the complete
reply is parsed again, and only that result counts.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable

from stratagem.runtime.lm.adapter.fenced import OPENING_FENCE, FencedForm
from stratagem.runtime.lm.adapter.plain_text import COLONS, TextForm, label_key
from stratagem.runtime.lm.adapter.reply import ReplyForm

_Write = Callable[[str], None]
_MAX_LABEL_LENGTH = 200

# The first half of a surrogate pair is incomplete until the second has come.
_INCOMPLETE_ESCAPE = re.compile(r"(?:\\ud[89ab]..)?(?:\\(?:u.{0,3})?)?", re.IGNORECASE)


class JsonScanner:
    """Tracks the position in JSON objects, and skips any prose around them.

    Attributes:
        path: The current key of each open object, and None for each open array.
    """

    def __init__(self) -> None:
        self.path: list[str | None] = []
        self._key: list[str] = []
        self._escape = ""
        self._in_string = self._expects_key = False

    def read(self, char: str) -> str:
        """Advance by one character. Return the text that it adds to a string value, if any."""
        if self._in_string:
            return self._read_string(char)
        if self._expects_key and char != '"' and not char.isspace() and len(self.path) == 1:
            self.path.clear()  # That brace was part of the prose.
        if char == "{" or (char == "[" and self.path):
            self.path.append("" if char == "{" else None)
            self._expects_key = char == "{"
        elif self.path:
            if char == '"':
                self._in_string = True
            elif char == ",":
                self._expects_key = self.path[-1] is not None
            elif char in "}]":
                self.path.pop()
                self._expects_key = False
        return ""

    def _read_string(self, text: str) -> str:
        if self._escape or text == "\\":
            self._escape += text
            if _INCOMPLETE_ESCAPE.fullmatch(self._escape):
                return ""
            try:
                text = json.loads(f'"{self._escape}"')
            except ValueError:
                text = ""
            self._escape = ""
        elif text == '"':
            if self._expects_key:
                self.path[-1], self._key = "".join(self._key), []
            self._in_string = self._expects_key = False
            return ""
        if self._expects_key:
            self._key.append(text)
            return ""
        return text


class PartialReply:
    """Extracts the text outputs from a reply, which must start after any thinking."""

    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._read: _Write | None = None
        self._scanner = JsonScanner()
        self._added: defaultdict[str, list[str]] = defaultdict(list)
        self._has_text = False

    def feed(self, chunk: str) -> dict[str, str]:
        """Return the text that this chunk adds to each output."""
        for char in chunk:
            self._read = self._read or self._parser_for(char)
            self._read(char)
        added, self._added = self._added, defaultdict(list)
        return {name: "".join(new).encode(errors="ignore").decode() for name, new in added.items()}

    def _parser_for(self, first: str) -> _Write:
        form = self._form
        if first != "{" and form.fenced:
            return _FencedParser(form.fenced, self._add).read
        if first != "{" and form.text:
            return _TextParser(form.text, self._add).read
        if first != "{" and form.native and form.text_output:
            return _Stripped(form.text_output, self._add).write
        return self._read_json

    def _add(self, name: str, text: str) -> None:
        self._added[name].append(text)
        self._has_text = True

    def _read_json(self, char: str) -> None:
        form, path = self._form, self._scanner.path
        if self._has_text and not path:  # The reply's object has ended.
            return
        if (text := self._scanner.read(char)) and (name := path[-1]):
            in_answer = len(path) == 2 and path[0] == form.answer_field
            if len(path) == 1 or (in_answer and name in form.answer_names):
                self._add(name, text)


class _Stripped:
    """Writes an output without its leading and trailing whitespace."""

    def __init__(self, name: str, add: Callable[[str, str], None], *, indent: bool = False) -> None:
        self._name, self._add, self._keeps_indent = name, add, indent
        self._spaces: list[str] = []
        self._started = False

    def write(self, text: str) -> None:
        for char in text:
            if not char.isspace():
                self._add(self._name, "".join(self._spaces) + char)
                self._spaces, self._started = [], True
            elif self._started or (self._keeps_indent and (self._spaces or char not in "\r\n")):
                self._spaces.append(char)


class _TextParser:
    """Splits a reply in the text form at its labels."""

    def __init__(self, form: TextForm, add: Callable[[str, str], None]) -> None:
        self._labels = form.labels
        self._outputs = {k: _Stripped(k, add) for k in form.labels.values() if form.is_text(k)}
        self._name = form.unlabelled
        self._held: str | None = ""  # The start of the current line, while it may be a label.
        self._after_label = False

    def read(self, char: str) -> None:
        if self._after_label and char == "*":
            return
        text, self._after_label = (self._held or "") + char, False
        if self._held is not None and char != "\n" and len(text) < _MAX_LABEL_LENGTH:
            if char in COLONS and (name := self._labels.get(label_key(self._held))):
                self._name, self._held, self._after_label = name, None, True
                return
            if any(label.startswith(label_key(text)) for label in self._labels):
                self._held = text
                return
        self._held = "" if char == "\n" else None
        if output := self._outputs.get(self._name):
            output.write(text)


class _FencedParser:
    """Splits a reply into its prose and its first block of code."""

    def __init__(self, form: FencedForm, add: Callable[[str, str], None]) -> None:
        self._prose = _Stripped(form.prose or "", add)
        self._code = _Stripped(form.code, add, indent=True)
        self._held: list[str] = []  # The end of the current line, while it may be a fence.
        self._fence = ""
        self._closed = False

    def read(self, char: str) -> None:
        if self._closed:
            return
        may_continue = not self._fence or char in " \t\r"
        if char == "`" or (self._held and char != "\n" and may_continue):
            self._held.append(char)
            return
        text, self._held = "".join(self._held) + char, []
        if self._fence:
            self._closed = char == "\n" and text.rstrip().endswith(self._fence)
            self._code.write(text.rstrip().removesuffix(self._fence) if self._closed else text)
        elif opening := OPENING_FENCE.search(text):
            self._prose.write(text[: opening.start()])
            self._fence = opening[1]
        else:
            self._prose.write(text)
