import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from hei_store import HEIVectorStore, InputError
from hei_store.adapters.langchain.search import SEARCH_TYPES
from hei_store.model.request import Options
from tests.langchain.models import Model, ids_of, texts_of
from tests.synthetic import topical

COMPASS = {"opposite": [-0.002, 0], "same": [500, 0], "orthogonal": [0, 7], "query": [0.1, 0]}
RANKED = ["same", "orthogonal", "opposite"]


def compass(**options):
    return HEIVectorStore.from_texts(list(COMPASS)[:3], Model(COMPASS), **options)


async def test_every_method_ranks_identical_orthogonal_and_opposite_alike():
    store, vector = compass(), COMPASS["query"]
    for method, query, options, scores in [
        ("similarity_search", "query", {}, None),
        ("similarity_search_by_vector", vector, {}, None),
        ("search", "query", {"search_type": "similarity"}, None),
        ("max_marginal_relevance_search", "query", {"lambda_mult": 1}, None),
        ("max_marginal_relevance_search_by_vector", vector, {"lambda_mult": 1}, None),
        ("similarity_search_with_score", "query", {}, [1, 0, -1]),
        ("similarity_search_with_score_by_vector", vector, {}, [1, 0, -1]),
        ("similarity_search_with_relevance_scores", "query", {}, [1, 0, 0]),
    ]:
        found = getattr(store, method)(query, **options)
        assert await getattr(store, f"a{method}")(query, **options) == found
        if scores:
            assert [score for _, score in found] == pytest.approx(scores)
            found = [document for document, _ in found]
        assert texts_of(found) == RANKED


async def test_the_private_relevance_hooks_agree():
    store = compass()
    expected = store.similarity_search_with_relevance_scores("query")
    assert store._similarity_search_with_relevance_scores("query") == expected
    assert await store._asimilarity_search_with_relevance_scores("query") == expected
    assert list(map(store._select_relevance_score_fn(), [1, 0.25, -1])) == [1, 0.25, 0]


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "hybrid"}, {"mode": "keyword"}, {"rerank": lambda _, texts: [-900, 3, 900]}],
)
def test_relevance_is_from_0_to_1_and_falls_with_rank(metric, options):
    found = compass(metric=metric).similarity_search_with_relevance_scores(
        "query", text="same same opposite", **options
    )
    scores = [score for _, score in found]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] <= scores[0] <= 1


def test_a_threshold_on_maxsim_applies_to_the_mean_match():
    store = HEIVectorStore.from_embeddings([("east", [1, 0])])
    search = store.similarity_search_by_vector
    assert search([[1, 0], [0, 1]], mode="maxsim", score_threshold=0.4)
    assert not search([[1, 0], [0, 1]], mode="maxsim", score_threshold=0.6)


@pytest.mark.parametrize("search_type", SEARCH_TYPES)
def test_an_empty_store_and_an_unmatched_filter_give_nothing(store, search_type):
    retriever = store.as_retriever(search_type=search_type, score_threshold=0)
    assert retriever.invoke("note") == []
    store.add_texts(["note"], [{"tenant": "a"}])
    assert retriever.invoke("note", filter={"tenant": "b"}) == []
    assert texts_of(retriever.invoke("note")) == ["note"]


def test_an_unknown_word_gives_nothing(tenants):
    assert tenants.search("zeppelin", "keyword") == []


@pytest.mark.parametrize(
    "spec",
    [
        {"tenant": "a"},
        {"tenant": {"$ne": "b"}},
        {"tenant": {"$neq": "b"}},
        lambda document: int(document.id) % 2 == 0 and document.page_content,
        {"$and": [{"n": {"$gte": 0}}, {"$not": lambda d: d.metadata["tenant"] == "b"}]},
    ],
)
def test_each_stores_way_to_write_a_filter_works(tenants, spec):
    found = tenants.similarity_search("note 3", k=12, filter=spec)
    assert sorted(map(int, ids_of(found))) == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    "options", [{"filters": {"tenant": "a"}}, {"where": {}}, {"score_threshold": "high"}]
)
def test_a_misspelt_option_raises(tenants, options):
    with pytest.raises(InputError, match=next(iter(options))):
        tenants.similarity_search("note", **options)


@given(
    seed=st.integers(0, 10**6),
    k=st.integers(1, 12),
    fetch_k=st.integers(1, 30),
    weight=st.sampled_from([0, 0.1, 0.25, 0.5, 0.8, 1]),
)
def test_mmr_filters_first_and_picks_as_langchain_does(seed, k, fetch_k, weight):
    rng = np.random.default_rng(seed)
    vectors, query = rng.normal(size=(40, 6)) * rng.uniform(0.1, 9, (40, 1)), rng.normal(size=6)
    kept = rng.random(40) < 0.6
    metadatas = [{"kept": bool(flag)} for flag in kept]
    with HEIVectorStore.from_embeddings(
        [("", vector) for vector in vectors], metadatas=metadatas, ids=range(40)
    ) as store:
        found = store.max_marginal_relevance_search_by_vector(
            query, k, fetch_k, weight, filter={"kept": True}
        )
    order = np.argsort(-vectors @ query / np.linalg.norm(vectors, axis=1))
    pool = order[kept[order]][: max(k, fetch_k)]
    picks = maximal_marginal_relevance(query, list(vectors[pool]), weight, k)
    assert ids_of(found) == [str(pool[pick]) for pick in picks]


def longest_first(question, passages):
    return [len(passage) + len(question) / 100 for passage in passages]


QUESTION = "word3 word5"
FEATURES = [
    {"mode": "dense", "recall": 1.0},
    {"mode": "keyword"},
    {"mode": "hybrid"},
    {"mode": "hybrid", "fusion": "weighted", "alpha": 0.3},
    {"mode": "dense", "mmr": 0.3, "fetch_k": 30},
    {"mode": "dense", "min_score": 0.3},
    {"mode": "dense", "group_by": "$source"},
    {"mode": "hybrid", "group_by": "shelf", "window": 1},
    {"mode": "dense", "window": 2},
    {"mode": "maxsim"},
    {"mode": "hybrid", "offset": 48},
    {"mode": "dense", "rerank": longest_first},
]


@pytest.fixture(scope="module")
def library():
    texts = [f"chunk {row} word{row % 7} word{row % 11}" for row in range(200)]
    vectors = topical(201, 16, topics=20)
    model = Model(zip([*texts, QUESTION], vectors, strict=True))
    metadatas = [{"source": f"{row // 5}.md", "shelf": row % 9} for row in range(200)]
    with HEIVectorStore.from_texts(texts, model, metadatas) as store:
        yield store


@pytest.mark.parametrize("options", FEATURES, ids=lambda options: " ".join(options))
async def test_every_feature_gives_the_collections_hits_and_scores(library, options):
    vector, spec = library.embeddings.embed_query(QUESTION), {"shelf": {"$ne": 4}}
    hits = library.collection.search(vector, 6, spec, text=QUESTION, **options)
    expected = [(hit.id, hit.passage, hit.score) for hit in hits]
    assert expected
    options = options | {"k": 6, "filter": spec}
    retriever = library.as_retriever(search_kwargs=options | {"score_key": "score"})
    for found in (
        library.similarity_search_with_score(QUESTION, **options),
        library.similarity_search_with_score_by_vector(vector, text=QUESTION, **options),
        [(d, d.metadata["score"]) for d in retriever.invoke(QUESTION)],
        [(d, d.metadata["score"]) for d in await retriever.ainvoke(QUESTION)],
    ):
        assert [(d.id, d.page_content, score) for d, score in found] == expected


def test_those_features_cover_every_option():
    assert set(Options.__annotations__) <= {"text"}.union(*FEATURES)


def test_several_query_vectors_and_a_vector_with_text_search_as_the_collection_does(library):
    queries = topical(3, 16, seed=1, topics=20)
    for query, options in [(queries, {"mode": "maxsim"}), (queries[0], {"text": QUESTION})]:
        found = library.similarity_search_with_score_by_vector(query, 5, **options)
        hits = library.collection.search(query, 5, **options)
        assert [(d.id, score) for d, score in found] == [(hit.id, hit.score) for hit in hits]


@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_the_added_search_types_are_modes(library, mode):
    found = library.as_retriever(search_type=mode).invoke(QUESTION)
    assert found == library.similarity_search(QUESTION, mode=mode)
    assert found != library.similarity_search(QUESTION)
