"""Optuna, as a source of proposals."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stratagem.optimizers.storage.optuna_logs import quiet_optuna

_DRAWN_AT_RANDOM = 4


@contextmanager
def study(seed: int, opening: Iterable[Mapping[str, Any]] = ()) -> Iterator[Any]:
    """A seeded study that starts with these parameters.

    It lives in memory: no storage keeps a sampler's state, and a replay arrives at it again.
    """
    import optuna

    with quiet_optuna():
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=_DRAWN_AT_RANDOM)
        made = optuna.create_study(direction="maximize", sampler=sampler)
        for parameters in opening:
            made.enqueue_trial(dict(parameters))
        yield made
