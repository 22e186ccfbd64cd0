"""Opening the store that `storage=` names."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stratagem.optimizers.storage.sqlite import SqliteStore
from stratagem.optimizers.storage.store import Store
from stratagem.runtime.core.errors import StorageError
from stratagem.runtime.core.files import cache_folder

logger = logging.getLogger(__name__)


@contextmanager
def open_store(storage: str | os.PathLike[str] | None, search: str) -> Iterator[Store]:
    place = os.fspath(cache_folder("searches") / "store.db" if storage is None else storage)
    scheme, is_url, _ = place.partition("://")
    if not is_url or scheme == "sqlite":
        store: Store = SqliteStore(place.removeprefix("sqlite:///"), search)
    elif scheme.partition("+")[0] in ("postgres", "postgresql"):
        from stratagem.optimizers.storage.postgres import SharedStore

        store = SharedStore(place, search)
    else:
        raise StorageError(f"storage must be a file or a postgresql:// URL, not {scheme}://.")
    try:
        store.open()
        if calls := store.usage().calls:
            logger.info("Going on with a search that has made %d calls.", calls)
        yield store
    finally:
        store.close()
