"""The tables that hold the index: named arrays for a range of slots, in checksummed pieces."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from sqlite3 import Connection, DatabaseError
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hei_store.core.arrays import Array, aligned
from hei_store.model.errors import DamagedIndexError
from hei_store.storage.database import Database
from hei_store.storage.disk import is_corruption

Table = Literal["generations", "codes", "postings", "words", "columns", "calibrations", "queries"]
_PIECE = 2**20  # bytes; small, so that loading needs little memory beyond the arrays themselves
_SMALL_PIECE = 2**15  # for filter columns, which are read only in part
FIRST_PARCEL = 2**62  # lower ones are from format 1, whose posting lists are not packed


class Place(NamedTuple):
    """Where a set of arrays is kept. Those that concern no range of slots use 0 to 0."""

    table: Table
    parcel: int  # see `places`; for calibrations and queries, the collection's id
    start: int = 0
    stop: int = 0

    @property
    def is_packed(self) -> bool:
        return self.table in ("postings", "words") and self.parcel >= FIRST_PARCEL

    def damaged(self, fault: str) -> DamagedIndexError:
        slots = f" for slots {self.start} to {self.stop}" if self.stop else ""
        return DamagedIndexError(f"The {self.table} table{slots} {fault}.")


def _checksum(place: Place, name: str, at: int, size: int, data: bytes | memoryview) -> int:
    """Covers the piece's address too, so that one in the wrong place is damaged as well."""
    return zlib.crc32(data, zlib.crc32("/".join(map(str, (*place, name, at, size))).encode()))


class Piece(NamedTuple):
    place: Place
    name: str
    at: int
    size: int  # of the whole array
    data: memoryview


def pieces(place: Place, arrays: Mapping[str, Array]) -> Iterator[Piece]:
    from hei_store.core import packing  # only now, so that `hei info` need not load Numba

    step = _SMALL_PIECE if place.table == "columns" else _PIECE
    for name, array in arrays.items():
        flat, count = np.ascontiguousarray(array).reshape(-1), step // array.itemsize
        for first in range(0, len(flat) or 1, count):
            part = flat[first : first + count]
            data = packing.packed(part) if place.is_packed else part.view(np.uint8).data
            yield Piece(place, name, first * flat.itemsize, flat.nbytes, data)


def insert(sql: Connection, new: Iterable[Piece]) -> None:
    for piece in new:
        values = *piece.place[1:], *piece[1:-1], _checksum(*piece), piece.data
        sql.execute(f"INSERT INTO {piece.place.table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


def replace(sql: Connection, place: Place, arrays: Mapping[str, Array]) -> None:
    delete(sql, place)
    insert(sql, pieces(place, arrays))


def _joined(
    sql: Connection, place: Place, name: str, out: Array | None, first: int = 0, stop: int = 2**62
) -> Array:
    """Read an array's bytes, or a range of whole pieces, into `out` or else a new array."""
    from hei_store.core import packing

    statement = (
        f"SELECT at, size, checksum, CAST(data AS BLOB) FROM {place.table} WHERE collection = ?"
        " AND start = ? AND stop = ? AND name = ? AND at >= ? AND at < ? ORDER BY at"
    )
    filled = None
    try:
        for at, size, checksum, data in sql.execute(statement, (*place[1:], name, first, stop)):
            if data is None or checksum != _checksum(place, name, at, size, data):
                raise place.damaged(f"fails its checksum in {name}")
            if place.is_packed and (data := packing.unpacked(data)) is None:
                raise place.damaged(f"has a malformed piece of {name}")
            out = aligned((size,), np.uint8) if out is None else out
            if at != (filled or first) or size != len(out) or at + len(data) > size:
                raise place.damaged(f"has the wrong length of {name}")
            filled = at + len(data)
            out[at:filled] = np.frombuffer(data, np.uint8)
    except DatabaseError as error:
        if is_corruption(error):
            raise place.damaged(f"has a damaged page in {name}") from error
        raise
    if out is None or filled != min(stop, len(out)):
        raise place.damaged(f"lacks all or part of {name}")
    return out


def load(database: Database, place: Place, name: str, out: Array | None = None) -> Array:
    """An array's bytes, or fill `out` with them. Outside a transaction it takes many short ones."""
    out, first = None if out is None else out.reshape(-1).view(np.uint8), 0
    while True:
        out = database.read(_joined, place, name, out, first, first := first + 8 * _PIECE)
        if first >= len(out):
            return out


def read(
    sql: Connection, place: Place, name: str, dtype: DTypeLike, shape: tuple[int, ...] = (-1,)
) -> Array:
    return typed(_joined(sql, place, name, None), place, name, dtype, shape)


def typed(
    data: Array, place: Place, name: str, dtype: DTypeLike, shape: tuple[int, ...] = (-1,)
) -> Array:
    try:
        return data.view(dtype).reshape(shape)
    except ValueError:
        raise place.damaged(f"has the wrong length of {name}") from None


class Paged:
    """An array of the `columns` table, whose pieces are read as they are first indexed.

    Index it only in a transaction that sees it. Its values must be under `limit`.
    """

    def __init__(
        self, database: Database, place: Place, name: str, room: Array, limit: int
    ) -> None:
        self._database, self._place, self._name = database, place, name
        self._array, self._limit, self._step = room, limit, _SMALL_PIECE // room.itemsize
        self._is_read = bytearray(-(-len(room) // self._step))  # for each piece

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, at: int | slice) -> Any:
        start, stop = at.indices(len(self._array))[:2] if isinstance(at, slice) else (at, at + 1)
        last = -(-stop // self._step)
        if (first := self._is_read.find(0, start // self._step, last)) >= 0:
            into = self._array.view(np.uint8), first * _SMALL_PIECE, last * _SMALL_PIECE
            self._database.read(_joined, self._place, self._name, *into)
            if self._array[first * self._step : last * self._step].max() >= self._limit:
                raise self._place.damaged(f"has numbers in {self._name} that are out of range")
            self._is_read[first:last] = b"\1" * (last - first)
        return self._array[at]


def exists(sql: Connection, place: Place) -> bool:
    statement = f"SELECT 1 FROM {place.table} WHERE collection = ? LIMIT 1"
    return bool(sql.execute(statement, (place.parcel,)).fetchall())


def delete(sql: Connection, place: Place, most: int = 2**62) -> int:
    """Delete pieces until `most` bytes have gone, and return how many did."""
    ours = "collection = ? AND start = ? AND stop = ?"
    statement = f"SELECT rowid, length(data) FROM {place.table} WHERE {ours} LIMIT ?"
    gone = 0
    while found := sql.execute(statement, (*place[1:], 64)).fetchall():
        for rowid, size in found:
            sql.execute(f"DELETE FROM {place.table} WHERE rowid = ?", (rowid,))
            if (gone := gone + (size or 0)) >= most:
                return gone
    return gone
