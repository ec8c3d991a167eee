"""The `entries` table."""

from itertools import islice

from hei_store.model.entries import Entry, Wanted
from hei_store.storage.catalog import Header
from hei_store.storage.database import Transaction

_WHERE = "WHERE collection = ? AND namespace = ?"
_SELECT = f"SELECT key, value, label, stamp FROM entries {_WHERE}"


def namespaces(tx: Transaction, header: Header) -> list[str]:
    statement = "SELECT DISTINCT namespace FROM entries WHERE collection = ? ORDER BY namespace"
    return [name for (name,) in tx.execute(statement, (header.id,)).fetchall()]


def find(tx: Transaction, collection: int, namespace: str, wanted: Wanted) -> list[Entry]:
    timed = f"{_SELECT} AND stamp > ? AND stamp < ?"
    fixed = collection, namespace, wanted.after, wanted.before
    if wanted.keys is not None:
        found = tx.for_each_of(f"{_SELECT} AND key IN ({{}})", fixed[:2], wanted.keys)
    elif wanted.labels is not None:
        found = tx.for_each_of(f"{timed} AND label IN ({{}})", fixed, wanted.labels)
    else:
        found = list(islice(tx.execute(timed, fixed), wanted.limit))
    return [Entry(*row) for row in found[: wanted.limit]]


def change(
    tx: Transaction, header: Header, namespace: str, put: list[Entry], delete: list[str]
) -> int:
    """Return how many entries were deleted."""
    tx.executemany(
        "INSERT OR REPLACE INTO entries (collection, namespace, key, value, label, stamp)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        [(header.id, namespace, *entry) for entry in put],
    )
    before = tx.total_changes
    tx.for_each_of(
        f"DELETE FROM entries {_WHERE} AND key IN ({{}})", (header.id, namespace), delete
    )
    return tx.total_changes - before
