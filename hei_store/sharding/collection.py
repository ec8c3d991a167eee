"""`ShardedCollection`: each call fanned out to the shards, and their answers merged."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from itertools import chain
from typing import Any, NoReturn, Unpack

from numpy.typing import ArrayLike

from hei_store.core.bm25 import Statistics
from hei_store.core.snapshot import Explanation
from hei_store.index import words
from hei_store.index.audit import Report
from hei_store.model import filters, metadata, source_keys
from hei_store.model.batches import Batch, check_columns
from hei_store.model.checks import Array, names, whole_number
from hei_store.model.errors import InputError, StorageError
from hei_store.model.filters import Attribute, FilterLike
from hei_store.model.records import Hit, Record
from hei_store.model.request import Options, Request
from hei_store.retrieval import pipeline, ranking
from hei_store.sharding.client import Client, folder_of
from hei_store.sharding.coordinator import Coordinator
from hei_store.sharding.part import Part, for_shards


class ShardedCollection(Client):
    """A `Collection` spread over the Ray cluster that `ray.init` has connected to.

    `path` is a folder on each node's disk. `shards` creates the collection if there is none, and
    otherwise must match. Without a `path`, the handle attaches to the running collection with this
    `name`. The actors outlive their clients, until `stop`.

    A write is all or nothing on each shard, and so for each source, but not across shards; after a
    `StorageError`, repeat it. A shard that is down or missing is a `StorageError` too.
    """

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
        parts = self._gather(Part.ranked, for_shards(request), self._word_statistics(request))
        merged = ranking.merge([part.rankings for part in parts], request)
        windows = {key: window for part in parts for key, window in part.windows.items()}
        return pipeline.finish(request, pipeline.Ranked(merged, windows))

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

    def candidates_among(
        self,
        ids: Iterable[str],
        vector: ArrayLike,
        k: int = 10,
        filter: FilterLike = None,
        recall: float | None = None,
    ) -> set[str]:
        asked = self._request(vector, k, filter, recall, {})
        search = asked.vector, asked.k, asked.filter, asked.recall
        return set(chain(*self._gather(Part.candidates_among, names("ids", ids), *search)))

    def at_one_commit[T](self, work: Callable[[], T]) -> T:
        """Shards share no commit, so this raises a `StorageError` if records change meanwhile."""
        before, result = self.info().version, work()
        if self.info().version != before:
            raise StorageError(f"{self._folder} changed as it was read. Read a backup() instead.")
        return result

    def snapshot(self) -> NoReturn:
        raise InputError("Each shard has its own index. Open one's file as a Collection.")

    # Writing. The inherited methods check a whole batch, and end in `_commit`.

    def _commit(
        self, batch: Batch, matrix: Array, replacing: Sequence[str], owner: str | None
    ) -> None:
        if batch:
            dimension = matrix.shape[1]
            self.check_model()
            if not self._is_pinned():
                self.config.check_fits(dimension, 0)
                model = self._contract.model_to_record(dimension, batch.texts)
                self._header = self._change(Coordinator.pin, dimension, model)
            self._contract.check_model(self._header)
            self._contract.check_dimension(self._header, dimension, "row 0")
        self._change(Coordinator.write, batch, matrix, replacing, owner)
        self._index()

    def update_metadata(
        self, ids: Iterable[str], metadatas: Iterable[Mapping[str, Any]], *, merge: bool = True
    ) -> None:
        checked = check_columns(ids, None, metadatas, None)
        entries = self.entries(source_keys.NAMESPACE)
        source_keys.refuse_moves(entries, lambda: self.get(checked.ids), checked, merge)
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

    def calibration_queries(self) -> Array | None:
        return self._gather(Part.calibration_queries, first_only=True)[0]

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
        self._ask(Coordinator.backup, folder_of(path, self.name))

    def drop(self) -> None:
        """Delete the shards' files, and end the actors."""
        self._change(Coordinator.drop)
        self._end()

    def supersede(self, name: str, version: int) -> NoReturn:
        raise InputError("Sharded collections cannot swap names. Open the new one by its own.")
