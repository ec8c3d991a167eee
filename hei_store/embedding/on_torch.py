"""Loading a model with sentence-transformers, which runs every model and uses GPUs."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hei_store.embedding.repository import hub_cache
from hei_store.model.errors import NotFoundError, needs_extra


def is_downloaded(repository: str, reranker: bool, revision: str | None = None) -> bool:
    """Whether the download finished. Half of a model can load without error, and be wrong."""
    from huggingface_hub import try_to_load_from_cache

    def cached(file: str) -> Any:
        """The file's path, None if it was never fetched, or a token that the hub has none."""
        return try_to_load_from_cache(repository, file, hub_cache(), revision)

    # These are fetched after the weights and the vocabulary.
    if not any(isinstance(cached(f), str) for f in ("tokenizer.json", "special_tokens_map.json")):
        return False
    if cached("modules.json") is not None:  # a module that it lists fails to load if it is absent
        return True
    if not reranker or not isinstance(config := cached("config.json"), str):
        return False
    architectures = json.loads(Path(config).read_bytes()).get("architectures") or []
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def load(name: str, reranks: bool, revision: str | None, **options: Any) -> Any:
    with needs_extra("sentence-transformers"):
        import sentence_transformers
    kind = getattr(sentence_transformers, "CrossEncoder" if reranks else "SentenceTransformer")
    # Checking the hub for updates takes a dozen requests, or minutes if it is unreachable.
    with suppress(OSError, TypeError, ValueError):
        names = [name] if "/" in name else [name, f"{kind.default_huggingface_organization}/{name}"]
        if any(is_downloaded(one, reranks, revision) for one in names):
            return kind(name, revision=revision, local_files_only=True, **options)
    try:
        return kind(name, revision=revision, **options)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"Cannot load the model {name}: {error}") from error
