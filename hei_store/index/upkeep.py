"""The life of a stored index: sealing, amending, calibrating, and learning anew.

The writer whose change makes a step due takes it. It computes without the write lock, then
publishes in one transaction, unless another writer got there first. Until then the records are
searchable as they are, so a step may be interrupted at any point.
"""

import os
from collections.abc import Callable
from functools import partial
from math import isqrt

import numpy as np

from hei_store.core.learning import generation
from hei_store.core.searching import calibration
from hei_store.core.searching.calibration import Calibration
from hei_store.core.snapshot import Snapshot
from hei_store.index import building, learned, segment
from hei_store.index.building import Built
from hei_store.index.filtering.columns import HEADINGS, Columns
from hei_store.index.searcher import Searcher, Searchers
from hei_store.index.segment import Lists
from hei_store.index.version import Version
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.errors import DamagedIndexError
from hei_store.model.rows import matrix_of
from hei_store.storage import blobs, catalog, rows, writing
from hei_store.storage.catalog import Header, Span
from hei_store.storage.database import Transaction

FIRST_GENERATION = 256  # rows; fewer are encoded afresh by each process that opens them
TAIL = 4096  # slots that are scanned before they are sealed, and amendments that may wait
GROWTH = 4  # a collection this many times the size that it was learned at is learned again
DEAD_SHARE = 0.25  # as is one with more of its slots dead
DRIFT = 0.95  # or one whose queries fit the atoms less than this well, against when they were new
CHURN = 0.2  # the share of rows written or deleted that calls for a new calibration


class Upkeep:
    def __init__(self, searchers: Searchers, config: HEIConfig) -> None:
        self._searchers, self._shelf, self._config = searchers, searchers.shelf, config
        self._workers: dict[int, object] = {}  # by process, as a fork inherits no thread
        self._resume_at = 0  # the count of changes that a postponement lasts until

    def is_due(self, header: Header) -> bool:
        tests = self._outgrown, self._unsealed, self._amended, self._churned
        return any(due(header) for due in tests) and header.changes >= self._resume_at

    def postpone(self, header: Header) -> None:
        """After a failure, such as a full disk, spare the next writes the same wasted work."""
        self._resume_at = header.changes + TAIL

    def is_overdue(self, header: Header) -> bool:
        """Whether a writer must have stopped before it could index what it wrote."""
        return max(header.slots - header.sealed, header.amended if header.learned else 0) > 4 * TAIL

    def header_if_first_load(self, count: int) -> Header | None:
        """The header, if the collection is empty and so many rows will make a generation due."""
        if count >= FIRST_GENERATION and not (header := self._shelf.header()).slots:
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

    def _amended(self, header: Header) -> bool:
        return bool(header.learned) and header.amended >= TAIL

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
                    (self._amended, self.amend),
                    (self._unsealed, self.seal),
                    (self._churned, self.recalibrate),
                ):
                    if due(self._shelf.header()):
                        take()
        finally:
            if self._workers.get(os.getpid()) is token:
                del self._workers[os.getpid()]

    def _publish(
        self, start: Header, store: Callable[[Transaction, Header], Header | None]
    ) -> bool:
        """If the generation is still `start`'s, call `store` in a transaction, and return True."""

        def attempt(tx: Transaction, header: Header) -> bool:
            if header.generation == start.generation and (changed := store(tx, header)):
                catalog.advance(tx, changed)
            return header.generation == start.generation

        return self._shelf.write(attempt)

    def relearn(self, ready: Built | None = None) -> bool:
        """Build a new generation from the records alone. Return whether it was published.

        One that is `ready` serves if nothing has been committed since.
        """

        def gather(tx: Transaction, header: Header) -> tuple[Header, Array, Array | None]:
            try:
                queries = learned.read_queries(tx, header)
            except DamagedIndexError:
                queries = None
            return header, rows.all_numbers(tx, header), queries

        self._shelf.database.check_writable()
        start, numbers, queries = self._shelf.read(gather)
        if start.dimension is None:
            return True
        if ready and ready.sequence == start.sequence and queries is None:
            built = ready
        else:
            built = building.from_file(self._shelf.database, start, numbers, queries)
        snapshot, fitted = built.snapshot, built.snapshot.calibration
        lists = Lists(snapshot.segments[0].postings, built.words, built.columns)

        def store(tx: Transaction, header: Header) -> Header:
            for table in ("generations", "codes", "postings", "words", "columns"):
                blobs.delete(tx, table, header.id)
            if queries is None and header.calibration == start.calibration:
                blobs.delete(tx, "queries", header.id)
            writing.forget_until(tx, header, start.sequence)
            header = header._replace(
                live=len(numbers) + header.live - start.live,
                generation=header.generation + 1,
                learned=1,
                base=snapshot.size,
                tail_row=start.next_row,
                amended=max(0, header.amended - start.amended),
            )
            learned.write_generation(tx, header, snapshot.generation, built.numbers)
            segment.write_codes(tx, header, 0, snapshot.codes)
            header = segment.publish(tx, header, Span(0, snapshot.size, start.sequence), lists)
            return _calibrated(tx, header, start, fitted, fitted.fit if fitted else 0.0)

        published = self._publish(start, store)
        self._searchers.latest = None
        return published

    def seal(self) -> None:
        """Make a segment of the tail. It joins the second segment, or all become one."""

        def gather(searcher: Searcher) -> tuple[Version, Span, list[Lists]] | None:
            version = _stored(searcher.version)
            if not self._unsealed(version.header):
                return None
            snapshot, first = (
                version.snapshot(),
                version.segments[0].stop if version.segments else 0,
            )
            # Each seal rewrites the second segment. Past this size, merging both is cheaper.
            start = 0 if version.size - first > isqrt(2 * version.size * TAIL) else first
            parts, revisions = [], [version.header.sequence]
            for old, hyperedges in zip(version.segments, snapshot.segments, strict=True):
                if old.start >= start:
                    parts.append(
                        Lists(hyperedges.postings, old.postings("words"), old.whole_columns())
                    )
                    revisions.append(old.revision or 0)
            tail = segment.invert(version.pages(HEADINGS, version.sealed), version.header.salt)
            parts.append(Lists(snapshot.invert_tail(), *tail))
            return version, Span(start, version.size, min(revisions) or None), parts

        if not (gathered := self._searchers.read(gather)):
            return
        version, span, parts = gathered
        lists, codes = (
            Lists.merged(parts),
            version.snapshot().codes.part(slice(version.sealed, None)),
        )

        def store(tx: Transaction, header: Header) -> Header | None:
            if catalog.spans(tx, header) != [old.span for old in version.segments]:
                return None
            segment.write_codes(tx, header, version.sealed, codes)
            return segment.publish(tx, header, span, lists)

        self._publish(version.header, store)

    def amend(self) -> None:
        """Bring the segments' filter columns up to date with the metadata. The rest is kept."""

        def gather(searcher: Searcher) -> tuple[Version, dict[Span, Columns]]:
            version, columns = _stored(searcher.version), {}
            for old in version.segments:
                if old.revision is None:
                    parts, pages = [], version.pages(HEADINGS, old.start, old.stop)
                else:
                    slots = version.amended_since(old.revision, old.stop)
                    slots = slots[slots >= old.start]
                    parts, pages = (
                        [old.whole_columns().without(slots)],
                        version.pages_of(HEADINGS, slots),
                    )
                parts += (Columns.of(page, slots, version.header.salt) for slots, page in pages)
                columns[old.span._replace(revision=version.header.sequence)] = Columns.merged(parts)
            return version, columns

        version, columns = self._searchers.read(gather)

        def store(tx: Transaction, header: Header) -> Header | None:
            if catalog.spans(tx, header) != [old.span for old in version.segments]:
                return None
            if columns:
                segment.publish_columns(tx, header, columns)
            return header._replace(amended=max(0, header.amended - version.header.amended))

        self._publish(version.header, store)

    def recalibrate(self) -> None:
        """Measure again what each recall takes. If the atoms no longer suit the rows, relearn."""

        def gather(searcher: Searcher) -> tuple[Header, Snapshot, Array, bool, float]:
            version = searcher.version
            header, snapshot = version.header, version.snapshot()
            if not version.is_stored:
                return header, snapshot, np.zeros(0), False, np.inf
            queries = self._shelf.read(learned.read_queries)
            sampled = queries is None
            if queries is None:
                live = snapshot.live_slots()
                sample = version.fetch(live[calibration.sample_queries(len(live))])
                queries = matrix_of([row.vector for row in sample], header.vector_type)
            _, learned_fit = self._shelf.read(learned.read_calibration)
            return header, snapshot, queries, sampled, learned_fit

        start, snapshot, queries, sampled, learned_fit = self._searchers.read(gather)
        fitted = snapshot.calibrated(queries, stored=sampled).calibration
        if (fitted.fit if fitted else 1.0) < DRIFT * learned_fit:
            self.relearn()
        else:
            self._publish(start, lambda tx, now: _calibrated(tx, now, start, fitted, learned_fit))

    def calibrate_on(self, queries: Array) -> None:
        """Keep the user's queries for this and every later calibration."""

        def keep(tx: Transaction, header: Header) -> Header:
            learned.write_queries(tx, header, queries)
            return catalog.advance(tx, header._replace(calibration=header.calibration + 1))

        if self._shelf.write(keep).learned:
            self.recalibrate()


def _stored(version: Version) -> Version:
    if version.header.learned and not version.is_stored:
        raise DamagedIndexError("The stored index is damaged.")
    return version


def _calibrated(
    tx: Transaction, header: Header, start: Header, fitted: Calibration | None, fit: float
) -> Header:
    learned.write_calibration(tx, header, fitted, fit)
    return header._replace(calibration=header.calibration + 1, calibrated_at=start.changes)
