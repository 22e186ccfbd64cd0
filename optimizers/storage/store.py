"""Where a search keeps the model's replies, and what it has spent.

It keeps no scores. A search that goes on runs again from its start, on stored replies for as long
as there are any, so nothing can be stale: other data, or another model, make other requests.
"""

import functools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy

from stratagem.optimizers.storage.trial import Trial
from stratagem.runtime.budget import Budget
from stratagem.runtime.core.errors import StorageError
from stratagem.runtime.core.record import Usage

FORMAT = 1
_TABLES = (
    "stratagem_format (format INTEGER PRIMARY KEY)",
    "stratagem_replies (request TEXT PRIMARY KEY, reply TEXT NOT NULL)",
    "stratagem_budgets (search TEXT, budget TEXT, PRIMARY KEY (search, budget))",
    "stratagem_failures (search TEXT PRIMARY KEY, calls BIGINT NOT NULL)",
    """stratagem_spending (search TEXT PRIMARY KEY, calls BIGINT DEFAULT 0,
    prompt_tokens BIGINT DEFAULT 0, completion_tokens BIGINT DEFAULT 0,
    cached_tokens BIGINT DEFAULT 0, nanodollars BIGINT DEFAULT 0,
    unpriced BIGINT DEFAULT 0, estimated BIGINT DEFAULT 0)""",
)
_UNLIMITED = 2**62


@functools.cache
def _parsed(statement: str) -> sqlalchemy.TextClause:
    return sqlalchemy.text(statement)


class Store:
    """One search's view of a database. This one has no other workers to share runs with."""

    def __init__(self, url: sqlalchemy.URL, search: str, **connection: Any) -> None:
        self._search = search
        self._where = url.render_as_string().partition("?")[0].removeprefix("sqlite:///")
        self._lock = threading.Lock()
        with self._failing():
            engine = sqlalchemy.create_engine(
                url,
                isolation_level="AUTOCOMMIT",
                poolclass=sqlalchemy.NullPool,
                connect_args=connection,
            )
            self._connection = engine.connect()

    def open(self) -> None:
        self._execute(f"CREATE TABLE IF NOT EXISTS {_TABLES[0]}")
        if (found := self._value("SELECT MAX(format) FROM stratagem_format") or 0) > FORMAT:
            raise StorageError(f"{self._where} has format {found}. Upgrade Stratagem.")
        for table in _TABLES[1:]:
            self._execute(f"CREATE TABLE IF NOT EXISTS {table}")
        self._execute(f"INSERT INTO stratagem_format VALUES ({FORMAT}) ON CONFLICT DO NOTHING")
        self._execute(
            "INSERT INTO stratagem_spending (search) VALUES (:search) ON CONFLICT DO NOTHING"
        )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def reply(self, request: str) -> Any:
        query = "SELECT reply FROM stratagem_replies WHERE request = :request"
        return json.loads(self._value(query, request=request) or "null")

    def admit(self, *, calls: float | None, tokens: float | None, cost: float | None) -> bool:
        """Count a request before it is sent, unless the search has reached one of these limits."""
        limits = {"calls": calls, "tokens": tokens, "cost": cost and round(cost * 1e9)}
        admitted = self._changed_rows(
            """UPDATE stratagem_spending SET calls = calls + 1 WHERE search = :search
            AND calls < :calls AND prompt_tokens + completion_tokens < :tokens
            AND nanodollars < :cost""",
            **{name: _UNLIMITED if limit is None else limit for name, limit in limits.items()},
        )
        return admitted > 0

    def refund(self) -> None:
        self._execute("UPDATE stratagem_spending SET calls = calls - 1 WHERE search = :search")

    def add_failures(self, calls: int) -> None:
        self._execute(
            """INSERT INTO stratagem_failures VALUES (:search, :calls) ON CONFLICT (search)
            DO UPDATE SET calls = stratagem_failures.calls + :calls""",
            calls=calls,
        )

    def failures(self) -> int:
        """The calls that were counted and brought no reply."""
        return self._value("SELECT calls FROM stratagem_failures WHERE search = :search") or 0

    def add_usage(self, usage: Usage) -> None:
        self._execute(
            """UPDATE stratagem_spending SET prompt_tokens = prompt_tokens + :prompt,
            completion_tokens = completion_tokens + :completion,
            cached_tokens = cached_tokens + :cached, nanodollars = nanodollars + :cost,
            unpriced = unpriced + :unpriced, estimated = estimated + :estimated
            WHERE search = :search""",
            prompt=usage.prompt_tokens,
            completion=usage.completion_tokens,
            cached=usage.cached_tokens,
            cost=round((usage.cost or 0) * 1e9),
            unpriced=int(usage.cost is None),
            estimated=int(usage.estimated),
        )

    def save_reply(self, request: str, reply: Any) -> None:
        self._execute(
            "INSERT INTO stratagem_replies VALUES (:request, :reply) ON CONFLICT DO NOTHING",
            request=request,
            reply=json.dumps(reply),
        )

    def usage(self) -> Usage:
        """By every process that has ever worked on this search."""
        (row,) = self._execute("SELECT * FROM stratagem_spending WHERE search = :search")
        return Usage(
            calls=row.calls,
            prompt_tokens=row.prompt_tokens,
            completion_tokens=row.completion_tokens,
            cached_tokens=row.cached_tokens,
            cost=None if row.unpriced else row.nanodollars / 1e9,
            estimated=bool(row.estimated),
        )

    def began_with(self, feature: str) -> bool:
        """Whether the search had this feature from its start. Ask before its first request.

        A search that an earlier release began must go on as it would have, or its stored replies
        would not be those that it asks for.
        """
        key = f"{feature}/{self._search}"
        if not self.usage().calls:
            self.save_reply(key, True)
        return bool(self.reply(key))

    def budgets(self) -> list[Budget]:
        """Those that the search has been seen through on."""
        rows = self._execute("SELECT budget FROM stratagem_budgets WHERE search = :search")
        return [Budget(**json.loads(row.budget)) for row in rows]

    def add_budget(self, budget: Budget) -> None:
        statement = "INSERT INTO stratagem_budgets VALUES (:search, :budget) ON CONFLICT DO NOTHING"
        self._execute(statement, budget=json.dumps(vars(budget)))

    @contextmanager
    def claim(self, run: str) -> Iterator[bool]:
        """Yield whether this worker may make the run."""
        yield True

    def outcome(self, run: str) -> Any:
        """What another worker has shared of this run, if anything."""

    def share(self, run: str, outcome: Any) -> None:
        """`outcome` is a function that gives it as JSON data."""

    def publish(self, trials: Sequence[Trial]) -> None:
        """Show the candidates, with their estimates, to whoever watches the database."""

    def _value(self, statement: str, **values: Any) -> Any:
        return next((row[0] for row in self._execute(statement, **values)), None)

    def _changed_rows(self, statement: str, **values: Any) -> int:
        with self._lock, self._failing():
            values["search"] = self._search
            return self._connection.execute(_parsed(statement), values).rowcount

    def _execute(self, statement: str, **values: Any) -> Sequence[Any]:
        with self._lock, self._failing():
            values["search"] = self._search
            result = self._connection.execute(_parsed(statement), values)
            return result.all() if result.returns_rows else []

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except sqlalchemy.exc.SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise StorageError(
                f"Can't use the storage {self._where}: {cause}. "
                "Fix that and run the search again, or name another storage."
            ) from None
