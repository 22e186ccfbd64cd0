"""Keeping an evaluation's replies until it ends, so that an interrupted one resumes."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stratagem.cli.output import tell
from stratagem.optimizers.cache import ResponseCache, RunReplies
from stratagem.runtime.core.context import current, using
from stratagem.runtime.core.files import cache_folder
from stratagem.runtime.core.ledger import Ledger
from stratagem.runtime.core.record import Usage
from stratagem.runtime.core.text import digest

MAX_AGE_SECONDS = 24 * 3600  # A score is to show the model as it is now.


class Checkpoint:
    """A store for the response cache, as a file of JSON Lines.

    Attributes:
        missing: Set to how many examples could not be measured.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.missing, self.has_grown = path, 0, False
        self.entries: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # A crash may have cut it off.
                self.entries.update(json.loads(line))

    def get(self, key: str) -> Any:
        return self.entries.get(key)

    def put(self, key: str, value: Any) -> None:
        self.has_grown = True
        self.path.touch(0o600)
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps({key: value})}")

    def add_usage(self, usage: Usage) -> None:
        """Nothing is kept, since replayed replies count in the evaluation's budget again."""


@contextmanager
def resumable(*files: Path) -> Iterator[Checkpoint]:
    """Replay the replies of an unfinished evaluation of these files, and store new ones.

    Replies are stored under their request and model, so a changed program or model asks anew.
    """
    folder = cache_folder("evaluations")
    for old in folder.glob("*.jsonl"):
        with suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > MAX_AGE_SECONDS:
                old.unlink()
    store = Checkpoint(folder / f"{digest([str(file.resolve()) for file in files])}.jsonl")
    if store.entries:
        tell(f"Resuming an unfinished evaluation, which stored {len(store.entries)} replies.")
    replies = RunReplies(ResponseCache(store, {}), Ledger(None))  # type: ignore[arg-type]
    is_finished = False
    try:
        with using(current().but(stored_replies=replies)):
            yield store
        is_finished = not (store.missing and store.has_grown)
    finally:
        if is_finished:
            store.path.unlink(missing_ok=True)
        elif store.path.exists():
            tell("Run the same command again to resume. No reply is paid for twice.")
