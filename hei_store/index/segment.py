"""A segment: a range of slots and everything derived from their rows. It never changes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hei_store.core import postings
from hei_store.core.learning.codes import Codes
from hei_store.core.learning.generation import Generation
from hei_store.core.postings import Postings
from hei_store.core.snapshot import Hyperedges
from hei_store.index import words
from hei_store.index.filtering.columns import Columns
from hei_store.model.checks import Array
from hei_store.model.rows import Page
from hei_store.storage import blobs, catalog
from hei_store.storage.blobs import Place
from hei_store.storage.catalog import Header, Span
from hei_store.storage.database import Database, Transaction


class Lists(NamedTuple):
    """A segment's posting lists in memory, on their way to the file."""

    hyperedges: Postings
    words: Postings
    columns: Columns

    @classmethod
    def merged(cls, parts: Sequence[Lists]) -> Lists:
        *lists, columns = zip(*parts, strict=True)
        return cls(postings.merge(*lists[0]), postings.merge(*lists[1]), Columns.merged(columns))


def invert(pages: Iterable[tuple[Array, Page]], salt: bytes) -> tuple[Postings, Columns]:
    """The words and the filter columns of pages of rows, each of which comes with its slots."""
    lists, columns = [], []
    for slots, page in pages:
        lists.append(words.invert(page.text, slots))
        columns.append(Columns.of(page, slots, salt))
    return postings.merge(*lists), Columns.merged(columns)


def write_codes(tx: Transaction, header: Header, start: int, codes: Codes) -> None:
    """Codes stay in the blocks that they were written in when their segments are merged."""
    blobs.write(tx, Place("codes", header.id, start, start + len(codes.terms)), codes._asdict())


def publish(tx: Transaction, header: Header, span: Span, lists: Lists) -> Header:
    """Store a segment in place of those that begin where it does, or later."""
    arrays: dict[blobs.Table, Postings] = {"postings": lists.hyperedges, "words": lists.words}
    for table, written in arrays.items():
        blobs.delete(tx, table, header.id, span.start)
        blobs.write(tx, Place(table, header.id, span.start, span.stop), written._asdict())
    publish_columns(tx, header, {span: lists.columns})
    return header._replace(sealed=span.stop)


def publish_columns(tx: Transaction, header: Header, columns: dict[Span, Columns]) -> None:
    """List these as the last segments, with these columns."""
    start = min(columns).start
    blobs.delete(tx, "columns", header.id, start)
    for span, written in columns.items():
        written.write(tx, Place("columns", header.id, span.start, span.stop))
    earlier = [span for span in catalog.spans(tx, header) if start and span.start < start]
    catalog.set_spans(tx, header, [*earlier, *(span for span in columns if span.stop)])


class Segment:
    """Each part is read when it is first needed, which must be in a transaction that lists it.

    Kernels check no bounds, so reading checks them all.
    """

    def __init__(self, database: Database, collection: int, span: Span) -> None:
        self._database, self._collection, self.span = database, collection, span
        self.start, self.stop, self.revision = span

    def _place(self, table: blobs.Table) -> Place:
        return Place(table, self._collection, self.start, self.stop)

    @cached_property
    def columns(self) -> Columns:
        if self.revision is None:
            return Columns({}, complete=False)
        return Columns.read(self._database, self._place("columns"))

    def whole_columns(self) -> Columns:
        """A copy of the columns that is all in memory, and safe to merge."""
        columns = Columns.merged([Segment(self._database, self._collection, self.span).columns])
        for column in filter(None, columns.by_name.values()):
            if not all(lists.is_sound(self.stop) for lists in column.lists.values()):
                raise self._place("columns").damaged("has lists that lie outside the index")
        return columns

    def hyperedges(self, generation: Generation) -> Hyperedges:
        return Hyperedges.of(generation, self.start, self.stop, self.postings("postings"))

    def postings(self, table: Literal["postings", "words"]) -> Postings:
        place, read = self._place(table), self._database.read
        lists = Postings(
            read(blobs.read, place, "keys", np.uint64),
            read(blobs.read, place, "offsets", np.uint32),
            read(blobs.read, place, "slots", np.uint32),
        )
        longest = np.diff(lists.offsets).max(initial=0) if table == "postings" else 0
        if (
            not lists.is_sound(self.stop)
            or longest > self.stop - self.start
            or lists.slots[: lists.offsets[-1]].min(initial=self.start) < self.start
        ):
            raise place.damaged("has lists that lie outside the index")
        return lists

    def read_codes(self, generation: Generation, start: int, into: Codes) -> None:
        """Fill this segment's slots from `start` on. Searches may be reading those before it."""
        start = max(start, self.start)
        for first, stop in self._database.read(blobs.ranges, "codes", self._collection):
            place = Place("codes", self._collection, first, stop)
            if not (isinstance(first, int) and isinstance(stop, int)):
                raise place.damaged("lies outside the index")
            if 0 <= first <= start < stop <= self.stop:
                block = into.part(slice(first, stop))
                if first < start:
                    block = generation.allocate(stop - first)
                for name, array in block._asdict().items():
                    self._database.read(blobs.read_into, place, name, array)
                if any(block.features[:, v.columns].max() >= v.features for v in generation.views):
                    raise place.damaged("names a feature that does not exist")
                if first < start:
                    into.fill(slice(start, stop), block.part(slice(start - first, None)))
                start = stop
        if start < self.stop:
            raise Place("codes", self._collection, start, self.stop).damaged("is missing")
