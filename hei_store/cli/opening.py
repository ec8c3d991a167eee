"""Finding the collection and the model that a command means."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hei_store.embedding.local import DEFAULT_MODEL, LocalModel
from hei_store.model.entries import MEMORY, Entry
from hei_store.model.errors import InputError
from hei_store.storage.overview import list_collections

if TYPE_CHECKING:
    from hei_store.collection import Collection

_PROMPTS = "prompts"  # the namespace of entries that hold each model's two prompts


def existing(store: Path, name: str | None, read_only: bool = False) -> Collection:
    """The named collection, or else the store's only one, or else "default". Creates nothing.

    An agent's memory counts only if it is all that the store has.
    """
    from hei_store.collection import Collection
    from hei_store.transfer.reembedding import STAGING

    if name is None:
        names = [info.name for info in list_collections(store) if not info.name.endswith(STAGING)]
        names = [other for other in names if other != MEMORY] or names
        name = names[0] if len(names) == 1 else "default"
    return Collection(store, name, create=False, read_only=read_only)


def model_for(
    collection: Collection,
    name: str | None,
    query_prompt: str | None = None,
    passage_prompt: str | None = None,
    device: str | None = None,
) -> LocalModel:
    """The model named, or else the one that the collection remembers, with its prompts."""
    info = collection.info()
    advice = "Name it with --model. A search with --mode keyword needs none."
    if name is None and info.count and info.model is None:
        raise InputError(
            f"Collection {info.name!r} does not record which model made its vectors. {advice}"
        )
    if name is None and info.model is not None and _is_class_name(info.model):
        raise InputError(
            f"Collection {info.name!r} knows its model only by the class {info.model}. {advice}"
        )
    name = name or info.model or DEFAULT_MODEL
    saved = collection.entries(_PROMPTS).get([info.model or name]).values()
    query, passage = next((json.loads(entry.value) for entry in saved), (None, None))
    return LocalModel(
        name,
        query_prompt=query if query_prompt is None else query_prompt,
        passage_prompt=passage if passage_prompt is None else passage_prompt,
        device=device,
    )


def _is_class_name(name: str) -> bool:
    """Whether an adapter recorded a nameless model's class, and not a real name such as LaBSE."""
    if not name.isidentifier():
        return False
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        return not any(
            isinstance(try_to_load_from_cache(repository, "config.json"), str)
            for repository in (f"sentence-transformers/{name}", name)
        )
    return True


def remember_prompts(collection: Collection, model: LocalModel) -> None:
    """Call this only once the collection has accepted the model."""
    prompts, entries = [model.query_prompt, model.passage_prompt], collection.entries(_PROMPTS)
    key = collection.info().model or model.name
    if prompts == [None, None]:
        entries.delete([key])
    else:
        entries.put([Entry(key, json.dumps(prompts))])
