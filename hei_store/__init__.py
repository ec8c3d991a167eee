"""A fast embedded vector store for LangChain and LlamaIndex, in one SQLite file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hei_store.model.errors import (
    HEIError,
    InputError,
    MismatchError,
    MissingExtraError,
    NotFoundError,
    StorageError,
)

if TYPE_CHECKING:
    from hei_store.adapters.langchain import HEIVectorStore
    from hei_store.collection import Collection
    from hei_store.core.index import HEIIndex
    from hei_store.embedding.embedder import Embedder
    from hei_store.model.config import HEIConfig, View
    from hei_store.model.records import Hit, Record
    from hei_store.sharding.collection import ShardedCollection as ShardedCollection
    from hei_store.storage.overview import list_collections

# Names load on first use, so that importing the package loads neither Numba nor a framework.
_MODULES = {
    "Collection": "collection",
    "Embedder": "embedding.embedder",
    "HEIConfig": "model.config",
    "HEIIndex": "core.index",
    "HEIVectorStore": "adapters.langchain",
    "Hit": "model.records",
    "Record": "model.records",
    "ShardedCollection": "sharding.collection",  # not in `__all__`, as it needs an extra
    "View": "model.config",
    "list_collections": "storage.overview",
}

__all__ = [
    "Collection",
    "Embedder",
    "HEIConfig",
    "HEIError",
    "HEIIndex",
    "HEIVectorStore",
    "Hit",
    "InputError",
    "MismatchError",
    "MissingExtraError",
    "NotFoundError",
    "Record",
    "StorageError",
    "View",
    "list_collections",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
