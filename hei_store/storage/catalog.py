"""The `collections` table: each collection's contract, counters and index layout."""

import json
from functools import lru_cache
from sqlite3 import Connection
from typing import NamedTuple

from hei_store.model.config import HEIConfig
from hei_store.storage.database import widen_cache
from hei_store.storage.schema import ARRAY_TABLES

ROW_BITS = 40  # a row number is its collection's id, then a count that is never reused


class Header(NamedTuple):
    """A collection's row.

    Its index numbers rows densely as *slots*. The first `base` are the rows that the generation
    was learned on; rows from `tail_row` on follow in order. Slots up to `split` and up to `sealed`
    are the two segments, and the rest are the tail.
    """

    id: int
    name: str
    config: str
    dimension: int | None
    sequence: int  # advanced by every transaction that a search could notice
    next_row: int
    live: int  # how many records there are
    changes: int  # rows ever written or deleted
    generation: int
    learned: int  # whether this generation is in the file; a new collection's is not
    base: int
    tail_row: int
    split: int
    sealed: int
    calibration: int  # advanced by each calibration
    calibrated_at: int  # `changes` at the last one
    model: str | None  # a `Fingerprint`, kept in its own table so that writes do not copy it

    @property
    def slots(self) -> int:
        return self.base + self.next_row - self.tail_row

    @property
    def first_row(self) -> int:
        return self.id << ROW_BITS

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [(a, b) for a, b in ((0, self.split), (self.split, self.sealed)) if a < b]

    def parsed_config(self) -> HEIConfig:
        return _parsed(self.config)


@lru_cache(maxsize=32)
def _parsed(config: str) -> HEIConfig:
    return HEIConfig.from_dict(json.loads(config))


_COLUMNS = Header._fields[:-1]
_SELECT = (
    f"SELECT {', '.join(_COLUMNS)}, fingerprint FROM collections"
    " LEFT JOIN models ON collection = id"
)
_BY_NUMBER = f"{_SELECT} WHERE id = ?"
_UPDATE = f"UPDATE collections SET {', '.join(f'{c} = ?' for c in _COLUMNS[3:])} WHERE id = ?"


def headers(sql: Connection) -> list[Header]:
    return [Header(*row) for row in sql.execute(f"{_SELECT} ORDER BY name").fetchall()]


def named(sql: Connection, name: str) -> Header | None:
    row = sql.execute(f"{_SELECT} WHERE name = ?", (name,)).fetchone()
    return Header(*row) if row else None


def numbered(sql: Connection, collection: int) -> Header | None:
    row = sql.execute(_BY_NUMBER, (collection,)).fetchone()
    return Header(*row) if row else None


def sequence_of(sql: Connection, collection: int) -> int | None:
    row = sql.execute("SELECT sequence FROM collections WHERE id = ?", (collection,)).fetchone()
    return row[0] if row else None


def create(sql: Connection, name: str, config: HEIConfig) -> Header:
    values = name, json.dumps(config.to_dict())
    collection = sql.execute(
        "INSERT INTO collections (name, config) VALUES (?, ?)", values
    ).lastrowid
    header = numbered(sql, collection or 0)
    assert header is not None
    return advance(sql, header._replace(next_row=header.first_row, tail_row=header.first_row))


def advance(sql: Connection, header: Header) -> Header:
    """Store a changed header under the next sequence number."""
    header = header._replace(sequence=header.sequence + 1)
    sql.execute(_UPDATE, (*header[3:-1], header.id))
    return header


def set_model(sql: Connection, header: Header, fingerprint: str) -> None:
    sql.execute("INSERT INTO models VALUES (?, ?)", (header.id, fingerprint))


def supersede(sql: Connection, header: Header, old: Header) -> None:
    sql.execute("DELETE FROM entries WHERE collection = ?", (header.id,))
    sql.execute("UPDATE entries SET collection = ? WHERE collection = ?", (header.id, old.id))
    drop(sql, old)
    sql.execute("UPDATE collections SET name = ? WHERE id = ?", (old.name, header.id))
    advance(sql, header)


def clear(sql: Connection, header: Header) -> None:
    """Remove the records, the index and the bookkeeping. The contract stays."""
    widen_cache(sql)
    for table in ("records", "tombstones", "entries", *ARRAY_TABLES):
        sql.execute(f"DELETE FROM {table} WHERE collection = ?", (header.id,))
    changes = header.changes + header.live
    emptied = header._replace(live=0, changes=changes, calibrated_at=changes)
    layout = {"learned": 0, "base": 0, "tail_row": header.next_row, "split": 0, "sealed": 0}
    advance(sql, emptied._replace(generation=header.generation + 1, **layout))  # type: ignore[arg-type]


def drop(sql: Connection, header: Header) -> None:
    clear(sql, header)
    sql.execute("DELETE FROM models WHERE collection = ?", (header.id,))
    sql.execute("DELETE FROM collections WHERE id = ?", (header.id,))
