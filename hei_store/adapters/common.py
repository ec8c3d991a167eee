"""What the two adapters share: opening and closing, async methods, and filters on a source."""

import os
from asyncio import to_thread
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any, Self, TypedDict, cast

from hei_store.collection import Collection
from hei_store.embedding.embedder import Embedder
from hei_store.model.config import HEIConfig, Metric, Precision
from hei_store.model.errors import InputError, StorageError
from hei_store.model.filters import And, Filter, Not, Or, where
from hei_store.retrieval.facets import totals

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
    precision: Precision | None
    language: str | None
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


def open_collection(
    path: Location, name: str, embedder: Embedder | None, settings: Settings, model_argument: str
) -> tuple[Collection, bool]:
    """Open `path`, unless it is already a collection. Also say if the caller must close it."""
    for key in sorted(settings.keys() - Settings.__optional_keys__):  # an ignored path loses data
        is_model = key in ("embedding", "embeddings", "embedding_function")
        ours = model_argument if is_model else _OUR_NAMES.get(key)
        remedy = f" Use {ours}= instead." if ours else ""
        raise InputError(f"HEIVectorStore has no argument {key!r}.{remedy}")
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


def threaded[T](method: Callable[..., T]) -> Callable[..., Coroutine[Any, Any, T]]:
    """An async method that runs `method`, or a subclass's override of it, on another thread."""

    @wraps(method)
    async def run(self: object, /, *args: Any, **kwargs: Any) -> T:
        bound: Callable[..., T] = getattr(self, method.__name__)
        return await to_thread(bound, *args, **kwargs)

    return run


def key_or_source(key: str, on_key: Filter, on_source: Filter) -> Filter:
    """Test a record's metadata if it has `key`, and otherwise its source.

    Each framework has a key for the source, which the records of other writers lack.
    """
    has_key = where((key,), "$exists", True)
    return Or((And((has_key, on_key)), And((Not(has_key), on_source))))


def facets(collection: Collection, key: str, tree: Filter | None, source: str) -> dict[Any, int]:
    """As in `key_or_source`, a record without the framework's `source` key counts by its source."""
    if key != source:
        return collection.facets(key, tree)
    lacking = And((tree or And(()), where((key,), "$exists", False)))
    both = collection.facets(key, tree), collection.facets("$source", lacking)
    return totals(key, (pair for counts in both for pair in counts.items()))
