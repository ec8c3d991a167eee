"""One add: embedded a batch at a time, then written all at once."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from tempfile import SpooledTemporaryFile
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from hei_store.adapters.opening import check_writable
from hei_store.adapters.vectors import floats_of
from hei_store.batches import Batch
from hei_store.collection import Collection
from hei_store.core.arrays import Array
from hei_store.core.config import whole_number
from hei_store.errors import InputError, MismatchError, StorageError
from hei_store.progress import Progress

BATCH_SIZE = 512
_BYTES_IN_MEMORY = 2**23


class Load:
    """Gathers the vectors of checked records, and writes them in one transaction.

    A large add's vectors wait in a temporary file. Writing each batch as it came would keep memory
    just as flat, but a failure would leave half of the add behind.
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
        self._batch_size = whole_number("batch_size", batch_size)
        self._replace_sources = replace_sources
        # With more to embed after the first vectors, a wrong model should not wait for the write.
        self._dimension = collection.info().dimension if len(batch) > self._batch_size else None
        self._rows, self._bar = 0, Progress("Embedding", len(batch))

    def __enter__(self) -> Self:
        self._spool = SpooledTemporaryFile(_BYTES_IN_MEMORY)
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._spool.close()

    def batches(self) -> Iterator[list[str]]:
        """The texts to embed. Hand each batch's vectors to `take` before asking for the next."""
        for start in range(0, len(self._batch), self._batch_size):
            texts = self._batch.texts[start : start + self._batch_size]
            yield [text or "" for text in texts]
            if self._rows != start + len(texts):
                raise InputError(f"There are {self._rows - start} vectors for {len(texts)} texts.")

    def take(self, vectors: Iterable[ArrayLike]) -> None:
        packed = map(self._packed, count(self._rows), vectors)
        while batch := list(islice(packed, self._batch_size)):
            try:
                self._spool.write(b"".join(batch))
                self._spool.flush()
            except OSError as error:
                raise StorageError(
                    f"Cannot keep vectors in a temporary file: {error}. Set TMPDIR, or add fewer."
                ) from error
            self._rows += len(batch)
            self._bar.update(len(batch))

    def _packed(self, row: int, values: Any) -> bytes:
        """One vector as float32."""
        vector = floats_of(values, f"Row {row}")
        if vector.ndim != 1 or not vector.size:
            raise InputError(f"Row {row} must be one vector, not of shape {vector.shape}.")
        self._dimension = self._dimension or len(vector)
        if len(vector) != self._dimension:
            usual, size = self._collection.info().dimension or self._dimension, len(vector)
            if usual != self._dimension:  # the rows before this one were at fault
                row, size = 0, self._dimension
            raise MismatchError(
                f"Row {row} has {size} dimensions; the other rows of collection"
                f" {self._collection.name!r} have {usual}. Use one model for them all."
            )
        return vector.tobytes()

    def commit(self) -> list[str]:
        """Write every record or none, and return their ids."""
        self._bar.close()
        batch = self._batch
        replacing = {s for s in batch.sources if s is not None} if self._replace_sources else ()
        if batch:
            self._collection.write(batch, self._vectors(), replacing=replacing)
        return list(batch.ids)

    def _vectors(self) -> Array:
        shape = self._rows, self._dimension or 0
        if self._spool.tell() > _BYTES_IN_MEMORY:
            return np.asarray(np.memmap(self._spool, np.float32, "c", shape=shape))
        self._spool.seek(0)
        return np.ndarray(shape, np.float32, bytearray(self._spool.read()))
