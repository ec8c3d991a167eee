"""Embedding models, between LlamaIndex's interface and ours."""

import os
from asyncio import to_thread
from copy import copy
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding, Embedding
from pydantic import PrivateAttr

from hei_store.errors import InputError
from hei_store.local_model import DEFAULT_MODEL, LocalModel
from hei_store.model import Embedder

_MODEL_OPTIONS = "query_prompt", "passage_prompt", "device"


class LocalEmbedding(BaseEmbedding):
    """A sentence-transformers model, by hub name or folder, loaded on first use.

    The options are `LocalModel`'s and `BaseEmbedding`'s. Pass a `LocalModel` itself to share one
    that is already loaded.
    """

    # Fields, so that an ingestion cache tells settings apart and a worker process has them.
    query_prompt: str | None = None
    passage_prompt: str | None = None
    device: str | None = None
    _model: LocalModel = PrivateAttr()

    def __init__(
        self, model_name: str | os.PathLike[str] | LocalModel = DEFAULT_MODEL, **options: Any
    ) -> None:
        for name in options.keys() - type(self).model_fields.keys():
            raise InputError(f"LocalEmbedding has no argument {name!r}.")
        own = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        if isinstance(model_name, LocalModel) and own:
            raise InputError(f"Give {', '.join(own)} to the LocalModel itself.")
        model = model_name if isinstance(model_name, LocalModel) else LocalModel(model_name, **own)
        options |= {name: getattr(model, name) for name in _MODEL_OPTIONS}
        options.setdefault("embed_batch_size", 512)  # the model sorts a batch, and so pads less
        super().__init__(model_name=model.name, **options)
        self._model = model

    @classmethod
    def class_name(cls) -> str:
        return "LocalEmbedding"

    def __getstate__(self) -> dict[str, Any]:
        """The settings alone. The inherited method would strip the model from this object."""
        return {"__dict__": dict(self)}

    def _get_query_embedding(self, query: str) -> Embedding:
        vector: Embedding = self._model.embed_query(query).tolist()
        return vector

    def _get_text_embeddings(self, texts: list[str]) -> list[Embedding]:
        vectors: list[Embedding] = self._model.embed_passages(texts).tolist()
        return vectors

    def _get_text_embedding(self, text: str) -> Embedding:
        return self._get_text_embeddings([text])[0]

    async def _aget_query_embedding(self, query: str) -> Embedding:
        return await to_thread(self._get_query_embedding, query)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[Embedding]:
        return await to_thread(self._get_text_embeddings, texts)

    async def _aget_text_embedding(self, text: str) -> Embedding:
        return await to_thread(self._get_text_embedding, text)


def embedder_of(model: BaseEmbedding) -> Embedder:
    """What a `Collection` needs to recognise this model."""
    if not isinstance(model, BaseEmbedding):
        raise InputError(f"embed_model must be a BaseEmbedding, not {type(model).__name__}.")
    name = type(model).__name__ if model.model_name == "unknown" else model.model_name
    uncached = _Uncached(model)
    return Embedder(name, uncached.passages, uncached.query)


class _Uncached:
    """A model beneath its embeddings cache, which could answer with another model's vectors."""

    def __init__(self, model: BaseEmbedding) -> None:
        self._model = model

    def passages(self, texts: list[str]) -> list[Embedding]:
        """One text a call, because `embed_batch_size` may be a service's limit."""
        return [self._model._get_text_embeddings([text])[0] for text in texts]

    def query(self, text: str) -> Embedding:
        return self._model._get_query_embedding(text)

    def __getstate__(self) -> dict[str, Any]:
        """LlamaIndex strips what it cannot pickle from the very model that it is given."""
        return {"_model": copy(self._model)}
