"""A version: a collection's index exactly as of one commit."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from hei_store.core import postings
from hei_store.core.bitmaps import bitmap_of, holds, pack, unpack
from hei_store.core.learning.codes import Codes
from hei_store.core.learning.generation import Generation
from hei_store.core.searching.bm25 import Words
from hei_store.core.snapshot import Allowed, Snapshot
from hei_store.index import learned, words
from hei_store.index.filtering.column import Column
from hei_store.index.filtering.columns import heading_of, values_in
from hei_store.index.filtering.overlays import NO_SLOTS, Overlay, Overlays
from hei_store.index.segment import Segment
from hei_store.index.slots import SlotMap
from hei_store.model.checks import Array
from hei_store.model.errors import DamagedIndexError
from hei_store.model.filters import Condition, Field
from hei_store.model.rows import Page, Row, matrix_of
from hei_store.runtime.threads import page_size
from hei_store.storage import catalog, rows
from hei_store.storage.cache import Cache
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database, Transaction
from hei_store.storage.rows import Heading

type Reader[T] = Callable[[Transaction, list[int]], list[T]]  # of the rows with these numbers
PAGE = 4096  # rows read at a time


class Version:
    """A generation, its segments, the tail of rows that no segment has yet, and the live slots.

    The vectors, the words and each filter column load on first use. A later version inherits what
    is loaded, and reads only what changed. Search it only in a transaction that sees its commit.
    Outside one, as background upkeep reads it, rows that have been deleted since are left out.
    """

    def __init__(
        self,
        database: Database,
        header: Header,
        earlier: Version | None,
        cache: Cache | None,
        trusted: bool = True,
    ) -> None:
        """`earlier` is of the same generation. Unless `trusted`, the stored index is not used."""
        self.database, self.header, self._cache = database, header, cache
        self.is_stored: bool = trusted and bool(header.learned)
        self._lock: threading.RLock = earlier._lock if earlier else threading.RLock()
        self.slot_map: SlotMap = earlier.slot_map if earlier else self._read_slot_map()
        self.size = self.slot_map.slots_before(header.next_row)
        self.segments: list[Segment] = self._read_segments(earlier.segments if earlier else [])
        self.live = self._read_live(earlier)
        first = self.segments[0] if self.segments else None
        if earlier and first and first.is_mapped and earlier._first_stop != first.stop:
            earlier = None  # its private rows are now in a file that can be mapped
        self._first_stop: int = first.stop if first else 0
        self.loaded_snapshot: Snapshot | None = None
        self._room: Codes | None = None  # the codes and space for more, shared with later versions
        # The keyword index, a bitmap of slots, and the number of words in those.
        self._words: tuple[list[Words], Array, int] = (
            earlier._words if earlier else ([], pack(NO_SLOTS), 0)
        )
        self._fields: dict[Field, Overlays] = {}
        self.groups: dict[tuple[Field, ...], Any] = {}  # what MaxSim has worked out
        if earlier:
            same = earlier.segments == self.segments
            self._fields = {
                f: of for f, of in earlier._fields.copy().items() if same or not of.uses_segments
            }
            if earlier.loaded_snapshot:
                self._load_snapshot(earlier)

    def _read_slot_map(self) -> SlotMap:
        if self.is_stored:
            return self.database.read(learned.read_slot_map, self.header)
        return SlotMap.of(rows.all_numbers(self.database, self.header), self.header.next_row)

    def _read_segments(self, known: list[Segment]) -> list[Segment]:
        if not self.is_stored:
            return []
        spans, held = self.database.read(catalog.spans, self.header), {s.span: s for s in known}
        edges = [0, *(span.stop for span in spans)]
        if [span.start for span in spans] != edges[:-1] or not (
            len(spans) <= 2 and edges[-1] == self.header.sealed <= self.size
        ):
            raise DamagedIndexError("The segments table does not fit its collection.")
        return [
            held.get(span) or Segment(self.database, self.header, span, self._cache)
            for span in spans
        ]

    def _read_live(self, earlier: Version | None) -> Allowed:
        old, known = (earlier.live.bitmap, earlier.size) if earlier else (pack(NO_SLOTS), 0)
        whole = known // 64  # words of the bitmap that no new slot touches
        fresh = np.ones(self.size - 64 * whole, bool)
        fresh[: known % 64] = unpack(old[whole:], known % 64)
        bitmap = np.concatenate([old[:whole], pack(fresh)])
        if earlier or self.is_stored:
            bitmap = self._without_deleted(bitmap, earlier.header.sequence if earlier else 0)
        live, records = Allowed.of(bitmap), self.header.live
        if self.is_stored and live.size != records:
            raise DamagedIndexError(f"The index has {live.size} rows for {records} records.")
        return live

    def _without_deleted(self, bitmap: Array, since: int) -> Array:
        gone = self.database.read(rows.listed_since, self.header, "tombstones", since)
        if len(gone := gone[gone < self.header.next_row]):
            bitmap = bitmap & ~bitmap_of(self.slot_map.slots(gone), self.size)
        return bitmap

    # Records

    def fetch(self, slots: Array) -> list[Row]:
        """The rows of ascending, live slots."""
        return self.read(rows.by_number, slots.tolist())

    def read[T](self, reader: Reader[T], slots: list[int]) -> list[T]:
        found = self.database.read(reader, self.slot_map.few_rows(slots))
        if len(found) != len(slots):
            raise DamagedIndexError("The index lists a row that the records lack.")
        return found

    def with_ids(self, ids: Sequence[str]) -> Array:
        """The bitmap of these records' slots."""
        found = self.database.read(rows.numbers_where, self.header, "id", ids)
        return bitmap_of(self.slot_map.slots(np.array(found, np.int64)), self.size)

    def pages(
        self, headings: Sequence[Heading], start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[Array, Page]]:
        """The live rows of a range of slots, a page at a time, with their slots."""
        row, end = self.slot_map.rows(np.array([start, stop or self.size])).tolist()
        while row < end:
            page = self.database.read(rows.page, headings, row, end, page_size(PAGE))
            if not len(page.numbers):
                return
            if len(slots := self.slot_map.slots(page.numbers)) != len(page.numbers):
                raise DamagedIndexError("The index lacks some of the records.")
            yield slots, page
            row = int(page.numbers[-1]) + 1

    def pages_of(self, headings: Sequence[Heading], slots: Array) -> Iterator[tuple[Array, Page]]:
        """`pages` for these ascending, live slots."""
        for start in range(0, len(slots), step := page_size(PAGE, scattered=True)):
            numbers = self.slot_map.rows(slots[start : start + step]).tolist()
            page = self.database.read(rows.page_of, headings, numbers)
            if len(page.numbers) != len(numbers) and self.database.current:
                raise DamagedIndexError("The index lists a row that the records lack.")
            yield self.slot_map.slots(page.numbers), page

    def amended_since(self, sequence: int, stop: int) -> Array:
        """The live slots before `stop` whose metadata has changed since that commit, ascending."""
        amended = self.database.read(rows.listed_since, self.header, "amendments", sequence)
        if not len(amended):
            return NO_SLOTS
        slots = self.slot_map.slots(np.sort(amended))
        return np.compress(holds(self.live.bitmap, slots := slots[slots < stop]), slots)

    # Vectors

    def snapshot(self) -> Snapshot:
        """The arrays that the kernels search."""
        with self._lock:
            return self.loaded_snapshot or self._load_snapshot(None)

    def surviving_snapshot(self) -> Snapshot:
        """`snapshot` without the rows that were deleted while it loaded, and so have no codes."""
        snapshot = self.snapshot()
        live = self._without_deleted(self.live.bitmap, self.header.sequence)
        return snapshot if live is self.live.bitmap else replace(snapshot, live=Allowed.of(live))

    def _load_snapshot(self, earlier: Version | None) -> Snapshot:
        header, read = self.header, self.database.read
        old, room = (earlier.loaded_snapshot, earlier._room) if earlier else (None, None)
        if old is None or room is None:
            generation = self._read_generation()
            room, stop = generation.allocate(0), 0
            if self.segments and self.segments[0].is_mapped:
                room, stop = self.segments[0].mapped_codes(generation), self._first_stop
            old = Snapshot(generation, room.part(slice(stop)), self.live, [])
        generation, calibration = old.generation, old.calibration
        if self.size > len(room.terms):
            # Spare room costs memory up to the next huge page, so it waits until rows arrive.
            room = generation.allocate(self.size + (self.size if earlier else min(self.size, PAGE)))
            room.fill(slice(old.size), old.codes)
        held, hyperedges = {(lists.start, lists.stop): lists for lists in old.segments}, []
        for segment in self.segments:
            if old.size < segment.stop:
                segment.read_codes(generation, old.size, room)
            hyperedges.append(held.get(segment.span[:2]) or segment.hyperedges(generation))
        if self.is_stored and not (earlier and earlier.header.calibration == header.calibration):
            calibration, _ = read(learned.read_calibration, header)
        for slots, page in self.pages(["vector"], max(old.size, self.sealed)):
            room.fill(slots, generation.encode(matrix_of(page.vector, header.vector_type)))
        self._room, codes = room, room.part(slice(self.size))
        self.loaded_snapshot = Snapshot(generation, codes, self.live, hyperedges, calibration)
        return self.loaded_snapshot

    def _read_generation(self) -> Generation:
        if self.is_stored:
            return self.database.read(learned.read_generation, self.header)
        nothing = np.zeros((0, self.header.dimension or 1), np.float32)
        return Generation.learn(self.header.parsed_config(), nothing)[0]

    @property
    def sealed(self) -> int:
        """The first slot of the tail."""
        return self.segments[-1].stop if self.segments else 0

    @property
    def is_up_to_date(self) -> bool:
        """A segment of format 1 has no filter columns, and words that were split by other rules."""
        return all(segment.revision is not None for segment in self.segments)

    # Words

    def words(self) -> tuple[list[Words], int]:
        """The keyword index, and the number of words in the live texts."""
        with self._lock:
            parts, counted, total = self._words
            if counted is not self.live.bitmap:
                if self.segments and not parts and self.is_up_to_date:
                    parts = reduce(words.extended, (s.words() for s in self.segments), parts)
                    counted = Allowed.every(self.sealed).bitmap
                    total = sum(int(part.lengths.sum()) for part in parts)
                if (start := parts[-1].start + len(parts[-1].lengths) if parts else 0) < self.size:
                    language = self.header.parsed_config().language
                    pages = self.pages(["text"], start)
                    tail = postings.merge(*(words.invert(p.text, at, language) for at, p in pages))
                    parts = words.extended(parts, words.part_of(tail, start, self.size))
                live, was = self.live.bitmap, np.zeros_like(self.live.bitmap)
                was[: len(counted)] = counted
                total += words.length_of(parts, live & ~was) - words.length_of(parts, was & ~live)
                self._words = parts, live, total
            return parts, total

    # Filter columns

    def passing(self, condition: Condition) -> Array:
        """The bitmap of the live slots that meet a condition."""
        reveal = partial(self._values_of, condition.field)
        with self._lock:
            overlays = self.overlays(condition.field)
            return overlays.passing(condition, self.header.salt, self.live.bitmap, reveal)

    def counts(self, field: Field, among: Array) -> list[tuple[Any, int]]:
        """Values and list items, with how many of these live slots have each. Values may recur."""
        with self._lock:
            reveal = partial(self._values_of, field)
            return self.overlays(field).counts(self.header.salt, among, reveal)

    def overlays(self, field: Field) -> Overlays:
        with self._lock:
            overlays = self._fields.get(field) or self._stored_overlays(field)
            if overlays.sequence < self.header.sequence:
                can_change = overlays.size and isinstance(field, tuple)
                amended = (
                    self.amended_since(overlays.sequence, overlays.size) if can_change else NO_SLOTS
                )
                if count := len(amended) + self.size - overlays.size:
                    headings = [heading_of(field)]
                    changed = self.pages_of(headings, amended), self.pages(headings, overlays.size)
                    overlays = overlays.with_overlay(
                        Overlay(self._column_of(field, changed), count, amended)
                    )
                overlays = Overlays(overlays.overlays, self.size, self.header.sequence)
            self._fields[field] = overlays
            return overlays

    def _stored_overlays(self, field: Field) -> Overlays:
        """The segments' columns if all have one for the field, or else nothing."""
        columns = [segment.columns.get(field, self.header.salt) for segment in self.segments]
        if not (columns and all(columns)):
            return Overlays((), 0, -1)
        sequence = min(segment.revision or 0 for segment in self.segments)
        return Overlays(tuple(Overlay(c, 0) for c in columns if c), self.sealed, sequence)

    def _column_of(self, field: Field, runs: Iterable[Iterable[tuple[Array, Page]]]) -> Column:
        salt = self.header.salt
        return Column.merged(
            [Column.of(values_in(page, field), slots, salt) for run in runs for slots, page in run]
        )

    def _values_of(self, field: Field, slots: Array) -> list[Any]:
        ascending = np.unique(slots)
        pages = self.pages_of([heading_of(field)], ascending)
        values = [value for _, page in pages for value in values_in(page, field)]
        return [values[at] for at in ascending.searchsorted(slots).tolist()]
