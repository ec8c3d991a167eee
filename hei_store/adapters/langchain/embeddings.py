"""Embedding models, between LangChain's interface and ours."""

import os
from typing import Any, cast

from langchain_core.embeddings import Embeddings

from hei_store.embedding.embedder import Embedder
from hei_store.embedding.local import DEFAULT_MODEL, LocalModel
from hei_store.model.errors import InputError


class LocalEmbeddings(Embeddings):
    """A sentence-transformers model, by hub name or folder, loaded on first use.

    The options are `LocalModel`'s. Pass a `LocalModel` itself to share one that is already loaded.
    """

    def __init__(
        self, model: str | os.PathLike[str] | LocalModel = DEFAULT_MODEL, **options: Any
    ) -> None:
        if isinstance(model, LocalModel) and options:
            raise InputError(f"Give {', '.join(options)} to the LocalModel itself.")
        self.model = model if isinstance(model, LocalModel) else LocalModel(model, **options)
        self.model_name = self.model.name

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return cast(list[list[float]], self.model.embed_passages(texts).tolist())

    def embed_query(self, text: str) -> list[float]:
        return cast(list[float], self.model.embed_query(text).tolist())


def model_name(embeddings: Embeddings) -> str | None:
    """LangChain has no field for the name; its integrations use one of these."""
    for field in ("model_name", "model", "model_id"):
        if isinstance(name := getattr(embeddings, field, None), str):
            return name
    return None


def embedder_of(embeddings: Embeddings) -> Embedder:
    """What a `Collection` needs to recognise this model."""
    name = model_name(embeddings) or type(embeddings).__name__
    return Embedder(name, embeddings.embed_documents, embeddings.embed_query)
