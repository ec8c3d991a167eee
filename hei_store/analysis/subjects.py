"""What is being studied: a matrix, a `HEIIndex` or a `Collection`, behind the same few calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hei_store.collection import Collection
from hei_store.core.index import HEIIndex
from hei_store.core.learning.generation import Generation
from hei_store.model import filters
from hei_store.model.checks import Array, recall_target
from hei_store.model.config import DEFAULT_RECALL, HEIConfig
from hei_store.model.errors import InputError
from hei_store.model.filters import FilterLike

type Data = ArrayLike | HEIIndex | Collection
type Key = Any  # a row number in an index, an id in a collection


class Pool(NamedTuple):
    """The candidates of one search."""

    plan: str
    size: int  # without the query's own row
    has_gold: bool


def sample_rows(rows: int, wanted: int) -> Array:
    """A repeatable choice of up to `wanted` of this many rows, in ascending order."""
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, wanted), replace=False))


class IndexSubject:
    def __init__(self, index: HEIIndex) -> None:
        self._index, self.config, self.recall = index, index.config, DEFAULT_RECALL
        self.size = len(index)

    @property
    def generation(self) -> Generation:
        return self._index.snapshot.generation

    def sample(self, wanted: int) -> tuple[list[Key], Array]:
        rows = sample_rows(self.size, wanted)
        return rows.tolist(), self._index.vectors[rows]

    def search(self, query: Array, k: int, recall: float) -> list[tuple[Key, float]]:
        rows, scores = self._index.search(query, k, recall)
        return list(zip(rows.tolist(), scores.tolist(), strict=True))

    def pool(self, query: Array, k: int, recall: float, gold: Sequence[Key], own: Key) -> Pool:
        rows = self._index.candidates(query, k, recall)
        size = len(rows) - (own is not None and own in rows)
        has_gold = any(row in rows for row in gold)
        return Pool(self._index.explain(query, k, recall).plan, size, has_gold)


class CollectionSubject:
    def __init__(self, collection: Collection, filter: FilterLike) -> None:
        self._collection, self._filter = collection, filters.parse(filter)
        self.config, self.recall = collection.config, collection.recall
        self.size = collection.count(self._filter)

    @property
    def generation(self) -> Generation:
        return self._collection.snapshot().generation

    def sample(self, wanted: int) -> tuple[list[Key], Array]:
        chosen, ids, vectors = set(sample_rows(self.size, wanted).tolist()), [], []
        for row, record in enumerate(self._collection.records(self._filter)):
            if row in chosen:
                ids.append(record.id)
                vectors.append(record.vector.copy())  # a view would keep its whole page alive
        return ids, np.array(vectors)

    def search(self, query: Array, k: int, recall: float) -> list[tuple[Key, float]]:
        hits = self._collection.search(query, k, self._filter, recall)
        return [(hit.id, hit.score) for hit in hits]

    def pool(self, query: Array, k: int, recall: float, gold: Sequence[Key], own: Key) -> Pool:
        search = query, k, self._filter, recall
        explanation = self._collection.explain(*search)
        reached = self._collection.candidates_among(gold if own is None else [*gold, own], *search)
        size = explanation.candidates - (own in reached)
        return Pool(explanation.plan, size, not reached.isdisjoint(gold))


type Subject = IndexSubject | CollectionSubject


def subject_of(data: Data, config: HEIConfig | None = None, filter: FilterLike = None) -> Subject:
    """A matrix is indexed with `config`. An index or a collection has its own."""
    if filter is not None and not isinstance(data, Collection):
        raise InputError("Only a Collection has metadata to filter on. Leave out filter.")
    if not isinstance(data, HEIIndex | Collection):
        data = HEIIndex.build(data, config)
    elif config not in (None, data.config):
        raise InputError("config is for a matrix; an index or a collection is searched as built.")
    subject = IndexSubject(data) if isinstance(data, HEIIndex) else CollectionSubject(data, filter)
    check_enough(subject.size)
    return subject


def check_enough(rows: int) -> None:
    if rows < 2:
        raise InputError(f"At least two rows are needed to measure anything; found {rows}.")


def target_of(subject: Subject, recall: float | None) -> float:
    return subject.recall if recall is None else recall_target(recall)
