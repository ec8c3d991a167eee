"""The searching half of `HEIVectorStore`: LangChain's many methods over one `Search`."""

from collections.abc import Callable
from typing import Any

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.runnables import run_in_executor
from langchain_core.vectorstores import VectorStore
from numpy.typing import ArrayLike

from hei_store.adapters.langchain.retriever import HEIRetriever
from hei_store.adapters.langchain.search import Scored, Search, options_for, unscored
from hei_store.adapters.threaded import threaded
from hei_store.collection import Collection
from hei_store.model.errors import InputError
from hei_store.model.plain import mended


class Searchable(VectorStore):
    """Every method takes every search option, and raises an `InputError` for an unknown one."""

    def __init__(self, collection: Collection, embedding: Embeddings | None) -> None:
        self.collection, self._embedding = collection, embedding

    @property
    def embeddings(self) -> Embeddings | None:
        return self._embedding

    @property
    def _model(self) -> Embeddings:
        if self._embedding is None:
            raise InputError("This store has no model to embed text. Open it with embedding=.")
        return self._embedding

    def as_retriever(self, **kwargs: Any) -> HEIRetriever:
        """Takes `search_type` and `search_kwargs`, or any search option directly."""
        tags = kwargs.pop("tags", None) or self._get_retriever_tags()
        return HEIRetriever(vectorstore=self, tags=tags, **kwargs)

    def _answer(self, query: str, search: Search) -> Scored:
        return search.run(self._model.embed_query(mended(query)) if search.needs_vector else None)

    async def _aanswer(self, query: str, search: Search) -> Scored:
        vector = await self._model.aembed_query(mended(query)) if search.needs_vector else None
        return await run_in_executor(None, search.run, vector)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return Search(self.collection, None).relevance

    # By text

    def search(self, query: str, search_type: str, **kwargs: Any) -> list[Document]:
        """`search_type` is one of LangChain's three, or "hybrid" or "keyword"."""
        return self.similarity_search(query, **options_for(search_type, kwargs))

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return unscored(self.similarity_search_with_score(query, k, **kwargs))

    def similarity_search_with_score(self, query: str, k: int = 4, **kwargs: Any) -> Scored:
        """A score is the true similarity, and higher is better."""
        return self._answer(query, Search(self.collection, query, k, **kwargs))

    def similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        """Scores run from 0 to 1. By default they are the cosine, clamped."""
        search = Search(self.collection, query, k, **kwargs)
        return search.with_relevance(self._answer(query, search))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        """Pick from the best `fetch_k` that pass the filter, or the best `k` if that is more."""
        return self.similarity_search(query, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs)

    async def asearch(self, query: str, search_type: str, **kwargs: Any) -> list[Document]:
        return await self.asimilarity_search(query, **options_for(search_type, kwargs))

    async def asimilarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return unscored(await self.asimilarity_search_with_score(query, k, **kwargs))

    async def asimilarity_search_with_score(self, query: str, k: int = 4, **kwargs: Any) -> Scored:
        return await self._aanswer(query, Search(self.collection, query, k, **kwargs))

    async def asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Scored:
        search = Search(self.collection, query, k, **kwargs)
        return search.with_relevance(await self._aanswer(query, search))

    async def amax_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        return await self.asimilarity_search(
            query, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs
        )

    # Some of LangChain's own retrievers call the private names.
    _similarity_search_with_relevance_scores = similarity_search_with_relevance_scores
    _asimilarity_search_with_relevance_scores = asimilarity_search_with_relevance_scores

    # By vector. The inherited async forms run these on a thread.

    def similarity_search_by_vector(
        self, embedding: ArrayLike, k: int = 4, **kwargs: Any
    ) -> list[Document]:
        return unscored(self.similarity_search_with_score_by_vector(embedding, k, **kwargs))

    def similarity_search_with_score_by_vector(
        self, embedding: ArrayLike, k: int = 4, **kwargs: Any
    ) -> Scored:
        return Search(self.collection, None, k, **kwargs).run(embedding)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: ArrayLike,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        return self.similarity_search_by_vector(
            embedding, k, fetch_k=fetch_k, lambda_mult=lambda_mult, **kwargs
        )

    asimilarity_search_with_score_by_vector = threaded(similarity_search_with_score_by_vector)
