"""Embedding models, between LlamaIndex's interface and ours."""

import os
from copy import copy
from dataclasses import dataclass
from itertools import batched
from operator import not_
from typing import Any, Literal, cast

from llama_index.core.base.embeddings.base import BaseEmbedding, Embedding
from pydantic import Field, PrivateAttr

from hei_store.adapters.common import threaded
from hei_store.embedding.embedder import BATCH, Embedder
from hei_store.embedding.local import DEFAULT_MODEL, LocalModel, Runtime
from hei_store.model.errors import InputError

_MODEL_FIELDS = "query_prompt", "passage_prompt", "device", "runtime", "trust_remote_code"
_MODEL_OPTIONS = *_MODEL_FIELDS, "revision", "int8"  # these two become part of the model's name


class LocalEmbedding(BaseEmbedding):
    """A sentence-transformers model, by hub name or folder, loaded on first use.

    The options are `LocalModel`'s and `BaseEmbedding`'s. Pass a `LocalModel` itself to share one
    that is already loaded.
    """

    # These are fields so that they are part of an ingestion cache's keys, and reach workers.
    query_prompt: str | None = None
    passage_prompt: str | None = None
    device: str | None = None
    # These are left out unless they are set, so that caches made without them keep their keys.
    runtime: Runtime | None = Field(default=None, exclude_if=not_)
    trust_remote_code: bool = Field(default=False, exclude_if=not_)
    _model: LocalModel = PrivateAttr()

    def __init__(
        self, model_name: str | os.PathLike[str] | LocalModel = DEFAULT_MODEL, **options: Any
    ) -> None:
        for name in options.keys() - type(self).model_fields.keys() - {*_MODEL_OPTIONS}:
            raise InputError(f"LocalEmbedding has no argument {name!r}.")
        own = {name: options.pop(name) for name in _MODEL_OPTIONS if name in options}
        if isinstance(model_name, LocalModel) and own:
            raise InputError(f"Give {', '.join(own)} to the LocalModel itself.")
        model = model_name if isinstance(model_name, LocalModel) else LocalModel(model_name, **own)
        options |= {name: getattr(model, name) for name in _MODEL_FIELDS}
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
        return cast(Embedding, self._model.embed_query(query).tolist())

    def _get_text_embeddings(self, texts: list[str]) -> list[Embedding]:
        return cast(list[Embedding], self._model.embed_passages(texts).tolist())

    def _get_text_embedding(self, text: str) -> Embedding:
        return self._get_text_embeddings([text])[0]

    _aget_query_embedding = threaded(_get_query_embedding)
    _aget_text_embeddings = threaded(_get_text_embeddings)
    _aget_text_embedding = threaded(_get_text_embedding)


def embedder_of(model: BaseEmbedding) -> Embedder:
    """What a `Collection` needs to recognise this model."""
    if not isinstance(model, BaseEmbedding):
        raise InputError(f"embed_model must be a BaseEmbedding, not {type(model).__name__}.")
    name = type(model).__name__ if model.model_name == "unknown" else model.model_name
    passages, query = _Uncached(model, "passages"), _Uncached(model, "query")
    return Embedder(name, passages, query, min(BATCH, model.embed_batch_size))


@dataclass(frozen=True, eq=False)
class _Uncached:
    """Calls a model directly, since its cache could answer with another model's vectors."""

    model: BaseEmbedding
    kind: Literal["passages", "query"]

    def __call__(self, given: Any) -> Any:
        if self.kind == "query":
            return self.model._get_query_embedding(given)
        calls = batched(given, self.model.embed_batch_size, strict=False)  # a service's limit
        return [vector for texts in calls for vector in self.model._get_text_embeddings([*texts])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Uncached) and other.model is self.model

    def __hash__(self) -> int:
        return id(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a copy, since LlamaIndex deletes from a model whatever it cannot pickle."""
        return _Uncached, (copy(self.model), self.kind)
