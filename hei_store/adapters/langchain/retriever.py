"""The retriever that `HEIVectorStore.as_retriever` returns."""

from collections.abc import Collection
from typing import Any, ClassVar

from langchain_core.callbacks import (
    AsyncCallbackManagerForRetrieverRun,
    CallbackManagerForRetrieverRun,
)
from langchain_core.documents import Document
from langchain_core.retrievers import LangSmithRetrieverParams
from langchain_core.vectorstores import VectorStoreRetriever
from pydantic import model_validator

from hei_store.adapters.langchain import search
from hei_store.adapters.langchain.embeddings import model_name
from hei_store.adapters.langchain.filters import both, tree_of
from hei_store.model.errors import InputError


class HEIRetriever(VectorStoreRetriever):
    """Searches with `search_kwargs`, which a call's own keywords override.

    Any search option may also be given directly, as in `HEIRetriever(vectorstore=store, k=8)`.
    A misspelt one is an `InputError`.
    """

    filter: Any = None
    """Holds for every search, as well as any filter in `search_kwargs` or in the call."""

    allowed_search_types: ClassVar[Collection[str]] = tuple(search.SEARCH_TYPES)

    def __init__(self, **given: Any) -> None:
        # Checked here, as pydantic would hide our errors inside its own.
        fields = {name: given.pop(name) for name in type(self).model_fields if name in given}
        options = fields["search_kwargs"] = given | (fields.get("search_kwargs") or {})
        search_type = fields.get("search_type", "similarity")
        search.check_names(search.options_for(search_type, options))
        tree_of(both(fields.get("filter"), options.get("filter")))
        if search_type == "similarity_score_threshold" and options.get("score_threshold") is None:
            raise InputError(f"The search type {search_type} needs a score_threshold, from 0 to 1.")
        super().__init__(**fields)

    @model_validator(mode="before")
    @classmethod
    def validate_search_type(cls, values: dict[str, Any]) -> Any:
        """Replaces the inherited check, which refuses a threshold of 0 or 1 for being an int."""
        return values

    def _options(self, overrides: dict[str, Any]) -> dict[str, Any]:
        options = self.search_kwargs | overrides
        options.pop("verbose", None)  # meant for the callbacks
        options["filter"] = both(self.filter, options.get("filter"))
        return options

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return self.vectorstore.search(query, self.search_type, **self._options(kwargs))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        return await self.vectorstore.asearch(query, self.search_type, **self._options(kwargs))

    def _get_ls_params(self, **kwargs: Any) -> LangSmithRetrieverParams:
        params = super()._get_ls_params(**kwargs)
        embeddings = self.vectorstore.embeddings
        if embeddings is not None and (name := model_name(embeddings)):
            params["ls_embedding_model"] = name
        return params
