"""hei_store for LlamaIndex."""

from hei_store.model.errors import needs_extra

with needs_extra("llama-index"):
    from hei_store.adapters.llama_index.docstore import HEIDocumentStore
    from hei_store.adapters.llama_index.embeddings import LocalEmbedding, embedder_of
    from hei_store.adapters.llama_index.index import HEIVectorStoreIndex
    from hei_store.adapters.llama_index.index_store import HEIIndexStore
    from hei_store.adapters.llama_index.kvstore import HEIKVStore
    from hei_store.adapters.llama_index.nodes import node_of, records_of
    from hei_store.adapters.llama_index.store import HEIVectorStore

__all__ = [
    "HEIDocumentStore",
    "HEIIndexStore",
    "HEIKVStore",
    "HEIVectorStore",
    "HEIVectorStoreIndex",
    "LocalEmbedding",
    "embedder_of",
    "node_of",
    "records_of",
]
