"""Giving records their vectors, without paying the model twice for one text."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hei_store.collection import Collection
from hei_store.embedding.embedder import BATCH as BATCH
from hei_store.embedding.embedder import Embedder
from hei_store.embedding.job import Job
from hei_store.embedding.passages import key_of
from hei_store.model.checks import Array
from hei_store.model.records import Record

NO_VECTOR = np.empty(0, np.float32)
type PassageOf = Callable[[Record], str | None]  # the text that a record's vector stands for


@contextmanager
def embedded(
    collection: Collection, embedder: Embedder, passages: Sequence[str]
) -> Iterator[tuple[dict[str, Array], int]]:
    """Each passage's vector, to write within the block, and how many went to the model."""
    distinct = list(dict.fromkeys(passages))
    with Job(collection, distinct, embedder.batch_size, progress=False) as job:
        job.run(embedder.passages)
        yield dict(zip(distinct, job.vectors(), strict=True)), job.embedded


class KnownVectors:
    """Finds the stored vector of a passage, after one scan of the collection.

    It keeps only the ids of most rows. The vectors of sources about to be `replaced` are held in
    memory, so that text which has moved from one to another is still known when its turn comes.
    """

    def __init__(
        self, collection: Collection, passage: PassageOf, replaced: Container[str | None]
    ) -> None:
        self._collection, self._passage_of = collection, passage
        self._ids: dict[bytes, str] = {}
        self._held: dict[bytes, Array] = {}
        for record in collection.records():
            if (text := passage(record)) is None:
                continue
            if record.source in replaced:
                self._held[key_of(text)] = record.vector.copy()
            else:
                self._ids[key_of(text)] = record.id

    def find(self, passages: Sequence[str]) -> dict[str, Array]:
        keys = {passage: key_of(passage) for passage in passages}
        found = {passage: self._held[key] for passage, key in keys.items() if key in self._held}
        ids = [self._ids[key] for key in keys.values() if key in self._ids]
        for record in self._collection.get(ids):
            passage = self._passage_of(record)
            if passage is not None and passage in keys:  # or another writer has changed the row
                found[passage] = record.vector
        return found

    def written(self, passage: str, record: Record) -> None:
        self._ids[key_of(passage)] = record.id

    def pretend_written(self, passage: str) -> None:
        self._held[key_of(passage)] = NO_VECTOR
