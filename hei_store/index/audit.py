"""Checking a stored collection against itself: the records, and the index derived from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection, DatabaseError

import numpy as np

from hei_store.core.postings import Postings
from hei_store.index import stored
from hei_store.index.state import PAGE, State
from hei_store.model import metadata
from hei_store.model.errors import DamagedIndexError, StorageError
from hei_store.runtime.progress import Progress
from hei_store.storage import rows, schema
from hei_store.storage.catalog import Header


@dataclass(frozen=True)
class Report:
    """What `check` found. `problems` are those that remain."""

    problems: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems


def lasting_problems(sql: Connection, header: Header) -> tuple[str, ...]:
    """Faults in the file's pages or in the records, which nothing else in the file can restore."""
    try:
        return schema.file_problems(sql) or tuple(_record_problems(sql, header))
    except DatabaseError as error:
        return (f"The file cannot be read to its end: {error}. Restore a backup.",)


def _record_problems(sql: Connection, header: Header) -> Iterator[str]:
    start = header.first_row
    while page := rows.page(sql, "whole", start, header.next_row, PAGE):
        for _, key, *_, values, _, _, vector in page:
            sound = isinstance(vector, bytes) and len(vector) == 4 * (header.dimension or 0)
            if not sound or not np.isfinite(np.frombuffer(vector, "<f4")).all():
                yield f"Record {key!r} has a damaged vector. Delete it, or write it again."
            try:
                metadata.loads(values)
            except StorageError:
                yield f"Record {key!r} has damaged metadata. Delete it, or write it again."
        start = page[-1][0] + 1


def index_problems(sql: Connection, header: Header) -> tuple[str, ...]:
    """Faults in the index, which a new generation mends."""
    try:
        _check_index(sql, header)
    except DamagedIndexError as error:
        return (str(error),)
    return ()


def _check_index(sql: Connection, header: Header) -> None:
    numbers = rows.all_numbers(sql, header)
    if len(numbers) != header.live:
        raise DamagedIndexError(f"The count is {header.live}, for {len(numbers)} records.")
    stored.read_queries(sql, header)
    state = State.load(sql, header)
    snapshot, generation = state.snapshot, state.snapshot.generation
    if not np.array_equal(state.layout.rows(snapshot.live_slots()), numbers):
        raise DamagedIndexError("The index and the records list different rows.")
    state.keyword_index(sql)
    with Progress("Checking", header.live) as bar:
        for slots, page in state.pages(sql, "vector"):
            fresh = generation.encode(rows.vectors_of(page, generation.dimension)).int8
            if np.abs(fresh.astype(np.int16) - snapshot.codes.int8[slots]).max() > 1:
                raise DamagedIndexError("The index's codes do not match the stored vectors.")
            bar.update(len(page))
    live = snapshot.live_slots()
    for segment in snapshot.segments if generation.views else ():
        wanted = live[(segment.start <= live) & (live < segment.stop)]
        counts = _postings_a_slot(segment.postings, segment.stop)
        if (counts[wanted] != generation.config.hyperedges).any():
            raise DamagedIndexError("The posting lists leave out some rows.")


def _postings_a_slot(postings: Postings, size: int) -> np.ndarray:
    return np.bincount(postings.slots[: postings.offsets[-1]], minlength=size)
