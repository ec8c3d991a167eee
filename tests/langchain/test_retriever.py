import asyncio
from datetime import datetime

import pytest
from langchain_classic.retrievers import ParentDocumentRetriever, TimeWeightedVectorStoreRetriever
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.runnables import ConfigurableField
from langchain_core.stores import InMemoryStore
from langchain_core.tools import create_retriever_tool
from langchain_text_splitters import CharacterTextSplitter

from hei_store import HEIVectorStore, InputError
from tests.langchain.models import AsyncOnly, Model, ids_of, texts_of


def tenants_of(documents):
    return [document.metadata["tenant"] for document in documents]


@pytest.mark.parametrize("search_type", ["similarity", "mmr", "hybrid", "keyword"])
def test_k_and_filter_hold_however_they_are_given(tenants, search_type):
    options = {"k": 3, "filter": {"tenant": "a"}}
    for found in (
        tenants.as_retriever(search_type=search_type, **options).invoke("note 1"),
        tenants.as_retriever(search_type=search_type, search_kwargs=options).invoke("note 1"),
        tenants.as_retriever(search_type=search_type).invoke("note 1", **options),
    ):
        assert tenants_of(found) == ["a"] * 3


def test_a_call_can_narrow_the_retrievers_own_filter_but_not_lift_it(tenants):
    retriever = tenants.as_retriever(filter={"tenant": "a"}, k=12)
    assert sorted(ids_of(retriever.invoke("note", filter={"n": {"$lt": 4}}))) == ["0", "2"]
    assert tenants_of(retriever.invoke("note", filter=None)) == ["a"] * 6
    configurable = retriever.configurable_fields(search_kwargs=ConfigurableField("options"))
    found = configurable.invoke("note", {"configurable": {"options": {"k": 5}}})
    assert tenants_of(found) == ["a"] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fitler": {"tenant": "a"}}, "'fitler'"),
        ({"search_kwargs": {"top_k": 3}}, "'top_k'"),
        ({"search_type": "hibrid"}, "hybrid"),
        ({"filter": {"n": {"$above": 3}}}, "above"),
        ({"search_type": "similarity_score_threshold"}, "score_threshold"),
    ],
)
def test_a_mistake_raises_when_the_retriever_is_made(store, options, message):
    with pytest.raises(InputError, match=message):
        store.as_retriever(**options)


def test_a_threshold_leaves_out_weaker_documents():
    table = {"east": [1, 0], "near": [4, 3], "north": [0, 1]}
    store = HEIVectorStore.from_texts(list(table), Model(table))
    retriever = store.as_retriever(
        search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.7}
    )
    assert texts_of(retriever.invoke("east")) == ["east", "near"]
    assert texts_of(retriever.invoke("east", score_threshold=1)) == ["east"]


async def test_batches_and_gathered_calls_answer_each_question(tenants):
    retriever, questions = tenants.as_retriever(k=1), [f"note {n}" for n in range(12)]
    for answers in (
        retriever.batch(questions),
        await retriever.abatch(questions),
        await asyncio.gather(*map(retriever.ainvoke, questions)),
    ):
        assert [found.page_content for (found,) in answers] == questions


async def test_async_methods_await_the_model(model):
    store = await HEIVectorStore.afrom_documents([Document("a")], AsyncOnly(model))
    await asyncio.gather(
        store.aadd_texts(["b"]),
        store.aadd_documents([Document("c")]),
        store.aadd_embeddings([("d", model.embed_query("d"))]),
    )
    for search_type in ("similarity", "similarity_score_threshold", "mmr", "hybrid"):
        retriever = store.as_retriever(search_type=search_type, k=1, score_threshold=0.1)
        assert [texts_of(await retriever.ainvoke(text))[0] for text in "abcd"] == list("abcd")
    other = await HEIVectorStore.afrom_texts(["e"], AsyncOnly(model))
    assert texts_of(await other.amax_marginal_relevance_search("e")) == ["e"]
    assert len(await other.asimilarity_search_with_relevance_scores("e")) == 1


def test_traces_name_the_store_and_the_model(tenants):
    class Tracer(BaseCallbackHandler):
        def on_retriever_start(self, serialized, query, *, tags, metadata, **kwargs):
            self.tags, self.metadata = tags, metadata

    tracer = Tracer()
    tenants.as_retriever(metadata={"team": "x"}).invoke("note", {"callbacks": [tracer]})
    assert tracer.tags == ["HEIVectorStore", "Model"]
    expected = {
        "team": "x",
        "ls_retriever_name": "hei",
        "ls_vector_store_provider": "HEIVectorStore",
        "ls_embedding_provider": "Model",
        "ls_embedding_model": "hashing",
    }
    assert expected.items() <= tracer.metadata.items()


async def test_a_retriever_is_a_tool(tenants):
    tool = create_retriever_tool(tenants.as_retriever(k=1), "notes", "Searches the notes.")
    assert tool.invoke({"query": "note 3"}) == await tool.ainvoke("note 3") == "note 3"


def test_a_child_chunk_finds_its_parent(store):
    retriever = ParentDocumentRetriever(
        vectorstore=store,
        docstore=InMemoryStore(),
        child_splitter=CharacterTextSplitter(" ", chunk_size=5, chunk_overlap=0),
        search_kwargs={"k": 1},
    )
    retriever.add_documents([Document("apple pear plum"), Document("iron zinc lead")])
    assert store.count() == 6
    assert texts_of(retriever.invoke("zinc")) == ["iron zinc lead"]


def test_a_time_weighted_retriever_stores_its_datetimes(store):
    retriever, then = TimeWeightedVectorStoreRetriever(vectorstore=store, k=1), datetime(2020, 1, 2)
    retriever.add_documents([Document("a"), Document("b")], current_time=then)
    assert store.count({"created_at": then}) == 2
    assert texts_of(retriever.invoke("a")) == ["a"]
