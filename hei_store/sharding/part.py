"""One shard's share of each job: an ordinary collection, with the steps that others join up."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

from hei_store.collection import Collection
from hei_store.collection.reading import matching_rows
from hei_store.core.bm25 import Statistics
from hei_store.index.reader import Found
from hei_store.model.batches import Batch
from hei_store.model.checks import Array
from hei_store.model.config import HEIConfig
from hei_store.model.entries import Entry
from hei_store.model.filters import And, Attribute, Condition, Filter
from hei_store.model.records import Record
from hei_store.model.request import Request
from hei_store.retrieval.pipeline import Ranked, ranked
from hei_store.retrieval.ranking import Rankings
from hei_store.storage import catalog, rows
from hei_store.storage.catalog import Header

_LEAVING = "sharding/leaving"  # ids that a write in progress is putting on another shard
_PAGE = 8192
_SAMPLED = 64  # records among which to look for texts to try a model on


class Belongings(NamedTuple):
    """What a collection holds besides its records."""

    entries: dict[str, list[Entry]]
    queries: Array | None


class Part(Collection):
    def __init__(self, path: str, config: HEIConfig | None = None) -> None:
        """Only a `config` lets it create the file."""
        super().__init__(path, Path(path).parent.name, config=config, create=config is not None)
        self._deferring: int | None = None  # a thread

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Leave this thread's indexing to `tend`, so that no other write has to wait for it."""
        self._deferring = threading.get_ident()
        try:
            yield
        finally:
            self._deferring = None

    @property
    def _indexes_now(self) -> bool:
        return self._deferring != threading.get_ident() and super()._indexes_now

    def tend(self) -> None:
        self._tend(self.header())

    def header(self) -> Header:
        return self._replica.latest_header()

    # Reading

    def ids(self, tree: Filter | None) -> list[str]:
        if tree is None:
            return self._replica.view(rows.all_ids)
        return self._read(lambda r: rows.ids_of(r.sql, matching_rows(tree, r).tolist()))

    def matching(self, ids: list[str], tree: Filter | None) -> list[Record]:
        if tree is None:
            return self.get(ids)
        return list(self.records(And((Condition(Attribute.ID, "in", frozenset(ids)), tree))))

    def holding(self, ids: Sequence[str]) -> list[str]:
        def find(sql: Connection, header: Header) -> list[str]:
            return rows.ids_of(sql, rows.numbers_where(sql, header, "id", ids))

        return self._replica.view(find)

    def oldest(self) -> list[Record]:
        return list(islice(self.records(page_size=_SAMPLED), _SAMPLED))

    def word_statistics(self, keys: Array) -> Statistics:
        return self._read(lambda reader: reader.word_statistics(keys))

    def ranked(self, request: Request, known: Statistics | None) -> Ranked:
        rankings, windows = self._read(lambda r: ranked(self._vetted(r, request), request, known))
        return Ranked(Rankings(*(list(map(_light, side)) for side in rankings)), windows)

    def in_entries(self, namespace: str, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(self.entries(namespace), *arguments)

    # Writing

    def pin(self, dimension: int | None, model: str | None) -> Header:
        """Record the dimension and the model, where there is none yet. Return what now holds."""

        def record(sql: Connection, header: Header) -> Header:
            if header.dimension is None:
                header = catalog.advance(sql, header._replace(dimension=dimension))
            if model and header.model is None and header.dimension == dimension:
                catalog.set_model(sql, header, model)
            return self._replica.header(sql)

        return self._replica.change(record)

    def store(
        self, batch: Batch, matrix: Array, replacing: Sequence[str], owner: str | None
    ) -> None:
        if batch or replacing:
            self._commit(batch, matrix, replacing, owner)

    def update(self, changes: list[tuple[str, dict[str, Any]]], merge: bool) -> None:
        if changes:
            self.update_metadata(*zip(*changes, strict=True), merge=merge)

    def remove(self, ids: list[str] | None, tree: Filter | None, sources: list[str] | None) -> int:
        return self.delete(ids, filter=tree, sources=sources)

    def note_leaving(self, ids: list[str]) -> bool:
        """Note which of these ids, bound for other shards, are here. Return whether any is."""
        if held := self.holding(ids):
            self.entries(_LEAVING).put(map(Entry, held))
        return bool(held)

    def leaving(self) -> list[str]:
        return [entry.key for entry in self.entries(_LEAVING).find()]

    def release(self, arrived: set[str]) -> None:
        """Delete the leaving rows that have arrived elsewhere. The others stay."""
        if leaving := self.leaving():
            self.delete(arrived.intersection(leaving))
            self.entries(_LEAVING).delete(leaving)

    # Copying

    def page(self, start: int) -> tuple[Batch, Array, int]:
        """Some rows as they are stored, from this number on, and the number to go on from."""

        def read(sql: Connection, header: Header) -> tuple[Batch, Array, int]:
            found = rows.page(sql, "whole", max(start, header.first_row), header.next_row, _PAGE)
            matrix = rows.vectors_of(found, header.dimension or 0)
            following = found[-1][0] + 1 if found else start
            return Batch.of([row[1:-1] for row in found]), matrix, following

        return self._replica.view(read)

    def belongings(self) -> Belongings:
        entries = {namespace: self.entries(namespace).find() for namespace in self.namespaces()}
        return Belongings(entries, self.calibration_queries())

    def inherit(self, belongings: Belongings) -> None:
        for namespace, entries in belongings.entries.items():
            self.entries(namespace).put(entries)
        if belongings.queries is not None:
            self.calibrate(belongings.queries)

    def back_up_into(self, folder: str) -> None:
        assert self.path is not None
        self.backup(Path(folder, self.path.name))


def _light(found: Found) -> Found:
    """Without the row's second copy of the vector."""
    return found._replace(row=(*found.row[:-1], b""))


def for_shards(request: Request) -> Request:
    """The same rankings, without the last steps: a reranker stays with its caller."""
    return replace(request, k=request.depth, fetch_k=request.depth, rerank=None, mmr=None)
