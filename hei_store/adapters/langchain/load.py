"""One add: embedded a batch at a time, then written all at once."""

from collections.abc import Iterable, Iterator
from typing import Self

from numpy.typing import ArrayLike

from hei_store.adapters.opening import check_writable
from hei_store.collection import Collection
from hei_store.embedding.job import Job
from hei_store.model.batches import Batch
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError

BATCH_SIZE = 512


class Load:
    """Gathers the vectors of checked records, and writes them in one transaction.

    Writing each batch as it came would leave half of the add behind after a failure.
    """

    def __init__(
        self,
        collection: Collection,
        batch: Batch,
        *,
        batch_size: int = BATCH_SIZE,
        replace_sources: bool = False,
        current_time: object = None,  # TimeWeightedVectorStoreRetriever's own, which it passes on
        **unknown: object,
    ) -> None:
        for name in unknown:
            raise InputError(f"Unknown option {name!r}. Use ids, batch_size or replace_sources.")
        check_writable(collection)
        self._collection, self._batch = collection, batch
        self._replace_sources = replace_sources
        texts = [text or "" for text in batch.texts]
        self._job = Job(collection, texts, whole_number("batch_size", batch_size))
        self._asked: list[int] | None = None  # the rows of the latest batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._job.__exit__(*failure)

    def batches(self) -> Iterator[list[str]]:
        """The texts to embed. Hand each batch's vectors to `take` before asking for the next."""
        for rows, texts in self._job.calls():
            self._asked = rows
            yield texts

    def take(self, vectors: Iterable[ArrayLike]) -> None:
        """The latest batch's vectors, or if none was asked for, those of all the records."""
        if self._asked is None:
            self._job.give(list(vectors))
        else:
            self._job.take(self._asked, vectors)

    def commit(self) -> list[str]:
        """Write every record or none, and return their ids."""
        batch = self._batch
        replacing = {s for s in batch.sources if s is not None} if self._replace_sources else ()
        if batch:
            self._collection.write(batch, self._job.vectors(), replacing=replacing)
        return list(batch.ids)
