"""Records as a file holds them, and decoding them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hei_store.model import metadata
from hei_store.model.checks import Array
from hei_store.model.errors import StorageError
from hei_store.model.records import Hit, Record


class Row(NamedTuple):
    """A stored record: its number, then its `Fields`, then its vector."""

    number: int  # unique in the file, and never used again
    id: str
    source: str | None
    position: int | None
    owner: str | None
    metadata: str
    text: str | None
    payload: str | None
    vector: bytes


class Page(NamedTuple):
    """Many rows, by column. The columns that were not asked for are empty."""

    numbers: Array
    id: Sequence[str] = ()
    source: Sequence[str | None] = ()
    owner: Sequence[str | None] = ()
    metadata: Sequence[str] = ()
    text: Sequence[str | None] = ()
    vector: Sequence[bytes] = ()


class VectorType(NamedTuple):
    """How a collection's vectors are stored."""

    dimension: int
    dtype: np.dtype  # little-endian


def matrix_of(vectors: Sequence[bytes], stored: VectorType) -> Array:
    """Stored vectors as a float32 matrix."""
    packed, (dimension, dtype) = bytearray().join(vectors), stored
    if len(packed) != len(vectors) * dimension * dtype.itemsize:
        raise StorageError("A stored vector is damaged. Run check() to find it.")
    return np.ndarray((len(vectors), dimension), dtype, packed).astype(np.float32, copy=False)


def _decoded[R: Record](kind: type[R], rows: Sequence[Row], vectors: Iterable[Array]) -> list[R]:
    metadatas = metadata.loads_all([row.metadata for row in rows])
    # The vectors come last, so that the loop ends before a matrix raises its slow IndexError.
    return [
        kind(key, vector, text, values, source, position, payload, owner)
        for (_, key, source, position, owner, _, text, payload, _), values, vector in zip(
            rows, metadatas, vectors, strict=False
        )
    ]


def as_hits(rows: Sequence[Row], vectors: Iterable[Array], scores: Iterable[float]) -> list[Hit]:
    hits = _decoded(Hit, rows, vectors)
    for hit, score in zip(hits, scores, strict=True):
        hit.score = score
    return hits


def records_of(rows: Sequence[Row], stored: VectorType) -> list[Record]:
    return _decoded(Record, rows, matrix_of([row.vector for row in rows], stored))
