"""One search for several workers, in Optuna's PostgreSQL storage.

Every worker follows the whole search, and so comes to the same decisions. They divide the runs:
whoever holds a run's advisory lock makes it, and the others read its outcome. The server frees the
locks of a worker that dies, so there are no heartbeats.
"""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
import sqlalchemy

from stratagem.optimizers.storage.optuna_logs import quiet_optuna
from stratagem.optimizers.storage.store import Store
from stratagem.optimizers.storage.trial import Trial
from stratagem.runtime.core.errors import StorageError, missing_extra
from stratagem.runtime.core.text import digest

# A machine that vanishes closes no socket. With these, the server notices within a minute.
_KEEPALIVES = {"idle": 20, "interval": 10, "count": 3}
_HAS_IDLE_TIMEOUT = 140000
_OWN_SCHEMA = "stratagem_optuna"


class SharedStore(Store):
    def __init__(self, address: str, search: str) -> None:
        if importlib.util.find_spec("psycopg") is None:
            raise missing_extra("postgres", "PostgreSQL storage needs psycopg.")
        try:
            self._url = sqlalchemy.make_url(address).set(drivername="postgresql+psycopg")
        except (ValueError, sqlalchemy.exc.ArgumentError):
            raise StorageError("Write the storage as postgresql://user@host:5432/name.") from None
        self._optuna: optuna.storages.RDBStorage | None = None
        super().__init__(self._url, search, connect_timeout=10)

    def open(self) -> None:
        for name, value in _KEEPALIVES.items():
            self._execute(f"SET tcp_keepalives_{name} = {value}")
        self._has_idle_timeout = int(self._value("SHOW server_version_num")) >= _HAS_IDLE_TIMEOUT
        if self._has_idle_timeout:
            self._execute("SET idle_session_timeout = 0")  # Our locks end with the connection.
        with self._alone("tables"), self._failing(), quiet_optuna():
            super().open()
            self._execute(
                """CREATE TABLE IF NOT EXISTS stratagem_outcomes
                (search TEXT, run TEXT, outcome TEXT NOT NULL, PRIMARY KEY (search, run))"""
            )
            self._optuna = self._open_optuna()
            self._study = optuna.create_study(
                storage=self._optuna,
                study_name=f"stratagem-{self._search}",
                direction="maximize",
                load_if_exists=True,
            )
            # Outcomes hold scores, so they are trusted only among workers that overlap in time.
            with self.claim("workers") as first:
                if first:
                    self._execute("DELETE FROM stratagem_outcomes WHERE search = :search")
            self._execute("SELECT pg_advisory_lock_shared(:key)", key=_key(self._search, "workers"))

    def _open_optuna(self) -> optuna.storages.RDBStorage:
        """Optuna notes its version in `alembic_version`, and so do the user's own migrations.

        Its tables therefore get a schema of their own, unless an earlier release has made them.
        """
        settings = ["idle_session_timeout=0"] if self._has_idle_timeout else []
        if self._value("SELECT to_regclass('trial_intermediate_values')") is None:
            may_create = "SELECT has_database_privilege(current_database(), 'CREATE')"
            if self._value(may_create):
                self._execute(f"CREATE SCHEMA IF NOT EXISTS {_OWN_SCHEMA}")
            if self._value(f"SELECT to_regnamespace('{_OWN_SCHEMA}')"):
                settings.append(f"search_path={_OWN_SCHEMA}")
        given = self._url.normalized_query.get("options", ())
        options = " ".join([*given, *(f"-c {setting}" for setting in settings)])
        url = self._url.update_query_dict({"options": options}) if options else self._url
        try:
            return optuna.storages.RDBStorage(url.render_as_string(False))
        except RuntimeError:
            raise StorageError(
                f"{self._where} has a table alembic_version that is not this Optuna's. "
                f"Create the schema {_OWN_SCHEMA} for this user, or name another database."
            ) from None

    def close(self) -> None:
        if self._optuna:
            self._optuna.remove_session()
            self._optuna.engine.dispose()
        super().close()

    @contextmanager
    def claim(self, run: str) -> Iterator[bool]:
        key = _key(self._search, run)
        mine = self._value("SELECT pg_try_advisory_lock(:key)", key=key)
        try:
            yield mine
        finally:
            if mine:
                self._execute("SELECT pg_advisory_unlock(:key)", key=key)

    def outcome(self, run: str) -> Any:
        query = "SELECT outcome FROM stratagem_outcomes WHERE search = :search AND run = :run"
        return json.loads(self._value(query, run=run) or "null")

    def share(self, run: str, outcome: Any) -> None:
        self._execute(
            """INSERT INTO stratagem_outcomes VALUES (:search, :run, :outcome)
            ON CONFLICT DO NOTHING""",
            run=run,
            outcome=json.dumps(outcome()),
        )

    def publish(self, trials: Sequence[Trial]) -> None:
        with self._alone(self._search), self._failing():
            known = [trial.user_attrs for trial in self._study.get_trials(deepcopy=False)]
            for number, each in enumerate(trials):
                facts = {"number": number, "summary": each.summary, "n": each.examples}
                if facts not in known:
                    trial = optuna.trial.create_trial(value=each.estimate, user_attrs=facts)
                    self._study.add_trial(trial)

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        self._execute("SELECT pg_advisory_lock(:key)", key=_key(name))
        try:
            yield
        finally:
            self._execute("SELECT pg_advisory_unlock(:key)", key=_key(name))


def _key(*names: str) -> int:
    return int(digest("stratagem", names)[:15], 16)
