"""`HEIConfig.paper` is the paper's index, wherever it is used."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.embeddings import DeterministicFakeEmbedding
from llama_index.core import MockEmbedding, QueryBundle
from llama_index.core.schema import TextNode

from hei_store import Collection, HEIConfig, HEIIndex, HEIVectorStore, InputError, View
from hei_store.adapters.llama_index import HEIVectorStoreIndex
from hei_store.analysis import paper
from hei_store.analysis.cache import embed_cached
from tests.plain_paper import PlainIndex
from tests.synthetic import exact_scores, exact_top, recall_of, topical

VIEWS = "positive", "negative", "both"
SMALL = HEIConfig.paper(k=6, r=3, rerank=15)


def assert_stage1_is_the_papers(index, plain, query):
    expected = plain.stage1(query)
    assert index.candidates(query).tolist() == list(expected)
    rows, scores = index.snapshot.overlap_scores(query, index.snapshot.live)
    assert rows.tolist() == list(expected)
    scale = max(map(abs, expected.values()), default=0)
    np.testing.assert_allclose(scores, list(expected.values()), rtol=1e-4, atol=1e-5 * scale)


@settings(max_examples=120)
@given(
    st.data(),
    st.integers(1, 24) | st.sampled_from([63, 64, 65, 384, 1000]),
    st.integers(1, 60),
    st.sampled_from(VIEWS),
    st.sampled_from(["cosine", "dot", "euclidean"]),
    st.booleans(),
)
def test_candidates_and_stage1_scores_are_the_papers(data, dimension, rows, views, metric, ties):
    k = data.draw(st.integers(1, min(dimension, 10)), label="k")
    r = data.draw(st.integers(1, min(k, 4)), label="r")
    vectors = topical(rows + 3, dimension, data.draw(st.integers(0, 99), label="seed"), topics=4)
    vectors = np.rint(vectors) if ties else vectors
    config = HEIConfig.paper(views, k=k, r=r, metric=metric)
    index, plain = HEIIndex.build(vectors[:rows], config), PlainIndex(vectors[:rows], config)
    for query in (vectors[0], *vectors[rows:]):
        assert_stage1_is_the_papers(index, plain, query)


@pytest.mark.parametrize("rerank", [1, 15, 200])
@pytest.mark.parametrize("views", VIEWS)
def test_stage2_ranks_the_best_of_stage1_exactly(views, rerank):
    vectors, config = topical(600, 32, topics=20), HEIConfig.paper(views, k=7, rerank=rerank)
    index, plain = HEIIndex.build(vectors, config), PlainIndex(vectors, config)
    for query in topical(10, 32, seed=1, topics=20):
        rows, scores = index.search(query, k=5)
        assert rows.tolist() == plain.search(query, k=5)
        np.testing.assert_allclose(scores, exact_scores(vectors[rows], query), atol=1e-6)


def test_it_returns_fewer_than_k_rather_than_scan_unasked():
    vectors = np.random.default_rng(0).standard_normal((200, 384), np.float32)
    index = HEIIndex.build(vectors, HEIConfig.paper())
    rows, _ = index.search(vectors[7], k=10, recall=0.999)
    assert rows[0] == 7 and len(rows) == len(index.candidates(vectors[7])) < 10
    batch, scores = index.search(vectors[7:8], k=10)
    assert (batch[0, len(rows) :] == -1).all() and np.isneginf(scores[0, len(rows) :]).all()
    exact, _ = index.search(vectors[7], k=10, recall=1.0)
    assert exact.tolist() == exact_top(vectors, vectors[7]).tolist()


def test_explain_counts_the_rows_at_each_stage():
    vectors = topical(600, 32, topics=20)
    index = HEIIndex.build(vectors, SMALL)
    steps = index.explain(vectors[0], k=5)
    assert (steps.plan, steps.hyperedges, steps.matching) == ("hyperedges", 40, 600)
    assert steps.candidates == len(PlainIndex(vectors, SMALL).stage1(vectors[0])) > 15
    assert steps.refined == 15 >= steps.reranked >= 5


def test_any_number_of_views_of_different_shapes_combine():
    views = View("positive", 3, 1), View("negative", 8, 4), View("positive", 6, 2)
    vectors, config = topical(200, 40, topics=10), HEIConfig(views=views, stage1="overlap")
    index, plain = HEIIndex.build(vectors, config), PlainIndex(vectors, config)
    for query in topical(5, 40, seed=1, topics=10):
        assert_stage1_is_the_papers(index, plain, query)


def test_a_learned_view_adds_its_candidates_and_scores_to_the_papers():
    vectors, queries = topical(3000, topics=60), topical(40, seed=1, topics=60)
    learned, raw = View("learned", 4, 2, atoms=64), View("positive", 6, 3)
    indexes = [
        HEIIndex.build(vectors, HEIConfig(views=views, stage1="overlap"))
        for views in ((learned,), (raw,), (learned, raw))
    ]
    for query in queries:
        found = [index.candidates(query) for index in indexes]
        assert found[2].tolist() == np.union1d(found[0], found[1]).tolist()
        totals = np.zeros((3, len(vectors)))
        for total, index in zip(totals, indexes, strict=True):
            rows, scores = index.snapshot.overlap_scores(query, index.snapshot.live)
            total[rows] = scores
        np.testing.assert_allclose(totals[2], totals[0] + totals[1], rtol=1e-4)
    truth = [exact_top(vectors, query) for query in queries]
    recalls = [recall_of(index.search(queries)[0], truth) for index in indexes]
    assert recalls[2] > recalls[1] + 0.1


def test_the_papers_views_add_candidates_to_the_default():
    vectors = topical(17_000)
    config = HEIConfig(views=(View(), *SMALL.views))
    combined, alone = HEIIndex.build(vectors, config), HEIIndex.build(vectors, SMALL)
    for query in topical(20, seed=1):
        assert combined.explain(query, budget=100).plan == "hyperedges"
        assert set(alone.candidates(query)) < set(combined.candidates(query, budget=100))


def test_a_stored_collection_follows_the_paper_through_updates_deletes_and_filters(path):
    rng, held = np.random.default_rng(0), {}
    fresh = iter(topical(9000, 32, topics=40))
    queries = topical(6, 32, seed=1, topics=40)

    def write(docs, numbers):
        batch = {str(number): next(fresh) for number in numbers}
        docs.upsert(
            list(batch), list(batch.values()), metadatas=[{"third": n % 3} for n in numbers]
        )
        held.update(batch)

    def check(docs):
        ids, plain = list(held), PlainIndex(np.array(list(held.values())), SMALL)
        for query in queries:
            for filter, allowed in ((None, None), ({"third": 1}, [int(i) % 3 == 1 for i in ids])):
                expected = [ids[row] for row in plain.search(query, 8, allowed)]
                assert [hit.id for hit in docs.search(query, 8, filter)] == expected
                pool = sum(allowed is None or allowed[row] for row in plain.stage1(query))
                assert docs.explain(query, 8, filter).candidates == pool

    with Collection(path, config=SMALL) as docs:
        write(docs, range(30))
        check(docs)
        write(docs, range(30, 6000))
        assert docs.info().unsealed == 0
        write(docs, rng.choice(6100, 100, replace=False).tolist())
        doomed = {hit.id for query in queries for hit in docs.search(query, 3)}
        docs.delete(doomed)
        held = {key: vector for key, vector in held.items() if key not in doomed}
        assert docs.info().unsealed and docs.info().deleted
        check(docs)
    with Collection(path) as docs:
        assert docs.config == SMALL
        check(docs)
        docs.compact()
        check(docs)


def test_langchain_takes_the_config(path):
    model, texts = DeterministicFakeEmbedding(size=64), [f"text {n}" for n in range(300)]
    plain = PlainIndex(np.array(model.embed_documents(texts), np.float32), SMALL)
    expected = plain.search(np.array(model.embed_query("question"), np.float32), k=50)
    assert 0 < len(expected) < 50
    HEIVectorStore.from_texts(texts, model, path=path, config=SMALL).collection.close()
    store = HEIVectorStore(model, path=path)
    found = store.similarity_search("question", k=50)
    assert [document.page_content for document in found] == [texts[row] for row in expected]
    store.collection.close()


def test_llama_index_takes_the_config(path):
    query, *rest = vectors = np.random.default_rng(0).standard_normal((300, 64), np.float32)
    nodes = [
        TextNode(id_=str(n), text=f"text {n}", embedding=v.tolist()) for n, v in enumerate(rest)
    ]
    expected = PlainIndex(vectors[1:], SMALL).search(query, k=50)
    assert 0 < len(expected) < 50
    model = MockEmbedding(embed_dim=64)
    with HEIVectorStoreIndex(nodes, path=path, embed_model=model, config=SMALL) as index:
        retriever = index.as_retriever(similarity_top_k=50)
        found = retriever.retrieve(QueryBundle("question", embedding=query.tolist()))
    assert [int(node.node_id) for node in found] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 64, "r": 8}, "hyperedges; the limit is 4,096"),
        ({"k": 10**9}, "k up to 256"),
        ({"k": 2, "r": 3}, "k must be a whole number of at least 3"),
        ({"r": 0}, "r must be"),
        ({"rerank": 0}, "rerank must be"),
        ({"views": "all"}, "'positive', 'negative', 'both'"),
    ],
)
def test_impossible_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        HEIConfig.paper(**options)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2000, 4096), {"k": 10, "r": 6}, "possible hyperedges at 4096 dimensions"),
        ((1000, 8200), {}, "1 to 8,192 dimensions"),
        ((100_000, 8), {}, "cannot select k=10 of 8"),
        ((1_100_000, 24), {"k": 24, "r": 3}, "holds at most 1,061,009 rows"),
    ],
)
def test_hyperedges_that_would_not_fit_are_refused_before_allocating(shape, options, message):
    vectors, config = np.zeros(shape, np.float32), HEIConfig.paper(**options)
    HEIIndex.build(np.ones((2, 16)), SMALL)  # loading the kernels allocates
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            HEIIndex.build(vectors, config)
        assert tracemalloc.get_traced_memory()[1] < vectors.nbytes / 10
    finally:
        tracemalloc.stop()


def test_a_collection_refuses_a_dimension_that_would_not_fit_and_stays_usable(path):
    with Collection(path, config=HEIConfig.paper(r=6)) as docs:
        with pytest.raises(InputError, match="Lower r"):
            docs.upsert(["wide"], np.ones((1, 4096)))
        docs.upsert(["narrow"], np.ones((1, 32)))
        assert [hit.id for hit in docs.search(np.ones(32))] == ["narrow"]


def test_minilm_on_stsb_gives_the_papers_figures(shared_data, minilm, cache):
    labels = paper.read_stsb(shared_data)
    assert (len(labels.documents), len(labels.queries)) == (15_455, 264)
    texts, folder = list(labels.documents.values()), cache.mkdir("vectors")
    task = paper.Task(labels, embed_cached(minilm, texts, folder, "stsb"))  # a minute, once
    published = {
        "positive": (91.29, 92.05, 76),
        "negative": (93.56, 93.94, 87),
        "both": (96.97, 97.73, 153),
    }
    one_query = 100 / 264 + 0.005  # and the paper's rounding
    for views, (hit, gold_recall, candidates) in published.items():
        result = task.evaluate(HEIConfig.paper(views))
        assert 100 * result.found.hit == pytest.approx(hit, abs=one_query)
        assert 100 * result.quality.gold_recall == pytest.approx(gold_recall, abs=one_query)
        assert result.quality.candidates == pytest.approx(candidates, abs=1.5)
        assert 100 * result.exact.hit == pytest.approx(98.48, abs=one_query)
