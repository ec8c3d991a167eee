"""One search in LangChain's terms, and the retriever that repeats one."""

import math
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from langchain_core.documents import Document
from langchain_core.retrievers import LangSmithRetrieverParams
from langchain_core.vectorstores import VectorStoreRetriever
from numpy.typing import ArrayLike

from hei_store.adapters.langchain.documents import document_of
from hei_store.adapters.langchain.embeddings import model_name
from hei_store.adapters.langchain.filters import DocumentFilter, both, tree_of
from hei_store.collection import Collection
from hei_store.model.checks import as_floats
from hei_store.model.errors import InputError
from hei_store.model.request import Options

Scored = list[tuple[Document, float]]
_OWN = "k", "filter", "query_filter", "recall", "lambda_mult", "score_threshold", "score_key"
OPTIONS = *_OWN, *Options.__annotations__
SEARCH_TYPES: dict[str, dict[str, Any]] = {  # the options that each implies
    "similarity": {},
    "similarity_score_threshold": {},
    "mmr": {"fetch_k": 20, "lambda_mult": 0.5},
    "hybrid": {"mode": "hybrid"},
    "keyword": {"mode": "keyword"},
}


def options_for(search_type: str, options: dict[str, Any]) -> dict[str, Any]:
    if search_type not in SEARCH_TYPES:
        raise InputError(f"Unknown search_type {search_type!r}. Use {', '.join(SEARCH_TYPES)}.")
    return SEARCH_TYPES[search_type] | options


class Search:
    """Takes `Collection.search`'s options, with LangChain's own beside them."""

    def __init__(
        self,
        question: str | None,
        /,
        k: int = 4,
        *,
        filter: DocumentFilter = None,
        query_filter: DocumentFilter = None,  # a self-query's, which must not replace `filter`
        lambda_mult: float | None = None,
        score_threshold: float | None = None,
        score_key: str | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - OPTIONS:
            raise InputError(f"Unknown search option {name!r}. Use {', '.join(OPTIONS)}.")
        least = score_threshold
        if least is not None and not (isinstance(least, Real) and not math.isnan(least)):
            raise InputError(f"score_threshold must be a number, not {least!r}.")
        if question is not None:
            options.setdefault("text", question)
        # As in `Collection.search`, a vector and `text=` ask for hybrid. A question alone is dense.
        hybrid = question is None and options.get("text") is not None
        options["mode"] = options.get("mode") or ("hybrid" if hybrid else "dense")
        if lambda_mult is not None:
            options.setdefault("mmr", lambda_mult)
        self._k, self._filter = k, tree_of(both(filter, query_filter))
        self._threshold, self._score_key, self._options = score_threshold, score_key, options
        self._query_vectors = 1  # a MaxSim score is a sum over this many
        self.needs_vector = options["mode"] != "keyword"

    def run(
        self, collection: Collection, vector: ArrayLike | None, relevance: bool = False
    ) -> Scored:
        """The documents, each with its raw score or with its `relevance`."""
        if self._options["mode"] == "maxsim" and vector is not None:
            self._query_vectors = len(np.atleast_2d(as_floats(vector, "The query")))
        scored, metric = [], collection.config.metric
        for hit in collection.search(vector, self._k, self._filter, **self._options):
            if self._threshold is None or self.relevance(metric, hit.score) >= self._threshold:
                document = document_of(hit)
                if hit.window:
                    document.page_content = hit.passage
                if self._score_key is not None:
                    document.metadata[self._score_key] = hit.score
                score = self.relevance(metric, hit.score) if relevance else hit.score
                scored.append((document, score))
        return scored

    def relevance(self, metric: str, score: float) -> float:
        """A score of this search on LangChain's scale from 0 to 1, never reversing the order."""
        mode = self._options["mode"]
        if self._options.get("rerank"):
            return (1 + math.tanh(score / 2)) / 2  # the logistic function, which cannot overflow
        if mode == "keyword":
            return score / (1 + score)
        score /= self._query_vectors
        if mode != "hybrid" and metric == "euclidean":
            return 1 / (1 - score)
        return min(1.0, max(0.0, score))


class HEIRetriever(VectorStoreRetriever):
    """Searches with `search_kwargs`, which a call's own keywords override.

    Any search option may also be given directly, as in `HEIRetriever(vectorstore=store, k=8)`.
    A misspelt one is an `InputError`.
    """

    filter: Any = None
    """Holds for every search, as well as any filter in `search_kwargs` or in the call."""

    allowed_search_types: ClassVar[tuple[str, ...]] = tuple(SEARCH_TYPES)

    def __init__(self, **given: Any) -> None:
        fields = {name: given.pop(name) for name in type(self).model_fields if name in given}
        options = fields["search_kwargs"] = given | (fields.get("search_kwargs") or {})
        search_type = fields.get("search_type", "similarity")
        # These two are only checks. In a validator, pydantic would hide our errors inside its own.
        tree_of(fields.get("filter"))
        Search(None, **options_for(search_type, options))
        if search_type == "similarity_score_threshold":
            if (least := options.get("score_threshold")) is None:
                raise InputError(f"{search_type} needs a score_threshold, from 0 to 1.")
            options["score_threshold"] = float(least)  # the inherited check refuses an int
        super().__init__(**fields)

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        options = self.search_kwargs | overrides
        options.pop("verbose", None)  # meant for the callbacks
        options["filter"] = both(self.filter, options.get("filter"))
        return options

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **kwargs: Any
    ) -> list[Document]:
        return self.vectorstore.search(query, self.search_type, **self._options(kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **kwargs: Any
    ) -> list[Document]:
        return await self.vectorstore.asearch(query, self.search_type, **self._options(kwargs))

    def _get_ls_params(self, **kwargs: Any) -> LangSmithRetrieverParams:
        params = super()._get_ls_params(**kwargs)
        embeddings = self.vectorstore.embeddings
        if embeddings is not None and (name := model_name(embeddings)):
            params["ls_embedding_model"] = name
        return params
