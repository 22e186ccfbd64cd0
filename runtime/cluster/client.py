"""Connecting to a Dask cluster. Dask is imported only if one is used."""

import importlib.util
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from stratagem.runtime.core.errors import InputError, missing_extra

if TYPE_CHECKING:
    from stratagem.runtime.cluster.driver import Cluster

CONNECT_TIMEOUT = 10


def check_executor(executor: Any) -> None:
    if executor is not None and (not hasattr(executor, "nthreads") or executor.asynchronous):
        raise InputError(f"executor must be a blocking distributed.Client, not {executor!r}.")


@contextmanager
def open_cluster(executor: Any) -> Iterator["Cluster | None"]:
    check_executor(executor)
    if executor is None:
        yield None
        return
    from stratagem.runtime.cluster.driver import Cluster

    with closing(Cluster(executor)) as cluster:
        yield cluster


def client_at(address: str) -> Any:
    if importlib.util.find_spec("distributed") is None:
        raise missing_extra("dask", "A scheduler needs Dask.")
    import distributed

    try:
        return distributed.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Can't reach a scheduler at {address}: {error}") from None
