"""Changing the `records` table.

Replacing a record deletes its row and adds another with a new number; only a row's metadata and
position change in place. So a reader catches up from the new rows, the tombstones that list the
deleted ones, and the amendments that list those with new metadata. No index holds positions.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import chain, compress, islice, repeat

from hei_store.model.batches import Batch, Fields
from hei_store.model.checks import Array
from hei_store.model.rows import Row
from hei_store.runtime.progress import Progress
from hei_store.storage import catalog, checksums, order
from hei_store.storage.catalog import Header
from hei_store.storage.database import Transaction

_MANY = 64  # rows that one statement inserts, and that outgrow a connection's usual cache
_SHORT = 2**14  # characters; longer rows go one at a time, as a statement keeps its last values
_FORGOTTEN_AT_ONCE = 4096
_PLACES = "SELECT row, id, source, position, owner FROM records WHERE collection = ? AND id IN ({})"
_OWNED = "SELECT owner, source FROM records WHERE row IN ({}) AND owner IS NOT NULL"


def change(
    tx: Transaction,
    header: Header,
    doomed: Iterable[int] = (),
    added: tuple[Batch, Array] | None = None,
) -> Header:
    """Delete the `doomed` rows, then upsert a batch of distinct ids. Return the new header."""
    count, removed = len(added[0]) if added else 0, _remove(tx, header, doomed)
    if added and count:
        removed += _put(tx, header, *added)
    if not removed and not count:
        return header
    counted = header._replace(
        next_row=header.next_row + count,
        live=header.live + count - removed,
        changes=header.changes + count + removed,
    )
    return catalog.advance(tx, counted)


def amend(tx: Transaction, header: Header, updates: list[tuple[Row, str]]) -> Header:
    """Give each row this metadata. Return the new header."""
    if not (count := len(updates)):
        return header
    if count > _MANY:
        tx.widen_cache()
    tx.executemany(
        "UPDATE records SET metadata = ?, checksum = checksum + ? WHERE row = ?",
        [(new, checksums.change_for(row.metadata, new), row.number) for row, new in updates],
    )
    amendments = [(header.id, header.sequence + 1, row.number) for row, _ in updates]
    tx.executemany("INSERT OR REPLACE INTO amendments VALUES (?, ?, ?)", amendments)
    counted = header._replace(
        changes=header.changes + count,
        calibrated_at=header.calibrated_at + count,  # so that no calibration becomes due
        amended=header.amended + count,
    )
    return catalog.advance(tx, counted)


def forget_some(tx: Transaction, header: Header, sequence: int) -> bool:
    """Drop tombstones and amendments that a new generation took in. Return whether any is left."""
    statement = (
        "DELETE FROM {0} WHERE (collection, sequence, row) IN (SELECT collection, sequence, row"
        " FROM {0} WHERE collection = ? AND sequence <= ? LIMIT ?)"
    )
    values, tables = (header.id, sequence, _FORGOTTEN_AT_ONCE), ("tombstones", "amendments")
    return _FORGOTTEN_AT_ONCE in [tx.execute(statement.format(t), values).rowcount for t in tables]


def _remove(tx: Transaction, header: Header, numbers: Iterable[int]) -> int:
    """Return how many distinct rows there were."""
    gone = sorted(set(numbers))
    if len(gone) > _MANY:
        tx.widen_cache()
    if gone:
        _count_chunks(tx, header, tx.for_each_of(_OWNED, (), gone), -1)
        tx.executemany("DELETE FROM records WHERE row = ?", zip(gone))
        tombstones = zip(repeat(header.id), repeat(header.sequence + 1), gone)
        tx.executemany("INSERT INTO tombstones VALUES (?, ?, ?)", tombstones)
    return len(gone)


def _count_chunks(
    tx: Transaction, header: Header, chunks: Iterable[tuple[str | None, str | None]], step: int
) -> None:
    """Keep the `documents` table in step, given each added or removed row's owner and source."""
    counts = [(header.id, *key, step * n) for key, n in Counter(chunks).items() if None not in key]
    if counts:
        tx.executemany(
            "INSERT INTO documents VALUES (?, ?, ?, ?) ON CONFLICT (collection, owner, source)"
            " DO UPDATE SET chunks = chunks + excluded.chunks",
            counts,
        )
        tx.executemany(
            "DELETE FROM documents WHERE (collection, owner, source, chunks) = (?, ?, ?, 0)",
            [count[:3] for count in counts if step < 0],
        )


@cache
def _insertion(given: tuple[bool, ...], rows: int) -> str:
    """With OR FAIL a statement keeps no journal of its own; a failure ends the transaction."""
    columns = "row", "collection", "checksum", "vector", *compress(Fields._fields, given)
    values = [f"({', '.join('?' * len(columns))})"] * rows
    return f"INSERT OR FAIL INTO records ({', '.join(columns)}) VALUES {', '.join(values)}"


def _put(tx: Transaction, header: Header, batch: Batch, vectors: Array) -> int:
    """Return how many rows the batch replaced."""
    count = len(batch)
    if count > _MANY:
        tx.widen_cache()
    old = tx.for_each_of(_PLACES, (header.id,), batch.ids) if header.live else []
    ids, sources, _, _, *others = batch.columns
    positions, owners = order.place(tx, header.id, batch, old)
    columns = ids, sources, positions, owners, *others
    replaced = _remove(tx, header, [row[0] for row in old])
    if owners.count(None) < count:
        _count_chunks(tx, header, zip(owners, sources, strict=True), 1)
    # Columns that hold only None are left out, as it is slow to bind.
    given = tuple([column.count(None) < count for column in columns])
    numbers = range(header.next_row, header.next_row + count)
    blobs = list(vectors.astype(header.vector_type.dtype, copy=False))
    sums = checksums.of_new_rows(Batch(*columns), blobs)
    values = zip(numbers, repeat(header.id), sums, blobs, *compress(columns, given))
    step = _MANY if count >= _MANY and batch.longest <= _SHORT else 1
    with Progress("Writing", count) as bar:
        for run in chain(repeat(step, count // step), repeat(1, count % step)):
            tx.execute(_insertion(given, run), [*chain.from_iterable(islice(values, run))])
            bar.update(run)
    return replaced
