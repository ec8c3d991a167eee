import json
from datetime import date

import pytest
from langchain_classic.chains.query_constructor.schema import AttributeInfo
from langchain_classic.retrievers import SelfQueryRetriever
from langchain_core.language_models import FakeListLLM

from hei_store.adapters.langchain import HEITranslator
from tests.langchain.models import ids_of

FILMS = {
    "a": {"year": 1979, "title": "Alien", "tags": ["space", "horror"], "seen": date(2021, 3, 1)},
    "b": {"year": 1995, "title": "Toy Story", "tags": ["toys"], "seen": "2023-08-15"},
    "c": {"year": 2014, "title": "The Toy Box Story", "tags": ["space"], "seen": date(2024, 1, 5)},
}


def retriever_told(store, condition, translator=None, limit=None):
    store.add_texts(list(FILMS), FILMS.values(), list(FILMS))
    reply = json.dumps({"query": "a", "filter": condition, "limit": limit})
    return SelfQueryRetriever.from_llm(
        FakeListLLM(responses=[reply]),
        store,
        "Films",
        [AttributeInfo(name=name, description=name, type="any") for name in FILMS["a"]],
        structured_query_translator=translator or HEITranslator(),
        enable_limit=True,
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("NO_FILTER", "abc"),
        ('eq("year", 1995)', "b"),
        ('ne("title", "Alien")', "bc"),
        ('and(gt("year", 1979), lte("year", 1995))', "b"),
        ('or(lt("year", 1995), gte("year", 2014))', "ac"),
        ('not(eq("year", 1995))', "ac"),
        ('in("year", [1979, 2014])', "ac"),
        ('nin("year", [1979, 2014])', "b"),
        ('contain("tags", "space")', "ac"),
        ('contain("title", "Box")', "c"),
        ('like("title", "%toy%story")', "bc"),
        ('gt("seen", "2022-01-01")', "bc"),
        ('eq("seen", "2021-03-01")', "a"),
        ('ne("seen", "2023-08-15")', "ac"),
        ('lt("seen", "2024-01-01T10:00:00")', "ab"),
    ],
)
def test_a_models_condition_selects_the_documents(store, condition, expected):
    assert sorted(ids_of(retriever_told(store, condition).invoke("question"))) == list(expected)


@pytest.mark.parametrize(
    ("condition", "expected"), [("NO_FILTER", "ac"), ('gt("year", 1990)', "c")]
)
async def test_a_base_filter_holds_whatever_the_model_says(store, condition, expected):
    retriever = retriever_told(store, condition, HEITranslator({"tags": {"$contains": "space"}}))
    assert sorted(ids_of(await retriever.ainvoke("question"))) == list(expected)


@pytest.mark.parametrize("search_type", ["similarity", "mmr"])
async def test_the_retrievers_own_filter_holds_whatever_the_model_says(store, search_type):
    retriever = retriever_told(store, 'gt("year", 1990)')
    retriever.search_kwargs = {"filter": {"tags": {"$contains": "space"}}}
    retriever.search_type = search_type
    assert ids_of(retriever.invoke("question")) == ["c"]
    assert ids_of(await retriever.ainvoke("question")) == ["c"]


def test_a_models_limit_is_k(store):
    assert ids_of(retriever_told(store, "NO_FILTER", limit=1).invoke("question")) == ["a"]
