"""Embedding and reranking models that run in this process."""

from hei_store.embedding.local import LocalModel, LocalReranker

__all__ = ["LocalModel", "LocalReranker"]
