"""The `records` and `tombstones` tables.

Only a row's position ever changes: replacing a record deletes its row and adds another with a new
number. So all that a reader must learn to catch up is which rows were added, and which deleted.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, compress, islice, repeat
from sqlite3 import Connection
from typing import Any, Literal

import numpy as np

from hei_store.model import metadata, owners
from hei_store.model.batches import Batch, Fields
from hei_store.model.checks import Array
from hei_store.model.errors import StorageError
from hei_store.model.records import Record
from hei_store.runtime.progress import Progress
from hei_store.storage import catalog, order
from hei_store.storage.catalog import Header
from hei_store.storage.database import widen_cache
from hei_store.storage.lists import for_each_of

type Row = tuple[Any, ...]  # its number, then `Fields`, then the vector's bytes
Columns = Literal[
    "id", "source", "source, owner", "metadata", "text", "vector", "text, vector", "whole"
]
WHOLE = f"{', '.join(Fields._fields)}, vector"
_MANY = 64  # rows: inserted by one statement, and enough to outgrow a connection's usual cache
_SHORT = 2**14  # characters; a statement keeps a copy of its last values until it is used again
_BY_NUMBER = f"SELECT row, {WHOLE} FROM records WHERE row IN ({{}}) ORDER BY row"
_PLACES = "SELECT row, id, source, position, owner FROM records WHERE collection = ? AND id IN ({})"


def vectors_of(rows: Sequence[Row], dimension: int) -> Array:
    """The matrix of rows whose last column is a vector."""
    packed = bytearray().join([row[-1] for row in rows])
    if len(packed) != 4 * dimension * len(rows):
        raise StorageError("A stored vector is damaged. Run check() to find it.")
    return np.ndarray((len(rows), dimension), "<f4", packed)


def decoded[R: Record](kind: type[R], rows: Sequence[Row], vectors: Iterable[Array]) -> list[R]:
    """Whole rows as records, or as hits that are yet to be given their scores."""
    metadatas = metadata.loads_all([row[5] for row in rows])
    return [
        kind(key, vector, text, values, source, position, payload, owner)
        for (_, key, source, position, owner, _, text, payload, _), vector, values in zip(
            rows, vectors, metadatas, strict=True
        )
    ]


def records_of(rows: Sequence[Row], dimension: int | None) -> list[Record]:
    return decoded(Record, rows, vectors_of(rows, dimension or 0))


def by_number(sql: Connection, numbers: Sequence[int]) -> list[Row]:
    """The whole rows that still exist, of those with these ascending numbers."""
    return for_each_of(sql, _BY_NUMBER, (), numbers)


def by_id(sql: Connection, header: Header, ids: Sequence[str]) -> dict[str, Row]:
    statement = f"SELECT row, {WHOLE} FROM records WHERE collection = ? AND id IN ({{}})"
    return {row[1]: row for row in for_each_of(sql, statement, (header.id,), ids)}


def page(sql: Connection, columns: Columns, start: int, stop: int, limit: int) -> list[Row]:
    """The number and some columns of up to `limit` rows, numbered from `start` up to `stop`."""
    statement = (
        f"SELECT row, {WHOLE if columns == 'whole' else columns} FROM records"
        " WHERE row >= ? AND row < ? ORDER BY row LIMIT ?"
    )
    return sql.execute(statement, (start, stop, limit)).fetchall()


def all_numbers(sql: Connection, header: Header) -> Array:
    return np.sort(_numbers(sql, "SELECT row FROM records WHERE collection = ?", header.id))


def _numbers(sql: Connection, statement: str, *values: object) -> Array:
    return np.fromiter(chain.from_iterable(sql.execute(statement, values)), np.int64)


def all_ids(sql: Connection, header: Header) -> list[str]:
    """Oldest first."""
    statement = "SELECT id FROM records WHERE collection = ? ORDER BY +row"
    return list(chain.from_iterable(sql.execute(statement, (header.id,))))


def ids_of(sql: Connection, numbers: Sequence[int]) -> list[str]:
    statement = "SELECT id FROM records WHERE row IN ({}) ORDER BY row"
    return [key for (key,) in for_each_of(sql, statement, (), numbers)]


def numbers_where(
    sql: Connection,
    header: Header,
    column: Literal["id", "source"],
    values: Sequence[str],
    owner: str | None = None,
) -> list[int]:
    """The rows with any of these ids or sources; with an `owner`, only that sync's."""
    owned, fixed = ("", ()) if owner is None else ("owner = ? AND", (owner,))
    statement = f"SELECT row FROM records WHERE {owned} collection = ? AND {column} IN ({{}})"
    return [number for (number,) in for_each_of(sql, statement, (*fixed, header.id), values)]


def sources(sql: Connection, header: Header, owner: str | None) -> dict[str, int]:
    owned, fixed = ("", ()) if owner is None else ("AND owner = ?", (owner,))
    statement = (
        "SELECT source, count(*) FROM records"
        f" WHERE collection = ? AND source IS NOT NULL {owned} GROUP BY source"
    )
    return dict(sql.execute(statement, (header.id, *fixed)))


def neighbours(sql: Connection, header: Header, row: Row, reach: int) -> list[int]:
    """The numbers of a whole row and up to `reach` rows each side in its document, in order."""
    number, _, source, position, owner, *_ = row
    statement = (
        "SELECT row FROM records WHERE collection = ? AND source = ? AND (position, row) {0} (?, ?)"
        " AND instr(? || ifnull(owner, '') || ?, ?) ORDER BY position {1}, row {1} LIMIT ?"
    )
    bar = owners.SEPARATOR
    listing = bar, bar, bar + owners.first(owner) + bar
    values = header.id, source, position, number, *listing, min(reach, 2**62)
    before, after = (
        _numbers(sql, statement.format(*side), *values).tolist()
        for side in (("<", "DESC"), (">", "ASC"))
    )
    return [*reversed(before), number, *after]


def deleted_since(sql: Connection, header: Header, sequence: int) -> Array:
    statement = "SELECT row FROM tombstones WHERE collection = ? AND sequence > ?"
    return _numbers(sql, statement, header.id, sequence)


def forget_deletions(sql: Connection, header: Header, sequence: int) -> None:
    statement = "DELETE FROM tombstones WHERE collection = ? AND sequence <= ?"
    sql.execute(statement, (header.id, sequence))


def _remove(sql: Connection, header: Header, numbers: Iterable[int]) -> int:
    """Return how many distinct rows there were."""
    gone = sorted(set(numbers))
    if len(gone) > _MANY:
        widen_cache(sql)
    if gone:
        sql.executemany("DELETE FROM records WHERE row = ?", zip(gone))
        tombstones = zip(repeat(header.id), repeat(header.sequence + 1), gone)
        sql.executemany("INSERT INTO tombstones VALUES (?, ?, ?)", tombstones)
    return len(gone)


@cache
def _insertion(given: tuple[bool, ...], rows: int) -> str:
    """With OR FAIL a statement keeps no journal of its own; a failure ends the transaction."""
    columns = "row", "collection", "vector", *compress(Fields._fields, given)
    values = [f"({', '.join('?' * len(columns))})"] * rows
    return f"INSERT OR FAIL INTO records ({', '.join(columns)}) VALUES {', '.join(values)}"


def _put(sql: Connection, header: Header, batch: Batch, vectors: Iterable[Array | bytes]) -> int:
    """Return how many rows the batch replaced."""
    count = len(batch)
    if count > _MANY:
        widen_cache(sql)
    old = for_each_of(sql, _PLACES, (header.id,), batch.ids) if header.live else []
    ids, sources, _, _, *others = batch.columns
    columns = ids, sources, *order.place(sql, header.id, batch, old), *others
    replaced = _remove(sql, header, [row[0] for row in old])
    given = tuple([column.count(None) < count for column in columns])  # None is slow to bind
    numbers = range(header.next_row, header.next_row + count)
    values = zip(numbers, repeat(header.id), vectors, *compress(columns, given))
    step = _MANY if count >= _MANY and batch.longest <= _SHORT else 1
    with Progress("Writing", count) as bar:
        for run in chain(repeat(step, count // step), repeat(1, count % step)):
            sql.execute(_insertion(given, run), [*chain.from_iterable(islice(values, run))])
            bar.update(run)
    return replaced


def change(
    sql: Connection,
    header: Header,
    doomed: Iterable[int] = (),
    batch: Batch | None = None,
    vectors: Iterable[Array | bytes] = (),
) -> Header:
    """Delete the `doomed` rows, then upsert a batch of distinct ids. Return the new header."""
    added, removed = len(batch or ()), _remove(sql, header, doomed)
    if batch:
        removed += _put(sql, header, batch, vectors)
    if not removed and not added:
        return header
    return catalog.advance(
        sql,
        header._replace(
            next_row=header.next_row + added,
            live=header.live + added - removed,
            changes=header.changes + added + removed,
        ),
    )
