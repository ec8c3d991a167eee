"""The life of a stored index: sealing, merging, calibrating, and learning anew.

The writer whose change makes a step due takes it. It computes without the write lock, then
publishes in one transaction, unless another writer got there first. Until then the records are
searchable as they are, so a step may be interrupted at any point.
"""

import os
from collections.abc import Callable
from functools import partial
from math import isqrt
from sqlite3 import Connection

import numpy as np

from hei_store.core import calibration, generation, postings
from hei_store.core.calibration import Calibration
from hei_store.core.postings import Postings
from hei_store.core.snapshot import Snapshot
from hei_store.index import building, stored
from hei_store.index.building import Built
from hei_store.index.reader import Reader
from hei_store.index.replica import Replica
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.errors import DamagedIndexError
from hei_store.storage import blobs, catalog, rows
from hei_store.storage.catalog import Header

FIRST_GENERATION = 256  # rows; fewer are encoded afresh by each process that opens them
TAIL = 4096  # slots that are scanned before they are sealed
GROWTH = 4  # a collection this many times the size that it was learned at is learned again
DEAD_SHARE = 0.25  # as is one with more of its slots dead
DRIFT = 0.95  # or one whose queries fit the atoms less than this well, against when they were new
CHURN = 0.2  # the share of rows written or deleted that calls for a new calibration


class Upkeep:
    def __init__(self, replica: Replica, config: HEIConfig) -> None:
        self._replica, self._database, self._config = replica, replica.database, config
        self._workers: dict[int, object] = {}  # by process, as a fork inherits no thread
        self._resume_at = 0  # the count of changes that a postponement lasts until

    def is_due(self, header: Header) -> bool:
        due = self._outgrown(header) or self._unsealed(header) or self._churned(header)
        return due and header.changes >= self._resume_at

    def postpone(self, header: Header) -> None:
        """After a failure, such as a full disk, spare the next writes the same wasted work."""
        self._resume_at = header.changes + TAIL

    def is_overdue(self, header: Header) -> bool:
        """Whether a writer must have stopped before it could index what it wrote."""
        return header.slots - header.sealed > 4 * TAIL

    def empty_before(self, count: int) -> Header | None:
        """The header, if the collection is empty and so many rows will make a generation due."""
        if count >= FIRST_GENERATION and not (header := self._replica.latest_header()).slots:
            return header
        return None

    def _outgrown(self, header: Header) -> bool:
        if not header.learned:
            return header.slots >= FIRST_GENERATION
        now, then = (generation.atom_counts(self._config, n) for n in (header.live, header.base))
        return (
            now > then
            or header.live >= max(GROWTH * header.base, FIRST_GENERATION)
            or header.slots - header.live > max(DEAD_SHARE * header.slots, FIRST_GENERATION)
        )

    def _unsealed(self, header: Header) -> bool:
        return bool(header.learned) and header.slots - header.sealed >= TAIL

    def _churned(self, header: Header) -> bool:
        calibrates = self._config.stage1 == "sketch" and header.base >= generation.TRAIN_AT
        return calibrates and header.changes - header.calibrated_at > CHURN * header.live

    def run(self, ready: Built | None = None) -> None:
        """Take each step that is due, unless another thread of this handle is already at it."""
        token = object()
        try:
            if self._workers.setdefault(os.getpid(), token) is token:
                for due, take in (
                    (self._outgrown, partial(self.relearn, ready)),
                    (self._unsealed, self.seal),
                    (self._churned, self.recalibrate),
                ):
                    if due(self._replica.latest_header()):
                        take()
        finally:
            if self._workers.get(os.getpid()) is token:
                del self._workers[os.getpid()]

    def _publish(self, start: Header, store: Callable[[Connection, Header], None]) -> bool:
        """Call `store` in a write transaction, unless the generation has changed meanwhile."""

        def attempt(sql: Connection, header: Header) -> bool:
            if header.generation == start.generation:
                store(sql, header)
            return header.generation == start.generation

        return self._replica.change(attempt)

    def relearn(self, ready: Built | None = None) -> bool:
        """Build a new generation from the records alone. Return whether it was published.

        One that is `ready` serves if it has exactly those records.
        """

        def gather(sql: Connection, header: Header) -> tuple[Header, Array, Array | None]:
            try:
                queries = stored.read_queries(sql, header)
            except DamagedIndexError:
                queries = None
            return header, rows.all_numbers(sql, header), queries

        self._database.check_writable()
        start, numbers, queries = self._replica.view(gather)
        if start.dimension is None:
            return True
        if ready and queries is None and np.array_equal(ready.numbers, numbers):
            built = ready
        else:
            built = building.from_file(self._database, start, numbers, queries)
        hyperedges = built.snapshot.segments[0].postings
        size, fitted = len(built.numbers), built.snapshot.calibration

        def store(sql: Connection, header: Header) -> None:
            for table in ("generations", "codes", "postings", "words"):
                blobs.delete(sql, table, header.id)
            if queries is None and header.calibration == start.calibration:
                blobs.delete(sql, "queries", header.id)
            stored.write_generation(sql, header, built.snapshot.generation, built.numbers)
            stored.write_codes(sql, header, 0, built.snapshot.codes)
            stored.write_postings(sql, header, "postings", (0, size), hyperedges)
            stored.write_postings(sql, header, "words", (0, size), built.words)
            rows.forget_deletions(sql, header, start.sequence)
            header = header._replace(
                live=len(numbers) + header.live - start.live,
                generation=header.generation + 1,
                learned=1,
                base=size,
                tail_row=start.next_row,
                split=size,
                sealed=size,
            )
            self._store_calibration(sql, header, start, fitted, fitted.fit if fitted else 0.0)

        published = self._publish(start, store)
        self._replica.release()
        return published

    def seal(self) -> None:
        """Give the tail postings. It joins the second segment, or all become one."""

        def gather(reader: Reader) -> tuple[Header, Snapshot, int, list[Postings]]:
            state, sql = reader.state, reader.sql
            header = state.header
            if not state.from_file:
                if header.learned:
                    raise DamagedIndexError("The stored index is damaged.")
                return header, state.snapshot, 0, []
            # This bound evens out the costs of rewriting the second segment and the first.
            whole = header.slots - header.split > isqrt(2 * header.slots * TAIL)
            first = 0 if whole else header.split
            merged = (slots for slots in header.segments if slots[0] >= first)
            texts = [stored.read_postings(sql, header, "words", slots) for slots in merged]
            return header, state.snapshot, first, [*texts, state.invert_words(sql, header.sealed)]

        start, snapshot, first, texts = self._replica.read(gather)
        if not self._unsealed(start):
            return
        merged = (segment.postings for segment in snapshot.segments if segment.start >= first)
        hyperedges, text = postings.merge(*merged, snapshot.invert_tail()), postings.merge(*texts)

        def store(sql: Connection, header: Header) -> None:
            if header.sealed == start.sealed:
                slots, tail = (first, snapshot.size), snapshot.codes.part(slice(start.sealed, None))
                stored.write_codes(sql, header, start.sealed, tail)
                stored.write_postings(sql, header, "postings", slots, hyperedges)
                stored.write_postings(sql, header, "words", slots, text)
                catalog.advance(sql, header._replace(split=first or slots[1], sealed=slots[1]))

        self._publish(start, store)

    def recalibrate(self) -> None:
        """Measure again what each recall takes. If the atoms no longer suit the rows, relearn."""

        def gather(reader: Reader) -> tuple[Header, Snapshot, Array, bool, float]:
            header, snapshot = reader.state.header, reader.state.snapshot
            if not reader.state.from_file:
                return header, snapshot, np.zeros(0), False, np.inf
            queries = stored.read_queries(reader.sql, header)
            sampled = queries is None
            if queries is None:
                live = snapshot.live_slots()
                _, queries = reader.fetch(live[calibration.sample_queries(len(live))])
            _, learned_fit = stored.read_calibration(reader.sql, header)
            return header, snapshot, queries, sampled, learned_fit

        start, snapshot, queries, sampled, learned_fit = self._replica.read(gather)
        fitted = snapshot.calibrated(queries, stored=sampled).calibration
        if (fitted.fit if fitted else 1.0) < DRIFT * learned_fit:
            self.relearn()
        else:
            self._publish(
                start,
                lambda sql, now: self._store_calibration(sql, now, start, fitted, learned_fit),
            )

    def calibrate_on(self, queries: Array) -> None:
        """Keep the user's queries for this and every later calibration."""

        def keep(sql: Connection, header: Header) -> Header:
            stored.write_queries(sql, header, queries)
            return catalog.advance(sql, header._replace(calibration=header.calibration + 1))

        if self._replica.change(keep).learned:
            self.recalibrate()

    def _store_calibration(
        self, sql: Connection, header: Header, start: Header, fitted: Calibration | None, fit: float
    ) -> None:
        stored.write_calibration(sql, header, fitted, fit)
        catalog.advance(
            sql, header._replace(calibration=header.calibration + 1, calibrated_at=start.changes)
        )
