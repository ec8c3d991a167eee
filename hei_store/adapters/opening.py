"""Opening the collection behind either framework's store."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from copy import copy
from typing import Any, cast

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.config import DEFAULT_RECALL
from hei_store.model.errors import InputError, StorageError

type Location = str | os.PathLike[str] | Collection | None
_OUR_NAMES = {  # for the arguments of other stores
    **dict.fromkeys(("persist_directory", "persist_dir", "folder_path", "db_file"), "path"),
    **dict.fromkeys(("uri", "connection"), "path"),
    **dict.fromkeys(("collection_name", "chroma_collection", "index_name"), "collection"),
    "table_name": "collection",
    **dict.fromkeys(("collection_metadata", "distance_strategy"), "metric"),
}
_DEFAULTS = {
    "name": "default",
    "recall": DEFAULT_RECALL,
    "metric": None,
    "config": None,
    "read_only": False,
    "create": True,
}


def refuse_arguments(unknown: Iterable[str], model_argument: str) -> None:
    """Raise for any of these names, since ignoring a path would give a store in memory."""
    models = dict.fromkeys(("embedding", "embeddings", "embedding_function"), model_argument)
    for name in unknown:
        ours = (_OUR_NAMES | models).get(name)
        remedy = f" Use {ours}= instead." if ours else ""
        raise InputError(f"HEIVectorStore has no argument {name!r}.{remedy}")


def open_collection(
    path: Location, embedder: Embedder | None, **settings: Any
) -> tuple[Collection, bool]:
    """The collection at `path`, or `path` itself if it is one, and whether it is ours to close."""
    if not hasattr(path, "upsert"):
        return Collection(cast(str | None, path), embedder=embedder, **settings), True
    if settings != _DEFAULTS:
        raise InputError(f"{path!r} is already open. Give its settings when opening it.")
    collection = cast(Collection, path)
    if embedder is None or collection.expect_model(embedder):
        return collection, False
    with ExitStack() as on_error:
        twin = on_error.enter_context(copy(collection))
        twin.use_model(embedder)
        on_error.pop_all()
    return twin, True


def check_writable(collection: Collection) -> None:
    """Refuse a write before a model is paid for it."""
    if collection.read_only:
        raise StorageError(f"{collection!r} is open read-only.")
