"""Building a new generation's index: from the file, or from a first batch as it is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from hei_store.core.learning import generation
from hei_store.core.learning.generation import Generation
from hei_store.core.searching import calibration
from hei_store.core.snapshot import Snapshot
from hei_store.index.filtering.columns import HEADINGS
from hei_store.index.segment import Lists
from hei_store.model.changes import Write
from hei_store.model.checks import Array, as_floats
from hei_store.model.rows import Page, matrix_of
from hei_store.runtime import forks
from hei_store.runtime.progress import Progress
from hei_store.runtime.threads import helpers, is_background, page_size
from hei_store.storage import rows
from hei_store.storage.catalog import Header, Shelf
from hei_store.storage.database import Database, Transaction

_PAGE = 8192


class Built(NamedTuple):
    """A new generation, ready to publish."""

    snapshot: Snapshot  # with one segment
    numbers: Array  # each slot's row
    lists: Lists
    sequence: int  # the commit whose records it has


def from_file(database: Database, start: Header, queries: Array | None) -> Built:
    """Read in short transactions, so that the log can be recycled. Rows may go meanwhile."""
    config, numbers = start.parsed_config(), rows.all_numbers(database, start)
    count, step, found, size = len(numbers), page_size(_PAGE), numbers.copy(), 0

    def page_of(tx: Transaction, wanted: Sequence[int]) -> Page:
        return rows.page_of(tx, ["vector"], wanted)

    def vectors(wanted: Array) -> Array:
        parts = batched(wanted.tolist(), page_size(_PAGE, scattered=True), strict=False)
        stored = [vector for part in parts for vector in database.read(page_of, part).vector]
        return matrix_of(stored, start.vector_type)

    def encoded_pages() -> Iterator[tuple[Array, Page]]:
        nonlocal size
        for first in range(0, count, step):
            wanted = numbers[first : first + step].tolist()
            page = database.read(rows.page, [*HEADINGS, "vector"], wanted[0], wanted[-1] + 1, step)
            slots = slice(size, size := size + len(page.numbers))
            found[slots] = page.numbers
            draft.encode(matrix_of(page.vector, start.vector_type), codes.part(slots))
            yield np.arange(slots.start, size), page
            bar.update(len(wanted))

    # A fork waits for the helper threads, whose locks it would inherit. The background has none.
    with (
        nullcontext() if is_background() else forks.this_thread.lock,
        Progress("Indexing", 0 if is_background() else count) as bar,
    ):
        draft = Generation.draft(config, vectors(numbers[generation.sample_of(count)]), count)
        codes = draft.allocate(count)
        lists = Lists.of(encoded_pages(), start)
        codes = codes.part(slice(size))
        snapshot, sampled = Snapshot.sealing(draft.trained(codes), codes), queries is None
        if queries is None:
            queries = vectors(found[calibration.sample_queries(size)])
        snapshot = snapshot.calibrated(queries, stored=sampled)
    return Built(snapshot, found[:size], lists, start.sequence)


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
                slots, part = (
                    np.arange(first, min(first + _PAGE, count)),
                    slice(first, first + _PAGE),
                )
                columns = batch.ids, batch.sources, batch.owners, batch.metadatas, batch.texts
                yield slots, Page(slots, *(column[part] for column in columns))  # type: ignore[arg-type]
                bar.update(len(slots))

    with forks.this_thread.lock, helpers() as start:
        snapshot = start(partial(Snapshot.learn, empty.parsed_config(), matrix))
        invert = partial(Lists.of, pages(), empty)
        header, inverted = shelf.write(lambda tx, now: (commit(tx, now), start(invert)))
        if header is None or header.changes != empty.changes + count:  # someone wrote first
            return header, None
        numbers, lists = np.arange(header.next_row - count, header.next_row), inverted()
        return header, Built(snapshot(), numbers, lists, header.sequence)
