"""The retrievers that `HEIVectorStoreIndex.as_retriever` gives."""

from dataclasses import replace
from inspect import signature
from typing import Any

from llama_index.core.chat_engine import (
    CondensePlusContextChatEngine,
    CondenseQuestionChatEngine,
    ContextChatEngine,
)
from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import NodeWithScore, QueryBundle, QueryType
from llama_index.core.vector_stores.types import VectorStoreQueryResult

from hei_store.adapters.llama_index.filters import all_of, tree_of
from hei_store.adapters.llama_index.search import OPTIONS
from hei_store.model.errors import InputError
from hei_store.model.plain import mended

_RETRIEVER_OPTIONS = (
    *(
        name
        for name in signature(VectorIndexRetriever).parameters
        if name not in ("index", "kwargs")
    ),
    "vector_store_kwargs",
)
_STORE_OPTIONS = tuple(name for name in OPTIONS if name not in _RETRIEVER_OPTIONS)
_ENGINE_OPTIONS = {  # `as_query_engine` and `as_chat_engine` hand these to the retriever too
    *signature(RetrieverQueryEngine.from_args).parameters,
    *signature(ContextChatEngine.from_defaults).parameters,
    *signature(CondensePlusContextChatEngine.from_defaults).parameters,
    *signature(CondenseQuestionChatEngine.from_defaults).parameters,
}


def take_store_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Move the store's options out of `as_retriever`'s arguments, and refuse unknown ones.

    LlamaIndex would ignore those, and a misspelt filter would be a leak.
    """
    direct = {name: arguments.pop(name) for name in _STORE_OPTIONS if name in arguments}
    for name in arguments.keys() - _RETRIEVER_OPTIONS - _ENGINE_OPTIONS:
        known = ", ".join((*_RETRIEVER_OPTIONS, *_STORE_OPTIONS))
        raise InputError(f"Unknown option {name!r}. Use an engine's own, or {known}.")
    nested = arguments.get("vector_store_kwargs") or {}
    tree = all_of(tree_of(nested.get("filter")), tree_of(direct.get("filter")))
    return {**nested, **direct, "filter": tree}


def _encodable(query: QueryType) -> QueryType:
    if isinstance(query, str):
        return mended(query)
    texts = list(map(mended, query.embedding_strs))
    return query if texts == query.embedding_strs else replace(query, custom_embedding_strs=texts)


class HEIRetriever(VectorIndexRetriever):
    def retrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return super().retrieve(_encodable(str_or_query_bundle))

    async def aretrieve(self, str_or_query_bundle: QueryType) -> list[NodeWithScore]:
        return await super().aretrieve(_encodable(str_or_query_bundle))

    def _needs_embedding(self) -> bool:
        mode = self._kwargs.get("mode")
        return super()._needs_embedding() if mode is None else bool(mode != "keyword")

    def _determine_nodes_to_fetch(self, query_result: VectorStoreQueryResult) -> list[str]:
        """The store gives whole nodes of every kind, so the docstore has nothing to add."""
        return []


class MaxSimRetriever(HEIRetriever):
    """Searches with a vector for each of a query's `custom_embedding_strs`, not with their mean."""

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        vectors: Any = query_bundle.embedding
        if vectors is None:
            embed = self._embed_model.get_query_embedding
            vectors = [embed(text) for text in query_bundle.embedding_strs]
        return self._get_nodes_with_embeddings(replace(query_bundle, embedding=vectors))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        vectors: Any = query_bundle.embedding
        if vectors is None:
            embed = self._embed_model.aget_query_embedding
            vectors = [await embed(text) for text in query_bundle.embedding_strs]
        return await self._aget_nodes_with_embeddings(replace(query_bundle, embedding=vectors))
