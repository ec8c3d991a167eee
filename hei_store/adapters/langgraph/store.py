"""`HEIStore`: a collection behind LangGraph's store interface."""

import asyncio
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from hei_store.adapters import common
from hei_store.adapters.common import Location, Settings, closed_on_error, threaded
from hei_store.adapters.langchain.handle import Handle
from hei_store.adapters.langgraph import expiry, items
from hei_store.adapters.langgraph.filters import Selection
from hei_store.adapters.langgraph.index import Index, checked_settings
from hei_store.adapters.langgraph.reading import Reader, live_entry
from hei_store.adapters.langgraph.writing import Puts, seconds_of
from hei_store.collection import Collection
from hei_store.embedding.vectors import floats_of
from hei_store.model.checks import one_of, whole_number
from hei_store.model.config import DEFAULT_RECALL, Precision
from hei_store.model.entries import MEMORY, Entry
from hei_store.model.errors import InputError
from hei_store.model.plain import mended

_MANY_EXPIRED = 256  # a search that passes over so many sweeps, so that the next need not
_LARGEST = 2**40  # an offset or a limit beyond this is as good as this


class _Search(NamedTuple):
    """A checked `SearchOp`."""

    selection: Selection
    query: str | None  # None unless it is to be embedded
    offset: int
    limit: int
    refresh_ttl: bool


type _Step = GetOp | _Search | ListNamespacesOp | PutOp


class HEIStore(BaseStore, Handle):
    """A LangGraph store in one file, or in memory if there is no `path`.

    `index` and `ttl` are LangGraph's. Without an `index` nothing is embedded, and a search ignores
    its query. The file records the model, and another is a `MismatchError`; `check_model=False`
    skips that. The other arguments are `Collection`'s, and `store.collection` is that collection.
    `path` may also be a collection that is already open, which then stays its owner's to close.

    The reads of a batch see none of its puts, which are then written together or not at all.
    """

    supports_ttl = True
    _sweeper: expiry.Sweeper | None = None

    def __init__(
        self,
        path: Location = None,
        collection: str = MEMORY,
        *,
        index: IndexConfig | None = None,
        ttl: TTLConfig | None = None,
        check_model: bool = True,
        recall: float = DEFAULT_RECALL,
        precision: Precision | None = None,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        self.index_config, self.ttl_config = index or None, ttl
        self._index = Index(index) if index else None
        self.embeddings = self._index and self._index.embeddings
        times = checked_settings("ttl", {} if ttl is None else ttl, TTLConfig)
        for name in ("default_ttl", "sweep_interval_minutes"):
            if times.get(name) is not None:
                seconds_of(name, times[name])
        self._checks_model = check_model and path is not None
        embedder = self._index.embedder if self._index and self._checks_model else None
        name = "default" if isinstance(path, Collection) and collection == MEMORY else collection
        settings = Settings(recall=recall, precision=precision, read_only=read_only, create=create)
        opened = common.open_collection(path, name, embedder, settings, "index")
        self.collection, self._owns_collection = opened
        if times.get("sweep_interval_minutes") and not self.collection.read_only:
            with closed_on_error(self):
                self.start_ttl_sweeper()

    def get(
        self, namespace: tuple[str, ...], key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """Going through `batch` would take half as long again."""
        _check_namespace(GetOp(namespace, key))
        now = time.time()
        if (entry := live_entry(self.collection, items.key_of(namespace, str(key)), now)) is None:
            return None
        if entry.stamp < items.NEVER:
            by_default = (self.ttl_config or {}).get("refresh_on_read", True)
            if by_default if refresh_ttl is None else refresh_ttl:
                expiry.renew(self.collection, [entry], now)
        return items.item_of(Item, entry)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        steps, queries, puts = self._checked(ops)
        model: Any = self.embeddings
        results = self._read(steps, {query: model.embed_query(query) for query in queries})
        if puts:
            puts.job().run(lambda texts: model.embed_documents(texts))
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Awaits the model, and does the rest on a thread."""
        ops = list(ops)
        if self._index is None or not any(isinstance(op, PutOp | SearchOp) for op in ops):
            return await asyncio.to_thread(self.batch, ops)
        steps, queries, puts = await asyncio.to_thread(self._checked, ops)
        if self._checks_model:
            await self._index.check_async_function(self.collection)
        model = self._index.embeddings
        vectors = await asyncio.gather(*map(model.aembed_query, queries))
        results = await asyncio.to_thread(
            self._read, steps, dict(zip(queries, vectors, strict=True))
        )
        if puts:
            job = await asyncio.to_thread(puts.job)
            await job.arun(model.aembed_documents)
        return results

    def _checked(self, ops: Iterable[Op]) -> tuple[list[_Step], set[str], Puts | None]:
        """The steps, the queries to embed, and the write."""
        steps, queries, puts = list[_Step](), set[str](), []
        for op in ops:
            steps.append(step := self._step(op))
            if isinstance(step, PutOp):
                puts.append(step)
            elif isinstance(step, _Search) and step.query:
                queries.add(step.query)
        if not puts:
            return steps, queries, None
        embedded = (self._index.fields, self._index.dimension) if self._index else (None, None)
        return steps, queries, Puts(self.collection, puts, *embedded)

    def _step(self, op: Op) -> _Step:
        if not isinstance(op, (GetOp, PutOp, SearchOp, ListNamespacesOp)):
            raise InputError(f"A batch takes LangGraph's operations, not {type(op).__name__}.")
        _check_namespace(op)
        if isinstance(op, (GetOp, PutOp)):
            return op
        offset = min(whole_number("offset", op.offset, 0), _LARGEST)
        limit = min(whole_number("limit", op.limit, 0), _LARGEST)
        if isinstance(op, ListNamespacesOp):
            for condition in op.match_conditions or ():
                one_of("match_type", condition.match_type, ("prefix", "suffix"))
            depth = None if op.max_depth is None else whole_number("max_depth", op.max_depth, 0)
            return ListNamespacesOp(op.match_conditions, depth, limit, offset)
        if not isinstance(op.query, str | None):
            raise InputError(f"query must be a string, not {type(op.query).__name__}.")
        query = mended(op.query) if op.query and limit and self._index else None
        selection = Selection(tuple(op.namespace_prefix), op.filter)
        return _Search(selection, query, offset, limit, op.refresh_ttl)

    def _read(self, steps: list[_Step], vectors: dict[str, Any]) -> list[Result]:
        reader, results, seen = Reader(self.collection), list[Result](), list[Entry]()
        for step in steps:
            if isinstance(step, GetOp):
                entry = live_entry(
                    self.collection, items.key_of(step.namespace, step.key), reader.now
                )
                results.append(entry and items.item_of(Item, entry))
                if entry and step.refresh_ttl:
                    seen.append(entry)
            elif isinstance(step, _Search):
                vector = step.query and floats_of(vectors[step.query], "The query")
                found = reader.search(step.selection, vector, step.offset, step.limit)
                results.append([item for _, item in found])
                seen += (entry for entry, _ in found if step.refresh_ttl)
            else:
                results.append(None if isinstance(step, PutOp) else reader.namespaces(step))
        expiry.renew(self.collection, seen, reader.now)
        if reader.expired >= _MANY_EXPIRED and not self.collection.read_only:
            self.sweep_ttl()
        return results

    def sweep_ttl(self) -> int:
        """Delete the items that have expired, with their vectors. Return how many there were."""
        common.check_writable(self.collection)
        return expiry.sweep(self.collection)

    asweep_ttl = threaded(sweep_ttl)

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> None:
        """Sweep on a thread until the store closes: as often as `ttl` says, or every 5 minutes."""
        common.check_writable(self.collection)
        minutes = sweep_interval_minutes
        if minutes is None:
            minutes = (self.ttl_config or {}).get("sweep_interval_minutes") or 5
        seconds = seconds_of("sweep_interval_minutes", minutes)
        self.stop_ttl_sweeper()
        self._sweeper = expiry.Sweeper(self.collection, seconds)
        weakref.finalize(self, self._sweeper.stopping.set)

    def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        """Return whether the thread has ended."""
        return self._sweeper is None or self._sweeper.stop(timeout)

    def close(self) -> None:
        self.stop_ttl_sweeper()
        super().close()

    def __copy__(self) -> Self:
        """The sweeping stays with the original."""
        twin = super().__copy__()
        twin._sweeper = None
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sweeper": None}


def _check_namespace(op: Op) -> None:
    if isinstance(op[0], str):  # which would pass for a label for each of its letters
        raise InputError(f"A namespace must be a tuple, such as ({op[0]!r},).")
    validate_op_namespace(op)
