"""Checking a stored index against the records that it was derived from."""

import numpy as np

from hei_store.core.postings import Postings
from hei_store.index import learned
from hei_store.index.segment import spilling
from hei_store.index.version import Version
from hei_store.model.errors import DamagedIndexError
from hei_store.model.rows import matrix_of
from hei_store.runtime.progress import Progress
from hei_store.storage import rows
from hei_store.storage.catalog import Shelf


def problems(shelf: Shelf) -> tuple[str, ...]:
    """Faults in the index, which a new generation mends."""
    try:
        with spilling(shelf.database, shelf.header()):
            shelf.database.read(lambda _: _check(shelf))
    except DamagedIndexError as error:
        return (str(error),)
    return ()


def _check(shelf: Shelf) -> None:
    numbers = rows.all_numbers(shelf.database, header := shelf.header())
    if len(numbers) != header.live:
        raise DamagedIndexError(f"The count is {header.live}, for {len(numbers)} records.")
    shelf.read(learned.read_queries)
    version = Version(shelf.database, header, None, cache=None)
    snapshot = version.snapshot()
    generation = snapshot.generation
    if not np.array_equal(version.slot_map.rows(snapshot.live_slots()), numbers):
        raise DamagedIndexError("The index and the records list different rows.")
    version.words()
    for segment in version.segments:
        segment.whole_columns()
    with Progress("Checking", header.live) as bar:
        for slots, page in version.pages(["vector"]):
            fresh = generation.encode(matrix_of(page.vector, header.vector_type)).int8
            if np.abs(fresh.astype(np.int16) - snapshot.codes.int8[slots]).max() > 1:
                raise DamagedIndexError("The index's codes do not match the stored vectors.")
            bar.update(len(slots))
    live = snapshot.live_slots()
    for lists in snapshot.segments if generation.views else ():
        wanted = live[(lists.start <= live) & (live < lists.stop)]
        counts = _postings_a_slot(lists.postings, lists.stop)
        if (counts[wanted] != generation.config.hyperedges).any():
            raise DamagedIndexError("The posting lists leave out some rows.")


def _postings_a_slot(postings: Postings, size: int) -> np.ndarray:
    return np.bincount(postings.slots[: postings.offsets[-1]], minlength=size)
