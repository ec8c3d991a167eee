"""Records as a file holds them, and decoding them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hei_store.model import metadata
from hei_store.model.checks import Array
from hei_store.model.errors import StorageError
from hei_store.model.records import Record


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


def matrix_of(vectors: Sequence[bytes], dimension: int | None) -> Array:
    packed, shape = bytearray().join(vectors), (len(vectors), dimension or 0)
    if len(packed) != 4 * shape[0] * shape[1]:
        raise StorageError("A stored vector is damaged. Run check() to find it.")
    return np.ndarray(shape, "<f4", packed)


def decoded[R: Record](kind: type[R], rows: Sequence[Row], vectors: Iterable[Array]) -> list[R]:
    """Rows as records, or as hits that are yet to be given their scores."""
    metadatas = metadata.loads_all([row.metadata for row in rows])
    return [
        kind(key, vector, text, values, source, position, payload, owner)
        for (_, key, source, position, owner, _, text, payload, _), vector, values in zip(
            rows, vectors, metadatas, strict=True
        )
    ]


def records_of(rows: Sequence[Row], dimension: int | None) -> list[Record]:
    return decoded(Record, rows, matrix_of([row.vector for row in rows], dimension))
