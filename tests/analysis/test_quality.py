import numpy as np
import pytest

from hei_store import Collection, HEIConfig, HEIIndex, InputError, MismatchError
from hei_store.analysis import evaluate, plot_recall
from tests.plain_paper import PlainIndex
from tests.synthetic import exact_top, recall_of, topical

LOSSY = HEIConfig.paper(k=5)
VECTORS, QUERIES = topical(500, 48), topical(40, 48, seed=1)


@pytest.fixture(scope="module")
def docs():
    with Collection(config=LOSSY) as docs:
        docs.upsert(["gone"], QUERIES[:1])  # so that slots are not row numbers
        docs.upsert(map(str, range(500)), VECTORS, metadatas=[{"odd": n % 2} for n in range(500)])
        docs.delete(["gone"])
        yield docs


def figures(quality):
    return quality.recall, quality.gold_recall, quality.candidates


def expected(rows):
    plain, allowed = PlainIndex(VECTORS, LOSSY), np.isin(np.arange(500), rows)
    truth = [rows[exact_top(VECTORS[rows], query)] for query in QUERIES]
    pools = [set(plain.stage1(query)) & set(rows) for query in QUERIES]
    return (
        recall_of([plain.search(query, 10, allowed) for query in QUERIES], truth),
        np.mean([best[0] in pool for best, pool in zip(truth, pools, strict=True)]),
        np.mean([len(pool) for pool in pools]),
    )


def test_the_figures_match_a_plain_count_for_each_kind_of_data(docs):
    for data in (VECTORS, HEIIndex.build(VECTORS, LOSSY), docs):
        quality = evaluate(data, QUERIES, config=LOSSY)
        assert figures(quality) == pytest.approx(expected(np.arange(500)))
        assert 0 < quality.recall < quality.gold_recall < 1
        assert 0 < quality.p50_ms <= quality.p95_ms <= quality.p99_ms
        assert quality.plans == {"hyperedges": 40}
        assert f"{quality.recall:.4f}" in str(quality)


def test_the_worst_group_shows_a_minority_that_the_mean_hides():
    rng = np.random.default_rng(0)
    answerable = VECTORS[:270] + 0.01 * rng.standard_normal((270, 48))
    alike = -VECTORS.mean(0) + 0.05 * rng.standard_normal((30, 48))
    queries = np.vstack([answerable, alike]).astype(np.float32)
    quality = evaluate(VECTORS, queries, k=1, config=LOSSY)
    assert quality.recall >= 0.85
    assert set(range(270, 300)) <= set(quality.worst_group)
    alone = evaluate(VECTORS, queries[quality.worst_group], k=1, config=LOSSY)
    assert quality.worst_group_recall == pytest.approx(alone.recall)
    assert quality.worst_group_recall < 0.6
    assert f"{quality.worst_group_recall:.4f}" in str(quality)


@pytest.mark.parametrize("count", [1, 39, 100])
def test_identical_queries_are_one_group(count):
    quality = evaluate(VECTORS, np.repeat(QUERIES[:1], count, axis=0), config=LOSSY)
    assert quality.worst_group == list(range(count))
    assert quality.worst_group_recall == quality.recall


def test_a_filter_applies_to_both_searches(docs):
    quality = evaluate(docs, QUERIES, filter={"odd": 1})
    assert figures(quality) == pytest.approx(expected(np.arange(1, 500, 2)))
    assert quality.rows == 250


def test_a_stored_row_does_not_count_as_its_own_neighbour():
    strangers = np.eye(40, dtype=np.float32) + 0.01
    config = HEIConfig.paper("positive", k=1, r=1)
    with Collection(config=config) as docs:
        docs.upsert(map(str, range(40)), strangers)
        for data in (strangers, docs):
            quality = evaluate(data, config=config, sample=25)
            assert (quality.queries, *figures(quality)) == (25, 0, 0, 0)


def test_exact_search_loses_nothing_among_copies_or_with_k_beyond_the_rows():
    quality = evaluate(np.repeat(VECTORS[:3], 8, axis=0), k=100, recall=1.0)
    assert figures(quality) == (1, 1, 23) and quality.plans == {"exact scan": 24}


def test_the_collections_own_recall_is_the_default():
    with Collection(recall=1.0, config=LOSSY) as docs:
        docs.upsert(map(str, range(500)), VECTORS)
        assert evaluate(docs, QUERIES).recall == 1


def test_the_plot_has_a_point_for_each_target(docs, tmp_path):
    measured = {target: evaluate(docs, QUERIES, recall=target) for target in (1.0, 0.9)}
    (panel,) = plot_recall(measured, tmp_path / "recall.svg").axes
    assert list(panel.lines[0].get_ydata()) == [measured[0.9].recall, 1]
    assert [text.get_text() for text in panel.texts] == ["0.9", "1"]
    assert "<svg" in (tmp_path / "recall.svg").read_text()


def test_misuse_is_named(docs):
    with pytest.raises(InputError, match="Only a Collection"):
        evaluate(VECTORS, filter={"odd": 1})
    with pytest.raises(InputError, match="config is for a matrix"):
        evaluate(docs, config=HEIConfig())
    with pytest.raises(InputError, match="no queries"):
        evaluate(docs, [])
    with pytest.raises(InputError, match="two rows"):
        evaluate(docs, filter={"odd": 2})
    with pytest.raises(MismatchError):
        evaluate(docs, np.ones((2, 7)))
