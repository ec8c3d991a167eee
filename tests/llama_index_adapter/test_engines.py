import json
from functools import partial

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.postprocessor import PrevNextNodePostprocessor
from llama_index.core.retrievers import QueryFusionRetriever, VectorIndexAutoRetriever
from llama_index.core.vector_stores import MetadataInfo, VectorStoreInfo

from hei_store import InputError
from tests.llama_index_adapter.parts import Scripted, only, texts_of


@pytest.fixture(params=["ours", "plain"])
def either(request, index, model):
    if request.param == "ours":
        return index
    return VectorStoreIndex.from_vector_store(index.vector_store, embed_model=model)


async def test_a_query_engine_answers_from_the_filtered_passages(either):
    engine = either.as_query_engine(Scripted(), filters=only("year", 2021))
    for response in engine.query("owls or yeast"), await engine.aquery("owls or yeast"):
        assert "yeast makes dough rise" in str(response) and "owls hunt" not in str(response)
        assert response.source_nodes[0].node.ref_doc_id == "bread"


@pytest.mark.parametrize("chat_mode", ["context", "condense_plus_context"])
def test_a_chat_engine_retrieves_for_each_turn(either, chat_mode):
    engine = either.as_chat_engine(chat_mode, Scripted(reply="herons"), similarity_top_k=1)
    assert texts_of(engine.chat("owls").source_nodes) == ["owls hunt at night"]
    assert texts_of(engine.chat("and herons").source_nodes) == ["herons wade in rivers"]


@pytest.mark.parametrize("use_async", [False, True])
def test_query_fusion_joins_dense_and_keyword_retrievers(either, use_async):
    retrievers = [
        either.as_retriever(similarity_top_k=1, vector_store_query_mode=mode)
        for mode in ("default", "text_search")
    ]
    fusion = QueryFusionRetriever(
        retrievers, Scripted(reply="XK42"), mode="reciprocal_rerank", use_async=use_async
    )
    assert set(texts_of(fusion.retrieve("owls"))) == {"owls hunt at night", "order bolt XK42 today"}


@pytest.mark.parametrize("question", ["owls", ""])
def test_an_auto_retriever_applies_the_filters_that_the_model_writes(either, question):
    spec = {"query": question, "filters": [{"key": "year", "value": 2021, "operator": ">"}]}
    year = MetadataInfo(name="year", type="int", description="when it was written")
    retriever = VectorIndexAutoRetriever(
        either,
        VectorStoreInfo(content_info="notes", metadata_info=[year]),
        Scripted(reply=json.dumps(spec)),
    )
    assert texts_of(retriever.retrieve("anything after 2021")) == ["order bolt XK42 today"]


def test_a_postprocessor_finds_neighbours_in_the_docstore(index):
    found = index.as_retriever(similarity_top_k=1).retrieve("yeast")
    widened = PrevNextNodePostprocessor(docstore=index.docstore).postprocess_nodes(found)
    assert texts_of(widened) == ["yeast makes dough rise", "ovens bake loaves"]


@pytest.mark.parametrize("name", ["fliters", "where", "k", "similarity_topk"])
def test_a_misspelt_option_is_refused_by_retrievers_and_engines(index, name):
    for make in (
        index.as_retriever,
        partial(index.as_query_engine, Scripted()),
        partial(index.as_chat_engine, "context", Scripted()),
    ):
        with pytest.raises(InputError, match=f"Unknown option '{name}'"):
            make(**{name: 1})


def test_the_engines_own_options_pass_through(index):
    assert index.as_query_engine(Scripted(), streaming=True).query("owls").response_gen
    chat = index.as_chat_engine("context", Scripted(), system_prompt="Be brief.")
    assert "Be brief." in str(chat.chat("owls"))


@pytest.mark.parametrize("direct", [None, {"year": {"$gte": 2021}}])
def test_filters_given_in_two_places_both_hold(index, direct):
    inner = {"filter": {"year": 2021}}
    retriever = index.as_retriever(similarity_top_k=9, filter=direct, vector_store_kwargs=inner)
    assert [found.metadata["year"] for found in retriever.retrieve("bolt")] == [2021, 2021]
