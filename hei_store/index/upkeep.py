"""The life of a stored index: sealing, amending, calibrating, and learning anew.

A step computes without the write lock, writes a `Draft`, and publishes it unless a rival was first.
Until then the records are searchable as they are, so a step may be interrupted at any point.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import starmap
from math import isqrt

from hei_store.core import postings
from hei_store.core.arrays import piled
from hei_store.core.learning import generation
from hei_store.core.searching import calibration
from hei_store.core.searching.calibration import Calibration
from hei_store.core.snapshot import Hyperedges, Snapshot
from hei_store.index import building, learned, segment
from hei_store.index.building import Built
from hei_store.index.filtering.columns import HEADINGS, Columns
from hei_store.index.searcher import Searchers
from hei_store.index.segment import Lists
from hei_store.index.version import Version
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.errors import DamagedIndexError, StorageError
from hei_store.model.rows import matrix_of
from hei_store.runtime.threads import is_background, pause
from hei_store.storage import catalog, places, writing
from hei_store.storage.cache import prefix_of
from hei_store.storage.catalog import Header, Span
from hei_store.storage.database import Transaction
from hei_store.storage.places import Draft

FIRST_GENERATION = 256  # rows; fewer are encoded afresh by each process that opens them
TAIL = 4096  # slots that are scanned before they are sealed, and amendments that may wait
GROWTH = 4  # a collection this many times the size that it was learned at is learned again
DEAD_SHARE = 0.25  # as is one with more of its slots dead
DRIFT = 0.95  # or one whose queries fit the atoms less than this well, against when they were new
CHURN = 0.2  # the share of rows written or deleted that calls for a new calibration
_log = logging.getLogger("hei_store")
type Update = Callable[[Transaction, Header], Header | None]  # None if a rival got there first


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

    def is_overdue(self, header: Header, rows: int) -> bool:
        """Whether writers must have stopped before their steps ended, the last `rows` aside."""
        waiting = max(header.slots - header.sealed, header.amended if header.learned else 0)
        dead = header.slots - header.live - 2 * DEAD_SHARE * header.slots
        return max(waiting, dead) - rows > 4 * TAIL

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
                for name, due, take in (
                    ("Learning", self._outgrown, partial(self.relearn, ready)),
                    ("Amending", self._amended, self.amend),
                    ("Sealing", self._unsealed, self.seal),
                    ("Calibrating", self._churned, self.recalibrate),
                ):
                    if due(header := self._shelf.header()):
                        began = time.monotonic()
                        with segment.spilling(self._shelf.database, header):
                            take()
                        facts = name, header.name, header.live, time.monotonic() - began
                        _log.info("%s the index of %r, with %d rows, took %.2f s.", *facts)
        finally:
            if self._workers.get(os.getpid()) is token:
                del self._workers[os.getpid()]

    def sweep(self, drafts_too: bool = False) -> None:
        """Remove what earlier steps have replaced or left unfinished."""
        places.sweep(self._shelf, drafts_too)
        self.prune_cache()

    def prune_cache(self) -> None:
        read = self._shelf.database.read
        self._searchers.cache.keep_only(lambda: starmap(prefix_of, read(places.first_segments)))

    def _with_version(self, step: Callable[[Version], Callable[[], object] | None]) -> None:
        """Call `step` on the latest version, and then what it returns, outside any transaction.

        The background reads a version of its own in short transactions, as a long one would hold
        up the log. If a rival replaces the segments meanwhile, the step is dropped.
        """
        if not is_background():
            finish = self._searchers.read(lambda searcher: step(_stored(searcher.version)))
        else:
            cache, database = self._searchers.cache, self._shelf.database
            version = self._shelf.read(lambda _, header: Version(database, header, None, cache))
            try:
                finish = step(version)
            except DamagedIndexError:
                if self._shelf.read(_is_current, version):
                    raise
                return
        if finish:
            finish()

    def _publish(
        self, draft: Draft, update: Update, prepare: Callable[[], None] = lambda: None
    ) -> bool:
        self.sweep()
        try:
            published = draft.publish(update, prepare)
            places.sweep(self._shelf)
        finally:
            with suppress(StorageError):
                self.prune_cache()
        return published

    def _publish_segment(
        self,
        draft: Draft,
        start: Header,
        span: Span,
        snapshot: Snapshot,
        lists: Lists,
        update: Update,
    ) -> bool:
        """The snapshot's last segment is the new one. A large one is cached before it is seen."""
        hyperedges = snapshot.segments[-1]
        draft.add("postings", *span[:2], hyperedges.postings._asdict())
        draft.add("words", *span[:2], lists.words._asdict())
        draft.add("columns", *span[:2], lists.columns.arrays(span.stop))

        def cache() -> None:
            if segment.is_mapped(start, span):
                save = partial(self._searchers.cache.save, prefix_of(draft.parcel, start.salt))
                save("codes", snapshot.codes._asdict(), segment.spare_for(span))
                save("postings", hyperedges.arrays())

        def list_it(tx: Transaction, header: Header) -> Header | None:
            if not (new := update(tx, header)):
                return None
            earlier = [old for old in catalog.spans(tx, header) if span.start and not old.start]
            catalog.set_spans(tx, header, [*earlier, span] if span.stop else [])
            return new._replace(sealed=span.stop)

        return self._publish(draft, list_it, cache)

    def relearn(self, ready: Built | None = None) -> bool:
        """Build a new generation from the records alone. Return whether it was published.

        One that is `ready` serves if nothing has been committed since.
        """

        def gather(tx: Transaction, header: Header) -> tuple[Header, Array | None]:
            try:
                return header, learned.read_queries(tx, header)
            except DamagedIndexError:
                return header, None

        (database := self._shelf.database).check_writable()
        start, queries = self._shelf.read(gather)
        if start.dimension is None:
            return True
        if not (ready and ready.sequence == start.sequence and queries is None):
            with segment.spilling(database, start):
                ready = building.from_file(database, start, queries)
        snapshot, fitted = ready.snapshot, ready.snapshot.calibration
        draft = Draft(self._shelf, start)
        draft.add("generations", 0, 0, learned.arrays_of(snapshot.generation, ready.numbers))
        draft.add("codes", 0, snapshot.size, snapshot.codes.stored())
        remembers = was_calibrated = False

        def update(tx: Transaction, header: Header) -> Header | None:
            nonlocal remembers, was_calibrated
            was_calibrated = header.calibration != start.calibration  # perhaps on new queries
            if queries is None and not was_calibrated:
                learned.write_queries(tx, header, None)  # in case they were damaged
            remembers = writing.forget_some(tx, header, start.sequence)
            header = header._replace(
                live=snapshot.size if header.changes == start.changes else header.live,
                generation=header.generation + 1,
                learned=1,
                base=snapshot.size,
                tail_row=start.next_row,
                amended=max(0, header.amended - start.amended),
            )
            return _calibrated(tx, header, start, fitted, fitted.fit if fitted else 0.0)

        span = Span(0, snapshot.size, start.sequence)
        published = self._publish_segment(draft, start, span, snapshot, ready.lists, update)
        self._searchers.release()
        while published and remembers:
            pause()
            remembers = self._shelf.write(writing.forget_some, start.sequence)
        if published and was_calibrated:
            self.recalibrate()
        return published

    def seal(self) -> None:
        """Make a segment of the tail. It joins the second segment, or all become one."""
        self._with_version(self._read_to_seal)

    def _read_to_seal(self, version: Version) -> Callable[[], None] | None:
        header, size, sealed = version.header, version.size, version.sealed
        if not self._unsealed(header):
            return None
        snapshot, first = version.surviving_snapshot(), version.segments[0].stop if sealed else 0
        # Each seal rewrites the second segment. Past this size, merging both is cheaper.
        start = 0 if size - first > isqrt(2 * size * TAIL) else first
        merged = [old for old in version.segments if old.start >= start]
        parts = [Lists(old.postings("words"), old.whole_columns()) for old in merged]
        parts.append(Lists.of(version.pages(HEADINGS, sealed), header))
        revision = min([header.sequence, *(old.revision or 0 for old in merged)]) or None

        def finish() -> None:
            old = (of.postings for of in snapshot.segments if of.start >= start)
            joined = postings.merge(*old, snapshot.invert_tail())
            new = replace(
                snapshot, segments=[Hyperedges.of(snapshot.generation, start, size, joined)]
            )
            draft = Draft(self._shelf, header)
            draft.add("codes", sealed, size, snapshot.codes.part(slice(sealed, None)).stored())
            self._publish_segment(
                draft,
                header,
                Span(start, size, revision),
                new,
                Lists.merged(parts),
                lambda tx, now: now if _is_current(tx, now, version) else None,
            )

        return finish

    def amend(self) -> None:
        """Bring the segments' filter columns up to date with the metadata.

        The rest is kept, except that segments of format 1 also get today's words.
        """
        self._with_version(self._read_to_amend)

    def _read_to_amend(self, version: Version) -> Callable[[], object]:
        start, draft = version.header, Draft(self._shelf, version.header)
        for old in version.segments:
            if not version.is_up_to_date:
                lists, columns = Lists.of(version.pages(HEADINGS, old.start, old.stop), start)
                draft.add("words", old.start, old.stop, lists._asdict())
            else:
                slots = version.amended_since(old.revision or 0, old.stop)
                slots = slots[slots >= old.start]
                pages = version.pages_of(HEADINGS, slots)
                changed = (Columns.of(page, slots, start.salt) for slots, page in pages)
                kept = old.whole_columns().without(slots)
                columns = Columns.merged([kept, piled(changed, Columns.merged)])
            draft.add("columns", old.start, old.stop, columns.arrays(old.stop))

        def update(tx: Transaction, header: Header) -> Header | None:
            if not _is_current(tx, header, version):
                return None
            spans = [old.span._replace(revision=start.sequence) for old in version.segments]
            catalog.set_spans(tx, header, spans)
            return header._replace(amended=max(0, header.amended - start.amended))

        return partial(self._publish, draft, update)

    def recalibrate(self) -> None:
        """Measure again what each recall takes. If the atoms no longer suit the rows, relearn."""
        self._with_version(self._read_to_calibrate)

    def _read_to_calibrate(self, version: Version) -> Callable[[], object]:
        if not version.is_stored:
            return self.relearn
        start, snapshot = version.header, version.surviving_snapshot()
        if not snapshot.generation.atoms and generation.atom_counts(self._config, start.live):
            return self.relearn  # format 1 learned atoms only from twice as many rows
        given = queries = self._shelf.read(learned.read_queries)
        if queries is None:
            live = snapshot.live_slots()
            pages = version.pages_of(["vector"], live[calibration.sample_queries(len(live))])
            queries = matrix_of([v for _, page in pages for v in page.vector], start.vector_type)
        _, learned_fit = self._shelf.read(learned.read_calibration)

        def finish() -> bool:
            fitted = snapshot.calibrated(queries, stored=given is None).calibration
            if (fitted.fit if fitted else 1.0) < DRIFT * learned_fit:
                return self.relearn()

            def update(tx: Transaction, header: Header) -> Header | None:
                is_same = header.calibration == start.calibration
                return _calibrated(tx, header, start, fitted, learned_fit) if is_same else None

            return self._publish(Draft(self._shelf, start), update)

        return finish

    def calibrate_on(self, queries: Array) -> None:
        """Keep the user's queries for this and every later calibration."""

        def keep(tx: Transaction, header: Header) -> Header:
            learned.write_queries(tx, header, queries)
            return catalog.advance(tx, header._replace(calibration=header.calibration + 1))

        if self._shelf.write(keep).learned:
            self.recalibrate()


def _is_current(tx: Transaction, header: Header, version: Version) -> bool:
    """Whether the file still has this version's generation and segments."""
    spans = [segment.span for segment in version.segments]
    return header.generation == version.header.generation and catalog.spans(tx, header) == spans


def _stored(version: Version) -> Version:
    if version.header.learned and not version.is_stored:
        raise DamagedIndexError("The stored index is damaged.")
    return version


def _calibrated(
    tx: Transaction, header: Header, start: Header, fitted: Calibration | None, fit: float
) -> Header:
    learned.write_calibration(tx, header, fitted, fit)
    return header._replace(calibration=header.calibration + 1, calibrated_at=start.changes)
