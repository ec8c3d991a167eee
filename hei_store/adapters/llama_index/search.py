"""One `VectorStoreQuery` as a search, and the retrievers that `HEIVectorStoreIndex` gives."""

from dataclasses import replace
from inspect import signature
from typing import Any

from llama_index.core import chat_engine
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle, QueryType
from llama_index.core.vector_stores import VectorStoreQuery, VectorStoreQueryResult
from llama_index.core.vector_stores.types import VectorStoreQueryMode

from hei_store.adapters.llama_index.filters import SOURCE_KEY, in_documents, tree_of, with_ids
from hei_store.adapters.llama_index.nodes import node_of
from hei_store.collection import Collection
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError
from hei_store.model.plain import mended
from hei_store.model.request import Options

OPTIONS = ("filter", "recall", "mmr_threshold", "mmr_prefetch_k", *Options.__annotations__)
_OUR_NAMES = {"mmr_threshold": "mmr", "mmr_prefetch_k": "fetch_k"}
_MODES: dict[str, dict[str, Any]] = {  # the options that each implies
    VectorStoreQueryMode.DEFAULT: {"mode": "dense"},
    VectorStoreQueryMode.MMR: {"mode": "dense", "mmr": 0.5},
    VectorStoreQueryMode.HYBRID: {"mode": "hybrid"},
    VectorStoreQueryMode.TEXT_SEARCH: {"mode": "keyword"},
    VectorStoreQueryMode.SPARSE: {"mode": "keyword"},
}
_RETRIEVER_OPTIONS = {"vector_store_kwargs", *signature(VectorIndexRetriever).parameters}
_RETRIEVER_OPTIONS -= {"index", "kwargs"}
_ENGINE_OPTIONS = {  # `as_query_engine` and `as_chat_engine` hand these to the retriever too
    *signature(RetrieverQueryEngine.from_args).parameters,
    *signature(chat_engine.ContextChatEngine.from_defaults).parameters,
    *signature(chat_engine.CondensePlusContextChatEngine.from_defaults).parameters,
    *signature(chat_engine.CondenseQuestionChatEngine.from_defaults).parameters,
}
_STORE_OPTIONS = [name for name in OPTIONS if name not in _RETRIEVER_OPTIONS]


def search(
    collection: Collection, query: VectorStoreQuery, given: dict[str, Any]
) -> VectorStoreQueryResult:
    k, options = _options(query, given)
    # LlamaIndex's retriever sends an empty list of nodes when it means all of them.
    by_id = with_ids(query.node_ids) if query.node_ids else None
    by_document = None if query.doc_ids is None else in_documents(collection, query.doc_ids)
    tree = tree_of(query.filters, options.pop("filter", None), by_id, by_document)
    if query.query_embedding is None and not options["text"] and options["mode"] != "keyword":
        # There is nothing to rank by, as when an auto-retriever turns a question into filters.
        records = collection.records(tree, offset=options.get("offset", 0), limit=k)
        nodes = [node_of(record) for record in records]
        return VectorStoreQueryResult(nodes, None, [node.node_id for node in nodes])
    hits = collection.search(query.query_embedding, k, tree, **options)
    nodes = [node_of(hit) for hit in hits]
    for node, hit in zip(nodes, hits, strict=True):
        if len(hit.window) > 1:
            node.set_content(hit.passage)
    return VectorStoreQueryResult(nodes, [hit.score for hit in hits], [hit.id for hit in hits])


def _options(query: VectorStoreQuery, given: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    if query.mode not in _MODES:
        raise InputError(
            f"The query mode {getattr(query.mode, 'value', query.mode)!r} is not supported."
            " Use default, mmr, hybrid, text_search or sparse."
        )
    k, options = query.similarity_top_k, {"text": query.query_str} | _MODES[query.mode]
    if options["mode"] == "keyword" and query.sparse_top_k is not None:
        k = query.sparse_top_k
    if options["mode"] == "hybrid":
        if query.sparse_top_k is not None:
            options["fetch_k"] = max(k, query.sparse_top_k)
        if query.hybrid_top_k is not None:
            k = query.hybrid_top_k
    for name, value in {"alpha": query.alpha, "mmr": query.mmr_threshold, **given}.items():
        if name not in OPTIONS:
            raise InputError(f"Unknown search option {name!r}. Use {', '.join(OPTIONS)}.")
        if value is not None:
            options[_OUR_NAMES.get(name, name)] = value
    if "group_by" in options:
        options["group_by"] = _with_source(options["group_by"])
    return whole_number("similarity_top_k", k), options


def _with_source(keys: Any) -> Any:
    """A node's `ref_doc_id` is its record's source."""
    if isinstance(keys, list | tuple):
        return type(keys)(map(_with_source, keys))
    return "$source" if keys == SOURCE_KEY else keys


def take_store_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Move the store's options out of `as_retriever`'s arguments, and refuse unknown ones.

    LlamaIndex would ignore those, and a misspelt filter would be a leak.
    """
    direct = {name: arguments.pop(name) for name in _STORE_OPTIONS if name in arguments}
    for name in arguments.keys() - _RETRIEVER_OPTIONS - _ENGINE_OPTIONS:
        known = ", ".join((*sorted(_RETRIEVER_OPTIONS), *_STORE_OPTIONS))
        raise InputError(f"Unknown option {name!r}. Use an engine's own, or {known}.")
    nested = arguments.get("vector_store_kwargs") or {}
    return {**nested, **direct, "filter": tree_of(nested.get("filter"), direct.get("filter"))}


def _encodable(query: QueryType) -> QueryType:
    if isinstance(query, str):
        return mended(query)
    texts = list(map(mended, query.embedding_strs))
    return query if texts == query.embedding_strs else replace(query, custom_embedding_strs=texts)


class HEIRetriever(VectorIndexRetriever):
    """Mends a question that has lone surrogates, and embeds none for a keyword search."""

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
