"""LlamaIndex's key-value interface, on a collection's entries."""

from enum import Enum
from typing import Any

from llama_index.core.storage.kvstore.types import DEFAULT_COLLECTION, BaseKVStore
from pydantic import AnyUrl

from hei_store.adapters.common import threaded
from hei_store.collection import Collection
from hei_store.model import metadata
from hei_store.model.entries import Entries, Entry

Value = dict[str, Any]


class HEIKVStore(BaseKVStore):
    """Dicts kept in a collection's file, and emptied when the collection is cleared.

    Values may hold whatever metadata may. `collection` in the methods is LlamaIndex's word for a
    namespace of keys.
    """

    def __init__(self, collection: Collection) -> None:
        self.client = collection

    def _entries(self, namespace: str) -> Entries:
        return self.client.entries(f"llama_index/{namespace}")

    def put(self, key: str, val: Value, collection: str = DEFAULT_COLLECTION) -> None:
        self.put_all([(key, val)], collection)

    def put_all(
        self,
        kv_pairs: list[tuple[str, Value]],
        collection: str = DEFAULT_COLLECTION,
        batch_size: int = 1,
    ) -> None:
        """Write all of the pairs in one transaction, whatever `batch_size` is."""
        if kv_pairs:
            entries = [Entry(key, metadata.dumps(_plain(value))) for key, value in kv_pairs]
            self._entries(collection).put(entries)

    def get(self, key: str, collection: str = DEFAULT_COLLECTION) -> Value | None:
        return self.get_many([key], collection).get(key)

    def get_many(self, keys: list[str], collection: str = DEFAULT_COLLECTION) -> dict[str, Value]:
        found = self._entries(collection).get(keys)
        return {key: metadata.loads(entry.value) for key, entry in found.items()}

    def is_empty(self, collection: str = DEFAULT_COLLECTION) -> bool:
        return not self._entries(collection).find(limit=1)

    def get_all(self, collection: str = DEFAULT_COLLECTION) -> dict[str, Value]:
        return {e.key: metadata.loads(e.value) for e in self._entries(collection).find()}

    def delete(self, key: str, collection: str = DEFAULT_COLLECTION) -> bool:
        return bool(self.delete_all([key], collection))

    def delete_all(self, keys: list[str], collection: str = DEFAULT_COLLECTION) -> int:
        return self._entries(collection).delete(keys) if keys else 0

    aput = threaded(put)
    aput_all = threaded(put_all)
    aget = threaded(get)
    aget_all = threaded(get_all)
    adelete = threaded(delete)


def _plain(value: Any) -> Any:
    """LlamaIndex leaves enums and URLs in what it dumps, and reads them back from text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is float else _plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return str(value) if isinstance(value, AnyUrl) else value
