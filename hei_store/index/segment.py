"""A segment: a range of slots and everything derived from their rows. It never changes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hei_store.core import postings
from hei_store.core.arrays import SPILL_FOLDER, piled
from hei_store.core.learning.codes import Codes, sketch
from hei_store.core.learning.generation import Generation
from hei_store.core.postings import Postings
from hei_store.core.searching.bm25 import Words
from hei_store.core.snapshot import Hyperedges
from hei_store.index import words
from hei_store.index.filtering.columns import Columns
from hei_store.model.checks import Array
from hei_store.model.rows import Page
from hei_store.runtime.threads import pause
from hei_store.storage import blobs, places
from hei_store.storage.blobs import Place
from hei_store.storage.cache import Arrays, Cache, prefix_of
from hei_store.storage.catalog import Header, Span
from hei_store.storage.database import Database

# The size of an index, in bytes, from which its first segment is mapped, and from which it is built
# in temporary files.
MAP_FROM, SPILL_FROM = 2**26, 2**30
_BESIDE_THE_CODE = 160  # bytes for each slot


def is_mapped(header: Header, span: Span) -> bool:
    """Format 1 has no salt, and so no name for a copy."""
    return bool(header.salt) and not span.start and _bytes_of(header, span.stop) >= MAP_FROM


def spare_for(span: Span) -> int:
    """The slots after a mapped segment's, in which each process keeps the later rows' codes."""
    return span.stop // 4 + 65_536


def spilling(database: Database, header: Header) -> AbstractContextManager[object]:
    """Within this block, a large index's arrays need not fit in memory."""
    path = database.path
    if path and not database.read_only and _bytes_of(header, header.slots) >= SPILL_FROM:
        return SPILL_FOLDER.set(path.parent)
    return nullcontext()


def _bytes_of(header: Header, slots: int) -> int:
    return slots * ((header.dimension or 0) + _BESIDE_THE_CODE)


class Lists(NamedTuple):
    """What a segment takes from its rows' texts and metadata, on its way to the file."""

    words: Postings
    columns: Columns

    @classmethod
    def of(cls, pages: Iterable[tuple[Array, Page]], header: Header) -> Lists:
        """From pages of rows, each of which comes with its slots."""

        def invert(slots: Array, page: Page) -> Lists:
            pause()
            lists = words.invert(page.text, slots, header.parsed_config().language)
            return cls(lists, Columns.of(page, slots, header.salt))

        return piled((invert(*page) for page in pages), cls.merged)

    @classmethod
    def merged(cls, parts: Sequence[Lists]) -> Lists:
        columns = Columns.merged([part.columns for part in parts])
        return cls(postings.merge(*(part.words for part in parts)), columns)


class Segment:
    """Each part is read when it is first needed, which must be while the file lists it.

    Kernels check no bounds, so reading checks them all.
    """

    def __init__(self, database: Database, header: Header, span: Span, cache: Cache | None) -> None:
        self._database, self._header, self.span = database, header, span
        self.start, self.stop, self.revision = span
        self._cache = cache if cache and cache.folder and is_mapped(header, span) else None
        self.is_mapped = self._cache is not None

    def _place(self, table: blobs.Table) -> Place:
        return self._database.read(places.find, self._header, table, self.start, self.stop)

    def _cached(self, kind: str, load: Callable[[], Arrays], spare: int = 0) -> Arrays:
        if self._cache is None:
            return load()
        prefix = prefix_of(self._place("postings").parcel, self._header.salt)
        with spilling(self._database, self._header):
            return self._cache.arrays(prefix, kind, load, spare)

    @cached_property
    def columns(self) -> Columns:
        return self._read_columns()

    def _read_columns(self) -> Columns:
        if self.revision is None:
            return Columns({}, complete=False)
        return Columns.read(self._database, self._place("columns"))

    def whole_columns(self) -> Columns:
        """A copy of the columns that is all in memory, and safe to merge."""
        columns = Columns.merged([self._read_columns()])
        for column in filter(None, columns.by_name.values()):
            if not all(lists.is_sound(self.stop) for lists in column.lists.values()):
                raise self._place("columns").damaged("has lists that lie outside the index")
        return columns

    def hyperedges(self, generation: Generation) -> Hyperedges:
        def load() -> Arrays:
            return Hyperedges.of(generation, *self.span[:2], self.postings("postings")).arrays()

        return Hyperedges.from_arrays(self.start, self.stop, self._cached("postings", load))

    def words(self) -> Words:
        def load() -> Arrays:
            lists, _, lengths = words.part_of(self.postings("words"), self.start, self.stop)
            return lists._asdict() | {"lengths": lengths}

        *lists, lengths = self._cached("words", load).values()
        return Words(Postings(*lists), self.start, lengths)

    def postings(self, table: Literal["postings", "words"]) -> Postings:
        place = self._place(table)
        lists = Postings._make(
            blobs.typed(blobs.load(self._database, place, name), place, name, empty.dtype)
            for name, empty in postings.NO_POSTINGS._asdict().items()
        )
        longest = np.diff(lists.offsets).max(initial=0) if table == "postings" else 0
        if (
            not lists.is_sound(self.stop)
            or longest > self.stop - self.start
            or lists.slots[: lists.offsets[-1]].min(initial=self.start) < self.start
        ):
            raise place.damaged("has lists that lie outside the index")
        return lists

    def mapped_codes(self, generation: Generation) -> Codes:
        """The first segment's codes, with room for more after them."""
        loaded = []

        def load() -> Arrays:
            loaded.append(room := generation.allocate(self.stop + spare))
            self.read_codes(generation, 0, room)
            return room.part(slice(self.stop))._asdict()

        codes = Codes(**self._cached("codes", load, spare := spare_for(self.span)))
        return codes if len(codes.terms) > self.stop else loaded[0]

    def read_codes(self, generation: Generation, start: int, into: Codes) -> None:
        """Fill this segment's slots from `start` on. Searches may be reading those before it.

        Codes stay in the blocks that they were written in when their segments are merged.
        """
        start = max(start, self.start)
        for place in self._database.read(places.listed, self._header, "codes"):
            first, stop = place.start, place.stop
            if not (isinstance(first, int) and isinstance(stop, int)):
                raise place.damaged("lies outside the index")
            if 0 <= first <= start < stop <= self.stop:
                block = into.part(slice(first, stop))
                if first < start:
                    block = generation.allocate(stop - first)
                for name, array in block.stored().items():
                    blobs.load(self._database, place, name, array)
                sketch(block)
                if any(block.features[:, v.columns].max() >= v.features for v in generation.views):
                    raise place.damaged("names a feature that does not exist")
                if first < start:
                    into.fill(slice(start, stop), block.part(slice(start - first, None)))
                start = stop
        if start < self.stop:
            raise Place("codes", 0, start, self.stop).damaged("is missing")
