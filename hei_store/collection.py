"""`Collection`: the front door. Both adapters and the command line call only this."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from hei_store import filters, metadata, records
from hei_store.contract import Contract
from hei_store.core import calibration
from hei_store.core.arrays import Array, unpack
from hei_store.core.config import DEFAULT_RECALL, HEIConfig, Metric, recall_target, whole_number
from hei_store.core.jit import in_chunks
from hei_store.core.snapshot import Explanation, Snapshot
from hei_store.core.vectors import as_matrix
from hei_store.errors import DamagedIndexError, InputError, NotFoundError, StorageError
from hei_store.filters import Filter, FilterLike
from hei_store.indexing import audit
from hei_store.indexing.audit import Report
from hei_store.indexing.reader import Reader
from hei_store.indexing.replica import Replica
from hei_store.indexing.upkeep import Upkeep
from hei_store.model import Embedder
from hei_store.overview import CollectionInfo
from hei_store.records import Fields, Hit, Record, checked_text, names
from hei_store.retrieval import pipeline
from hei_store.retrieval.request import Options, Request, check_names, checked_query
from hei_store.storage import catalog, rows
from hei_store.storage.catalog import Header
from hei_store.storage.database import Database
from hei_store.storage.entries import Entries

T = TypeVar("T")
_log = logging.getLogger("hei_store")


class Collection:
    """Named records in a store file, searchable by vector, keyword and filter.

    Any number of threads and processes may use one file. Each write is all or nothing, and on disk
    when it returns; each read sees the latest commit. Without a path the store is in memory.

    `metric` and `config` shape a new collection, and must match an existing one. Given an
    `embedder`, the collection records that model and refuses any other. With `read_only=True` or
    `create=False`, a missing file or collection is a `NotFoundError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        name: str = "default",
        *,
        metric: Metric | None = None,
        config: HEIConfig | None = None,
        recall: float = DEFAULT_RECALL,
        embedder: Embedder | None = None,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        self.name, self.recall = checked_text("A collection's name", name), recall_target(recall)
        if config is not None and not isinstance(config, HEIConfig):
            raise InputError(f"config must be a HEIConfig, not {config!r}.")
        overrides: dict[str, Any] = {} if metric is None else {"metric": metric}
        wanted = replace(config or HEIConfig(), **overrides)
        self._database = Database(path, read_only, create)
        try:
            header = self._find_or_create(wanted, create)
            self.config = header.parsed_config()
            label = f"Collection {name!r}" + (f" in {self._database.label}" if self.path else "")
            self._contract = Contract(label, self.config, embedder)
            self._contract.check_config(wanted if config else replace(self.config, **overrides))
            self._contract.check_model(header)
        except BaseException:
            self._database.close()
            raise
        self._replica = Replica(self._database, header)
        self._upkeep = Upkeep(self._replica, self.config)
        self._loads: list[None] = []  # one item for each `bulk` block in progress

    def _find_or_create(self, config: HEIConfig, create: bool) -> Header:
        with self._database.read() as sql:
            header = catalog.named(sql, self.name)
            if header is None and (self._database.read_only or not create):
                known = ", ".join(repr(other.name) for other in catalog.headers(sql)) or "none"
                raise NotFoundError(
                    f"{self._database.label} has no collection {self.name!r}. It has: {known}."
                )
        if header is not None:
            return header
        with self._database.write() as sql:
            return catalog.named(sql, self.name) or catalog.create(sql, self.name, config)

    @property
    def path(self) -> Path | None:
        return self._database.path

    def info(self) -> CollectionInfo:
        return CollectionInfo.of(self._replica.latest_header())

    def use_model(self, embedder: Embedder) -> None:
        """Go on as if opened with this `embedder`. Another model's is a `MismatchError`."""
        contract = self._contract.for_model(embedder)
        contract.check_model(self._replica.latest_header())
        self._contract = contract

    # Writing

    def upsert(
        self,
        ids: Iterable[str],
        vectors: ArrayLike,
        texts: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
        sources: Iterable[str | None] | None = None,
    ) -> None:
        """Add records, or replace whole those with the same ids. Of repeated ids the last wins.

        An `InputError` names the first bad row, and nothing is written.
        """
        self._write(records.check_columns(ids, texts, metadatas, sources), vectors)

    def replace_source(
        self,
        source: str,
        ids: Iterable[str],
        vectors: ArrayLike,
        texts: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Make these the only chunks of `source`. A reader sees the old ones or the new ones."""
        ids = records.listed("ids", ids)
        batch = records.check_columns(ids, texts, metadatas, [source] * len(ids))
        self._write(batch, vectors, [checked_text("The source", source)])

    def put(
        self, batch: Iterable[Record], *, replacing: Iterable[str] = (), owner: str | None = None
    ) -> None:
        """`upsert` for whole records. The same transaction first deletes the `replacing` sources.

        With an `owner`, it deletes only that owner's rows of them.
        """
        batch = list(batch)
        vectors = [record.vector for record in batch]
        self._write(records.check_records(batch), vectors, names("sources", replacing), owner)

    def _write(
        self,
        batch: list[Fields],
        vectors: ArrayLike,
        replacing: Sequence[str] = (),
        owner: str | None = None,
    ) -> None:
        matrix = as_matrix(vectors, self.config.metric)
        if len(matrix) != len(batch):
            raise InputError(f"There are {len(batch)} ids but {len(matrix)} vectors.")
        last = {fields.id: row for row, fields in enumerate(batch)}
        if len(last) < len(batch):
            batch, matrix = [batch[row] for row in last.values()], matrix[list(last.values())]
        dimension = matrix.shape[1]
        model = self._contract.model_to_record(dimension) if batch else None
        with self._database.write() as sql:
            header = self._replica.header(sql)
            if batch:
                self._contract.check_model(header)
                self._contract.check_dimension(header, dimension, "row 0")
                self.config.check_fits(dimension, header.slots + len(batch))
                header = header._replace(dimension=dimension)
                if model and header.model is None:
                    catalog.set_model(sql, header, model)
            doomed = rows.numbers_where(sql, header, "source", replacing, owner)
            header = rows.change(sql, header, doomed, batch, matrix)
        self._tend(header)

    def update_metadata(
        self, ids: Iterable[str], metadatas: Iterable[Mapping[str, Any]], *, merge: bool = True
    ) -> None:
        """Set these keys and keep the others, or with `merge=False` replace all of the metadata.

        An unknown id is a `NotFoundError`, and nothing is written.
        """
        changes = records.check_columns(ids, None, metadatas, None)
        with self._database.write() as sql:
            header = self._replica.header(sql)
            stored = rows.by_id(sql, header, [change.id for change in changes])
            updated: dict[str, Fields] = {}
            for change in changes:
                if change.id not in stored:
                    raise NotFoundError(f"There is no record {change.id!r} to update.")
                old = updated.get(change.id) or Fields(*stored[change.id][1:-1])
                kept = metadata.loads(old.metadata) if merge else {}
                merged = kept | metadata.loads(change.metadata)
                (updated[change.id],) = records.fields_of([old._replace(metadata=merged)])  # type: ignore[arg-type]
            vectors = [stored[key][-1] for key in updated]
            header = rows.change(sql, header, (), list(updated.values()), vectors)
        self._tend(header)

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        filter: FilterLike = None,
        sources: Iterable[str] | None = None,
    ) -> int:
        """Delete the records that meet every condition given, and return how many there were."""
        tree = filters.parse(filter)
        if ids is None and sources is None and tree is None:
            raise InputError("delete needs ids, a filter or sources. To delete all, use clear().")
        keys = None if ids is None else names("ids", ids)
        origins = None if sources is None else names("sources", sources)

        def attempt() -> tuple[Header, int]:
            with self._database.write() as sql:
                header, chosen = self._replica.header(sql), []
                if keys is not None:
                    chosen.append(rows.numbers_where(sql, header, "id", keys))
                if origins is not None:
                    chosen.append(rows.numbers_where(sql, header, "source", origins))
                if tree is not None:
                    chosen.append(self._replica.read(partial(_matching_rows, tree)).tolist())
                doomed = set(chosen[0]).intersection(*chosen[1:])
                return rows.change(sql, header, doomed), len(doomed)

        if tree is not None:
            self.count(tree)  # loads what the filter needs before the write lock is taken
        header, deleted = self._mending(attempt)
        self._tend(header)
        return deleted

    @contextmanager
    def bulk(self) -> Iterator[None]:
        """Index many writes once, at the end. Each is still durable and searchable at once."""
        self._loads.append(None)
        try:
            yield
        finally:
            self._loads.pop()
        self._tend(self._replica.latest_header())

    def _tend(self, header: Header) -> None:
        if not self._loads and not self._database.read_only and self._upkeep.is_due(header):
            try:
                self._mending(self._upkeep.run)
            except (StorageError, NotFoundError) as error:
                # The write has committed, so it must not look failed. The next one tries again.
                _log.warning("The index was not updated, so searches may be slower: %s", error)

    # Reading

    def get(self, ids: Iterable[str]) -> list[Record]:
        """The records with these ids, in the same order. Unknown ids are left out."""
        keys = names("ids", ids)
        with self._database.read() as sql:
            header = self._replica.header(sql)
            stored = rows.by_id(sql, header, keys)
        return rows.records_of([stored[key] for key in keys if key in stored], header.dimension)

    def count(self, filter: FilterLike = None) -> int:
        tree = filters.parse(filter)
        if tree is None:
            return self._replica.latest_header().live
        return self._read(lambda reader: reader.allowed(tree).size)

    def records(self, filter: FilterLike = None, *, page_size: int = 1000) -> Iterator[Record]:
        """The records that match now, oldest first, read a page at a time.

        Writing meanwhile is safe: a record deleted or replaced before its turn is skipped.
        """
        tree, size = filters.parse(filter), whole_number("page_size", page_size)
        if tree is None:
            with self._database.read() as sql:
                numbers = rows.all_numbers(sql, self._replica.header(sql))
        else:
            numbers = self._read(partial(_matching_rows, tree))
        return (
            record
            for at in range(0, len(numbers), size)
            for record in self._page(numbers[at : at + size])
        )

    def _page(self, numbers: Array) -> list[Record]:
        with self._database.read() as sql:
            dimension = self._replica.header(sql).dimension
            return rows.records_of(rows.by_number(sql, numbers.tolist()), dimension)

    def sources(self, owner: str | None = None) -> dict[str, int]:
        """How many chunks each source has; with an `owner`, how many of that owner's."""
        with self._database.read() as sql:
            return rows.sources(sql, self._replica.header(sql), owner)

    def search(
        self,
        vector: ArrayLike | None = None,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
        **options: Unpack[Options],
    ) -> list[Hit]:
        """The `k` best records that pass `filter`, best first.

        `recall` is the share of the true top `k` to find, the collection's own by default; 1.0 is
        exact. `Options` describes the other modes, MMR, grouping, windows and reranking.
        """
        request = self._request(vector, k, filter, recall, options)
        return self._read(lambda reader: pipeline.retrieve(self._vetted(reader, request), request))

    def search_many(
        self,
        vectors: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
        **options: Unpack[Options],
    ) -> list[list[Hit]]:
        """`search` for each row of a matrix, on a thread pool."""
        matrix, tree = as_matrix(vectors, self.config.metric), filters.parse(filter)

        def answer(part: slice) -> list[list[Hit]]:
            return [self.search(vector, k, tree, recall, **options) for vector in matrix[part]]

        return [hits for part in in_chunks(len(matrix), 32, answer) for hits in part]

    def explain(
        self, vector: ArrayLike, k: int = 10, filter: FilterLike = None, recall: float | None = None
    ) -> Explanation:
        """The plan that a dense search takes, and how many rows reach each stage."""
        request = self._request(vector, k, filter, recall, {})

        def trace(reader: Reader) -> Explanation:
            assert request.vector is not None
            snapshot, allowed = (
                self._vetted(reader, request).state.snapshot,
                reader.allowed(request.filter),
            )
            return snapshot.explain(
                request.vector, request.k, snapshot.plan(request.recall), allowed
            )

        return self._read(trace)

    def snapshot(self) -> Snapshot:
        """The index as it is now, for diagnostics."""
        return self._read(lambda reader: reader.state.snapshot)

    def _request(
        self,
        vector: ArrayLike | None,
        k: int,
        filter: FilterLike,
        recall: float | None,
        options: Options,
    ) -> Request:
        check_names(options)
        query = checked_query(vector, self.config.metric, options)
        target = self.recall if recall is None else recall_target(recall)
        return Request(query, k, filters.parse(filter), target, **options)

    def _vetted(self, reader: Reader, request: Request) -> Reader:
        if request.vector is not None:
            self._contract.check_model(reader.state.header)
            self._contract.check_dimension(
                reader.state.header, request.vector.shape[-1], "the query"
            )
        return reader

    def _read(self, work: Callable[[Reader], T]) -> T:
        if not self._replica.is_loaded and not self._database.in_transaction:
            header = self._replica.latest_header()
            if self._upkeep.is_overdue(header):
                self._tend(header)
        return self._mending(lambda: self._replica.read(work))

    def _mending(self, work: Callable[[], T]) -> T:
        """If `work` finds the stored index damaged, rebuild it from the records and try again."""
        try:
            return work()
        except DamagedIndexError as error:
            _log.warning("Rebuilding the index of %r from its records. %s", self.name, error)
        self._replica.distrust(self._replica.latest_header())
        try:
            self._upkeep.relearn()
        except StorageError as error:
            _log.warning("The rebuilt index was not saved, so searches will scan: %s", error)
        return work()

    # Looking after it

    def calibrate(self, queries: ArrayLike) -> None:
        """Make recall targets hold for query vectors like these, from now on."""
        dimension = self._replica.latest_header().dimension
        if dimension is None:
            raise InputError("Add records before calibrating.")
        checked = calibration.as_queries(queries, self.config.metric, dimension)
        self._mending(lambda: self._upkeep.calibrate_on(checked))

    def compact(self) -> None:
        """Rebuild the index and shrink the file, leaving no trace of deleted records in it."""
        while not self._upkeep.relearn():
            pass
        self._database.vacuum()

    def check(self, repair: bool = False) -> Report:
        """Verify the file, the records and the index. `repair` rebuilds an unsound index."""
        with self._database.read() as sql:
            header = self._replica.header(sql)
            lasting = self._database.problems() or list(audit.record_problems(sql, header))
            if lasting:
                return Report(tuple(lasting))
            faults = tuple(audit.index_problems(sql, header))
        if not (faults and repair):
            return Report(faults)
        self._upkeep.relearn()
        return Report(self.check().problems, repaired=faults)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the whole store, as of one commit, to a new file. Writers need not stop."""
        self._database.backup(path)

    def clear(self) -> None:
        """Delete every record and all bookkeeping. The dimension, metric and model stay."""
        with self._database.write() as sql:
            catalog.clear(sql, self._replica.header(sql))
        self._replica.release()

    def drop(self) -> None:
        """Remove the collection from its file, and close this handle."""
        with self._database.write() as sql:
            catalog.drop(sql, self._replica.header(sql))
        self.close()

    def supersede(self, name: str, version: int) -> bool:
        """Take the name and bookkeeping of another collection in the file, and drop that one.

        Returns False, and does nothing, unless that one's `info().version` is still `version`.
        """
        with self._database.write() as sql:
            header, old = self._replica.header(sql), catalog.named(sql, name)
            if old is None or old.id == header.id:
                raise NotFoundError(f"There is no other collection {name!r} to supersede.")
            if old.changes != version:
                return False
            catalog.supersede(sql, header, old)
        self.name = name
        return True

    def entries(self, namespace: str) -> Entries:
        """A key-value table in the same file, for an adapter's bookkeeping."""
        return Entries(self._database, self._replica.id, namespace)

    def close(self) -> None:
        """Release the file and the memory. Once all handles close, the one file is the store."""
        self._database.close()
        self._replica.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Collection({self.path and str(self.path)!r}, name={self.name!r})"


def _matching_rows(tree: Filter, reader: Reader) -> Array:
    matching = unpack(reader.allowed(tree).bitmap, reader.state.snapshot.size)
    return reader.state.layout.rows(np.flatnonzero(matching))
