import numpy as np
import pytest

from hei_store import HEIConfig, HEIIndex
from hei_store.core.searching.calibration import plan_for
from hei_store.core.searching.plan import needs_witnesses
from tests.synthetic import exact_top, recall_of, topical


def plans(index, queries, **options):
    return [index.explain(query, **options).plan for query in queries]


def recall_on(index, vectors, queries, metric="cosine", **options):
    truth = [exact_top(vectors, query, 10, metric) for query in queries]
    return recall_of(index.search(queries, **options)[0], truth)


@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
def test_hyperedges_alone_give_the_recall_asked_for(index, queries, truth, target):
    probed = np.array(plans(index, queries, recall=target)) == "hyperedges"
    assert probed.mean() > 0.8
    found = index.search(queries[probed], recall=target)[0]
    assert recall_of(found, np.array(truth)[probed, :10]) >= target


@pytest.mark.parametrize("k", [1, 30, 100])
def test_default_recall_holds_at_any_k(index, queries, truth, k):
    assert recall_of(index.search(queries, k)[0], [rows[:k] for rows in truth]) >= 0.99


def test_a_lower_target_scores_fewer_rows(index, queries):
    low, high = (
        np.mean([index.explain(query, recall=target).candidates for query in queries])
        for target in (0.8, 0.99)
    )
    assert low < high / 1.5
    assert low < len(index) / 10


def test_a_budget_bounds_the_candidates_and_buys_recall(index, queries, truth):
    recalls = []
    for budget in (100, 3000):
        counts = [len(index.candidates(query, budget=budget)) for query in queries[:50]]
        assert budget <= min(counts) <= np.mean(counts) < budget + 100
        assert set(plans(index, queries, budget=budget)) == {"hyperedges"}
        recalls.append(recall_of(index.search(queries, budget=budget)[0], [t[:10] for t in truth]))
    assert recalls[0] < recalls[1]
    assert recalls[1] >= 0.97


def test_a_tiny_budget_still_gives_k_rows(index, queries):
    rows, _ = index.search(queries[0], k=500, budget=1)
    assert len(set(rows.tolist())) == 500


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_recall_holds_for_vectors_of_mixed_norms(vectors, queries, metric):
    scaled = vectors * np.random.default_rng(0).uniform(80, 120, (len(vectors), 1))
    index = HEIIndex.build(scaled, HEIConfig(metric=metric))
    asked = queries[:150] * (100 if metric == "euclidean" else 0.001)
    assert plans(index, asked, recall=0.95).count("hyperedges") > 100
    assert recall_on(index, scaled, asked, metric, recall=0.95) >= 0.95


def test_queries_unlike_the_corpus_keep_their_recall(index, vectors):
    assert recall_on(index, vectors, topical(150, world=7)) >= 0.99


def test_data_without_structure_is_scanned():
    noise = np.random.default_rng(0).standard_normal((20_100, 128), np.float32)
    index = HEIIndex.build(noise[100:])
    assert set(plans(index, noise[:100])) == {"sketch scan"}
    assert recall_on(index, noise[100:], noise[:100]) >= 0.99


def test_outlier_coordinates_do_not_blind_the_sketch(vectors, queries):
    stretch = np.where(np.arange(vectors.shape[1]) < 3, 12, 1).astype(np.float32)
    index = HEIIndex.build(vectors[:8000] * stretch)
    assert set(plans(index, queries * stretch)) == {"sketch scan"}
    assert recall_on(index, vectors[:8000] * stretch, queries * stretch) >= 0.99


def test_near_copies_do_not_flatter_the_calibration(queries):
    jitter = 0.02 * np.random.default_rng(0).standard_normal((30_000, 96), np.float32)
    copies = np.repeat(topical(1000, seed=5), 30, axis=0) + jitter
    assert recall_on(HEIIndex.build(copies), copies, queries) >= 0.99


def test_similar_chunks_of_one_document_do_not_flatter_the_calibration(queries):
    chunks = np.repeat(topical(2000, seed=5), 20, axis=0) + 0.35 * topical(40_000, seed=6)
    assert recall_on(HEIIndex.build(chunks), chunks, queries) >= 0.99


def test_calibrating_on_real_queries_changes_the_plan_and_keeps_the_target(vectors):
    index, asked = HEIIndex.build(vectors), topical(500, seed=2) + 0.7 * topical(500, seed=3)
    before = index.snapshot.plan(0.9).value
    index.calibrate(asked[:350])
    assert index.snapshot.plan(0.9).value != before
    assert recall_on(index, vectors, asked[350:], recall=0.9) >= 0.9


@pytest.mark.parametrize("target", [0.99, 0.999])
@pytest.mark.parametrize("closeness", [-0.3, 0.0, 0.9])
@pytest.mark.parametrize("easy", [-0.5, 1.5])
def test_witnesses_are_always_called_from_the_default_recall_up(index, target, closeness, easy):
    plan = plan_for(index.snapshot.calibration._replace(easy=easy), target)
    assert needs_witnesses.py_func(plan, closeness)
