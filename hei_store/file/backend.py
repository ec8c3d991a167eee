"""A collection in one file: each call as a transaction, and the upkeep that follows a change."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

from hei_store.core.snapshot import Explanation, Snapshot
from hei_store.file.background import Background
from hei_store.index import audit, building, learned
from hei_store.index.building import Built
from hei_store.index.searcher import Searcher, Searchers
from hei_store.index.upkeep import Upkeep
from hei_store.model.changes import Deletion, Update, Write
from hei_store.model.checks import Array
from hei_store.model.config import MAX_DIMENSION, HEIConfig
from hei_store.model.entries import Entry, Wanted
from hei_store.model.errors import DamagedIndexError, InputError, NotFoundError, StorageError
from hei_store.model.filters import And, Attribute, Condition, Field, Filter, leaves_of
from hei_store.model.info import CollectionInfo, Report, Terms
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request
from hei_store.model.rows import records_of
from hei_store.retrieval import pipeline
from hei_store.runtime.threads import pause
from hei_store.storage import catalog, checksums, entries, rows, writing
from hei_store.storage.catalog import Header, Shelf
from hei_store.storage.database import Database, Transaction

_log = logging.getLogger("hei_store")
_OLDEST = 256  # records among which to look for texts to try a model on
# A write of fewer rows than this leaves upkeep to the background, unless that is quick anyway.
SMALL_WRITE, QUICK_BELOW = 1000, 4096
_LONG_SEARCH = 2500  # candidates for each hit


class FileBackend:
    """See `Backend`. Given a `config`, it creates the file and the collection if need be."""

    _borrows = False  # whether the store is in memory, and another handle's to close

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        name: str,
        config: HEIConfig | None,
        read_only: bool,
    ) -> None:
        self._database = database = Database(path, read_only, create=config is not None)
        try:
            header = database.read(catalog.named, name) or self._create(name, config)
            self.config = header.parsed_config()
        except BaseException:
            database.close()
            raise
        self.name, self.path, self.read_only = name, database.path, database.read_only
        self.label = f"Collection {name!r}" + (f" in {database.label}" if self.path else "")
        self.bulk_loads: list[None] = []
        self._shelf = Shelf(database, header)
        self._searchers = Searchers(self._shelf, self.label)
        self._upkeep = Upkeep(self._searchers, self.config)
        self._background = Background(self.path) if self.path else None

    def _create(self, name: str, config: HEIConfig | None) -> Header:
        if self._database.read_only or config is None:
            known = ", ".join(repr(other.name) for other in self._database.read(catalog.headers))
            raise NotFoundError(
                f"{self._database.label} has no collection {name!r}. It has: {known or 'none'}."
            )
        return self._database.write(catalog.create, name, config)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise InputError("An in-memory store cannot go to another process. Give it a path.")
        return FileBackend, (self.path, self.name, None, self.read_only)

    def __copy__(self) -> Self:
        if self.path is not None:
            return type(self)(self.path, self.name, None, self.read_only)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _borrows=True, bulk_loads=[])
        return twin

    def close(self) -> None:
        self._stop_background()
        with suppress(StorageError):  # a search may have cached an index just as it was replaced
            self._upkeep.prune_cache()
        if not self._borrows:
            self._database.close()
            self._searchers.latest = None

    # Reading

    def info(self) -> CollectionInfo:
        return self._shelf.header().info()

    def terms(self) -> Terms:
        return self._shelf.header().terms

    def count(self, tree: Filter | None) -> int:
        return (
            self._shelf.header().live if tree is None else self._read(Searcher.allowed, tree).size
        )

    def sources(self, owner: str | None) -> dict[str, int]:
        return self._shelf.read(rows.sources, owner)

    def at_one_commit[T](self, work: Callable[[], T]) -> T:
        return self._database.read(lambda _: work())

    def oldest(self) -> list[Record]:
        return self._shelf.read(
            lambda tx, header: records_of(
                rows.following(tx, header, 0, _OLDEST), header.vector_type
            )
        )

    def listing(self, tree: Filter | None, part: slice = slice(None)) -> dict[str, int]:
        if tree is None and part.stop is None:
            return dict.fromkeys(self._shelf.read(rows.all_ids)[part], 0)
        return self._read(Searcher.listing, tree, part)

    def facets(self, field: Field, tree: Filter | None) -> list[tuple[Any, int]]:
        return self._read(Searcher.facets, field, tree)

    def get(self, stamps: Mapping[str, int], tree: Filter | None) -> dict[str, Record]:
        def read(tx: Transaction, header: Header) -> dict[str, Record]:
            stored = list(rows.by_id(tx, header, list(stamps)).values())
            if tree is not None:
                now = rows.stamps_of(tx, [row.number for row in stored])
                if changed := frozenset(key for key in now if now[key] != stamps[key]):
                    passing = self.listing(And((Condition(Attribute.ID, "in", changed), tree)))
                    stored = [row for row in stored if row.id not in changed or row.id in passing]
            return {record.id: record for record in records_of(stored, header.vector_type)}

        return self._mending(lambda: self._shelf.read(read))

    def search(self, request: Request) -> list[Hit]:
        if request.rerank is None:
            return self._read(Searcher.search, request)
        # A reranker is slow, and while a transaction lasts the file's log can only grow.
        return pipeline.finish(request, self._read(Searcher.rankings, request))

    def search_many(self, requests: list[Request]) -> list[list[Hit]]:
        if requests[0].rerank is not None:
            return list(map(self.search, requests))
        return self._read(lambda searcher: list(map(searcher.search, requests)))

    def search_ids(self, request: Request) -> list[tuple[str, float]]:
        return self._read(Searcher.search_ids, request)

    def explain(self, request: Request) -> Explanation:
        return self._read(Searcher.explain, request)

    def candidates_among(self, ids: list[str], request: Request) -> set[str]:
        return self._read(Searcher.candidates_among, ids, request)

    def snapshot(self) -> Snapshot:
        return self._read(lambda searcher: searcher.version.snapshot())

    def threads_help(self, request: Request) -> bool:
        """Only the kernel runs without the GIL, so it must outweigh fetching the hits."""
        if self._database.current:  # other threads would wait for it, or see a later commit
            return False
        return self.explain(request).candidates >= _LONG_SEARCH * max(request.k, 10)

    def _read[*A, T](self, work: Callable[[Searcher, *A], T], *arguments: *A) -> T:
        """Call `work` with a `Searcher`. The first call finishes abandoned indexing."""
        if not (self._searchers.latest or self._database.current):
            header = self._shelf.header()
            if self._was_abandoned(header):
                self._tend(header)
        return self._mending(partial(self._searchers.read, work, *arguments))

    # Writing

    def write(self, change: Write, seen: Terms | None) -> bool:
        count, dimension = change.matrix.shape

        def admit(header: Header) -> None:
            header.terms.check_dimension(self.label, dimension, "row 0")
            self.config.check_fits(dimension, header.slots + count)

        def commit(tx: Transaction, header: Header) -> Header | None:
            if seen not in (None, header.terms):
                return None
            if count:
                admit(header)
                header = catalog.record_terms(tx, header, dimension, change.model)
            if change.entries:
                entries.edit(tx, header, change.entries)
            doomed = rows.numbers_where(tx, header, "source", change.replacing, change.owner)
            return writing.change(tx, header, doomed, (change.batch, change.matrix))

        if count:
            self._fit_pages(dimension)
        if self._indexes_now and (empty := self._upkeep.header_if_first_load(count)):
            admit(empty)  # so that a refusal need not wait for the learning
            header, built = building.while_writing(self._shelf, empty, change, commit)
        else:
            header, built = self._shelf.write(commit), None
        if header:
            self._tend(header, built, rows=count)
        return header is not None

    def _fit_pages(self, dimension: int) -> None:
        if dimension <= MAX_DIMENSION:  # or else the write is about to be refused
            self._database.fit_pages(dimension * np.dtype(self.config.precision).itemsize)

    def update(self, change: Update) -> None:
        def commit(tx: Transaction, header: Header) -> Header:
            stored = rows.by_id(tx, header, change.batch.ids)
            return writing.amend(tx, header, change.applied_to(stored))

        self._tend(self._shelf.write(commit), rows=len(change.batch))

    def delete(self, change: Deletion) -> int:
        def commit(tx: Transaction, header: Header) -> tuple[Header, int]:
            doomed = None
            for column, values in (("id", change.ids), ("source", change.sources)):
                if values is not None:
                    found = set(rows.numbers_where(tx, header, column, values))  # type: ignore[arg-type]
                    doomed = found if doomed is None else doomed & found
            if change.filter is not None:
                doomed = self._searchers.read(Searcher.rows_passing, change.filter, doomed)
            return writing.change(tx, header, doomed or ()), len(doomed or ())

        # Load the filter columns before taking the write lock. A function runs only under it.
        for leaf in leaves_of(change.filter) if change.filter else ():
            if isinstance(leaf, Condition):
                self.count(leaf)
        header, deleted = self._mending(lambda: self._shelf.write(commit))
        self._tend(header, rows=deleted)
        return deleted

    def clear(self) -> None:
        self._stop_background()
        self._shelf.write(catalog.clear)
        self._upkeep.prune_cache()
        self._searchers.latest = None

    def namespaces(self) -> list[str]:
        return self._shelf.read(entries.namespaces)

    def entries(self, namespace: str, wanted: Wanted) -> list[Entry]:
        read = self._database.read_once if wanted.is_single else self._database.read
        return read(entries.find, self._shelf.id, namespace, wanted)

    def change_entries(self, namespace: str, put: list[Entry], delete: list[str]) -> int:
        return self._shelf.write(entries.change, namespace, put, delete)

    # Upkeep

    @property
    def _indexes_now(self) -> bool:
        return not (self.bulk_loads or self.read_only)

    def tend(self, rows: int | None = None) -> None:
        self._tend(self._shelf.header(), rows=rows)

    def _was_abandoned(self, header: Header, rows: int = 0) -> bool:
        """Whether steps were long overdue before these `rows`, and no one is taking them."""
        if not (self._indexes_now and self._upkeep.is_overdue(header, rows)):
            return False
        return not (self._background and self._background.is_anyone_at_work())

    def _tend(self, header: Header, ready: Built | None = None, rows: int | None = None) -> None:
        """Take the steps that are due after a change to so many `rows`."""
        if not self._indexes_now:
            return
        background = self._background
        if background and (rows is None or rows >= SMALL_WRITE):
            background.finish()
            background = None
        if self._upkeep.is_due(header):
            is_quick = header.slots < QUICK_BELOW
            if background and not is_quick and not self._was_abandoned(header, rows or 0):
                background.start(partial(self._take_steps, header, None))
            else:
                self._take_steps(header, ready)

    def _stop_background(self) -> None:
        if self._background:
            self._background.stop()

    def _take_steps(self, header: Header, ready: Built | None) -> None:
        try:
            self._mending(partial(self._upkeep.run, ready))
        except (StorageError, NotFoundError) as error:
            # The write has committed, so it must not look failed. A later one tries again.
            pause()  # which ends a background step quietly if its handle has closed
            self._upkeep.postpone(header)
            _log.warning("The index was not updated, so searches may be slower: %s", error)

    def _mending[T](self, work: Callable[[], T]) -> T:
        """If `work` finds the stored index damaged, rebuild it from the records and try again."""
        try:
            return work()
        except DamagedIndexError as error:
            if self._database.current:
                raise  # to the call that began the transaction, which can write once it ends
            _log.warning("Rebuilding the index of %r from its records. %s", self.name, error)
        self._searchers.distrust()
        try:
            self._upkeep.relearn()
        except StorageError as error:
            _log.warning("The rebuilt index was not saved, so searches will scan: %s", error)
        return work()

    def calibrate(self, queries: Array) -> None:
        self._mending(partial(self._upkeep.calibrate_on, queries))

    def calibration_queries(self) -> Array | None:
        return self._shelf.read(learned.read_queries)

    def compact(self) -> None:
        self._stop_background()
        while not self._upkeep.relearn():
            pass
        self._upkeep.sweep(drafts_too=True)
        self._database.vacuum()

    def check(self, repair: bool) -> Report:
        lasting = self._shelf.read(
            lambda tx, it: checksums.problems(tx, it.first_row, it.next_row, it.vector_type)
        )
        faults = lasting or audit.problems(self._shelf)
        if lasting or not (faults and repair):
            return Report(faults)
        self._upkeep.relearn()
        return Report(self.check(False).problems, repaired=faults)

    def backup(self, path: str | os.PathLike[str]) -> None:
        self._database.backup(path)

    def supersede(self, name: str, version: int) -> bool:
        if swapped := self._shelf.write(catalog.supersede, name, version):
            self.name = name
            self._upkeep.prune_cache()
        return swapped

    def drop(self) -> None:
        self._stop_background()
        self._shelf.write(catalog.drop)
        self._upkeep.prune_cache()
