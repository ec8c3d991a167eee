"""Getting, counting, listing and searching records. Each call sees the latest commit."""

from collections.abc import Iterable, Iterator
from functools import partial
from sqlite3 import Connection
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from hei_store.collection.handle import Handle
from hei_store.core.arrays import Array, unpack
from hei_store.core.pinning import Pinned
from hei_store.core.plan import Plan
from hei_store.core.snapshot import Allowed, Explanation, Snapshot
from hei_store.index.planning import plan_among
from hei_store.index.reader import Reader
from hei_store.model import filters
from hei_store.model.checks import as_matrix, checked_text, names, recall_target, whole_number
from hei_store.model.filters import And, Attribute, Condition, Filter, FilterLike
from hei_store.model.records import Hit, Record
from hei_store.model.request import Options, Request, check_names, checked_query
from hei_store.retrieval import pipeline
from hei_store.runtime.threads import in_chunks
from hei_store.storage import rows
from hei_store.storage.catalog import Header

_PER_THREAD = 32  # queries that a thread takes at a time
_LONG_SEARCH = 2500  # candidates for each hit


def matching_rows(tree: Filter, reader: Reader) -> Array:
    """The numbers of the rows that pass a filter, in ascending order."""
    matching = unpack(reader.allowed(tree).bitmap, reader.state.snapshot.size)
    return reader.state.layout.rows(np.flatnonzero(matching))


def _records(sql: Connection, header: Header, ids: list[str]) -> list[Record]:
    stored = rows.by_id(sql, header, ids)
    return rows.records_of([stored[key] for key in ids if key in stored], header.dimension)


class Reading(Handle):
    def get(self, ids: Iterable[str]) -> list[Record]:
        """The records with these ids, in the same order. Unknown ids are left out."""
        return self._replica.view(_records, names("ids", ids))

    def count(self, filter: FilterLike = None) -> int:
        tree = filters.parse(filter)
        if tree is None:
            return self._replica.latest_header().live
        return self._read(lambda reader: reader.allowed(tree).size)

    def records(self, filter: FilterLike = None, *, page_size: int = 1000) -> Iterator[Record]:
        """The records that match now, oldest first, read a page at a time.

        Writing meanwhile is safe. Each record comes once, as it is when its turn comes; one that
        has been deleted by then, or no longer matches, is skipped.
        """
        tree, size = filters.parse(filter), whole_number("page_size", page_size)
        pages = self._pages(size) if tree is None else self._matching_pages(tree, size)
        return (record for page in pages for record in page)

    def _pages(self, size: int) -> Iterator[list[Record]]:
        ids = self._replica.view(rows.all_ids)
        return (self.get(ids[at : at + size]) for at in range(0, len(ids), size))

    def _matching_pages(self, tree: Filter, size: int) -> Iterator[list[Record]]:
        def begin(reader: Reader) -> tuple[list[str], int]:
            numbers = matching_rows(tree, reader).tolist()
            return rows.ids_of(reader.sql, numbers), reader.state.header.next_row

        def page(reader: Reader, keys: list[str]) -> list[Record]:
            stored = rows.by_id(reader.sql, reader.state.header, keys)
            kept = [stored[key] for key in keys if key in stored]
            if rewritten := frozenset(row[1] for row in kept if row[0] >= first_new):
                again = And((Condition(Attribute.ID, "in", rewritten), tree))
                passing = set(matching_rows(again, reader).tolist())
                kept = [row for row in kept if row[0] < first_new or row[0] in passing]
            return rows.records_of(kept, reader.state.header.dimension)

        ids, first_new = self._read(begin)
        starts = range(0, len(ids), size)
        return (self._read(partial(page, keys=ids[at : at + size])) for at in starts)

    def sources(self, owner: str | None = None) -> dict[str, int]:
        """How many chunks each source has; with an `owner`, how many of that owner's."""
        owner = None if owner is None else checked_text("The owner", owner)
        return self._replica.view(rows.sources, owner)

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
        if request.rerank is None:
            return self._read(lambda r: pipeline.retrieve(self._vetted(r, request), request))
        # A reranker is slow, and while a transaction lasts the file's log can only grow.
        candidates = self._read(lambda r: pipeline.ranked(self._vetted(r, request), request))
        return pipeline.finish(request, candidates)

    def search_many(
        self,
        vectors: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
        **options: Unpack[Options],
    ) -> list[list[Hit]]:
        """`search` for each row of a matrix, on a thread pool if the searches are long ones."""
        matrix, tree = as_matrix(vectors, self.config.metric), filters.parse(filter)

        def answer(part: slice) -> list[list[Hit]]:
            return [self.search(vector, k, tree, recall, **options) for vector in matrix[part]]

        if len(matrix) > _PER_THREAD and self._threads_help(matrix[0], k, tree, recall):
            return [hits for part in in_chunks(len(matrix), _PER_THREAD, answer) for hits in part]
        return answer(slice(None))

    def _threads_help(self, query: Array, k: int, tree: FilterLike, recall: float | None) -> bool:
        """Only the kernel runs without the GIL, so it must outweigh fetching the hits."""
        if self._database.in_transaction:  # other threads would wait for it, or see a later commit
            return False
        return self.explain(query, k, tree, recall).candidates >= _LONG_SEARCH * max(k, 10)

    def explain(
        self, vector: ArrayLike, k: int = 10, filter: FilterLike = None, recall: float | None = None
    ) -> Explanation:
        """The plan that a dense search takes, and how many rows reach each stage."""
        request = self._request(vector, k, filter, recall, {})
        return self._read(lambda r: r.state.snapshot.explain(*self._planned(r, request)))

    def candidates_among(
        self,
        ids: Iterable[str],
        vector: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
    ) -> set[str]:
        """Those of the ids that stage 1 of a dense search scores."""
        request = self._request(vector, k, filter, recall, {})
        named = Condition(Attribute.ID, "in", frozenset(names("ids", ids)))

        def trace(reader: Reader) -> set[str]:
            state = reader.state
            slots = state.snapshot.candidates(*self._planned(reader, request))
            slots = slots[unpack(reader.allowed(named).bitmap, state.snapshot.size)[slots]]
            return set(rows.ids_of(reader.sql, state.layout.rows(slots).tolist()))

        return self._read(trace)

    def _planned(
        self, reader: Reader, request: Request
    ) -> tuple[Array, int, Pinned[Plan], Allowed]:
        """A dense request as the arguments of a snapshot's search."""
        assert request.vector is not None
        allowed = self._vetted(reader, request).allowed(request.filter)
        plan = plan_among(reader.state.snapshot, request.vector, request.recall, allowed)
        return request.vector, request.k, plan, allowed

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
        request = Request(query, k, filters.parse(filter), target, **options)
        if query is not None and not self._contract.is_settled:
            self.check_model()  # which calls the model, so not inside the transaction
        return request

    def _vetted(self, reader: Reader, request: Request) -> Reader:
        if request.vector is not None:
            self._contract.check_model(reader.state.header)
            self._contract.check_dimension(
                reader.state.header, request.vector.shape[-1], "the query"
            )
        return reader
