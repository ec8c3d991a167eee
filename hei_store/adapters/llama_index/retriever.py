"""The retrievers that `HEIVectorStoreIndex.as_retriever` gives."""

from dataclasses import replace
from typing import Any

from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle
from llama_index.core.vector_stores.types import VectorStoreQueryResult


class HEIRetriever(VectorIndexRetriever):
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
