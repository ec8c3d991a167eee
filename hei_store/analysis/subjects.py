"""What is being studied: a matrix, a `HEIIndex` or a `Collection`, behind the same few calls."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hei_store.collection import Collection
from hei_store.core.index import HEIIndex
from hei_store.model import filters
from hei_store.model.checks import Array
from hei_store.model.config import DEFAULT_RECALL, HEIConfig
from hei_store.model.errors import InputError
from hei_store.model.filters import FilterLike

type Data = ArrayLike | HEIIndex | Collection
type Key = Any  # a row number in an index, an id in a collection
type Ranking = list[tuple[Key, float]]


def sample_rows(rows: int, wanted: int) -> Array:
    """A repeatable choice of up to `wanted` of this many rows, in ascending order."""
    return np.sort(np.random.default_rng(0).choice(rows, min(rows, wanted), replace=False))


class IndexSubject:
    recall = DEFAULT_RECALL

    def __init__(self, index: HEIIndex) -> None:
        self._index, self.config, self.size = index, index.config, len(index)
        self.explain = index.explain

    def sample(self, wanted: int) -> tuple[list[Key], Array]:
        rows = sample_rows(self.size, wanted)
        return rows.tolist(), self._index.vectors[rows]

    def search(self, query: Array, k: int, recall: float) -> Ranking:
        rows, scores = self._index.search(query, k, recall)
        return list(zip(rows.tolist(), scores.tolist(), strict=True))

    def candidates_among(self, keys: list[Key], query: Array, k: int, recall: float) -> set[Key]:
        rows = self._index.candidates(query, k, recall)
        return {key for key in keys if key in rows}


class CollectionSubject:
    def __init__(self, collection: Collection, filter: FilterLike) -> None:
        self._collection, self._filter = collection, filters.parse(filter)
        self.config, self.recall = collection.config, collection.recall
        self.size = collection.count(self._filter)
        self.explain = partial(collection.explain, filter=self._filter)
        self.candidates_among = partial(collection.candidates_among, filter=self._filter)

    def sample(self, wanted: int) -> tuple[list[Key], Array]:
        chosen, ids, vectors = set(sample_rows(self.size, wanted).tolist()), [], []
        for row, record in enumerate(self._collection.records(self._filter)):
            if row in chosen:
                ids.append(record.id)
                vectors.append(record.vector.copy())  # a view would keep its whole page alive
        return ids, np.array(vectors)

    def search(self, query: Array, k: int, recall: float) -> Ranking:
        hits = self._collection.search(query, k, self._filter, recall)
        return [(hit.id, hit.score) for hit in hits]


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
