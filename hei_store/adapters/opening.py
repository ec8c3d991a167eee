"""Opening and closing the collection behind either framework's store."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, Self, cast

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.config import DEFAULT_RECALL
from hei_store.model.errors import InputError, StorageError

type Location = str | os.PathLike[str] | Collection | None
_OUR_NAMES = {  # what we call the arguments of other vector stores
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


class Closing:
    """Lets a `with` block call `close`."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def closed_on_error[T: Closing | Collection](opened: T) -> Iterator[T]:
    try:
        yield opened
    except BaseException:
        opened.close()
        raise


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
    """Open `path`, unless it is already a collection. Also say if the caller must close it."""
    if not hasattr(path, "upsert"):
        return Collection(cast(str | None, path), embedder=embedder, **settings), True
    if settings != _DEFAULTS:
        raise InputError(f"{path!r} is already open. Give its settings when opening it.")
    collection = cast(Collection, path)
    if embedder is None or collection.expect_model(embedder):
        return collection, False
    # The caller's handle has another model to check, so this one gets a handle of its own.
    with closed_on_error(copy(collection)) as twin:
        twin.use_model(embedder)
    return twin, True


def check_writable(collection: Collection) -> None:
    """Refuse a write before a model is paid for it."""
    if collection.read_only:
        raise StorageError(f"{collection!r} is open read-only.")
