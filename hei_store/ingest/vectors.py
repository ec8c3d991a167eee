"""Giving records their vectors, without paying the model twice for one text."""

from collections.abc import Callable, Container, Iterable, Sequence
from hashlib import blake2b
from itertools import islice

import numpy as np

from hei_store.collection import Collection
from hei_store.core.arrays import Array
from hei_store.core.vectors import as_floats, unit
from hei_store.errors import InputError, MismatchError, needs_extra
from hei_store.model import Embedder
from hei_store.records import Record

NO_VECTOR = np.empty(0, np.float32)
BATCH = 256  # texts for each call of the model, and about the most work that an interruption loses
_SAMPLE, _SAME = 8, 0.99  # records to try a model on, and the cosine that shows it made one
type PassageOf = Callable[[Record], str | None]  # the text that a record's vector stands for


def own_text(record: Record) -> str | None:
    """A record's text, unless it has a payload: then only its adapter knows what was embedded."""
    return record.text if record.payload is None else None


def passage_of(record: Record) -> str | None:
    """What a model is given for a record. LlamaIndex puts some of a node's metadata before it."""
    if record.payload is None:
        return record.text
    with needs_extra("llama-index"):
        from llama_index.core.schema import MetadataMode

        from hei_store.adapters.llama_index import node_of
    return node_of(record).get_content(MetadataMode.EMBED)


def embed(embedder: Embedder, passages: Sequence[str]) -> dict[str, Array]:
    """The vector of each distinct passage."""
    distinct, vectors = list(dict.fromkeys(passages)), dict[str, Array]()
    for start in range(0, len(distinct), BATCH):
        part = distinct[start : start + BATCH]
        matrix = as_floats(embedder.embed_passages(part), "The model's vectors")
        if matrix.ndim != 2 or len(matrix) != len(part):
            raise InputError(f"{embedder.name} did not give one vector for each text.")
        vectors.update(zip(part, matrix, strict=True))
    return vectors


def check_made_by(embedder: Embedder, records: Iterable[Record]) -> None:
    """For vectors of unknown origin: raise unless the model reproduces one of the first few."""
    mismatch = None
    texts = ((passage_of(record), record) for record in records if record.text)
    for passage, record in islice(texts, _SAMPLE):
        (ours,) = embed(embedder, [passage or ""]).values()
        if len(ours) == len(record.vector) and unit(ours) @ unit(record.vector) >= _SAME:
            return
        mismatch = record.id
    if mismatch is not None:
        raise MismatchError(
            f"{embedder.name} does not give the stored vector for the text of {mismatch!r}."
            " Name the model that made these vectors, or run hei reembed."
        )


def _key(passage: str) -> bytes:
    return blake2b(passage.encode(errors="surrogatepass"), digest_size=16).digest()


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
                self._held[_key(text)] = record.vector.copy()
            else:
                self._ids[_key(text)] = record.id

    def find(self, passages: Sequence[str]) -> dict[str, Array]:
        keys = {passage: _key(passage) for passage in passages}
        found = {passage: self._held[key] for passage, key in keys.items() if key in self._held}
        ids = [self._ids[key] for key in keys.values() if key in self._ids]
        for record in self._collection.get(ids):
            passage = self._passage_of(record)
            if passage is not None and passage in keys:  # or another writer has changed the row
                found[passage] = record.vector
        return found

    def written(self, passage: str, record: Record) -> None:
        self._ids[_key(passage)] = record.id

    def pretend_written(self, passage: str) -> None:
        self._held[_key(passage)] = NO_VECTOR
