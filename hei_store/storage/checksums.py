"""Each record's checksum, and finding the records that are damaged.

It is the sum of three parts: a CRC-32 of what never changes in a row, a CRC-32 of its metadata, and
its position. Changing either of the last two adjusts the sum, so earlier damage still shows.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection, DatabaseError
from typing import Any
from zlib import crc32

import numpy as np

from hei_store.model import metadata
from hei_store.model.batches import Batch
from hei_store.model.checks import Array
from hei_store.model.errors import StorageError
from hei_store.model.rows import VectorType

# As bytes, since damaged text may not be UTF-8.
_AS_BYTES = ", ".join(
    f"CAST(ifnull({column}, '') AS BLOB)"
    for column in ("id", "source", "owner", "text", "payload", "metadata", "vector")
)
_PAGE = (
    f"SELECT row, checksum, CAST(position AS INTEGER), {_AS_BYTES} FROM records"
    " WHERE row >= ? AND row < ? ORDER BY row LIMIT 1024"
)


def of_new_rows(batch: Batch, vectors: Iterable[Array]) -> list[int]:
    columns = batch.ids, batch.sources, batch.owners, batch.texts, batch.payloads
    texts = map("\0".join, zip(*([text or "" for text in of] for of in columns), strict=True))
    fixed = map(crc32, vectors, map(crc32, map(str.encode, texts)), strict=True)
    changing = map(crc32, map(str.encode, batch.metadatas))
    return [a + b + (at or 0) for a, b, at in zip(fixed, changing, batch.positions, strict=True)]


def change_for(old_metadata: str, new_metadata: str) -> int:
    return crc32(new_metadata.encode()) - crc32(old_metadata.encode())


def _stored(sql: Connection, start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    """Each row's number, stored checksum, true checksum, id, metadata and vector."""
    while page := sql.execute(_PAGE, (start, stop)).fetchall():
        for number, stored, position, *fixed, values, vector in page:
            true = crc32(vector, crc32(b"\0".join(fixed))) + crc32(values) + (position or 0)
            yield number, stored, true, fixed[0], values, vector
        start = page[-1][0] + 1


def add_to_every_row(sql: Connection) -> None:
    sums = ((true, number) for number, _, true, *_ in _stored(sql, 0, 2**63 - 1))
    sql.executemany("UPDATE records SET checksum = ? WHERE row = ?", sums)


def problems(sql: Connection, start: int, stop: int, kind: VectorType) -> tuple[str, ...]:
    """Faults in the file's pages or in a range of records, which nothing in the file can mend."""
    found = []
    try:
        checked = sql.execute("PRAGMA integrity_check").fetchall()
        found += [text for (text,) in checked if text != "ok"]
        found += _damaged(sql, start, stop, kind)
    except DatabaseError as error:
        found.append(f"The file cannot be read to its end: {error}. Restore a backup.")
    return tuple(found)


def _damaged(sql: Connection, start: int, stop: int, kind: VectorType) -> Iterator[str]:
    """Name each damaged record. Those of format 1 had no checksum when they were written."""
    for _, stored, true, key, values, vector in _stored(sql, start, stop):
        is_whole = len(vector) == kind.dimension * kind.dtype.itemsize
        if not (is_whole and np.isfinite(np.frombuffer(vector, kind.dtype)).all()):
            fault = "has a damaged vector"
        elif not _is_metadata(values):
            fault = "has damaged metadata"
        elif stored not in (true, None):
            fault = "does not match its checksum"
        else:
            continue
        yield f"Record {key.decode(errors='replace')!r} {fault}. Delete it, or write it again."


def _is_metadata(values: bytes) -> bool:
    try:
        metadata.loads(values.decode())
    except StorageError, UnicodeDecodeError:
        return False
    return True
