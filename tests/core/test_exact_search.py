from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hei_store import HEIConfig, HEIIndex
from tests.synthetic import exact_scores, exact_top, recall_of, topical

METRICS = ["cosine", "dot", "euclidean"]


@settings(max_examples=150)
@given(
    metric=st.sampled_from(METRICS),
    dimension=st.sampled_from([1, 2, 6, 63, 64, 65, 384, 545, 1536]),
    rows=st.integers(1, 300),
    k=st.integers(1, 40),
    magnitude=st.sampled_from([1e-12, 1e-3, 1.0, 1e6, 1e12]),
    offset=st.sampled_from([0.0, 3.0, 100.0]),
    seed=st.integers(0, 2**16),
)
def test_recall_one_equals_brute_force(metric, dimension, rows, k, magnitude, offset, seed):
    rng = np.random.default_rng(seed)
    spread = rng.standard_normal((rows + 1, dimension)) * rng.lognormal(size=(rows + 1, 1))
    query, *vectors = ((spread + offset) * magnitude).astype(np.float32)
    found, scores = HEIIndex.build(vectors, HEIConfig(metric=metric)).search(query, k, recall=1.0)
    assert found.tolist() == exact_top(vectors, query, k, metric).tolist()
    np.testing.assert_allclose(scores, exact_scores(vectors, query, metric)[found], rtol=1e-6)


def test_an_exact_search_of_a_trained_index_uses_no_sketch(index, queries, truth):
    assert index.explain(queries[0], recall=1.0).plan == "exact scan"
    assert np.array_equal(index.search(queries, 100, recall=1.0)[0], truth)


@pytest.mark.parametrize("dimension", [1, 8192])
def test_the_smallest_and_largest_dimensions_work_on_every_path(dimension, monkeypatch):
    monkeypatch.setattr("hei_store.core.learning.generation.TRAIN_AT", 1000)
    vectors, queries = topical(1500, dimension, topics=40), topical(20, dimension, 1, topics=40)
    index = HEIIndex.build(vectors, HEIConfig(metric="euclidean"))
    truth = [exact_top(vectors, query, 10, "euclidean") for query in queries]
    assert np.array_equal(index.search(queries, recall=1.0)[0], truth)
    assert recall_of(index.search(queries)[0], truth) >= 0.99
    assert recall_of(index.search(queries, budget=1200)[0], truth) >= 0.95


def test_the_widest_sums_do_not_overflow():
    signs = np.sign(np.random.default_rng(0).standard_normal((50, 8192)))
    vectors = np.vstack([signs, -signs])
    rows, scores = HEIIndex.build(vectors).search(vectors[3], k=100)
    assert (rows[0], rows[-1], scores[0], scores[-1]) == (3, 53, 1, -1)


@pytest.mark.parametrize("options", [{}, {"recall": 1.0}, {"budget": 2000}])
def test_ties_go_to_the_earlier_row_on_every_path(vectors, options):
    repeated = vectors[:20_000].copy()
    repeated[5::400] = repeated[5]
    rows, _ = HEIIndex.build(repeated).search(repeated[5], k=10, **options)
    assert rows.tolist() == list(range(5, 4005, 400))


def test_a_zero_vector_scores_zero_as_row_or_query():
    index = HEIIndex.build([[1, 0], [0, 0], [-1, 0]])
    assert [array.tolist() for array in index.search([2, 0])] == [[0, 1, 2], [1, 0, -1]]
    assert [array.tolist() for array in index.search([0, 0])] == [[0, 1, 2], [0, 0, 0]]


def test_cosine_takes_any_norm_that_float32_can_hold():
    index = HEIIndex.build([[0, 3e38], [1e-40, 0], [1e30, 1e30]])
    assert index.search([1e-30, 0])[0].tolist() == [1, 2, 0]


def test_an_empty_index_finds_nothing():
    assert HEIIndex.build(np.zeros((0, 4))).search([1, 0, 0, 0])[0].tolist() == []


def test_batches_and_threads_give_the_hits_of_single_calls(index, queries):
    singly = [index.search(query)[0] for query in queries]
    assert np.array_equal(index.search(queries)[0], singly)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal([rows for rows, _ in pool.map(index.search, queries)], singly)


def test_the_index_keeps_its_own_copy_of_the_vectors():
    vectors = np.eye(3, dtype=np.float32)
    index = HEIIndex.build(vectors)
    vectors[:] = 0
    assert index.search([0, 1, 0], k=1)[1].tolist() == [1]
