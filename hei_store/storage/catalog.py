"""The `collections` and `segments` tables: each collection's terms, counters and index layout."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Concatenate, NamedTuple, get_args

import numpy as np

from hei_store.model.config import HEIConfig
from hei_store.model.errors import NotFoundError
from hei_store.model.info import CollectionInfo, Terms
from hei_store.model.rows import VectorType
from hei_store.storage import blobs
from hei_store.storage.database import Database, Transaction

ROW_BITS = 40  # a row number is its collection's id, then a count that is never reused


class Header(NamedTuple):
    """A collection's row.

    Its index numbers rows densely as *slots*. The first `base` are the rows that the generation
    was learned on; rows from `tail_row` on follow in order. Slots up to `sealed` are in segments,
    and the rest are the tail.
    """

    id: int
    name: str
    config: str
    dimension: int | None
    sequence: int  # advanced by every transaction that a search could notice
    next_row: int
    live: int  # how many records there are
    changes: int  # rows ever written, updated or deleted
    generation: int
    learned: int  # whether this generation is in the file; a new collection's is not
    base: int
    tail_row: int
    amended: int  # metadata updates since the segments' filter columns were written
    sealed: int
    calibration: int  # advanced by each calibration
    calibrated_at: int  # `changes` at the last one
    salt: bytes  # random, for the hashes in filter columns
    model: str | None  # a `Fingerprint`, kept in its own table so that writes do not copy it

    @property
    def slots(self) -> int:
        return self.base + self.next_row - self.tail_row

    @property
    def first_row(self) -> int:
        return self.id << ROW_BITS

    @property
    def terms(self) -> Terms:
        return Terms(self.dimension, self.model, self.live > 0)

    @property
    def vector_type(self) -> VectorType:
        return _vector_type(self.config, self.dimension)

    def parsed_config(self) -> HEIConfig:
        return _parsed(self.config)

    def info(self) -> CollectionInfo:
        described = self.name, self.live, self.dimension, self.terms.model_name
        unsealed, deleted = self.slots - self.sealed, self.slots - self.live
        return CollectionInfo(*described, self.parsed_config(), self.changes, unsealed, deleted)


class Span(NamedTuple):
    """A row of `segments`."""

    start: int
    stop: int
    revision: int | None  # the commit that its filter columns are as of; None if it is format 1's


@lru_cache(maxsize=32)
def _parsed(config: str) -> HEIConfig:
    return HEIConfig.from_dict(json.loads(config))


@lru_cache(maxsize=32)
def _vector_type(config: str, dimension: int | None) -> VectorType:
    return VectorType(dimension or 0, np.dtype(_parsed(config).precision).newbyteorder("<"))


_COLUMNS = Header._fields[:-1]
_SELECT = (
    f"SELECT {', '.join(_COLUMNS)}, fingerprint FROM collections"
    " LEFT JOIN models ON collection = id"
)
_BY_NUMBER = f"{_SELECT} WHERE id = ?"
_UPDATE = f"UPDATE collections SET {', '.join(f'{c} = ?' for c in _COLUMNS[3:-1])} WHERE id = ?"


def headers(tx: Transaction) -> list[Header]:
    return [Header(*row) for row in tx.execute(f"{_SELECT} ORDER BY name").fetchall()]


def named(tx: Transaction, name: str) -> Header | None:
    row = tx.execute(f"{_SELECT} WHERE name = ?", (name,)).fetchone()
    return Header(*row) if row else None


def create(tx: Transaction, name: str, config: HEIConfig) -> Header:
    """The collection with this name, which is new unless another writer has just made it."""
    if header := named(tx, name):
        return header
    statement = "INSERT INTO collections (name, config, salt) VALUES (?, ?, randomblob(16))"
    tx.execute(statement, (name, json.dumps(config.to_dict())))
    header = named(tx, name)
    assert header is not None
    return advance(tx, header._replace(next_row=header.first_row, tail_row=header.first_row))


def advance(tx: Transaction, header: Header) -> Header:
    """Store a changed header under the next sequence number."""
    header = header._replace(sequence=header.sequence + 1)
    tx.execute(_UPDATE, (*header[3:-2], header.id))
    return header


def record_terms(
    tx: Transaction, header: Header, dimension: int | None, model: str | None
) -> Header:
    """Record the dimension and the model, where there is none yet."""
    if header.dimension is None:
        header = advance(tx, header._replace(dimension=dimension))
    if model and header.model is None and header.dimension == dimension:
        tx.execute("INSERT INTO models VALUES (?, ?)", (header.id, model))
        header = advance(tx, header._replace(model=model))
    return header


def spans(tx: Transaction, header: Header) -> list[Span]:
    statement = "SELECT start, stop, revision FROM segments WHERE collection = ? ORDER BY start"
    return [Span(*row) for row in tx.execute(statement, (header.id,)).fetchall()]


def set_spans(tx: Transaction, header: Header, listed: list[Span]) -> None:
    tx.execute("DELETE FROM segments WHERE collection = ?", (header.id,))
    tx.executemany("INSERT INTO segments VALUES (?, ?, ?, ?)", [(header.id, *s) for s in listed])


def supersede(tx: Transaction, header: Header, name: str, version: int) -> bool:
    old = named(tx, name)
    if old is None or old.id == header.id:
        raise NotFoundError(f"There is no other collection {name!r} to supersede.")
    if old.changes != version:
        return False
    tx.execute("DELETE FROM entries WHERE collection = ?", (header.id,))
    tx.execute("UPDATE entries SET collection = ? WHERE collection = ?", (header.id, old.id))
    drop(tx, old)
    tx.execute("UPDATE collections SET name = ? WHERE id = ?", (old.name, header.id))
    advance(tx, header)
    return True


def clear(tx: Transaction, header: Header) -> None:
    """Remove the records, the index and the bookkeeping. The terms stay."""
    tx.widen_cache()
    tables = "records", "documents", "tombstones", "amendments", "entries", "segments"
    parcels = "SELECT parcel FROM places WHERE collection = ?1 UNION SELECT ?1"
    for table in get_args(blobs.Table):
        tx.execute(f"DELETE FROM {table} WHERE collection IN ({parcels})", (header.id,))
    for table in (*tables, "places"):
        tx.execute(f"DELETE FROM {table} WHERE collection = ?", (header.id,))
    changes = header.changes + header.live
    emptied = header._replace(live=0, changes=changes, calibrated_at=changes)
    layout = {"learned": 0, "base": 0, "tail_row": header.next_row, "amended": 0, "sealed": 0}
    advance(tx, emptied._replace(generation=header.generation + 1, **layout))  # type: ignore[arg-type]


def drop(tx: Transaction, header: Header) -> None:
    clear(tx, header)
    tx.execute("DELETE FROM models WHERE collection = ?", (header.id,))
    tx.execute("DELETE FROM collections WHERE id = ?", (header.id,))


class Shelf:
    """One collection's place in a file. Its transactions come with the collection's header."""

    def __init__(self, database: Database, header: Header) -> None:
        self.database, self.id, self._name = database, header.id, header.name

    def header(self) -> Header:
        """As of this thread's transaction, or else of the latest commit."""
        return self.database.read(self._header)

    def _header(self, tx: Transaction) -> Header:
        if row := tx.execute(_BY_NUMBER, (self.id,)).fetchone():
            return Header(*row)
        raise NotFoundError(
            f"Collection {self._name!r} was dropped from {self.database.label}, or replaced."
            " Open it again."
        )

    def read[**P, T](
        self, work: Callable[Concatenate[Transaction, Header, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        return self.database.read(lambda tx: work(tx, self._header(tx), *args, **kw))

    def write[**P, T](
        self, work: Callable[Concatenate[Transaction, Header, P], T], *args: P.args, **kw: P.kwargs
    ) -> T:
        return self.database.write(lambda tx: work(tx, self._header(tx), *args, **kw))
