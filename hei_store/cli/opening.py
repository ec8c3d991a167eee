"""Finding the collection and the model that a command means."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hei_store.cli.choosing import ModelChoice
from hei_store.embedding.local import LocalModel
from hei_store.model.checks import checked_text
from hei_store.model.entries import MEMORY, Entry
from hei_store.model.errors import InputError
from hei_store.model.info import STAGING, CollectionInfo
from hei_store.storage.overview import list_collections, read_entries

if TYPE_CHECKING:
    from hei_store.collection import Collection

_PROMPTS = "prompts"  # the namespace of entries that hold each model's two prompts


def existing(store: Path, name: str | None, read_only: bool = False) -> Collection:
    """The named collection, or else the store's only one, or else "default". Creates nothing.

    An agent's memory counts only if it is all that the store has.
    """
    from hei_store.collection import Collection

    name = _meant(store) if name is None else name
    return Collection(store, name, create=False, read_only=read_only)


def _meant(store: Path) -> str:
    names = [info.name for info in list_collections(store) if not info.name.endswith(STAGING)]
    names = [other for other in names if other != MEMORY] or names
    return names[0] if len(names) == 1 else "default"


def model_for(collection: Collection, choice: ModelChoice) -> LocalModel:
    """The model named, or else the one that the collection remembers, with its prompts."""
    return _model_for(collection.info(), collection.entries(_PROMPTS).find(), choice)


def model_in(store: Path, name: str | None, choice: ModelChoice) -> LocalModel:
    """`model_for`, but without opening the collection, which has to import the engine first."""
    name = _meant(store) if name is None else checked_text("A collection's name", name)
    if found := read_entries(store, name, _PROMPTS):
        return _model_for(*found, choice)
    with existing(store, name) as collection:  # whose error lists the collections that there are
        return model_for(collection, choice)


def _model_for(info: CollectionInfo, saved: list[Entry], choice: ModelChoice) -> LocalModel:
    advice = "Name it with --model. A search with --mode keyword needs none."
    if choice.model is None and info.count and info.model is None:
        raise InputError(
            f"Collection {info.name!r} does not record which model made its vectors. {advice}"
        )
    if choice.model is None and info.model is not None and _is_class_name(info.model):
        raise InputError(
            f"Collection {info.name!r} knows its model only by the class {info.model}. {advice}"
        )
    key = info.model or choice.embedding().name
    prompts = next((json.loads(entry.value) for entry in saved if entry.key == key), ())
    return choice.embedding(info.model, *prompts)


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
