"""Building a new generation's index: from the file, or from a first batch as it is written."""

from collections.abc import Callable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from hei_store.core import calibration, generation
from hei_store.core.generation import Generation
from hei_store.core.postings import Postings
from hei_store.core.snapshot import Snapshot
from hei_store.index.replica import Replica
from hei_store.index.words import Inverter
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.runtime import forks
from hei_store.runtime.progress import Progress
from hei_store.runtime.threads import helpers, in_chunks
from hei_store.storage import rows
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database

_PAGE = 8192


class Built(NamedTuple):
    """A new generation, ready to publish."""

    snapshot: Snapshot  # with one segment
    numbers: Array  # each slot's row
    words: Postings


def from_file(database: Database, start: Header, numbers: Array, queries: Array | None) -> Built:
    """Read in short transactions, so that the log can be recycled. Rows may go meanwhile."""

    def vectors(wanted: Array) -> Array:
        found = database.read(lambda sql: rows.by_number(sql, wanted.tolist()))
        return rows.vectors_of(found, start.dimension or 0)

    def page_of(wanted: list[int]) -> list[rows.Row]:
        first, stop = wanted[0], wanted[-1] + 1
        return database.read(lambda sql: rows.page(sql, "text, vector", first, stop, _PAGE))

    config, count = start.parsed_config(), len(numbers)
    # A child that was forked while a kernel compiles would wait for Numba's lock for ever.
    with forks.this_thread.lock, Progress("Indexing", count) as bar:
        draft = Generation.draft(config, vectors(numbers[generation.sample_of(count)]), count)
        codes, found, texts, size = draft.allocate(count), numbers.copy(), Inverter(), 0
        for first in range(0, count, _PAGE):
            page = page_of(wanted := numbers[first : first + _PAGE].tolist())
            slots = slice(size, size := size + len(page))
            found[slots] = [row[0] for row in page]
            draft.encode(rows.vectors_of(page, draft.dimension), codes.part(slots))
            texts.add([row[1] for row in page], np.arange(slots.start, size))
            bar.update(len(wanted))
        codes = codes.part(slice(size))
        snapshot, sampled = Snapshot.sealing(draft.trained(codes), codes), queries is None
        if queries is None:
            queries = vectors(found[calibration.sample_queries(size)])
        return Built(snapshot.calibrated(queries, stored=sampled), found[:size], texts.postings())


def while_writing(
    replica: Replica,
    config: HEIConfig,
    write: Callable[[Connection, Header], Header],
    matrix: Array,
    texts: Sequence[str | None],
) -> tuple[Header, Built]:
    """Commit `write`, which appends these rows, while other threads index them alone.

    The words need the GIL, as inserting does, so they wait for the commit, which does not.
    """
    count = len(matrix)

    def invert() -> Postings:
        inverter = Inverter()

        def add(page: slice) -> None:
            inverter.add(texts[page], np.arange(page.start, page.stop))
            bar.update(page.stop - page.start)

        with Progress("Indexing", count) as bar:
            in_chunks(count, _PAGE, add, serial=True)
        return inverter.postings()

    with forks.this_thread.lock, helpers() as start:
        snapshot = start(partial(Snapshot.learn, config, matrix))
        header, words = replica.change(lambda sql, now: (write(sql, now), start(invert)))
        numbers = np.arange(header.next_row - count, header.next_row)
        return header, Built(snapshot(), numbers, words())
