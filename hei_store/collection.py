"""`Collection`: the front door. It checks arguments and the model, then calls its `Backend`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import batched, chain
from pathlib import Path
from typing import Any, Self, Unpack

from numpy.typing import ArrayLike

from hei_store.backend import Backend
from hei_store.core.searching import calibration
from hei_store.core.snapshot import Explanation, Snapshot
from hei_store.embedding.contract import Contract, asked_for
from hei_store.embedding.embedder import Embedder, Fingerprint
from hei_store.embedding.journal import recover
from hei_store.file.backend import FileBackend
from hei_store.model import batches, filters, source_keys
from hei_store.model.batches import Batch
from hei_store.model.changes import Deletion, Update, Write
from hei_store.model.checks import (
    Array,
    as_matrix,
    as_query,
    checked_text,
    in_order,
    listed,
    names,
    recall_target,
    rounded,
    whole_number,
)
from hei_store.model.config import DEFAULT_RECALL, HEIConfig, Metric, Precision
from hei_store.model.entries import KEPT, Edit, Entries
from hei_store.model.errors import InputError
from hei_store.model.filters import FilterLike
from hei_store.model.info import CollectionInfo, Report, Terms
from hei_store.model.records import Hit, Record
from hei_store.model.request import Options, Request, only_says_dense, with_options
from hei_store.retrieval import facets
from hei_store.runtime.threads import in_chunks

_TOGETHER = 32  # queries that share a transaction, or a round trip to the shards


class Collection:
    """Named records in a store file, searchable by vector, keyword and filter.

    Any number of threads and processes may use one file. Each write is all or nothing, and on disk
    when it returns; each read sees the latest commit. Without a path the store is in memory.

    `metric`, `precision`, `language` and `config` shape a new collection, and must match an
    existing one. Given an `embedder`, the collection records that model and refuses any other. With
    `read_only=True` or `create=False`, a missing file or collection is a `NotFoundError`.
    """

    _contract: Contract

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        name: str = "default",
        *,
        metric: Metric | None = None,
        precision: Precision | None = None,
        language: str | None = None,
        config: HEIConfig | None = None,
        recall: float = DEFAULT_RECALL,
        embedder: Embedder | None = None,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        name, recall = checked_text("A collection's name", name), recall_target(recall)
        fields = {"metric": metric, "precision": precision, "language": language}
        wanted = asked_for(config, HEIConfig(), **fields)
        backend = self._open(path, name, wanted if create and not read_only else None, read_only)
        try:
            self.__setstate__((backend, recall, embedder))
            self._contract.check_config(asked_for(config, self.config, **fields))
        except BaseException:
            backend.close()
            raise

    def _open(
        self, path: str | os.PathLike[str] | None, name: str, new: HEIConfig | None, read_only: bool
    ) -> Backend:
        """`new` is the configuration to create the collection with, if it may be created."""
        return FileBackend(path, name, new, read_only)

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def path(self) -> Path | None:
        return self._backend.path

    @property
    def read_only(self) -> bool:
        return self._backend.read_only

    def info(self) -> CollectionInfo:
        return self._backend.info()

    # Searching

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
        return [] if vector is not None and self._is_unproven() else self._backend.search(request)

    def search_ids(
        self, vector: ArrayLike, k: int = 10, filter: FilterLike = None, recall: float | None = None
    ) -> list[tuple[str, float]]:
        """The ids and scores of a dense search's hits, which spares reading the rest of them."""
        request = self._request(vector, k, filter, recall, {})
        return [] if self._is_unproven() else self._backend.search_ids(request)

    def _is_unproven(self) -> bool:
        """Check the model. If there were no rows to check it by, any that come may be another's."""
        return (seen := self._checked_terms()) is not None and not seen.has_rows

    def search_many(
        self,
        vectors: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
        **options: Unpack[Options],
    ) -> list[list[Hit]]:
        """`search` for each row of a matrix, which is quicker than one call for each."""
        matrix, tree = as_matrix(vectors, self.config.metric), filters.parse(filter)
        requests = [self._request(vector, k, tree, recall, options) for vector in matrix]
        if not requests or self._is_unproven():
            return [[] for _ in requests]

        def answer(part: slice) -> list[list[Hit]]:
            return self._backend.search_many(requests[part])

        if len(matrix) > _TOGETHER:
            sample = self._request(matrix[0], k, tree, recall, {})
            if self._backend.threads_help(sample):
                return list(chain(*in_chunks(len(matrix), _TOGETHER, answer)))
        starts = range(0, len(matrix), _TOGETHER)
        return [hits for start in starts for hits in answer(slice(start, start + _TOGETHER))]

    def explain(
        self, vector: ArrayLike, k: int = 10, filter: FilterLike = None, recall: float | None = None
    ) -> Explanation:
        """The plan that a dense search takes, and how many rows reach each stage."""
        self.check_model()
        return self._backend.explain(self._request(vector, k, filter, recall, {}))

    def candidates_among(
        self,
        ids: Iterable[str],
        vector: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
    ) -> set[str]:
        """Those of the ids that stage 1 of a dense search scores."""
        self.check_model()
        request = self._request(vector, k, filter, recall, {})
        return self._backend.candidates_among(names("ids", ids), request)

    def snapshot(self) -> Snapshot:
        """The index as it is now, for diagnostics."""
        return self._backend.snapshot()

    def _request(
        self,
        vector: ArrayLike | None,
        k: int,
        filter: FilterLike,
        recall: float | None,
        options: Options,
    ) -> Request:
        k, tree = whole_number("k", k), None if filter is None else filters.parse(filter)
        target = self.recall if recall is None else recall_target(recall)
        if vector is None or (options and not only_says_dense(options)):
            return with_options(vector, k, tree, target, self.config.metric, options)
        return Request(as_query(vector, self.config.metric), k, tree, target, k, k, is_plain=True)

    # Reading

    def get(self, ids: Iterable[str]) -> list[Record]:
        """The records with these ids, in the same order. Unknown ids are left out."""
        ids = names("ids", ids)
        found = self._backend.get(dict.fromkeys(ids, 0), None)
        return [found[key] for key in ids if key in found]

    def count(self, filter: FilterLike = None) -> int:
        return self._backend.count(filters.parse(filter))

    def facets(self, key: str, filter: FilterLike = None) -> dict[Any, int]:
        """How many matching records have each value of a key or of "$source", most common first.

        A list counts once for each distinct item. None and missing values are left out.
        """
        field = filters.named_field("count the values of", key)
        return facets.totals(key, self._backend.facets(field, filters.parse(filter)))

    def records(
        self,
        filter: FilterLike = None,
        *,
        offset: int = 0,
        limit: int | None = None,
        page_size: int = 1000,
    ) -> Iterator[Record]:
        """Up to `limit` of the records that match now, oldest first, after skipping `offset`.

        Writing meanwhile is safe. Each record comes once, as it is when its turn comes; one that
        has been deleted by then, or no longer matches, is skipped.
        """
        tree, size = filters.parse(filter), whole_number("page_size", page_size)
        offset = whole_number("offset", offset, 0)
        part = slice(offset, None if limit is None else offset + whole_number("limit", limit, 0))

        def read(listing: dict[str, int]) -> Iterator[Record]:
            for page in map(
                dict, batched(listing.items(), min(size, len(listing) + 1), strict=False)
            ):
                found = self._backend.get(page, tree)
                yield from (found[key] for key in page if key in found)

        return read(self._backend.listing(tree, part))

    def sources(self, owner: str | None = None) -> dict[str, int]:
        """How many chunks each source has; with an `owner`, how many of that owner's."""
        return self._backend.sources(None if owner is None else checked_text("The owner", owner))

    def at_one_commit[T](self, work: Callable[[], T]) -> T:
        """Call `work`, whose reads of records and entries all see one commit. It cannot write."""
        return self._backend.at_one_commit(work)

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
        self.write(batches.check_columns(ids, texts, metadatas, sources), vectors)

    def replace_source(
        self,
        source: str,
        ids: Iterable[str],
        vectors: ArrayLike,
        texts: Iterable[str | None] | None = None,
        metadatas: Iterable[Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Make these the only chunks of `source`. A reader sees the old ones or the new ones."""
        ids = in_order("ids", ids)
        batch = batches.check_columns(ids, texts, metadatas, [source] * len(ids))
        self.write(batch, vectors, replacing=[checked_text("The source", source)])

    def put(
        self, batch: Iterable[Record], *, replacing: Iterable[str] = (), owner: str | None = None
    ) -> None:
        """`upsert` for whole records. The same transaction first deletes the `replacing` sources.

        With an `owner`, it deletes only that owner's rows of them.
        """
        batch = listed("The batch", batch)
        checked = batches.check_records(batch)
        self.write(checked, [record.vector for record in batch], replacing=replacing, owner=owner)

    def write(
        self,
        batch: Batch,
        vectors: ArrayLike,
        *,
        replacing: Iterable[str] = (),
        owner: str | None = None,
        entries: Edit | None = None,
    ) -> None:
        """`put` for an adapter, which has checked its records before paying to embed them.

        The same transaction makes a change from `entries(namespace).edit`.
        """
        owner = None if owner is None else checked_text("The owner", owner)
        sources, matrix = names("sources", replacing), as_matrix(vectors, self.config.metric)
        if len(matrix) != len(batch):
            raise InputError(f"There are {len(batch)} ids but {len(matrix)} vectors.")
        matrix = rounded(matrix, self.config.precision)
        if len(set(batch.ids)) < len(batch):
            last = list({key: row for row, key in enumerate(batch.ids)}.values())
            batch, matrix = batch.part(last), matrix[last]
        # The model is slow, so it is checked outside the transaction. A first write by someone
        # else may outdate that check, and then it is made again.
        while True:
            seen = self._checked_terms() if batch else None
            model = self._contract.model_to_record(matrix.shape[1], batch.texts) if batch else None
            if self._backend.write(Write(batch, matrix, sources, owner, model, entries), seen):
                break
        self._contract.made_rows |= seen is not None  # so it need not be tried on its own rows

    def update_metadata(
        self, ids: Iterable[str], metadatas: Iterable[Mapping[str, Any]], *, merge: bool = True
    ) -> None:
        """Set these keys and keep the others, or with `merge=False` replace all of the metadata.

        The records keep their vectors' places in the index, and their order. An unknown id is a
        `NotFoundError`, and nothing is written.
        """
        batch = batches.check_columns(ids, None, metadatas, None)
        source_key = source_keys.recorded(self.entries(source_keys.NAMESPACE))
        self._backend.update(Update(batch, merge, source_key or ()))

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
        return self._backend.delete(Deletion(keys, origins, tree))

    def clear(self) -> None:
        """Delete every record and all bookkeeping. The dimension, metric and model stay."""
        recover(self)  # so that what a killed process left goes too
        self._backend.clear()

    @contextmanager
    def bulk(self) -> Iterator[None]:
        """Index many writes once, at the end. Each is still durable and searchable at once."""
        self._backend.bulk_loads.append(None)
        try:
            yield
        finally:
            self._backend.bulk_loads.pop()
        self._backend.tend()

    def entries(self, namespace: str) -> Entries:
        """A key-value table in the same file, for an adapter's bookkeeping."""
        return Entries(self, self._backend, namespace)

    def namespaces(self) -> list[str]:
        """The names under which there are `entries`."""
        return [name for name in self._backend.namespaces() if name != KEPT]

    # The embedding model

    def check_model(self) -> None:
        """Raise a `MismatchError` now if the `embedder` is not the collection's model.

        Otherwise that waits for the first write or search with a vector.
        """
        self._checked_terms()

    def _checked_terms(self, contract: Contract | None = None) -> Terms | None:
        """The terms that the embedder has just been checked against, if it needed checking."""
        if (contract := contract or self._contract).is_settled:
            return None
        contract.check_model(terms := self._backend.terms())
        return terms

    def use_model(self, embedder: Embedder) -> None:
        """Go on as if opened with this `embedder`. Another model's is a `MismatchError`."""
        self._checked_terms(contract := self._contract.for_model(embedder))
        self._contract = contract

    def expect_model(self, embedder: Embedder) -> bool:
        """`use_model`, but on a handle that has no other embedder the model is not called yet.

        Returns False, and does nothing, if that would let another embedder off its own check.
        """
        if self._contract.embedder in (None, embedder):
            self._contract = self._contract.for_model(embedder)
        elif self._contract.is_settled:
            self.use_model(embedder)
        return self._contract.embedder == embedder

    def fingerprint(self) -> Fingerprint | None:
        """What the collection recognises its model by, if it has recorded one."""
        model = self._backend.terms().model
        return Fingerprint.loads(model) if model else None

    # Looking after the store

    def calibrate(self, queries: ArrayLike) -> None:
        """Make recall targets hold for query vectors like these, from now on."""
        if (dimension := self._backend.terms().dimension) is None:
            raise InputError("Add records before calibrating.")
        self._backend.calibrate(calibration.as_queries(queries, self.config.metric, dimension))

    def calibration_queries(self) -> Array | None:
        """The vectors that `calibrate` kept, if it has been called."""
        return self._backend.calibration_queries()

    def compact(self) -> None:
        """Rebuild the index and shrink the file, leaving no trace of deleted records in it."""
        self._backend.compact()

    def check(self, repair: bool = False) -> Report:
        """Verify the file, each record's checksum and the index. `repair` rebuilds a bad index."""
        return self._backend.check(repair)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the whole store, as of one commit, to a new file. Writers need not stop."""
        self._backend.backup(path)

    def supersede(self, name: str, version: int) -> bool:
        """Take the name and bookkeeping of another collection in the file, and drop that one.

        Returns False, and does nothing, unless that one's `info().version` is still `version`.
        """
        return self._backend.supersede(name, version)

    def drop(self) -> None:
        """Remove the collection, and close this handle."""
        self._backend.drop()
        self.close()

    def close(self) -> None:
        """Release the file and the memory. Once all handles close, the one file is the store."""
        recover(self)
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Copying

    def __getstate__(self) -> tuple[Backend, float, Embedder | None]:
        embedder = self._contract.embedder
        embedder = embedder.portable() if embedder and self.path else None
        if embedder and embedder.is_absent and self.fingerprint() is None:
            self.check_model()  # against the rows, which takes the model itself
        return self._backend, self.recall, embedder

    def __setstate__(self, state: tuple[Backend, float, Embedder | None]) -> None:
        backend, self.recall, embedder = state
        self._backend, self.config = backend, backend.config
        self._contract = Contract(backend.label, backend.config, embedder, backend.oldest)
        recover(self)

    def __copy__(self) -> Self:
        """Another handle on the same records. Closing it leaves this one open."""
        twin = object.__new__(type(self))
        twin.__setstate__((copy(self._backend), self.recall, self._contract.embedder))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path and str(self.path)!r}, name={self.name!r})"
