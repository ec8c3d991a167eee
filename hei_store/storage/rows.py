"""Reading the `records` table, and the lists of the rows that were deleted and amended."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np

from hei_store.model import owners
from hei_store.model.checks import Array
from hei_store.model.rows import Page, Row
from hei_store.runtime.threads import pause
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database, Transaction

type Heading = Literal["id", "source", "owner", "metadata", "text", "vector"]
_SELECT = f"SELECT row, {', '.join(Row._fields[1:])} FROM records"
_BY_NUMBER = f"{_SELECT} WHERE row IN ({{}}) ORDER BY row"
_VECTORS = "SELECT id, vector FROM records WHERE row IN ({}) ORDER BY row"
_as_row = partial(tuple.__new__, Row)  # twice as fast as `Row._make`


def by_number(tx: Transaction, numbers: Sequence[int]) -> list[Row]:
    """The rows that still exist, of those with these ascending numbers."""
    return list(map(_as_row, tx.for_each_of(_BY_NUMBER, (), numbers)))


def ids_and_vectors(tx: Transaction, numbers: Sequence[int]) -> list[tuple[str, bytes]]:
    """`by_number` without the columns that take long to decode."""
    return tx.for_each_of(_VECTORS, (), numbers)


def by_id(tx: Transaction, header: Header, ids: Sequence[str]) -> dict[str, Row]:
    found = tx.for_each_of(f"{_SELECT} WHERE collection = ? AND id IN ({{}})", (header.id,), ids)
    return {row.id: row for row in map(_as_row, found)}


def following(tx: Transaction, header: Header, start: int, limit: int) -> list[Row]:
    """Up to `limit` rows, from the number `start` on."""
    statement = f"{_SELECT} WHERE row >= ? AND row < ? ORDER BY row LIMIT ?"
    values = max(start, header.first_row), header.next_row, limit
    return list(map(_as_row, tx.execute(statement, values).fetchall()))


def page(tx: Transaction, headings: Sequence[Heading], start: int, stop: int, limit: int) -> Page:
    """Some columns of up to `limit` rows, numbered from `start` up to `stop`."""
    statement = (
        f"SELECT row, {', '.join(headings)} FROM records"
        " WHERE row >= ? AND row < ? ORDER BY row LIMIT ?"
    )
    return _as_page(headings, tx.execute(statement, (start, stop, limit)).fetchall())


def page_of(tx: Transaction, headings: Sequence[Heading], numbers: Sequence[int]) -> Page:
    """Some columns of the rows that still exist, of those with these ascending numbers."""
    statement = f"SELECT row, {', '.join(headings)} FROM records WHERE row IN ({{}}) ORDER BY row"
    return _as_page(headings, tx.for_each_of(statement, (), numbers))


def _as_page(headings: Sequence[Heading], found: list[Any]) -> Page:
    columns = {name: [row[at] for row in found] for at, name in enumerate(headings, 1)}
    return Page(np.array([row[0] for row in found], np.int64), **columns)


def _parsed(listed: str | None) -> Array:
    """Many numbers come quicker as one text, and without taking the GIL for each."""
    return np.fromstring(listed or "", np.int64, sep=",")


def all_numbers(database: Database, header: Header) -> Array:
    """Of the rows before `header.next_row`. Outside a transaction this takes many short ones."""
    statement = (
        "SELECT CAST(max(id) AS BLOB), group_concat(row) FROM (SELECT id, row FROM records"
        " WHERE collection = ? AND id {} CAST(? AS TEXT) ORDER BY id LIMIT 16384)"
    )

    def following(tx: Transaction, test: str, key: bytes) -> Any:
        return tx.execute(statement.format(test), (header.id, key)).fetchone()

    parts, (last, listed) = [_parsed(None)], database.read(following, ">=", b"")
    while listed:
        parts.append(_parsed(listed))
        pause()
        last, listed = database.read(following, ">", last)
    (numbers := np.concatenate(parts)).sort()
    return numbers[: numbers.searchsorted(header.next_row)]


def all_ids(tx: Transaction, header: Header) -> list[str]:
    """Oldest first."""
    statement = "SELECT id FROM records WHERE collection = ? ORDER BY +row"
    return list(chain.from_iterable(tx.execute(statement, (header.id,))))


def stamps_of(tx: Transaction, numbers: Sequence[int]) -> dict[str, int]:
    """The ids of these ascending rows, each with a number that changes when its record does."""
    statement = "SELECT id, row + ifnull(checksum, 0) FROM records WHERE row IN ({}) ORDER BY row"
    return dict(tx.for_each_of(statement, (), numbers))


def numbers_where(
    tx: Transaction,
    header: Header,
    column: Literal["id", "source"],
    values: Sequence[str],
    owner: str | None = None,
) -> list[int]:
    """The rows with any of these ids or sources; with an `owner`, only that owner's."""
    owned, fixed = ("", ()) if owner is None else ("owner = ? AND", (owner,))
    statement = f"SELECT row FROM records WHERE {owned} collection = ? AND {column} IN ({{}})"
    return [number for (number,) in tx.for_each_of(statement, (*fixed, header.id), values)]


def sources(tx: Transaction, header: Header, owner: str | None) -> dict[str, int]:
    if owner is not None:
        statement = "SELECT source, chunks FROM documents WHERE collection = ? AND owner = ?"
        return dict(tx.execute(statement, (header.id, owner)))
    statement = (
        "SELECT source, count(*) FROM records"
        " WHERE collection = ? AND source IS NOT NULL GROUP BY source"
    )
    return dict(tx.execute(statement, (header.id,)))


def neighbours(tx: Transaction, header: Header, row: Row, reach: int) -> list[int]:
    """The numbers of a row and of up to `reach` rows on each side in its document, in order."""
    statement = (
        "SELECT row FROM records WHERE collection = ? AND source = ? AND (position, row) {0} (?, ?)"
        " AND instr(? || ifnull(owner, '') || ?, ?) ORDER BY position {1}, row {1} LIMIT ?"
    )
    bar = owners.SEPARATOR
    listing = bar, bar, bar + owners.first(row.owner) + bar
    values = header.id, row.source, row.position, row.number, *listing, min(reach, 2**62)
    before, after = (
        [number for (number,) in tx.execute(statement.format(*side), values).fetchall()]
        for side in (("<", "DESC"), (">", "ASC"))
    )
    return [*reversed(before), row.number, *after]


def listed_since(
    tx: Transaction, header: Header, table: Literal["tombstones", "amendments"], sequence: int
) -> Array:
    """The rows that were deleted, or whose metadata was changed, after this commit."""
    statement = f"SELECT group_concat(row) FROM {table} WHERE collection = ? AND sequence > ?"
    return _parsed(*tx.execute(statement, (header.id, sequence)).fetchone())
