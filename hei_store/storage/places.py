"""The `places` table, which says where the index's arrays are, and replacing those in steps.

One step of upkeep writes its arrays under a new, random *parcel* number. A large parcel is written
in many short transactions, so that other writers get their turns and the log stays short. One last
transaction publishes it, and turns what it replaces into garbage, which also goes in steps.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain

from hei_store.model.checks import Array
from hei_store.model.errors import HEIError
from hei_store.runtime.threads import is_background, pause
from hei_store.storage import blobs, catalog
from hei_store.storage.blobs import Piece, Place, Table
from hei_store.storage.catalog import Header, Shelf
from hei_store.storage.database import Transaction

STEP = 2**22  # bytes, about the most that one transaction writes or deletes
ABANDONED_AFTER = 600  # seconds without a transaction, after which a draft is garbage
# A row's `touched` is null once it is published, 0 for garbage, and otherwise a draft's last time.
_OURS = "collection = ? AND parcel = ? AND touched > 0"


def listed(tx: Transaction, header: Header, table: Table) -> list[Place]:
    """A table's published places, in order. There are none if the generation has changed."""
    statement = (
        "SELECT parcel, start, stop FROM places WHERE collection = ?1 AND kind = ?2"
        " AND touched IS NULL AND (SELECT generation FROM collections WHERE id = ?1) = ?3"
        " ORDER BY start"
    )
    found = tx.execute(statement, (header.id, table, header.generation)).fetchall()
    return [Place(table, *row) for row in found]


def find(tx: Transaction, header: Header, table: Table, start: int = 0, stop: int = 0) -> Place:
    for place in listed(tx, header, table):
        if (place.start, place.stop) == (start, stop):
            return place
    raise Place(table, 0, start, stop).damaged("is missing")


def first_segments(tx: Transaction) -> list[tuple[int, bytes]]:
    """The parcel and the collection's salt of every first segment in the file, drafts included."""
    return tx.execute(
        "SELECT parcel, salt FROM places JOIN collections ON collection = id"
        " WHERE kind = 'postings' AND start = 0 AND touched IS NOT 0"
    ).fetchall()


class Draft:
    """Arrays that are to take the place of those of their tables that start no earlier."""

    def __init__(self, shelf: Shelf, start: Header) -> None:
        """It is dropped if the generation changes from `start`'s, as clearing also makes it."""
        self._generation = start.generation
        self._shelf, self._arrays = shelf, dict[Place, Mapping[str, Array]]()
        self.parcel = blobs.FIRST_PARCEL + secrets.randbits(62)
        self._is_staged = False

    def add(self, table: Table, start: int, stop: int, arrays: Mapping[str, Array]) -> None:
        self._arrays[Place(table, self.parcel, start, stop)] = arrays

    def publish(
        self, update: Callable[[Transaction, Header], Header | None], prepare: Callable[[], None]
    ) -> bool:
        """Write the arrays, call `prepare`, and then publish them in one transaction with `update`.

        That gives the new header, or None if a rival has made the draft useless.
        """

        def commit(tx: Transaction, header: Header) -> bool:
            if not (self._is_wanted(tx, header) and (new := update(tx, header))):
                return False
            tx.executemany(
                "UPDATE places SET touched = 0"
                " WHERE collection = ? AND kind = ? AND start >= ? AND touched IS NULL",
                [(header.id, place.table, place.start) for place in self._arrays],
            )
            _sweep_some(tx, header, 0)  # first, so that a small parcel can reuse the pages
            if not self._is_staged:
                self._stage(tx, header, [*self._pieces()])
            tx.execute(f"UPDATE places SET touched = NULL WHERE {_OURS}", (header.id, self.parcel))
            catalog.advance(tx, new)
            return True

        published = False
        try:
            size = sum(array.nbytes for of in self._arrays.values() for array in of.values())
            for pieces in _in_steps(self._pieces()) if size > _step() else ():
                pause()
                if not self._shelf.write(self._stage, pieces):
                    return False
                self._is_staged = True
            prepare()
            published = self._shelf.write(commit)
        finally:
            if self._is_staged and not published:
                with suppress(HEIError):  # it then becomes garbage with time
                    self._shelf.write(self._touch, 0)
        return published

    def _pieces(self) -> Iterator[Piece]:
        return chain.from_iterable(blobs.pieces(*item) for item in self._arrays.items())

    def _stage(self, tx: Transaction, header: Header, pieces: list[Piece]) -> bool:
        if not self._is_wanted(tx, header):
            return False
        if not self._is_staged:
            rows = [(header.id, *place, time.time()) for place in self._arrays]
            tx.executemany("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?)", rows)
        blobs.insert(tx, pieces)
        return True

    def _is_wanted(self, tx: Transaction, header: Header) -> bool:
        is_whole = not self._is_staged or self._touch(tx, header)
        return is_whole and header.generation == self._generation

    def _touch(self, tx: Transaction, header: Header, at: float | None = None) -> bool:
        """Return whether the draft is still whole: a rival may have cleared or swept it."""
        values = time.time() if at is None else at, header.id, self.parcel
        touched = tx.execute(f"UPDATE places SET touched = ? WHERE {_OURS}", values).rowcount
        return touched == len(self._arrays)


def _step() -> int:
    """Less in the background, where a small write may be waiting for the lock."""
    return STEP // 8 if is_background() else STEP


def _in_steps(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    step, size = [], 0
    for piece in pieces:
        step.append(piece)
        if (size := size + len(piece.data)) >= _step() // 2:  # as the last piece overshoots
            yield step
            step, size = [], 0
    yield step


def sweep(shelf: Shelf, drafts_too: bool = False) -> None:
    """Delete the collection's garbage, and the drafts of writers that have stopped."""
    before = float("inf") if drafts_too else time.time() - ABANDONED_AFTER
    while shelf.read(_garbage, before):
        pause()
        shelf.write(_sweep_some, before)


def _garbage(tx: Transaction, header: Header, before: float) -> list[Place]:
    statement = "SELECT kind, parcel, start, stop FROM places WHERE collection = ? AND touched <= ?"
    return [Place(*row) for row in tx.execute(statement, (header.id, before)).fetchall()]


def _sweep_some(tx: Transaction, header: Header, before: float) -> None:
    statement = "UPDATE places SET touched = 0 WHERE collection = ? AND touched <= ?"
    tx.execute(statement, (header.id, before))
    room = _step()
    for place in _garbage(tx, header, 0):
        if (room := room - blobs.delete(tx, place, room)) <= 0:
            return
        tx.execute(
            "DELETE FROM places WHERE (collection, kind, parcel, start, stop) = (?, ?, ?, ?, ?)",
            (header.id, *place),
        )
