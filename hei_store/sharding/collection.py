"""`ShardedCollection`: one client's handle. It checks arguments, fans out and merges."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, NoReturn, TypeVar, Unpack

import ray
from numpy.typing import ArrayLike

from hei_store import filters, metadata
from hei_store.collection import Collection
from hei_store.contract import Contract, asked_for
from hei_store.core.arrays import Array
from hei_store.core.bm25 import Statistics
from hei_store.core.config import DEFAULT_RECALL, HEIConfig, Metric, recall_target, whole_number
from hei_store.core.snapshot import Explanation
from hei_store.errors import InputError, NotFoundError, StorageError
from hei_store.filters import Attribute, FilterLike
from hei_store.indexing import words
from hei_store.indexing.audit import Report
from hei_store.model import Embedder
from hei_store.overview import CollectionInfo
from hei_store.records import Fields, Hit, Record, check_columns, checked_text, names
from hei_store.retrieval import pipeline, ranking
from hei_store.retrieval.request import Options, Request
from hei_store.sharding import calls
from hei_store.sharding.coordinator import Coordinator
from hei_store.sharding.part import Part, for_shards
from hei_store.storage.catalog import Header
from hei_store.storage.entries import Entries, Entry

T = TypeVar("T")
_COORDINATOR = "coordinator"
_RemoteCoordinator = ray.remote(Coordinator)


class ShardedCollection(Collection):
    """A `Collection` spread over the Ray cluster that `ray.init` has connected to.

    `path` is a folder, on each node's own disk or on a shared one. `shards` creates the collection
    if there is none, and otherwise must match. Without a `path`, the handle attaches to the running
    collection with this `name`. The actors outlive their clients, until `stop`.

    A write is all or nothing on each shard, and so for each source, but not across shards; after a
    `StorageError`, repeat it. A shard that is down or missing is a `StorageError` too.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        name: str = "default",
        *,
        shards: int | None = None,
        metric: Metric | None = None,
        config: HEIConfig | None = None,
        recall: float = DEFAULT_RECALL,
        embedder: Embedder | None = None,
        read_only: bool = False,
        create: bool = True,
    ) -> None:
        self.name, self.recall = _checked_name(name), recall_target(recall)
        count = None if shards is None else whole_number("shards", shards)
        wanted = asked_for(config, metric, HEIConfig())
        if not ray.is_initialized():
            raise InputError("A ShardedCollection runs on Ray. Call ray.init() first.")
        self._folder = _running_folder(name) if path is None else _folder_of(path, name)
        self._read_only, self._closed, self._loads = read_only, False, []
        self._has_model = embedder is not None
        self._coordinator = calls.named(
            _RemoteCoordinator,
            f"{self._folder}/{_COORDINATOR}",
            num_cpus=0,
            max_task_retries=calls.RETRIES,
        )
        try:
            creating = wanted if create and not read_only else None
            self._shards, self._header = self._ask(Coordinator.open, count, creating)
        except NotFoundError:
            ray.kill(self._coordinator)
            raise
        self.config = self._header.parsed_config()
        self._contract = Contract(f"Collection {self._folder}", self.config, embedder)
        self._contract.check_config(asked_for(config, metric, self.config))
        self._contract.check_model(self._header)

    # Reaching the shards

    def _check_open(self, writing: bool = False) -> None:
        if self._closed:
            raise StorageError(f"{self._folder} is closed.")
        if writing and self._read_only:
            raise StorageError(f"{self._folder} is open read-only.")

    def _ask(self, work: Callable[..., T], *arguments: Any) -> T:
        self._check_open()
        reply = self._coordinator.run.remote(calls.packed(work, *arguments))
        answer: T = calls.results([reply], f"The coordinator of {self._folder}")[0]
        return answer

    def _change(self, work: Callable[..., T], *arguments: Any) -> T:
        self._check_open(writing=True)
        return self._ask(work, *arguments)

    def _gather(self, work: Callable[..., T], *arguments: Any, first_only: bool = False) -> list[T]:
        """Each shard's answer. If they are restarting or moving rows, the coordinator asks them."""
        self._check_open()
        call = calls.packed(work, *arguments)
        try:
            return self._shards.read(call, first_only)
        except StorageError:
            pass
        self._shards, answers = self._ask(Coordinator.read, call, first_only)
        return answers

    def _maintain(self, work: Callable[..., T], *arguments: Any) -> list[T]:
        self._gather(Part.header)  # which brings back any shard that has restarted
        return self._shards.maintain(work, *arguments)

    def _index(self) -> None:
        if self._loads or self._read_only:
            return
        try:
            try:
                self._shards.maintain(Part.tend)
            except StorageError:
                self._maintain(Part.tend)
        except StorageError as error:  # the write has committed, so it must not look failed
            logging.getLogger("hei_store").warning("The index was not updated: %s", error)

    def _is_pinned(self) -> bool:
        """A dimension and a model never change once they are recorded."""
        header = self._header
        return header.dimension is not None and (header.model is not None or not self._has_model)

    # The handle

    @property
    def path(self) -> Path:
        return Path(self._folder).parent

    @property
    def shards(self) -> int:
        return len(self._gather(Part.header))

    def info(self) -> CollectionInfo:
        parts = self._gather(Part.info)
        totals: dict[str, Any] = {
            field: sum(getattr(part, field) for part in parts)
            for field in ("count", "version", "unsealed", "deleted")
        }
        return replace(parts[0], **totals)

    def use_model(self, embedder: Embedder) -> None:
        contract = self._contract.for_model(embedder)
        contract.check_model(self._latest_header())
        self._contract, self._has_model = contract, True

    def _latest_header(self) -> Header:
        (self._header,) = self._gather(Part.header, first_only=True)
        return self._header

    def entries(self, namespace: str) -> Entries:
        return _FirstShardEntries(self, checked_text("The namespace", namespace))

    def namespaces(self) -> list[str]:
        return self._gather(Part.namespaces, first_only=True)[0]

    def close(self) -> None:
        """Give up this handle. The collection keeps running for other clients."""
        self._closed = True

    def stop(self) -> None:
        """Close the files and end the actors, for every client. Opening starts them again."""
        self._change(Coordinator.stop)
        self._end()

    def _end(self) -> None:
        ray.kill(self._coordinator)
        self.close()

    def __repr__(self) -> str:
        return f"ShardedCollection({str(self.path)!r}, name={self.name!r})"

    # Reading

    def get(self, ids: Iterable[str]) -> list[Record]:
        return self._matching(names("ids", ids), None)

    def _matching(self, ids: list[str], tree: filters.Filter | None) -> list[Record]:
        found = {record.id: record for record in chain(*self._gather(Part.matching, ids, tree))}
        return [found[key] for key in ids if key in found]

    def count(self, filter: FilterLike = None) -> int:
        return sum(self._gather(Part.count, filters.parse(filter)))

    def records(self, filter: FilterLike = None, *, page_size: int = 1000) -> Iterator[Record]:
        """As `Collection.records`, but shard by shard, and oldest first within each."""
        tree, size = filters.parse(filter), whole_number("page_size", page_size)
        ids = list(chain(*self._gather(Part.ids, tree)))
        pages = (self._matching(ids[at : at + size], tree) for at in range(0, len(ids), size))
        return chain.from_iterable(pages)

    def sources(self, owner: str | None = None) -> dict[str, int]:
        return dict(sorted(chain(*(part.items() for part in self._gather(Part.sources, owner)))))

    def search(
        self,
        vector: ArrayLike | None = None,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
        **options: Unpack[Options],
    ) -> list[Hit]:
        """As `Collection.search`. Equal scores come shard by shard, oldest first within each."""
        request = self._request(vector, k, filter, recall, options)
        if request.mode == "maxsim" and not isinstance(request.grouped_by, Attribute):
            raise InputError(
                "A maxsim search needs each document on one shard. Make the documents the"
                " records' sources, and leave group_by out."
            )
        if request.vector is not None and self._has_model:
            self._contract.check_model(self._header if self._is_pinned() else self._latest_header())
        parts = self._gather(Part.ranked, for_shards(request), self._word_statistics(request))
        merged = ranking.merge([part.rankings for part in parts], request)
        hits = [found.hit() for found in pipeline.choose(request, merged)]
        windows = {key: window for part in parts for key, window in part.windows.items()}
        for hit in hits:
            hit.window = windows.get(hit.id, ())
        return hits

    def _word_statistics(self, request: Request) -> Statistics | None:
        if request.text is None or request.mode not in ("keyword", "hybrid"):
            return None
        parts = self._gather(Part.word_statistics, words.question_keys(request.text))
        return Statistics(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]

    def explain(
        self, vector: ArrayLike, k: int = 10, filter: FilterLike = None, recall: float | None = None
    ) -> Explanation:
        """The shards' plans, and their rows at each stage added up."""
        asked = self._request(vector, k, filter, recall, {})
        parts = self._gather(Part.explain, asked.vector, asked.k, asked.filter, asked.recall)
        plans, *stages = zip(*map(astuple, parts), strict=True)
        return Explanation(", ".join(dict.fromkeys(plans)), *map(sum, stages))

    def snapshot(self) -> NoReturn:
        raise InputError("Each shard has its own index. Open one's file as a Collection.")

    # Writing. The inherited methods check a whole batch, and end in `_commit`.

    def _commit(
        self, batch: list[Fields], matrix: Array, replacing: Sequence[str], owner: str | None
    ) -> None:
        if batch:
            dimension = matrix.shape[1]
            if not self._is_pinned():
                self.config.check_fits(dimension, 0)
                model = self._contract.model_to_record(dimension)
                self._header = self._change(Coordinator.pin, dimension, model)
            self._contract.check_model(self._header)
            self._contract.check_dimension(self._header, dimension, "row 0")
        self._change(Coordinator.write, batch, matrix, replacing, owner)
        self._index()

    def update_metadata(
        self, ids: Iterable[str], metadatas: Iterable[Mapping[str, Any]], *, merge: bool = True
    ) -> None:
        checked = check_columns(ids, None, metadatas, None)
        changes = [(change.id, metadata.loads(change.metadata)) for change in checked]
        self._change(Coordinator.update_metadata, changes, merge)
        self._index()

    def delete(
        self,
        ids: Iterable[str] | None = None,
        *,
        filter: FilterLike = None,
        sources: Iterable[str] | None = None,
    ) -> int:
        keys = None if ids is None else names("ids", ids)
        origins = None if sources is None else names("sources", sources)
        counts = self._change(Coordinator.on_all, Part.remove, keys, filters.parse(filter), origins)
        self._index()
        return sum(counts)

    def clear(self) -> None:
        self._change(Coordinator.clear)

    @contextmanager
    def bulk(self) -> Iterator[None]:
        self._loads.append(None)
        try:
            yield
        finally:
            self._loads.pop()
        self._index()

    # Care

    def reshard(self, shards: int) -> None:
        """Copy everything to this many new shards, on the nodes that are live now, then switch.

        Reads go on meanwhile, and writes wait. If it is interrupted, the old shards remain.
        """
        self._change(Coordinator.reshard, whole_number("shards", shards))

    def calibrate(self, queries: ArrayLike) -> None:
        self._check_open(writing=True)
        self._maintain(Part.calibrate, queries)

    def compact(self) -> None:
        self._check_open(writing=True)
        self._maintain(Part.compact)

    def check(self, repair: bool = False) -> Report:
        self._check_open(writing=repair)
        reports = list(enumerate(self._maintain(Part.check, repair)))
        return Report(
            tuple(f"Shard {i}: {text}" for i, report in reports for text in report.problems),
            tuple(f"Shard {i}: {text}" for i, report in reports for text in report.repaired),
        )

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy each shard into this folder on its own node, all as of one moment. Writes wait."""
        self._ask(Coordinator.backup, _folder_of(path, self.name))

    def drop(self) -> None:
        """Delete the shards' files, and end the actors."""
        self._change(Coordinator.drop)
        self._end()

    def supersede(self, name: str, version: int) -> NoReturn:
        raise InputError("Sharded collections cannot swap names. Open the new one by its own.")


class _FirstShardEntries(Entries):
    def __init__(self, collection: ShardedCollection, namespace: str) -> None:
        self._collection, self._namespace = collection, namespace

    def _read(self, work: Callable[..., T], *arguments: Any) -> T:
        asked = self._namespace, work, *arguments
        answer: T = self._collection._gather(Part.in_entries, *asked, first_only=True)[0]
        return answer

    def _write(self, work: Callable[..., T], *arguments: Any) -> T:
        asked = self._namespace, work, *arguments
        answer: T = self._collection._change(Coordinator.on_first, Part.in_entries, *asked)
        return answer

    def put(self, entries: Iterable[Entry]) -> None:
        self._write(Entries.put, list(entries))

    def get(self, keys: Sequence[str]) -> dict[str, Entry]:
        return self._read(Entries.get, names("keys", keys))

    def find(
        self,
        labels: Sequence[str] | None = None,
        after: float = -inf,
        before: float = inf,
        limit: int | None = None,
    ) -> list[Entry]:
        return self._read(Entries.find, labels, after, before, limit)

    def delete(self, keys: Sequence[str]) -> int:
        return self._write(Entries.delete, names("keys", keys))


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", checked_text("A collection's name", name, 60)):
        raise InputError(f"{name!r} cannot name a folder. Use letters, digits, '_', '.' and '-'.")
    return name


def _folder_of(path: str | os.PathLike[str], name: str) -> str:
    """A leading `~` is left for each node to expand."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path) or path == ":memory:":
        raise InputError(f"A sharded collection's path must name a folder, not {path!r}.")
    folder = Path(path)
    return str((folder if str(folder).startswith("~") else folder.resolve()) / name)


def _running_folder(name: str) -> str:
    suffix = f"/{name}/{_COORDINATOR}"
    found = sorted(actor.rpartition("/")[0] for actor in calls.running() if actor.endswith(suffix))
    if not found:
        raise NotFoundError(f"No collection named {name!r} is running. Give its folder as path.")
    if len(found) > 1:
        raise InputError(f"{' and '.join(found)} are all named {name!r}. Give the folder as path.")
    return found[0]
