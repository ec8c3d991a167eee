"""One search in LangChain's terms: its options going in, its documents and scores coming out."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from langchain_core.documents import Document
from numpy.typing import ArrayLike

from hei_store.adapters.langchain.documents import document_of
from hei_store.adapters.langchain.filters import DocumentFilter, both, tree_of
from hei_store.collection import Collection
from hei_store.model.checks import as_floats
from hei_store.model.errors import InputError
from hei_store.model.request import Options

Scored = list[tuple[Document, float]]
OPTIONS = (
    *("k", "filter", "query_filter", "recall", "lambda_mult", "score_threshold", "score_key"),
    *Options.__annotations__,
)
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


def check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in OPTIONS:
            raise InputError(f"Unknown search option {name!r}. Use {', '.join(OPTIONS)}.")


class Search:
    """Takes `Collection.search`'s options, with LangChain's own beside them."""

    def __init__(
        self,
        collection: Collection,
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
        check_names(options)
        if score_threshold is not None and not (
            isinstance(score_threshold, Real) and not math.isnan(score_threshold)
        ):
            raise InputError(f"score_threshold must be a number, not {score_threshold!r}.")
        if question is not None:
            options.setdefault("text", question)
        # As in `Collection.search`, a vector and `text=` ask for hybrid. A question alone is dense.
        hybrid = question is None and options.get("text") is not None
        options["mode"] = options.get("mode") or ("hybrid" if hybrid else "dense")
        if lambda_mult is not None:
            options.setdefault("mmr", lambda_mult)
        self._collection, self._k = collection, k
        self._filter = tree_of(both(filter, query_filter))
        self._threshold, self._score_key, self._options = score_threshold, score_key, options
        self._query_vectors = 1  # a MaxSim score is a sum over this many

    @property
    def needs_vector(self) -> bool:
        return bool(self._options["mode"] != "keyword")

    def run(self, vector: ArrayLike | None) -> Scored:
        if self._options["mode"] == "maxsim" and vector is not None:
            self._query_vectors = len(np.atleast_2d(as_floats(vector, "The query")))
        scored = []
        for hit in self._collection.search(vector, self._k, self._filter, **self._options):
            if self._threshold is None or self.relevance(hit.score) >= self._threshold:
                document = document_of(hit)
                if hit.window:
                    document.page_content = hit.passage
                if self._score_key is not None:
                    document.metadata[self._score_key] = hit.score
                scored.append((document, hit.score))
        return scored

    def relevance(self, score: float) -> float:
        """A score of this search on LangChain's scale from 0 to 1, never reversing the order."""
        mode = self._options["mode"]
        if self._options.get("rerank"):
            return (1 + math.tanh(score / 2)) / 2  # the logistic function, which cannot overflow
        if mode == "keyword":
            return score / (1 + score)
        score /= self._query_vectors
        if mode != "hybrid" and self._collection.config.metric == "euclidean":
            return 1 / (1 - score)
        return min(1.0, max(0.0, score))

    def with_relevance(self, scored: Scored) -> Scored:
        return [(document, self.relevance(score)) for document, score in scored]


def unscored(scored: Scored) -> list[Document]:
    return [document for document, _ in scored]
