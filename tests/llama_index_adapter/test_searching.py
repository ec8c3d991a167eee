import numpy as np
import pytest
from llama_index.core import QueryBundle, VectorStoreIndex
from llama_index.core.vector_stores import VectorStoreQuery
from llama_index.core.vector_stores.types import VectorStoreQueryMode

from hei_store import HEIConfig, HEIIndex, InputError
from hei_store.adapters.llama_index import HEIVectorStore, HEIVectorStoreIndex
from tests.llama_index_adapter.parts import near, node, only, texts_of
from tests.synthetic import topical

MODES = ["default", "mmr", "hybrid", "text_search", "sparse"]


@pytest.fixture
def fruit(store):
    store.add(
        [
            node("apple", [1, 0], "red apple", kind="pome"),
            node("twin", [1, 0.01], "green apple", kind="pome"),
            node("plum", [0.7, -0.7], "dark plum", kind="stone"),
            node("lime", [-1, 0.1], "sour lime XK42", kind="citrus"),
        ]
    )
    return store


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_filters_and_gives_nothing_when_nothing_matches(fruit, mode):
    asked = {"query_str": 'apple AND "plum"?', "mode": mode}
    assert fruit.query(near(filters=only("kind", "stone"), **asked)).ids == ["plum"]
    nothing = fruit.query(near(filters=only("kind", "nut"), **asked))
    assert (nothing.nodes, nothing.similarities, nothing.ids) == ([], [], [])
    fruit.clear()
    assert fruit.query(near(**asked)).nodes == []


@pytest.mark.parametrize("mode", sorted({m.value for m in VectorStoreQueryMode} - set(MODES)))
def test_the_other_modes_raise(fruit, mode):
    with pytest.raises(InputError, match=f"'{mode}' is not supported"):
        fruit.query(near(mode=VectorStoreQueryMode(mode)))


@pytest.mark.parametrize("mode", ["text_search", "sparse"])
def test_keyword_modes_need_no_embedding(fruit, mode):
    def found(text, **fields):
        return fruit.query(VectorStoreQuery(None, 5, query_str=text, mode=mode, **fields)).ids

    assert found("xk42") == ["lime"]
    assert (len(found("apple")), len(found("apple", sparse_top_k=1))) == (2, 1)
    assert found("unheard") == found("") == []


def test_alpha_runs_from_keyword_to_dense_and_scores_stay_from_0_to_1(fruit):
    def hybrid(fusion=None, **fields):
        return fruit.query(near(query_str="XK42", mode="hybrid", **fields), fusion=fusion)

    assert hybrid(alpha=0).ids == ["lime"]
    assert hybrid(alpha=1).ids == fruit.query(near()).ids
    assert hybrid() == hybrid(alpha=0.5)
    assert all(0 <= score <= 1 for score in hybrid().similarities)
    assert hybrid("rrf", hybrid_top_k=2).ids == ["lime", "apple"]
    # At this depth neither ranking reaches the other's best.
    shallow = hybrid("rrf", k=1, sparse_top_k=2, hybrid_top_k=2)
    assert (set(shallow.ids), shallow.similarities) == ({"lime", "apple"}, [0.5, 0.5])


def test_mmr_reads_its_threshold_from_the_query_or_the_keywords(fruit):
    def picks(threshold=None, **options):
        return fruit.query(near([1, -0.1], 2, mode="mmr", mmr_threshold=threshold), **options).ids

    assert picks() == ["apple", "plum"]
    assert picks(1.0) == picks(mmr_threshold=1.0) == picks(mmr_prefetch_k=2) == ["apple", "twin"]
    assert picks(mmr_threshold=0.0) == ["apple", "lime"]


def test_a_query_of_filters_alone_gives_unscored_matches(fruit):
    result = fruit.query(VectorStoreQuery(None, 1, query_str="", filters=only("kind", "pome")))
    assert (result.ids, result.similarities) == (["apple"], None)


@pytest.mark.parametrize(
    ("query", "options", "words"),
    [
        (near(), {"filtre": {}}, "Unknown search option 'filtre'"),
        (near(k=0), {}, "similarity_top_k"),
        (near([1, 0, 0]), {}, "3 dimensions"),
        (near(alpha=2), {}, "alpha"),
        (near(doc_ids="x"), {}, "doc_ids must be a list"),
        (VectorStoreQuery(query_str="apple"), {}, "needs a query vector"),
    ],
)
def test_a_bad_query_says_what_is_wrong(fruit, query, options, words):
    with pytest.raises(InputError, match=words):
        fruit.query(query, **options)


@pytest.fixture(params=["keywords", "vector_store_kwargs", "plain index"])
def retrieve(request, index, model):
    """Each way to hand the store an option."""

    def run(question, k, **options):
        source = index
        if request.param == "plain index":
            source = VectorStoreIndex.from_vector_store(index.vector_store, embed_model=model)
        given = options if request.param == "keywords" else {"vector_store_kwargs": options}
        return source.as_retriever(similarity_top_k=k, **given).retrieve(question)

    return run


def test_a_retriever_can_group_widen_cut_off_filter_and_rerank(retrieve):
    grouped = retrieve("owls herons", 6, group_by="$source")
    assert retrieve("owls herons", 6, group_by="ref_doc_id") == grouped
    assert sorted(found.node.ref_doc_id for found in grouped) == ["birds", "bread", "parts"]
    assert texts_of(retrieve("swallows", 1, window=1)) == ["swallows fly south\nowls hunt at night"]
    assert texts_of(retrieve("ovens", 6, min_score=0.5, recall=1.0)) == ["ovens bake loaves"]
    assert texts_of(retrieve("ovens", 6, filter={"year": 2022})) == ["order bolt XK42 today"]
    (longest,) = retrieve("owls", 1, rerank=lambda _, passages: [len(p) for p in passages])
    assert (longest.text, longest.score) == ("yeast makes dough rise", 22)


def test_maxsim_takes_a_matrix_of_query_vectors(retrieve, model):
    matrix = [model.get_query_embedding(q) for q in ("owls hunt at night", "swallows fly south")]
    (best,) = retrieve(QueryBundle("birds", embedding=matrix), 1, mode="maxsim")
    assert (best.node.ref_doc_id, best.score) == ("birds", pytest.approx(2))


async def test_maxsim_embeds_each_part_of_a_question(index):
    parts = QueryBundle(
        "both", custom_embedding_strs=["ovens bake loaves", "yeast makes dough rise"]
    )
    retriever = index.as_retriever(mode="maxsim", similarity_top_k=1)
    for (best,) in retriever.retrieve(parts), await retriever.aretrieve(parts):
        assert (best.node.ref_doc_id, best.score) == ("bread", pytest.approx(2))


def test_an_empty_list_of_allowed_nodes_hides_everything_from_our_retriever(index):
    assert index.as_retriever(node_ids=[]).retrieve("owls") == []
    allowed = index.ref_doc_info["parts"].node_ids
    assert [
        found.node_id for found in index.as_retriever(node_ids=allowed).retrieve("owls")
    ] == allowed


def test_the_papers_configuration_gives_the_papers_hits(path, model):
    vectors, config = topical(300, 48), HEIConfig.paper()
    nodes = [node(str(row), vector.tolist()) for row, vector in enumerate(vectors)]
    HEIVectorStoreIndex(nodes, path=path, embed_model=model, config=config).close()
    engine = HEIIndex.build(vectors, config=config)
    with HEIVectorStore(path) as store:
        assert store.client.config == config
        for query in topical(5, 48, seed=1):
            rows, scores = engine.search(query, k=5)
            result = store.query(near(query.tolist(), 5))
            assert result.ids == [str(row) for row in rows]
            np.testing.assert_allclose(result.similarities, scores, atol=1e-6)
