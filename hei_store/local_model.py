"""A sentence-transformers model on this machine, for both frameworks and the command line."""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np

from hei_store.core.arrays import Array
from hei_store.errors import NotFoundError, needs_extra
from hei_store.model import Embedder

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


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
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else os.fspath(name)
        self.query_prompt, self.passage_prompt, self.device = query_prompt, passage_prompt, device
        self.embedder = Embedder(self.name, self.embed_passages, self.embed_query)
        self._transformer: Any = None
        self._lock = threading.RLock()  # a tokenizer serves one thread at a time

    @property
    def transformer(self) -> Any:
        """The `SentenceTransformer` itself."""
        with self._lock:
            if self._transformer is None:
                with needs_extra("sentence-transformers"):
                    from sentence_transformers import SentenceTransformer
                try:
                    self._transformer = SentenceTransformer(self.name, device=self.device)
                except (OSError, ValueError) as error:
                    raise NotFoundError(f"Cannot load the model {self.name}: {error}") from error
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
