"""Retrying `from_documents` in memory, where a failure leaves the caller no store to retry with."""

from collections.abc import Iterator
from contextlib import contextmanager

from hei_store.collection import Collection
from hei_store.embedding.passages import key_of
from hei_store.model.batches import Batch
from hei_store.model.entries import KEPT, Entry

_left: dict[str, Entry] = {}  # the vectors that the latest such failure had paid for


@contextmanager
def resuming(collection: Collection, batch: Batch) -> Iterator[None]:
    """Pass kept vectors from a failed in-memory collection to the next, for the same texts."""
    if collection.path is not None:
        yield
        return
    kept = collection.entries(KEPT)
    if _left:
        keys = (key_of(text or "").hex() for text in batch.texts)
        kept.put(entry for key in keys if (entry := _left.pop(key, None)))
    try:
        yield
    except BaseException:
        if paid := kept.find():
            _left.clear()
            _left.update((entry.key, entry) for entry in paid)
        raise
