"""A collection's index in memory, exactly as of one commit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import Self

import numpy as np

from hei_store.core.arrays import Array, bitmap_of, pack, unpack
from hei_store.core.codes import Codes
from hei_store.core.generation import Generation
from hei_store.core.postings import Postings
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.index import stored
from hei_store.index.columns import Column, Values, values_at
from hei_store.index.stored import Layout
from hei_store.index.words import Inverter, Words
from hei_store.model import metadata
from hei_store.model.errors import DamagedIndexError
from hei_store.model.filters import MISSING, Attribute, Field
from hei_store.storage import rows
from hei_store.storage.catalog import Header
from hei_store.storage.rows import Columns, Row

PAGE = 4096  # rows read at a time


@dataclass(eq=False)
class State:
    """Methods that take `sql` need a transaction that sees this state's commit.

    Columns and words load on first use. A later state inherits them, and reads only the new rows.
    """

    header: Header
    layout: Layout
    snapshot: Snapshot
    room: Codes  # the snapshot's codes and space for more, shared with later states
    from_file: bool  # False if the slots are this process's own, derived from the records alone
    columns: dict[Field, Column] = field(default_factory=dict)
    words: Words | None = None
    live_words: int | None = None  # the length of all the live texts

    @classmethod
    def load(cls, sql: Connection, header: Header, trust_file: bool = True) -> Self:
        from_file = trust_file and bool(header.learned)
        if from_file:
            generation, layout = stored.read_generation(sql, header)
        else:
            nothing = np.zeros((0, header.dimension or 1), np.float32)
            generation, _ = Generation.learn(header.parsed_config(), nothing)
            layout = Layout.of(rows.all_numbers(sql, header), header.next_row)
        room = generation.allocate(0)
        empty = Snapshot(generation, room, Allowed(np.zeros(0, np.uint64), 0), [])
        before = header._replace(sequence=0 if from_file else header.sequence, calibration=-1)
        return cls(before, layout, empty, room, from_file).caught_up(sql, header)

    def caught_up(self, sql: Connection, header: Header) -> Self:
        """The state at a later commit of the same generation, for the cost of what changed."""
        old, size = self.snapshot, self.layout.slots_before(header.next_row)
        generation, room, segments, calibration = old.generation, self.room, [], old.calibration
        if size > len(room.terms):
            # Spare room costs memory up to the next huge page, so it waits until rows arrive.
            room = generation.allocate(2 * size if old.size else size + PAGE)
            room.fill(slice(old.size), old.codes)
        if self.from_file:
            if old.size < header.sealed:
                stored.read_codes(sql, header, generation, old.size, room)
            held = {(segment.start, segment.stop): segment for segment in old.segments}
            segments = [
                held.get(slots) or stored.read_segment(sql, header, generation, slots)
                for slots in header.segments
            ]
            if header.calibration != self.header.calibration:
                calibration, _ = stored.read_calibration(sql, header)
        encoded = max(old.size, header.sealed if self.from_file else 0)
        for slots, page in self._pages(sql, header, "vector", encoded):
            room.fill(slots, generation.encode(rows.vectors_of(page, generation.dimension)))
        live = self._live(sql, header, size)
        snapshot = Snapshot(generation, room.part(slice(size)), live, segments, calibration)
        return replace(
            self,
            header=header,
            snapshot=snapshot,
            room=room,
            columns=dict(self.columns),
            live_words=None,
        )

    def _live(self, sql: Connection, header: Header, size: int) -> Allowed:
        whole = self.snapshot.size // 64  # words of the bitmap that no new slot touches
        fresh = np.ones(size - 64 * whole, bool)
        known = self.snapshot.size % 64
        fresh[:known] = unpack(self.snapshot.live.bitmap[whole:], known)
        bitmap = np.concatenate([self.snapshot.live.bitmap[:whole], pack(fresh)])
        deleted = rows.deleted_since(sql, header, self.header.sequence)
        if len(deleted):
            bitmap &= ~bitmap_of(self.layout.slots(deleted[deleted < header.next_row]), size)
        live = Allowed.of(bitmap)
        if self.from_file and live.size != header.live:
            raise DamagedIndexError(f"The index has {live.size} rows for {header.live} records.")
        return live

    def _pages(
        self, sql: Connection, header: Header, columns: Columns, start: int
    ) -> Iterator[tuple[Array, list[Row]]]:
        row = int(self.layout.rows(np.array([start]))[0])
        while row < header.next_row and (
            page := rows.page(sql, columns, row, header.next_row, PAGE)
        ):
            slots = self.layout.slots(np.array([found[0] for found in page]))
            if len(slots) != len(page):
                raise DamagedIndexError("The index lacks some of the records.")
            yield slots, page
            row = page[-1][0] + 1

    def pages(
        self, sql: Connection, columns: Columns, start: int = 0
    ) -> Iterator[tuple[Array, list[Row]]]:
        """The live rows from slot `start` on, a page at a time, with their slots."""
        return self._pages(sql, self.header, columns, start)

    def fetch(self, sql: Connection, slots: Array) -> list[Row]:
        """The whole rows of ascending, live slots."""
        found = rows.by_number(sql, self.layout.rows(slots).tolist())
        if len(found) != len(slots):
            raise DamagedIndexError("The index lists a row that the records lack.")
        return found

    def column(self, sql: Connection, key: Field) -> Column:
        column = self.columns.get(key) or Column(Values(), np.zeros(0, np.int32))
        values, numbers, known = column.values, column.numbers, len(column.numbers)
        if known < self.snapshot.size:
            numbers = np.concatenate([numbers, np.zeros(self.snapshot.size - known, np.int32)])
            if isinstance(key, Attribute):
                for slots, page in self.pages(
                    sql,
                    key.value[1:],
                    known,  # type: ignore[arg-type]
                ):
                    numbers[slots] = values.numbers_of(
                        [MISSING if v is None else v for _, v in page]
                    )
            else:
                for slots, page in self.pages(sql, "metadata", known):
                    metadatas = metadata.loads_all([text for _, text in page])
                    numbers[slots] = values.numbers_of(values_at(metadatas, key))
            column = self.columns[key] = Column(values, numbers)
        return column

    def invert_words(self, sql: Connection, start: int) -> Postings:
        inverter = Inverter()
        for slots, page in self.pages(sql, "text", start):
            inverter.add([text for _, text in page], slots)
        return inverter.postings()

    def keyword_index(self, sql: Connection) -> tuple[Words, int]:
        """The keyword index, and the number of words in the live texts."""
        index, snapshot = self.words, self.snapshot
        if index is None:
            index = Words()
            for slots in self.header.segments if self.from_file else ():
                index = index.extended(
                    stored.read_postings(sql, self.header, "words", slots), slots[1]
                )
        if len(index.lengths) < snapshot.size:
            index = index.extended(self.invert_words(sql, len(index.lengths)), snapshot.size)
        self.words = index
        if self.live_words is None:
            live = unpack(snapshot.live.bitmap, snapshot.size)
            self.live_words = int((index.lengths * live).sum())
        return index, self.live_words
