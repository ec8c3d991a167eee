"""One `VectorStoreQuery` as a search of a collection."""

from itertools import islice
from typing import Any

from llama_index.core.schema import BaseNode
from llama_index.core.vector_stores.types import (
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)

from hei_store.adapters.llama_index.filters import all_of, in_documents, tree_of, with_ids
from hei_store.adapters.llama_index.nodes import node_of
from hei_store.collection import Collection
from hei_store.model.checks import whole_number
from hei_store.model.errors import InputError
from hei_store.model.filters import Filter
from hei_store.model.records import Hit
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


def search(
    collection: Collection, query: VectorStoreQuery, given: dict[str, Any]
) -> VectorStoreQueryResult:
    k, options = _options(query, given)
    tree = all_of(
        tree_of(query.filters),
        tree_of(options.pop("filter", None)),
        # LlamaIndex's retriever sends an empty list of nodes when it means all of them.
        with_ids(query.node_ids) if query.node_ids else None,
        None if query.doc_ids is None else in_documents(collection, query.doc_ids),
    )
    if query.query_embedding is None and not options["text"] and options["mode"] != "keyword":
        return _first(collection, k, tree)
    hits = collection.search(query.query_embedding, k, tree, **options)
    return VectorStoreQueryResult(
        [_passage_of(hit) for hit in hits], [hit.score for hit in hits], [hit.id for hit in hits]
    )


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
    return whole_number("similarity_top_k", k), options


def _first(collection: Collection, k: int, tree: Filter | None) -> VectorStoreQueryResult:
    """With nothing to rank by, as when an auto-retriever turns a whole question into filters."""
    nodes = [node_of(record) for record in islice(collection.records(tree, page_size=k), k)]
    return VectorStoreQueryResult(nodes, None, [node.node_id for node in nodes])


def _passage_of(hit: Hit) -> BaseNode:
    node = node_of(hit)
    if len(hit.window) > 1:
        node.set_content(hit.passage)
    return node
