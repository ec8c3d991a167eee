"""Building a new generation's index: from the file, or from a first batch as it is written."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hei_store.core.learning import generation
from hei_store.core.learning.generation import Generation
from hei_store.core.postings import Postings
from hei_store.core.searching import calibration
from hei_store.core.snapshot import Snapshot
from hei_store.index import segment
from hei_store.index.filtering.columns import HEADINGS, Columns
from hei_store.model.changes import Write
from hei_store.model.checks import Array, as_floats
from hei_store.model.rows import Page, matrix_of
from hei_store.runtime import forks
from hei_store.runtime.progress import Progress
from hei_store.runtime.threads import helpers, stop_if_abandoned
from hei_store.storage import rows
from hei_store.storage.catalog import Header, Shelf
from hei_store.storage.database import Database, Transaction

_PAGE = 8192


class Built(NamedTuple):
    """A new generation, ready to publish."""

    snapshot: Snapshot  # with one segment
    numbers: Array  # each slot's row
    words: Postings
    columns: Columns
    sequence: int  # the commit whose records it has


def from_file(database: Database, start: Header, numbers: Array, queries: Array | None) -> Built:
    """Read in short transactions, so that the log can be recycled. Rows may go meanwhile."""
    config, count = start.parsed_config(), len(numbers)
    found, size = numbers.copy(), 0

    def vectors(wanted: Array) -> Array:
        page = database.read(lambda tx: rows.page_of(tx, ["vector"], wanted.tolist()))
        return matrix_of(page.vector, start.vector_type)

    def encoded_pages() -> Iterator[tuple[Array, Page]]:
        nonlocal size
        for first in range(0, count, _PAGE):
            wanted = numbers[first : first + _PAGE].tolist()
            page = database.read(rows.page, [*HEADINGS, "vector"], wanted[0], wanted[-1] + 1, _PAGE)
            slots = slice(size, size := size + len(page.numbers))
            found[slots] = page.numbers
            draft.encode(matrix_of(page.vector, start.vector_type), codes.part(slots))
            yield np.arange(slots.start, size), page
            bar.update(len(wanted))

    # A child that was forked while a kernel compiles would wait for Numba's lock for ever.
    with forks.this_thread.lock, Progress("Indexing", count) as bar:
        draft = Generation.draft(config, vectors(numbers[generation.sample_of(count)]), count)
        codes = draft.allocate(count)
        words, columns = segment.invert(encoded_pages(), start.salt)
        codes = codes.part(slice(size))
        snapshot, sampled = Snapshot.sealing(draft.trained(codes), codes), queries is None
        if queries is None:
            queries = vectors(found[calibration.sample_queries(size)])
        snapshot = snapshot.calibrated(queries, stored=sampled)
    return Built(snapshot, found[:size], words, columns, start.sequence)


def while_writing(
    shelf: Shelf,
    empty: Header,
    change: Write,
    commit: Callable[[Transaction, Header], Header | None],
) -> tuple[Header | None, Built | None]:
    """Call `commit` while other threads index the same batch. The index is None if a rival wrote.

    Inverting and inserting both need the GIL, so inverting starts only once the rows are inserted.
    """
    batch, count, matrix = change.batch, len(change.batch), as_floats(change.matrix, "Vectors")

    def pages() -> Iterator[tuple[Array, Page]]:
        with Progress("Indexing", count) as bar:
            for first in range(0, count, _PAGE):
                stop_if_abandoned()
                slots, part = (
                    np.arange(first, min(first + _PAGE, count)),
                    slice(first, first + _PAGE),
                )
                columns = batch.ids, batch.sources, batch.owners, batch.metadatas, batch.texts
                yield slots, Page(slots, *(column[part] for column in columns))  # type: ignore[arg-type]
                bar.update(len(slots))

    with forks.this_thread.lock, helpers() as start:
        snapshot = start(partial(Snapshot.learn, empty.parsed_config(), matrix))
        invert = partial(segment.invert, pages(), empty.salt)
        header, inverted = shelf.write(lambda tx, now: (commit(tx, now), start(invert)))
        if header is None or header.changes != empty.changes + count:  # someone wrote first
            return header, None
        numbers, (words, columns) = np.arange(header.next_row - count, header.next_row), inverted()
        return header, Built(snapshot(), numbers, words, columns, header.sequence)
