"""Sentence-transformers models on this machine, for both frameworks and the command line."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.embedding.embedder import Embedder
from hei_store.model.checks import Array
from hei_store.model.errors import NotFoundError, needs_extra
from hei_store.model.plain import mended

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _is_downloaded(repository: str, reranker: bool) -> bool:
    """Whether the download finished. Half of a model can load without error, and be wrong."""
    from huggingface_hub import try_to_load_from_cache

    def cached(file: str) -> Any:
        """The file's path, None if it was never fetched, or a token that the hub has none."""
        return try_to_load_from_cache(repository, file, os.getenv("SENTENCE_TRANSFORMERS_HOME"))

    # These are fetched after the weights and the vocabulary.
    if not any(isinstance(cached(f), str) for f in ("tokenizer.json", "special_tokens_map.json")):
        return False
    if cached("modules.json") is not None:  # a module that it lists fails to load if it is absent
        return True
    if not reranker or not isinstance(config := cached("config.json"), str):
        return False
    architectures = json.loads(Path(config).read_bytes()).get("architectures") or []
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def _load(kind: str, name: str, device: str | None) -> Any:
    with needs_extra("sentence-transformers"):
        import sentence_transformers
    load = getattr(sentence_transformers, kind)
    # Checking the hub for updates takes a dozen requests, or minutes if it is unreachable.
    with suppress(OSError, TypeError, ValueError):
        names = [name] if "/" in name else [name, f"{load.default_huggingface_organization}/{name}"]
        if any(_is_downloaded(one, kind == "CrossEncoder") for one in names):
            return load(name, device=device, local_files_only=True)
    try:
        return load(name, device=device)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"Cannot load the model {name}: {error}") from error


class _Local:
    """A model that loads on first use. A copy or a pickle has no weights, and loads its own."""

    _kind: str  # the library's class for it

    def __init__(self, name: str | os.PathLike[str], device: str | None) -> None:
        # A folder's absolute path survives a change of directory. Anything else is a hub name.
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else os.fspath(name)
        self.device = device
        self._transformer: Any = None
        self._lock = threading.RLock()  # a tokenizer serves one thread at a time

    @property
    def transformer(self) -> Any:
        """The `SentenceTransformer` or `CrossEncoder` itself."""
        with self._lock:
            if self._transformer is None:
                self._transformer = _load(self._kind, self.name, self.device)
            return self._transformer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transformer": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())


class LocalModel(_Local):
    """A model by hub name or folder, loaded on first use.

    It applies the query and passage prompts that the model declares. Give them here for a model
    that needs prompts but declares none, such as "query: " and "passage: " for e5.
    """

    _kind = "SentenceTransformer"

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(name, device)
        self.query_prompt, self.passage_prompt = query_prompt, passage_prompt
        self.embedder = Embedder(self.name, self.embed_passages, self.embed_query)

    def embed_passages(self, texts: list[str]) -> Array:
        if (prompt := self.passage_prompt) is None:
            # Left to itself the library takes an empty "document" prompt over a real "passage" one.
            declared = map(self.transformer.prompts.get, ("document", "passage", "corpus"))
            prompt = next(filter(None, declared), None)
        return self._encode(self.transformer.encode_document, texts, prompt)

    def embed_queries(self, texts: list[str]) -> Array:
        return self._encode(self.transformer.encode_query, texts, self.query_prompt)

    def _encode(self, encode: Any, texts: list[str], prompt: str | None) -> Array:
        with self._lock:
            vectors = encode(list(map(mended, texts)), prompt=prompt, show_progress_bar=False)
        return np.asarray(vectors, np.float32)

    def embed_query(self, text: str) -> Array:
        return self.embed_queries([text]).reshape(-1)


class LocalReranker(_Local):
    """A cross-encoder by hub name or folder, loaded on first use. Pass it as `rerank=`.

    It reads the question and each passage together, which ranks better than comparing vectors but
    costs a run of the model for each passage. Scores are on the model's own scale.
    """

    _kind = "CrossEncoder"

    def __init__(
        self, name: str | os.PathLike[str] = DEFAULT_RERANKER, *, device: str | None = None
    ) -> None:
        super().__init__(name, device)

    def __call__(self, question: str, passages: list[str]) -> list[float]:
        if not passages:
            return []
        pairs = [(mended(question), mended(passage)) for passage in passages]
        with self._lock:
            return list(map(float, self.transformer.predict(pairs, show_progress_bar=False)))
