"""One client's handle on a sharded collection: opening it, and reaching its actors."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, Self

import ray

from hei_store.collection import Collection
from hei_store.embedding.contract import Contract, asked_for
from hei_store.embedding.embedder import Embedder, Fingerprint
from hei_store.model.checks import checked_text, names, recall_target, whole_number
from hei_store.model.config import DEFAULT_RECALL, HEIConfig, Metric
from hei_store.model.entries import Entries, Entry
from hei_store.model.errors import InputError, NotFoundError, StorageError
from hei_store.model.records import Record
from hei_store.sharding import calls
from hei_store.sharding.coordinator import SUFFIX, Coordinator
from hei_store.sharding.part import Part
from hei_store.storage.catalog import Header
from hei_store.storage.overview import CollectionInfo

_RemoteCoordinator = ray.remote(Coordinator)


class Client(Collection):
    """It has no file of its own. Of `Collection` it keeps the interface and the checks."""

    _detached = False  # whether it was unpickled, and has yet to find its actors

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
        _check_ray()
        self._folder = _running_folder(name) if path is None else folder_of(path, name)
        self._read_only, self._closed, self._loads = read_only, False, []
        self._attach(count, wanted if create and not read_only else None)
        self.config = self._header.parsed_config()
        self._hold_to(embedder)
        self._contract.check_config(asked_for(config, metric, self.config))

    def _hold_to(self, embedder: Embedder | None) -> None:
        self._contract = Contract(f"Collection {self._folder}", self.config, embedder, self._oldest)

    def _oldest(self) -> list[Record]:
        return [record for part in self._gather(Part.oldest) for record in part]

    def _attach(self, count: int | None, creating: HEIConfig | None) -> None:
        self._coordinator = calls.named(
            _RemoteCoordinator, self._folder + SUFFIX, num_cpus=0, max_task_retries=calls.RETRIES
        )
        try:
            self._shards, self._header = self._call(Coordinator.open, count, creating)
        except NotFoundError:
            ray.kill(self._coordinator)
            raise

    # Copying

    def __getstate__(self) -> dict[str, Any]:
        """Without the actors: a worker loads its arguments before it can join the cluster."""
        kept = "name", "recall", "config", "_folder", "_read_only", "_closed"
        embedder = self._contract.embedder and self._contract.embedder.portable()
        if embedder and embedder.is_absent and self.fingerprint() is None:
            self.check_model()  # against the rows, which takes the model itself
        return {name: getattr(self, name) for name in kept} | {"embedder": embedder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        embedder = state.pop("embedder")
        vars(self).update(state, _loads=[], _detached=True)
        self._hold_to(embedder)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _loads=[])
        twin._hold_to(self._contract.embedder)
        return twin

    # Reaching the shards

    def _check_open(self, writing: bool = False) -> None:
        if self._closed:
            raise StorageError(f"{self._folder} is closed.")
        if writing and self._read_only:
            raise StorageError(f"{self._folder} is open read-only.")
        if self._detached:
            _check_ray()
            self._attach(None, None)
            self._contract.check_config(self._header.parsed_config())
            self._detached = False

    def _ask[T](self, work: Callable[..., T], *arguments: Any) -> T:
        self._check_open()
        return self._call(work, *arguments)

    def _call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        reply = self._coordinator.run.remote(calls.packed(work, *arguments))
        answer: T = calls.results([reply], f"The coordinator of {self._folder}")[0]
        return answer

    def _change[T](self, work: Callable[..., T], *arguments: Any) -> T:
        self._check_open(writing=True)
        return self._ask(work, *arguments)

    def _gather[T](
        self, work: Callable[..., T], *arguments: Any, first_only: bool = False
    ) -> list[T]:
        """Each shard's answer. If they are restarting or moving rows, the coordinator asks them."""
        self._check_open()
        call = calls.packed(work, *arguments)
        try:
            return self._shards.read(call, first_only)
        except StorageError:
            pass
        self._shards, answers = self._ask(Coordinator.read, call, first_only)
        return answers

    def _maintain[T](self, work: Callable[..., T], *arguments: Any) -> list[T]:
        self._gather(Part.header)  # which brings back any shard that has restarted
        return self._shards.maintain(work, *arguments)

    def _index(self) -> None:
        if self._loads or self._read_only:
            return
        try:
            try:
                self._check_open()
                self._shards.maintain(Part.tend)
            except StorageError:
                self._maintain(Part.tend)
        except StorageError as error:  # the write has committed, so it must not look failed
            logging.getLogger("hei_store").warning("The index was not updated: %s", error)

    def _threads_help(self, *_: object) -> bool:
        return True  # a search mostly waits for the shards

    def _is_pinned(self) -> bool:
        """A dimension and a model never change once they are recorded."""
        self._check_open()
        header = self._header
        return header.dimension is not None and bool(header.model or not self._contract.embedder)

    # The handle

    @property
    def path(self) -> Path:
        return Path(self._folder).parent

    @property
    def read_only(self) -> bool:
        return self._read_only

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

    def _latest_header(self) -> Header:
        """The first shard's, with the count of all their records."""
        headers = self._gather(Part.header)
        self._header = headers[0]
        return self._header._replace(live=sum(header.live for header in headers))

    def entries(self, namespace: str) -> Entries:
        return _FirstShardEntries(self, checked_text("The namespace", namespace))

    def namespaces(self) -> list[str]:
        return self._gather(Part.namespaces, first_only=True)[0]

    def fingerprint(self) -> Fingerprint | None:
        return self._gather(Part.fingerprint, first_only=True)[0]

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


class _FirstShardEntries(Entries):
    def __init__(self, collection: Client, namespace: str) -> None:
        self._collection, self._namespace = collection, namespace

    def _read[T](self, work: Callable[..., T], *arguments: Any) -> T:
        asked = self._namespace, work, *arguments
        answer: T = self._collection._gather(Part.in_entries, *asked, first_only=True)[0]
        return answer

    def _write[T](self, work: Callable[..., T], *arguments: Any) -> T:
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


def _check_ray() -> None:
    if not ray.is_initialized():
        raise InputError("A ShardedCollection runs on Ray. Call ray.init() first.")


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", checked_text("A collection's name", name, 60)):
        raise InputError(f"{name!r} cannot name a folder. Use letters, digits, '_', '.' and '-'.")
    return name


def folder_of(path: str | os.PathLike[str], name: str) -> str:
    """A leading `~` is left for each node to expand."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path) or path == ":memory:":
        raise InputError(f"A sharded collection's path must name a folder, not {path!r}.")
    folder = Path(path)
    return str((folder if str(folder).startswith("~") else folder.resolve()) / name)


def _running_folder(name: str) -> str:
    actors = (actor for actor in calls.running() if actor.endswith(f"/{name}{SUFFIX}"))
    found = sorted(actor.removesuffix(SUFFIX) for actor in actors)
    if not found:
        raise NotFoundError(f"No collection named {name!r} is running. Give its folder as path.")
    if len(found) > 1:
        raise InputError(f"{' and '.join(found)} are all named {name!r}. Give the folder as path.")
    return found[0]
