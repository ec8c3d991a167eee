"""A sharded collection's backend: each call fanned out to the shards, and their answers merged.

Reads go straight to the shards. Changes go through the coordinator, which makes them one at a time.
"""

import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn, Self

import ray

from hei_store.core.snapshot import Explanation
from hei_store.index import wording
from hei_store.model.changes import Deletion, Update, Write
from hei_store.model.checks import Array, checked_text
from hei_store.model.config import HEIConfig
from hei_store.model.entries import Entry, Wanted
from hei_store.model.errors import InputError, MismatchError, NotFoundError, StorageError
from hei_store.model.filters import Attribute, Field, Filter
from hei_store.model.info import CollectionInfo, Report, Terms
from hei_store.model.records import Hit, Record
from hei_store.model.request import Request
from hei_store.retrieval import pipeline
from hei_store.retrieval.ranking import Rankings
from hei_store.sharding import calls
from hei_store.sharding.coordinator import SUFFIX, Coordinator
from hei_store.sharding.shard_file import PackedRankings, ShardFile, unpacked
from hei_store.sharding.vocabulary import Vocabulary, joint

_RemoteCoordinator = ray.remote(Coordinator)
_USUAL_RECORD = 1500  # bytes beside its vector


class ShardedBackend:
    """See `Backend`. Given a `count` and a `config`, it creates the collection if need be."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        name: str,
        count: int | None,
        config: HEIConfig | None,
        read_only: bool,
    ) -> None:
        self.name, self.read_only, self._closed = _checked_name(name), read_only, False
        _check_ray()
        self._folder = _running_folder(name) if path is None else folder_of(path, name)
        self.path: Path | None = Path(self._folder).parent
        self.label = f"Collection {self._folder}"
        self.bulk_loads: list[None] = []
        self.config, self._vocabulary = self._attach(count, config), Vocabulary()

    def _attach(self, count: int | None, creating: HEIConfig | None) -> HEIConfig:
        self._coordinator = calls.named(
            _RemoteCoordinator, self._folder + SUFFIX, num_cpus=0, max_task_retries=calls.RETRIES
        )
        try:
            self._shards, config, self._terms = self._call(Coordinator.open, count, creating)
        except NotFoundError:
            ray.kill(self._coordinator)
            raise
        return config

    def __getstate__(self) -> dict[str, Any]:
        """Without the actors: a worker loads its arguments before it can join the cluster."""
        fresh = {"bulk_loads": [], "_vocabulary": Vocabulary()}
        return vars(self) | fresh | {"_coordinator": None, "_shards": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), bulk_loads=[])
        return twin

    def close(self) -> None:
        """Give up this handle. The collection keeps running for other clients."""
        self._closed = True

    # Reaching the shards

    def _check_open(self, writing: bool = False) -> None:
        if self._closed:
            raise StorageError(f"{self._folder} is closed.")
        if writing and self.read_only:
            raise StorageError(f"{self._folder} is open read-only.")
        if self._shards is None:  # it was unpickled
            _check_ray()
            if self._attach(None, None) != self.config:
                self.close()
                raise MismatchError(f"{self.label} now has another configuration. Open it again.")

    def _call[T](self, work: Callable[..., T], *arguments: Any) -> T:
        reply = self._coordinator.run.remote(calls.packed(work, *arguments))
        answer: T = calls.results([reply], f"The coordinator of {self._folder}")[0]
        return answer

    def _change[T](self, work: Callable[..., T], *arguments: Any) -> T:
        self._check_open(writing=True)
        return self._call(work, *arguments)

    def _gather[T](
        self, work: Callable[..., T], *arguments: Any, first_only: bool = False, size: int = 0
    ) -> list[T]:
        """Each shard's answer. If they are restarting or moving rows, the coordinator asks them."""
        self._check_open()
        call = calls.packed(work, *arguments)
        try:
            return self._shards.read(call, first_only, size)
        except StorageError:
            pass
        self._shards, answers = self._call(Coordinator.read, call, first_only)
        return answers

    def _maintain[T](
        self, work: Callable[..., T], *arguments: Any, writing: bool = True
    ) -> list[T]:
        self._check_open(writing)
        self._gather(ShardFile.terms)  # which brings back any shard that has restarted
        return self._shards.maintain(work, *arguments)

    # Reading

    def shard_count(self) -> int:
        return len(self._gather(ShardFile.terms))

    def info(self) -> CollectionInfo:
        parts = self._gather(ShardFile.info)
        totals: dict[str, Any] = {
            field: sum(getattr(part, field) for part in parts)
            for field in ("count", "version", "unsealed", "deleted")
        }
        return replace(parts[0], **totals)

    def terms(self) -> Terms:
        parts = self._gather(ShardFile.terms)
        self._terms = parts[0]._replace(has_rows=any(part.has_rows for part in parts))
        return self._terms

    def count(self, tree: Filter | None) -> int:
        return sum(self._gather(ShardFile.count, tree))

    def sources(self, owner: str | None) -> dict[str, int]:
        return dict(sorted(_joined(self._gather(ShardFile.sources, owner)).items()))

    def at_one_commit[T](self, work: Callable[[], T]) -> T:
        """Shards share no commit, so this raises a `StorageError` if records change meanwhile."""
        before, result = self.info().version, work()
        if self.info().version != before:
            raise StorageError(f"{self._folder} changed as it was read. Read a backup() instead.")
        return result

    def oldest(self) -> list[Record]:
        return list(chain(*self._gather(ShardFile.oldest)))

    def listing(self, tree: Filter | None, part: slice) -> dict[str, int]:
        listed = _joined(self._gather(ShardFile.listing, tree, slice(part.stop)))
        return dict([*listed.items()][part])

    def facets(self, field: Field, tree: Filter | None) -> list[tuple[Any, int]]:
        return list(chain(*self._gather(ShardFile.facets, field, tree)))

    def get(self, stamps: Mapping[str, int], tree: Filter | None) -> dict[str, Record]:
        return _joined(self._gather(ShardFile.get, stamps, tree))

    def search(self, request: Request) -> list[Hit]:
        return self.search_many([request])[0]

    def search_many(self, requests: list[Request]) -> list[list[Hit]]:
        request = requests[0]
        if request.mode == "maxsim" and set(Attribute).isdisjoint(request.group_by):
            raise InputError(
                "A maxsim search needs each document on one shard. Make the documents the"
                " records' sources, and leave group_by out."
            )
        answers = self._rankings(requests)
        return [
            pipeline.finish(asked, Rankings.merged([*map(unpacked, parts)], asked))
            for asked, *parts in zip(requests, *answers, strict=True)
        ]

    def _rankings(self, requests: list[Request]) -> list[list[PackedRankings]]:
        """Each shard's, with keywords weighed by the statistics of all shards together."""
        request = requests[0]
        rows = request.offset + request.pool
        if request.mode == "hybrid":  # a few more are usually in both rankings
            rows = 2 * (max(rows, request.depth) if request.group_by else rows) + 5
        size = len(requests) * rows * (4 * (self._terms.dimension or 0) + _USUAL_RECORD)
        if request.rerank is not None:  # it stays with its caller
            requests = [replace(asked, rerank=None) for asked in requests]
        if request.text is None or request.mode not in ("keyword", "hybrid"):
            return self._gather(ShardFile.rankings, requests, None, size=size)
        keys, answers = wording.question_keys(request.text, self.config.language), ()
        if guess := self._vocabulary.guess(keys, partial(self._gather, ShardFile.vocabulary)):
            both = self._gather(ShardFile.rankings_and_statistics, requests, guess, keys, size=size)
            answers, counted = zip(*both, strict=True)
        else:
            counted = tuple(self._gather(ShardFile.word_statistics, keys))
        if self._vocabulary.confirm(guess, known := joint(counted)):
            return list(answers)
        return self._gather(ShardFile.rankings, requests, known, size=size)

    def search_ids(self, request: Request) -> list[tuple[str, float]]:
        found = chain(*self._gather(ShardFile.search_ids, request))
        return sorted(found, key=lambda pair: -pair[1])[: request.k]

    def explain(self, request: Request) -> Explanation:
        """The shards' plans, and their rows at each stage added up."""
        plans, *stages = zip(*map(astuple, self._gather(ShardFile.explain, request)), strict=True)
        return Explanation(", ".join(dict.fromkeys(plans)), *map(sum, stages))

    def candidates_among(self, ids: list[str], request: Request) -> set[str]:
        return set(chain(*self._gather(ShardFile.candidates_among, ids, request)))

    def snapshot(self) -> NoReturn:
        raise InputError("Each shard has its own index. Open one's file as a Collection.")

    def threads_help(self, request: Request) -> bool:
        return True  # a search mostly waits for the shards

    # Writing

    def write(self, change: Write, seen: Terms | None) -> bool:
        self._check_open(writing=True)
        if change.batch:
            dimension = change.matrix.shape[1]
            if self._terms.dimension is None or (change.model and not self._terms.model):
                self.config.check_fits(dimension, 0)
                self._terms = self._change(Coordinator.settle, dimension, change.model)
            if seen and self._terms.model not in (None, seen.model, change.model):
                return False
            self._terms.check_dimension(self.label, dimension, "row 0")
        self._change(Coordinator.write, change._replace(model=None))
        self.tend(len(change.batch))
        return True

    def update(self, change: Update) -> None:
        self._change(Coordinator.update, change)
        self.tend(len(change.batch))

    def delete(self, change: Deletion) -> int:
        counts = self._change(Coordinator.on_all, ShardFile.delete, change)
        self.tend(sum(counts))
        return sum(counts)

    def clear(self) -> None:
        self._change(Coordinator.clear)

    def tend(self, rows: int | None = None) -> None:
        if self.bulk_loads or self.read_only:
            return
        try:
            try:
                self._check_open()
                self._shards.maintain(ShardFile.tend, rows)
            except StorageError:
                self._maintain(ShardFile.tend, rows)
        except StorageError as error:  # the write has committed, so it must not look failed
            logging.getLogger("hei_store").warning("The index was not updated: %s", error)

    # The first shard keeps the entries.

    def namespaces(self) -> list[str]:
        return self._gather(ShardFile.namespaces, first_only=True)[0]

    def entries(self, namespace: str, wanted: Wanted) -> list[Entry]:
        return self._gather(ShardFile.entries, namespace, wanted, first_only=True)[0]

    def change_entries(self, namespace: str, put: list[Entry], delete: list[str]) -> int:
        asked = ShardFile.change_entries, namespace, put, delete
        deleted: int = self._change(Coordinator.on_first, *asked)
        return deleted

    # Looking after the shards

    def calibrate(self, queries: Array) -> None:
        self._maintain(ShardFile.calibrate, queries)

    def calibration_queries(self) -> Array | None:
        return self._gather(ShardFile.calibration_queries, first_only=True)[0]

    def compact(self) -> None:
        self._maintain(ShardFile.compact)

    def check(self, repair: bool) -> Report:
        reports = list(enumerate(self._maintain(ShardFile.check, repair, writing=repair)))
        return Report(
            tuple(f"Shard {i}: {text}" for i, report in reports for text in report.problems),
            tuple(f"Shard {i}: {text}" for i, report in reports for text in report.repaired),
        )

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy each shard into this folder on its own node, all as of one moment. Writes wait."""
        self._check_open()
        self._call(Coordinator.backup, folder_of(path, self.name))

    def supersede(self, name: str, version: int) -> NoReturn:
        raise InputError("Sharded collections cannot swap names. Open the new one by its own.")

    def reshard(self, count: int) -> None:
        self._change(Coordinator.reshard, count)

    def drop(self) -> None:
        self._end(Coordinator.drop)

    def stop(self) -> None:
        self._end(Coordinator.stop)

    def _end(self, work: Callable[[Coordinator], None]) -> None:
        self._change(work)
        ray.kill(self._coordinator)
        self.close()


def _joined[V](parts: Iterable[dict[str, V]]) -> dict[str, V]:
    return {key: value for part in parts for key, value in part.items()}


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
