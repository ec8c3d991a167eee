"""The `entries` table."""

from functools import partial
from itertools import islice
from typing import Any

from hei_store.model.entries import Edit, Entry, Scan, Wanted
from hei_store.storage.catalog import Header
from hei_store.storage.database import Transaction

_WHERE = "WHERE collection = ? AND namespace = ?"
_SELECT = f"SELECT key, value, label, stamp FROM entries {_WHERE}"
_ONE = f"{_SELECT} AND key = ?"
_TIMED = "AND stamp > ? AND stamp < ?"
_as_entry = partial(tuple.__new__, Entry)  # twice as fast as `Entry._make`


def namespaces(tx: Transaction, header: Header) -> list[str]:
    statement = "SELECT DISTINCT namespace FROM entries WHERE collection = ? ORDER BY namespace"
    return [name for (name,) in tx.execute(statement, (header.id,)).fetchall()]


def find(tx: Transaction, collection: int, namespace: str, wanted: Wanted) -> list[Entry]:
    if wanted.is_single:
        found = tx.execute(_ONE, (collection, namespace, *(wanted.keys or ()))).fetchall()
        return list(map(_as_entry, found))
    fixed = collection, namespace, wanted.after, wanted.before
    if wanted.keys is not None:
        found = tx.for_each_of(f"{_SELECT} AND key IN ({{}})", fixed[:2], wanted.keys)
    elif wanted.labels is not None:
        found = tx.for_each_of(f"{_SELECT} {_TIMED} AND label IN ({{}})", fixed, wanted.labels)
    elif wanted.scan is not None:
        found = _scanned(tx, fixed, wanted.scan, wanted.limit)
    else:
        found = list(islice(tx.execute(f"{_SELECT} {_TIMED}", fixed), wanted.limit))
    return list(map(_as_entry, found[: wanted.limit]))


def _scanned(tx: Transaction, fixed: tuple[Any, ...], scan: Scan, limit: int | None) -> list[Any]:
    """No text has the byte 0xFF, so whatever begins with a prefix sorts before the two joined."""
    by, prefix, past, containing, values = scan
    test, start = (">=", prefix) if past is None or past < prefix else (">", past)
    statement = (
        f"SELECT key, {'value' if values else 'char()'}, label, stamp FROM entries {_WHERE}"
        f" {_TIMED} AND {by} {test} ? AND {by} < CAST(? AS TEXT)"
        f" AND (?7 = '' OR instr(value, ?7)) ORDER BY {by} LIMIT ?8"
    )
    bounds = start, prefix.encode() + b"\xff", containing, -1 if limit is None else limit
    return tx.execute(statement, (*fixed, *bounds)).fetchall()


def edit(tx: Transaction, header: Header, edit: Edit) -> None:
    edit.check(find(tx, header.id, edit.namespace, edit.wanted))
    change(tx, header, edit.namespace, edit.put, edit.delete)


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
