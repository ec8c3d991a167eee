"""LangChain's own suites, with nothing overridden."""

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_tests.integration_tests import (
    RetrieversIntegrationTests,
    VectorStoreIntegrationTests,
)

from hei_store import HEIVectorStore
from hei_store.adapters.langchain import HEIRetriever


@pytest.fixture(params=["in memory", "on a file"])
def place(request, path):
    return path if request.param == "on a file" else None


class TestVectorStore(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, place):
        with HEIVectorStore(self.get_embeddings(), place) as store:
            yield store


class TestRetriever(RetrieversIntegrationTests):
    retriever_constructor = HEIRetriever
    retriever_query_example = "a question"

    @pytest.fixture(autouse=True)
    def open_store(self, place):
        model = DeterministicFakeEmbedding(size=6)
        with HEIVectorStore.from_texts(list("abcde"), model, path=place) as self.store:
            yield

    @property
    def retriever_constructor_params(self):
        return {"vectorstore": self.store}
