"""Opening and closing the collection behind either framework's store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Self, TypedDict, cast

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.config import HEIConfig, Metric
from hei_store.model.errors import InputError, StorageError

type Location = str | os.PathLike[str] | Collection | None
_OUR_NAMES = {  # what we call the arguments of other vector stores
    **dict.fromkeys(("persist_directory", "persist_dir", "folder_path", "db_file"), "path"),
    **dict.fromkeys(("uri", "connection"), "path"),
    **dict.fromkeys(("collection_name", "chroma_collection", "index_name"), "collection"),
    "table_name": "collection",
    **dict.fromkeys(("collection_metadata", "distance_strategy"), "metric"),
}


class Settings(TypedDict, total=False):
    """The arguments that a store passes on to `Collection`."""

    recall: float
    metric: Metric | None
    config: HEIConfig | None
    read_only: bool
    create: bool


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


def refuse_unknown(settings: Settings, model_argument: str) -> None:
    """Raise for an argument that is not a setting. Ignoring a path would lose the user's data."""
    models = dict.fromkeys(("embedding", "embeddings", "embedding_function"), model_argument)
    for name in sorted(settings.keys() - Settings.__optional_keys__):
        ours = (_OUR_NAMES | models).get(name)
        remedy = f" Use {ours}= instead." if ours else ""
        raise InputError(f"HEIVectorStore has no argument {name!r}.{remedy}")


def open_collection(
    path: Location, name: str, embedder: Embedder | None, settings: Settings
) -> tuple[Collection, bool]:
    """Open `path`, unless it is already a collection. Also say if the caller must close it."""
    if not hasattr(path, "upsert"):
        return Collection(cast(str | None, path), name, embedder=embedder, **settings), True
    defaults = Collection.__init__.__kwdefaults__ or {}
    if name != "default" or any(value != defaults[key] for key, value in settings.items()):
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
