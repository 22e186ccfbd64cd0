"""A store in a SQLite file. One process at a time works on a search there."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import sqlalchemy

from stratagem.optimizers.storage.store import Store
from stratagem.runtime.core.errors import StorageError

logger = logging.getLogger(__name__)

_IN_MEMORY = ":memory:"
_SECONDS_FOR_A_WRITE = 60


class SqliteStore(Store):
    def __init__(self, file: str, search: str) -> None:
        self._path = None if file == _IN_MEMORY else Path(file).expanduser()
        self._turn = ExitStack()
        if self._path:
            try:  # Replies quote the user's data.
                self._path.touch(mode=0o600)
            except OSError as error:
                raise StorageError(f"Can't write {file}: {error.strerror}. Check it.") from None
        url = sqlalchemy.URL.create("sqlite", database=str(self._path or _IN_MEMORY))
        super().__init__(url, search, check_same_thread=False, timeout=_SECONDS_FOR_A_WRITE)

    def open(self) -> None:
        if self._path:
            self._wait_for_turn(self._path.resolve())
        # A commit then outlives its process without waiting for the disk.
        self._execute("PRAGMA journal_mode = WAL")
        self._execute("PRAGMA synchronous = NORMAL")
        super().open()

    def close(self) -> None:
        with self._turn:
            super().close()

    def _wait_for_turn(self, path: Path) -> None:
        """Two processes on one search would each pay for every request. The second finds them
        stored instead. The system frees the lock of a process that dies."""
        lock = filelock.FileLock(path.with_name(f".{path.name}.{self._search}.lock"))
        try:
            self._turn.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            logger.info("Another process is running this search. Waiting to use its replies.")
            self._turn.enter_context(lock)
        self._turn.callback(_remove, Path(lock.lock_file))


def _remove(lock_file: Path) -> None:
    """Before the lock is released. `filelock` notices that it has locked a removed file."""
    with suppress(OSError):  # Windows can't remove an open file.
        lock_file.unlink()
