"""Sentence-transformers models on this machine, for both frameworks and the command line."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hei_store.core.arrays import Array
from hei_store.errors import NotFoundError, needs_extra
from hei_store.model import Embedder

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _full_name(name: str | os.PathLike[str]) -> str:
    """A folder's absolute path, which survives a change of directory, or else a hub name."""
    return str(Path(name).resolve()) if Path(name).is_dir() else os.fspath(name)


def _load(
    kind: Literal["SentenceTransformer", "CrossEncoder"], name: str, device: str | None
) -> Any:
    with needs_extra("sentence-transformers"):
        import sentence_transformers
        from huggingface_hub import try_to_load_from_cache
    load = getattr(sentence_transformers, kind)
    with suppress(OSError, ValueError):
        # Asking the hub for news takes a dozen requests. But part of a model can load as another
        # model, so the cache is trusted only if it has the file that is fetched after the weights.
        if isinstance(try_to_load_from_cache(name, "1_Pooling/config.json"), str):
            return load(name, device=device, local_files_only=True)
    try:
        return load(name, device=device)
    except (OSError, ValueError) as error:
        raise NotFoundError(f"Cannot load the model {name}: {error}") from error


class LocalModel:
    """A model by hub name or folder, loaded on first use.

    It applies the query and passage prompts that the model declares. Give them here for a model
    that needs prompts but declares none, such as "query: " and "passage: " for e5.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        device: str | None = None,
    ) -> None:
        self.name = _full_name(name)
        self.query_prompt, self.passage_prompt, self.device = query_prompt, passage_prompt, device
        self.embedder = Embedder(self.name, self.embed_passages, self.embed_query)
        self._transformer: Any = None
        self._lock = threading.RLock()  # a tokenizer serves one thread at a time

    @property
    def transformer(self) -> Any:
        """The `SentenceTransformer` itself."""
        with self._lock:
            if self._transformer is None:
                self._transformer = _load("SentenceTransformer", self.name, self.device)
            return self._transformer

    def embed_passages(self, texts: list[str]) -> Array:
        with self._lock:
            declared = self.transformer.prompts
            # Left to itself the library takes an empty "document" prompt over a real "passage" one.
            prompts = (declared.get(name) for name in ("document", "passage", "corpus"))
            prompt = self.passage_prompt
            if prompt is None:
                prompt = next(filter(None, prompts), None)
            vectors = self.transformer.encode_document(
                texts, prompt=prompt, show_progress_bar=False
            )
        return np.asarray(vectors, np.float32)

    def embed_queries(self, texts: list[str]) -> Array:
        with self._lock:
            prompt = self.query_prompt
            vectors = self.transformer.encode_query(texts, prompt=prompt, show_progress_bar=False)
        return np.asarray(vectors, np.float32)

    def embed_query(self, text: str) -> Array:
        return self.embed_queries([text]).reshape(-1)


class LocalReranker:
    """A cross-encoder by hub name or folder, loaded on first use. Pass it as `rerank=`.

    It reads the question and each passage together, which ranks better than comparing vectors but
    costs a run of the model for each passage. Scores are on the model's own scale.
    """

    def __init__(
        self, name: str | os.PathLike[str] = DEFAULT_RERANKER, *, device: str | None = None
    ) -> None:
        self.name, self.device = _full_name(name), device
        self._encoder: Any = None
        self._lock = threading.Lock()  # a tokenizer serves one thread at a time

    def __call__(self, question: str, passages: list[str]) -> list[float]:
        if not passages:
            return []
        with self._lock:
            if self._encoder is None:
                self._encoder = _load("CrossEncoder", self.name, self.device)
            pairs = [(question, passage) for passage in passages]
            scores: list[float] = self._encoder.predict(pairs, show_progress_bar=False).tolist()
        return scores
