"""The `entries` table: the frameworks' bookkeeping, kept with the collection that it describes."""

from collections.abc import Iterable, Sequence
from itertools import islice
from operator import methodcaller
from sqlite3 import Connection
from typing import Any, NamedTuple

from hei_store.model.checks import MAX_RECORD_CHARACTERS, checked_text, names
from hei_store.model.errors import NotFoundError
from hei_store.storage import catalog
from hei_store.storage.database import Database
from hei_store.storage.lists import for_each_of

KEPT = "kept vectors"  # the namespace of those that a failed write had paid for
_WHERE = "WHERE collection = ? AND namespace = ?"
_SELECT = f"SELECT key, value, label, stamp FROM entries {_WHERE}"


class Entry(NamedTuple):
    key: str
    value: str = ""
    label: str | None = None  # an indexed name that entries may share
    stamp: float = 0.0  # a time


def namespaces(sql: Connection, header: catalog.Header) -> list[str]:
    """All but `KEPT`, which is no part of what the collection holds."""
    statement = "SELECT DISTINCT namespace FROM entries WHERE collection = ? ORDER BY namespace"
    return [name for (name,) in sql.execute(statement, (header.id,)) if name != KEPT]


class Entries:
    """A small key-value table. It is emptied when its collection is cleared or dropped."""

    def __init__(self, collection: Any, database: Database, number: int, namespace: str) -> None:
        self._collection, self._namespace = collection, checked_text("The namespace", namespace)
        self._database, self._key = database, (number, self._namespace)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the same table of a copy of the collection."""
        return methodcaller("entries", self._namespace), (self._collection,)

    def put(self, entries: Iterable[Entry]) -> None:
        """Add or replace entries, all or none."""
        rows = [
            (
                *self._key,
                checked_text("A key", key),
                None if label is None else checked_text("A label", label),
                stamp,
                checked_text("A value", value, 8 * MAX_RECORD_CHARACTERS),
            )
            for key, value, label, stamp in entries
        ]
        statement = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)"

        def write(sql: Connection) -> None:
            if catalog.sequence_of(sql, self._key[0]) is None:
                raise NotFoundError(f"The collection was dropped from {self._database.label}.")
            sql.executemany(statement, rows)

        self._database.write(write)

    def get(self, keys: Sequence[str]) -> dict[str, Entry]:
        statement, keys = f"{_SELECT} AND key IN ({{}})", names("keys", keys)
        rows = self._database.read(lambda sql: for_each_of(sql, statement, self._key, keys))
        return {row[0]: Entry(*row) for row in rows}

    def find(
        self,
        labels: Sequence[str] | None = None,
        after: float = float("-inf"),
        before: float = float("inf"),
        limit: int | None = None,
    ) -> list[Entry]:
        """The entries stamped strictly between two times, with any of `labels` if given."""
        statement, fixed = f"{_SELECT} AND stamp > ? AND stamp < ?", (*self._key, after, before)

        def select(sql: Connection) -> list[Any]:
            if labels is None:
                return list(islice(sql.execute(statement, fixed), limit))
            distinct = list(dict.fromkeys(names("labels", labels)))
            return for_each_of(sql, f"{statement} AND label IN ({{}})", fixed, distinct)[:limit]

        return [Entry(*row) for row in self._database.read(select)]

    def delete(self, keys: Sequence[str]) -> int:
        """Return how many of the keys there were."""

        def remove(sql: Connection) -> int:
            statement, before = f"DELETE FROM entries {_WHERE} AND key IN ({{}})", sql.total_changes
            for_each_of(sql, statement, self._key, names("keys", keys))
            return sql.total_changes - before

        return self._database.write(remove)
